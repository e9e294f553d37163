# What `pumice tune` tries. Each kernel starts from what the rules give it. Then the steps are taken in order:
# every combination within a step is timed, and the best one carries over to the next. What cannot run is passed over.
version: 1

# A rule is written for each of these ranges of widths, and timed at both of its ends.
widths: [1, 2, 3..4, 5..8, 9..16, 17..32, 33..64, 65..128, 129..256, 257..512]

kernels:
  matvec_float:
    when: {n: ..16}
    steps: &matvec
      - {workgroup: [32, 64, 128, 256, 512], tile_rows: [16, 32, 64]}
      - {ahead: [1, 2, 4], reduction: [subgroup, shared]}
      - {chunks: [[], [4, 2, 1], [2, 1]]}
  matvec_int_dot:
    when: {n: ..16}
    steps: *matvec
  matvec_fragments:
    when: {n: ..64}
    steps:
      - {workgroup: [64, 128, 256, 512], tile_rows: [16, 32, 64]}
      - {ahead: [1, 2, 4, 8]}
      - {tile_columns: [8, 16, 32]}
  matmul_fragments:
    when: {n: 9..}
    steps:
      - {workgroup: [128, 256], tile_rows: [64, 128, 256], subgroup_rows: [16, 32], groups_per_core: [1, 2]}
      - {tile_columns: [64, 128], ahead: [1, 2, 4]}
      - &split {groups_per_core: [0, 1, 2, 3, 4, 6]}
  matmul_direct:
    steps:
      - {workgroup: [16, 32], tile_columns: [1, 2, 4, 8]}
  matmul_*:
    when: {n: 5..}
    steps:
      - {workgroup: [128, 256], tile_rows: [64, 128, 256], tile_columns: [32, 64, 128]}
      - {thread_rows: [4, 8], unrolled: [1, 4], subgroup_rows: [32, 64], buffers: [1, 2]}
      - {subgroup_size: [16, 32, 64]}
      - *split
  attention_*:
    steps:
      - {workgroup: [64, 128, 256], block_keys: [32, 64, 128]}
      - {workgroup: [128, 256], block_rows: [8, 16, 32, 64, 128]}
      - {split_keys: [64, 128, 256, 512], groups_per_core: [1, 2, 4]}
