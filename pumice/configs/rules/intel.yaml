# None of these rules has run on an Intel GPU with pumice's kernels.
version: 1
rules:
  - id: intel-coopmat-only-on-xe2
    when: {vendor: intel}
    unless: [{class: xe2}, {class: xe1, device_type: integrated, driver: intel-windows}]
    forbid: coopmat1
    evidence: {inherited: "llama.cpp: slower than int-dot on the Arc A770"}

  - id: intel-large-workgroup
    when: {vendor: intel, kernel: [matvec_float, matvec_int_dot], k: 1024.., m: ..8192}
    unless: {type: q6_k, m: 4096..}
    scale: {workgroup: 4}
    evidence: {inherited: "llama.cpp PR 15355: few rows leave cores idle; Arc A770, Q4_K, from 21.4 to 29.2 t/s"}

  - id: intel-windows-one-column-off-int-dot
    when: {driver: intel-windows, op: mul_mat, n: 1}
    unless: {class: xe2, type: [q2_k, q3_k, q6_k]}
    forbid: matvec_int_dot
    evidence: {inherited: "llama.cpp PR 17628: slower than float arithmetic on this driver"}

  - id: intel-small-matmul-tile
    when: {vendor: intel, kernel: [matmul_int_dot, matmul_fp16, matmul_fp32]}
    set: {tile_rows: 64, tile_columns: 64}
    evidence: {inherited: "llama.cpp PR 18178 keeps its large tile for matrix cores on Intel"}

  - id: xe2-matrices-at-16-lanes
    when: {class: xe2, kernel: [matmul_coopmat1, attention_coopmat1]}
    set: {subgroup_size: 16}
    evidence: {reasoned: "a matrix has 16 columns, and a lane has twice the registers that it has at 32 lanes"}

  - id: intel-coopmat-tile
    when: {vendor: intel, kernel: matmul_coopmat1}
    set: {tile_columns: 64, subgroup_rows: 32}
    evidence: {inherited: "llama.cpp PR 18178 leaves each lane 32 sums; PR 21431 found spills with more"}
