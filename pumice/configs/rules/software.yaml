# Vulkan on the CPU.
version: 1
rules:
  - id: software-no-coopmat
    when: {class: software}
    forbid: [coopmat1, fp16]
    evidence: {reasoned: "a CPU emulates cooperative matrices and fp16 arithmetic"}

  - id: software-direct-matmul
    when: {class: software, op: mul_mat}
    use: matmul_direct
    evidence: {measured: "lavapipe 26.2, AVX2, SmolLM2-135M Q8_0: 64 ms of CPU a token, against 120 with matvec_float"}

  # Every other width shares one pipeline, since each takes a third of a second to compile.
  - id: software-one-column
    when: {class: software, kernel: matmul_direct, n: 1}
    set: {tile_columns: 1}
    evidence: {measured: "lavapipe 26.2, AVX2, SmolLM2-135M Q8_0: 64 ms of CPU a step, against 96 with eight columns"}

  - id: software-few-loads-ahead
    when: {class: software, kernel: attention_scalar}
    set: {ahead: 2}
    evidence: {reasoned: "a CPU has no latency to hide, and unrolled code is slow to compile"}

  - id: lavapipe-matrices-only-at-8-lanes
    when: {driver: lavapipe, subgroup_size: 9..}
    withdraw: [matrix_shapes, fragment_order]
    evidence: {measured: "lavapipe 26.2 with LP_NATIVE_VECTOR_WIDTH=512 lists 8x8x8, and crashes on it"}
