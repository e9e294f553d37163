# --deterministic: a token's sums run in one order, whatever else is in the batch.
# In this mode every other rule that looks at `n` or `columns`, or that cuts chunks, is left out.
version: 1
rules:
  - id: deterministic-matmul
    when: {deterministic: true, op: mul_mat}
    set: {split_k: 1}
    defer_norm: false
    evidence: {reasoned: "a split of K, like a deferred norm, regroups a sum by the width of the batch"}
