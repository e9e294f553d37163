# --deterministic: a token's sums run in one order, whatever else is in the batch.
# In this mode every other rule that looks at `n` or `columns`, or that cuts chunks, is left out.
version: 1
rules:
  - id: deterministic-matmul
    when: {deterministic: true, op: mul_mat}
    use: [matvec_fragments, matvec_float]
    defer_norm: false
    evidence: {reasoned: "a mat-vec cuts K by its workgroup alone, so it can take every width and decoding keeps its speed"}

  - id: deterministic-int-dot
    when: {deterministic: true, op: mul_mat, int_dot: true, fragment_order: false}
    use: matvec_int_dot
    evidence: {reasoned: "the same holds for int-dot, whose activations are quantised column by column"}

  - id: deterministic-workgroup
    when: {deterministic: true, kernel: matvec_*}
    set: {workgroup: 128, tile_rows: 16, tile_columns: 8}
    evidence: {reasoned: "fits any device at every width, so that no width falls to other constants"}

  - id: deterministic-fragments-tile
    when: {deterministic: true, kernel: matvec_fragments}
    set: {workgroup: 256, tile_rows: 32, tile_columns: 32}
    evidence: {reasoned: "the widest tile that fits 48 KB, so that a prompt reads the weights least often"}

  - id: deterministic-no-splits
    when: {deterministic: true}
    set: {split_k: 1, groups_per_core: 0}
    evidence: {reasoned: "where K or the keys are cut depends on the rest of the batch"}

  - id: deterministic-scalar-attention
    when: {deterministic: true, kernel: attention_scalar}
    set: {block_rows: 4}
    evidence: {reasoned: "the rows of a block decide how its threads share the keys, and a lone token may have only four"}

  - id: deterministic-no-tiled-scalar-attention
    when: {deterministic: true, op: flash_attn}
    forbid: attention_scalar_tiled
    evidence: {reasoned: "decoding would use it too, and leave most of its rows idle"}
