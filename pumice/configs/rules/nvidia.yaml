version: 1
rules:
  - id: nvidia-fragments
    when: {vendor: nvidia, op: mul_mat, n: 33..}
    use: matmul_fragments
    evidence: {measured: "H100, driver 580, q4_k 28672x2048x4096: 420 TFLOP/s, more than any coopmat2 tiling"}

  - id: nvidia-fragments-many-rows
    when: {vendor: nvidia, op: mul_mat, n: 9..32, m: 8193..}
    use: matmul_fragments
    set: {workgroup: 128, tile_rows: 64, subgroup_rows: 16, ahead: 4, groups_per_core: 2}
    evidence: {measured: "H100, driver 580, q4_k 28672x32x4096: 42 us against 47 on matvec_fragments"}

  - id: nvidia-fragments-attention
    when: {vendor: nvidia, op: flash_attn, n: 2..}
    use: attention_fragments_tiled
    evidence: {measured: "H100, driver 580, 1,024 tokens at depth 15,360: 1.16 ms a layer against 1.46 on coopmat2"}

  - id: nvidia-fewer-teams-for-a-batch
    when: {vendor: nvidia, kernel: matvec_fragments, n: 5..}
    unless: {m: 8193..}
    set: {workgroup: 64}
    evidence: {measured: "H100, driver 580, q4_k 6144x8x4096, once scaled by four: 8.7 us against 10.0"}

  - id: nvidia-two-tiles-for-a-batch
    when: {vendor: nvidia, kernel: matvec_fragments, n: 17.., m: 3072..4096}
    set: {tile_rows: 32}
    evidence: {measured: "H100, driver 580: a workgroup reads all inputs, so it needs more rows to repay that"}

  - id: nvidia-fewest-teams-for-many-tiles
    when: {vendor: nvidia, kernel: matvec_fragments, n: 17.., m: 4097..8192, k: 1024..}
    set: {workgroup: 32}
    evidence: {measured: "H100, driver 580, q4_k 6144x32x4096, once scaled by four: 15.3 us against 19.2"}

  - id: nvidia-short-stages-at-32
    when: {vendor: nvidia, kernel: matmul_fragments, n: 17..32}
    set: {ahead: 2}
    evidence: {measured: "H100, driver 580: with 32 KB of shared memory only one workgroup fits a core; 56 us against 42"}

  - id: nvidia-large-workgroup
    when: {vendor: nvidia, kernel: matvec_*, k: 1024.., m: ..8192}
    unless: [{class: pre-turing}, {type: q6_k, m: 4096..}]
    scale: {workgroup: 4}
    evidence: {inherited: "llama.cpp PR 15355: few rows leave cores idle; RTX 5090, q8_0, m = 512, from 6.2 to 4.1 us"}

  - id: turing-attention-off-coopmat1
    when: {class: turing, op: flash_attn}
    forbid: coopmat1
    evidence: {inherited: "llama.cpp PR 19290: a compiler fault"}
