# Tiles for the kernels that NVIDIA GPUs get when the fragment kernels cannot run, or are switched off.
version: 1
rules:
  - id: nvidia-coopmat1-tile
    when: {vendor: nvidia, kernel: matmul_coopmat1}
    set: {workgroup: 128, buffers: 1}
    evidence: {measured: "H100, driver 580, q4_k 28672x512x4096: 228 TFLOP/s against 191"}

  - id: nvidia-coopmat-narrow-batch
    when: {vendor: nvidia, kernel: matmul_coopmat1, n: ..64}
    set: {subgroup_rows: 32, groups_per_core: 3}
    evidence: {measured: "H100, driver 580, q4_k 28672x64x4096: 113 us against 159"}

  - id: nvidia-coopmat-decode-batch
    when: {vendor: nvidia, kernel: matmul_coopmat1, n: ..16}
    set: {groups_per_core: 6}
    evidence: {measured: "H100, driver 580, q4_k 28672x16x4096: 84 us against 152"}

  - id: nvidia-coopmat1-attention
    when: {vendor: nvidia, kernel: attention_coopmat1, head_size: ..128}
    set: {workgroup: 256, block_rows: 128}
    evidence: {measured: "H100, driver 580, 512 tokens at depth 2,048: 200 us against 427"}

  - id: nvidia-int-dot-unrolled
    when: {vendor: nvidia, kernel: matmul_int_dot}
    set: {unrolled: 4}
    evidence: {measured: "H100, driver 580, q6_k 4096x512x14336: 919 us against 992"}

  - id: nvidia-fp16-tile
    when: {vendor: nvidia, kernel: matmul_fp16}
    set: {tile_columns: 128, thread_rows: 8, unrolled: 4}
    evidence: {measured: "H100, driver 580, q4_k 28672x512x4096: 48 TFLOP/s against 40"}

  - id: nvidia-fp32-tile
    when: {vendor: nvidia, kernel: matmul_fp32}
    set: {workgroup: 128, thread_rows: 8, unrolled: 4}
    evidence: {measured: "H100, driver 580, q4_k 28672x512x4096: 35 TFLOP/s against 32"}
