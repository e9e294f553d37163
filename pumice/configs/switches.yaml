# The GGML_VK_* environment variables, without that prefix. Empty, 0, false and off mean off.
version: 1

switches:
  MMV_NO_SPLIT: No chunked mat-vec on RDNA3.5
  DISABLE_COOPMAT: No KHR cooperative matrices
  DISABLE_COOPMAT2: No NV cooperative matrices 2
  DISABLE_INTEGER_DOT_PRODUCT: No int-dot kernels
  DISABLE_F16: No fp16 arithmetic, and so no cooperative matrices
  DISABLE_MMVQ: No int-dot mat-vec
  FORCE_MMVQ: Int-dot mat-vec wherever it runs
  DISABLE_FUSION: Epilogues and norms run as dispatches of their own
  # These choose no kernel: heuristics/switches.py reads their values.
  VISIBLE_DEVICES: Positions in Vulkan's device list
  PERF_LOGGER: Print the time of every op
  PERF_LOGGER_FREQUENCY: Print it every Nth step
  PIPELINE_STATS: Print the driver's statistics for pipelines whose name holds this text
  MAX_NODES_PER_SUBMIT: The most ops in one submit
  PREFER_HOST_MEMORY: Allocate in host memory first
  DISABLE_HOST_VISIBLE_VIDMEM: Always so, since pumice never maps the memory that holds weights
  ALLOW_SYSMEM_FALLBACK: Use host memory once device memory is full
  MEMORY_LOGGER: Log every allocation
  FORCE_MAX_ALLOCATION_SIZE: The largest allocation, in bytes
  FORCE_MAX_BUFFER_SIZE: The largest buffer, in bytes
  SUBALLOCATION_BLOCK_SIZE: The size of the blocks that buffers are cut from, in bytes

rules:
  - id: switch-mmv-no-split
    when: {switch: MMV_NO_SPLIT}
    skip: [rdna3.5-chunks-4-2-1, rdna3.5-chunks-pairs, rdna3.5-wide-matvec, rdna3.5-q8_0-pair-off-int-dot]
    evidence: {inherited: "halo-box/strix-llama.cpp PR 1"}

  - id: switch-force-mmvq
    when: {switch: FORCE_MMVQ, op: mul_mat, quantized: true, n: ..8}
    use: matvec_int_dot
    evidence: {inherited: llama.cpp's switch}

  - id: switch-disable-mmvq  # after FORCE_MMVQ, so that it wins
    when: {switch: DISABLE_MMVQ}
    forbid: matvec_int_dot
    evidence: {inherited: llama.cpp's switch}

  - id: switch-disable-coopmat
    when: {switch: DISABLE_COOPMAT}
    withdraw: [matrix_shapes, fragment_order]
    forbid: coopmat1
    evidence: {inherited: "llama.cpp's switch; coopmat2 has its own"}

  - id: switch-disable-coopmat2
    when: {switch: DISABLE_COOPMAT2}
    withdraw: coopmat2
    forbid: coopmat2
    evidence: {inherited: llama.cpp's switch}

  - id: switch-disable-integer-dot-product
    when: {switch: DISABLE_INTEGER_DOT_PRODUCT}
    withdraw: [int_dot, int_dot_mixed, int_dot_supported]
    forbid: int_dot
    evidence: {inherited: llama.cpp's switch}

  - id: switch-disable-f16
    when: {switch: DISABLE_F16}
    withdraw: [fp16, matrix_shapes, fragment_order, coopmat2]
    forbid: [fp16, coopmat1, coopmat2]
    evidence: {inherited: llama.cpp's switch}

  - id: switch-disable-fusion
    when: {switch: DISABLE_FUSION}
    fuse: false
    defer_norm: false
    evidence: {inherited: llama.cpp's switch}
