# None of these rules has run on an AMD GPU with pumice's kernels.
version: 1
rules:
  - id: amd-coopmat-only-where-real
    when: {driver: [amd-proprietary, amdvlk]}
    unless: {class: [rdna3, rdna3.5, rdna4]}
    withdraw: [matrix_shapes, fragment_order]
    evidence: {inherited: "llama.cpp: these drivers list cooperative matrices on GPUs that have no matrix cores"}

  - id: amd-macos-no-subgroup-arithmetic
    when: {vendor: amd, platform: darwin}
    withdraw: subgroup_arithmetic
    evidence: {inherited: "llama.cpp PR 15846: wrong results under MoltenVK"}

  - id: gcn-shared-reduction
    when: {class: gcn, kernel: matvec_*}
    set: {reduction: shared}
    evidence: {inherited: "llama.cpp PR 15355, which left GCN out; its PR 22933 later dropped the exception"}

  - id: gcn-small-matmul-tile
    when: {class: gcn, kernel: [matmul_int_dot, matmul_fp16, matmul_fp32]}
    set: {tile_rows: 64, tile_columns: 64}
    evidence: {inherited: "llama.cpp PR 13016, RX 470: 256 threads on a 64 by 64 tile"}

  - id: rdna-wave32-matmul
    when: {class: [rdna1, rdna2], kernel: [matmul_int_dot, matmul_fp16, matmul_fp32]}
    set: {subgroup_size: 32}
    evidence: {inherited: "llama.cpp PR 11826: faster than the driver's 64 on RDNA2"}

  - id: rdna-park-wide-queries
    when: {vendor: amd, kernel: attention_coopmat1, head_size: 129..}
    set: {held_size: 32, block_keys: 16}
    evidence: {measured: "RADV 25.0 compiling for navi31, head size 256: no register spills, against 208"}

  - id: rdna-wave64-for-wide-quantised-heads
    when: {vendor: amd, kernel: attention_coopmat1, head_size: 129.., type: [q8_0, q4_0]}
    set: {subgroup_size: 64, block_rows: 32, block_keys: 32}
    evidence: {measured: "RADV 25.0 compiling for navi31, head size 256, q8_0: no register spills, against 18 in wave32"}

  # RDNA3.5. These were measured on llama.cpp's kernels, and pairs later halved the speed of a dense model there,
  # so each is timed against the plan without it at the first start.
  - id: rdna3.5-wide-matvec
    when: {class: rdna3.5, op: mul_mat, quantized: true, n: 9..16}
    use: [matvec_int_dot, matvec_float]
    confirm: true
    evidence: {inherited: "halo-box/strix-llama.cpp PR 1, Strix Halo, Mesa 26.1"}

  - id: rdna3.5-chunks-4-2-1
    when: {class: rdna3.5, kernel: [matvec_int_dot, matvec_float], type: [q8_0, q6_k], n: 2..16}
    chunks: [4, 2, 1]
    confirm: true
    evidence: {inherited: "halo-box/strix-llama.cpp PR 1: q8_0 10240x2560 took 122, 127, 734, 129, 1177, 360 us at 1 to 6 columns"}

  - id: rdna3.5-chunks-pairs
    when: {class: rdna3.5, kernel: [matvec_int_dot, matvec_float], quantized: true, n: 2..16}
    unless: {type: [q8_0, q6_k]}
    chunks: [2, 1]
    confirm: true
    evidence: {inherited: "halo-box/strix-llama.cpp PR 1: q4_k 12288x2560 took 85, 92, 202, 180, 280, 290 us at 1 to 6 columns"}

  - id: rdna3.5-q8_0-pair-off-int-dot
    when: {class: rdna3.5, op: mul_mat, type: q8_0, columns: 2}
    forbid: matvec_int_dot
    confirm: true
    evidence: {inherited: "halo-box/strix-llama.cpp PR 1: int-dot was 19 times slower at two columns"}
