# Apple and Qualcomm. None of these rules has run on their GPUs with pumice's kernels.
version: 1
rules:
  - id: apple-qualcomm-small-matmul-tile
    when: {vendor: [apple, qualcomm], kernel: [matmul_int_dot, matmul_fp16, matmul_fp32]}
    set: {tile_rows: 64, tile_columns: 64}
    evidence: {inherited: "llama.cpp uses no tile past 64 by 64 on these GPUs"}

  - id: honeykrisp-small-matmul-tile
    when: {driver: honeykrisp, kernel: [matmul_int_dot, matmul_fp16, matmul_fp32]}
    set: {tile_rows: 64, tile_columns: 64}
    evidence: {inherited: "llama.cpp treats this driver for Apple GPUs as Apple's, though its vendor id differs"}
