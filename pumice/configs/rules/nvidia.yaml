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

  - id: nvidia-fragments-head
    when: {vendor: nvidia, kernel: matmul_fragments, n: 9..32, m: 65536.., epilogue: store}
    unless: {experts: 1..}
    set: {workgroup: 128, tile_rows: 128, subgroup_rows: 32, ahead: 2, groups_per_core: 2}
    evidence: {measured: "H100, driver 580, q6_k 128256x32x4096: 195 us against 246"}

  - id: nvidia-fragments-two-groups-at-40
    when: {vendor: nvidia, kernel: matmul_fragments, n: 33..40}
    unless: {experts: 1..}
    set: {workgroup: 128, tile_rows: 128, groups_per_core: 2}
    evidence: {measured: "H100, driver 580, Llama 8B: 6% faster. Past 40 columns two such workgroups do not fit a core"}

  - id: nvidia-fragments-attention
    when: {vendor: nvidia, op: flash_attn, n: 2..}
    use: attention_fragments_tiled
    evidence: {measured: "H100, driver 580, 1,024 tokens at depth 15,360: 0.95 ms a layer against 1.46 on coopmat2"}

  - id: nvidia-short-stages-at-32
    when: {vendor: nvidia, kernel: matmul_fragments, n: 17..32}
    set: {ahead: 2}
    evidence: {measured: "H100, driver 580: with 32 KB of shared memory only one workgroup fits a core; 56 us against 42"}

  - id: nvidia-fragments-f32
    when: {vendor: nvidia, kernel: matmul_fragments, type: f32, n: 33..}
    set: {tile_columns: 88, ahead: 1}
    evidence: {measured: "H100, driver 580, 16384x512x3072: 200 us against 288, where registers spill"}

  - id: nvidia-large-workgroup
    when: {vendor: nvidia, kernel: matvec_*, k: 1024.., m: ..8192}
    unless: [{class: pre-turing}, {type: q6_k, m: 4096..}]
    scale: {workgroup: 4}
    evidence: {inherited: "llama.cpp PR 15355: few rows leave cores idle; RTX 5090, q8_0, m = 512, from 6.2 to 4.1 us"}

  - id: nvidia-batch-workgroup
    when: {vendor: nvidia, kernel: matvec_fragments, n: 5.., m: ..8192, k: 1024..}
    unless: {n: ..8, cores: ..99}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, q4_k 6144x8x4096: 8.7 us against 10.0 with 512 threads"}

  - id: nvidia-wide-batch-many-tiles
    when: {vendor: nvidia, kernel: matvec_fragments, n: 9.., m: 4097..8192}
    set: {workgroup: 128}
    evidence: {measured: "H100, driver 580, q4_k 6144x32x4096: 15.3 us against 19.2"}

  - id: nvidia-wide-batch-two-tiles
    when: {vendor: nvidia, kernel: matvec_fragments, n: 9.., m: 3072..4096}
    unless: {type: q4_k, n: ..16}
    set: {tile_rows: 32}
    evidence: {measured: "H100, driver 580: every workgroup reads all the inputs, so it needs more rows to repay that"}

  # A large GPU needs more loads in flight than the rules above give it, and all of its workgroups running at once.
  - id: nvidia-many-cores-one-wave
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: [residual, rope], n: ..4, m: 4097..8192}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, q4_k 5376x1x21504: 33.4 us against 39.7"}

  - id: nvidia-many-cores-one-wave-of-long-rows
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: rope, n: 1, m: 6400..8192, k: 4097..}
    set: {workgroup: 128}
    evidence: {measured: "H100, driver 580, q4_k 7168x1x5120: 13.5 us against 14.9"}

  - id: nvidia-many-cores-long-rows
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: residual, n: 1, m: 2049..3072, k: 8192..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, q6_k 3072x1x8192: 12.7 us against 14.8"}

  - id: nvidia-many-cores-few-long-rows
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: residual, n: ..4, m: ..2048, k: 4096.., quantized: true}
    set: {workgroup: 1024}
    evidence: {measured: "H100, driver 580, q4_k 2048x1x5120: 7.3 us against 8.3"}

  - id: nvidia-many-cores-thin-last-wave
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: gated, n: 1, m: [17000..24576, 34000..43008]}
    unless: {experts: 1..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, q4_0 22016x1x4096: 22.4 us against 24.8"}

  - id: nvidia-many-cores-many-tiles
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: rope, n: ..4, m: 4097..8192, k: ..4096}
    set: {workgroup: 256, ahead: 4}
    evidence: {measured: "H100, driver 580, q4_k 6144x1x4096: 9.1 us against 10.2"}

  - id: nvidia-many-cores-mixed-tiles
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, mixed: true, n: 1, m: 4097..8192, k: 4096}
    set: {ahead: 2}
    evidence: {measured: "H100, driver 580, q4_k and q6_k 6144x1x4096: 10.7 us against 11.6"}

  - id: nvidia-many-cores-q6k
    when: {vendor: nvidia, cores: 100.., kernel: matvec_*, epilogue: [residual, rope], n: ..8, type: q6_k, m: 4096..8192}
    unless: [{kernel: matvec_fragments, epilogue: rope}, {kernel: matvec_fragments, m: 4097..}]
    set: {workgroup: 512}
    evidence: {measured: "H100, driver 580, q6_k 4096x1x14336, int-dot: 20.9 us against 27.8"}

  - id: nvidia-many-cores-q6k-two-tiles
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: residual, n: ..8, type: q6_k, m: 4096}
    set: {tile_rows: 32}
    evidence: {measured: "H100, driver 580, q6_k 4096x1x14336: 21.4 us against 22.8"}

  - id: nvidia-many-cores-q6k-fourteen-teams
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: residual, n: 1, type: q6_k, m: 4096, k: 14336}
    set: {workgroup: 448, tile_rows: 16}
    evidence: {measured: "H100, driver 580: 20.7 us against 21.5, as two such workgroups fit a core's registers"}

  - id: nvidia-many-cores-q4-0-gated
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: gated, n: 1, type: q4_0, m: 17000..24576}
    unless: {experts: 1..}
    set: {ahead: 4}
    evidence: {measured: "H100, driver 580, 22016x1x4096: 21.6 us against 22.1"}

  - id: nvidia-many-cores-floats
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, epilogue: [rope, gated], n: 1, type: [f16, bf16]}
    unless: {experts: 1..}
    set: {workgroup: 384, ahead: 1}
    evidence: {measured: "H100, driver 580, f16 5120x1x3072: 14.1 us against 14.9; 16384x1x3072: 36.2 against 37.4"}

  - id: nvidia-many-cores-f32
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, n: 1, type: f32, m: 4097..}
    unless: {experts: 1..}
    set: {workgroup: 512, ahead: 1}
    evidence: {measured: "H100, driver 580, 5120x1x3072: 24.1 us against 24.6"}

  - id: nvidia-many-cores-f32-gated
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, n: 1, type: f32, epilogue: gated}
    unless: {experts: 1..}
    set: {workgroup: 768, ahead: 2}
    evidence: {measured: "H100, driver 580, 16384x1x3072: 68.2 us against 68.9"}

  - id: nvidia-many-cores-f32-few-rows
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, n: 1, type: f32, m: 2049..4096}
    unless: {experts: 1..}
    set: {workgroup: 256, ahead: 1}
    evidence: {measured: "H100, driver 580, 3072x1x8192: 36.8 us against 37.9"}

  - id: nvidia-scalar-attention
    when: {vendor: nvidia, kernel: attention_scalar, n: 1, head_size: ..128, group: ..4}
    set: {workgroup: 256, groups_per_core: 1}
    evidence: {measured: "H100, driver 580, 8 sequences of 160 tokens: 10.9 us against 13.5"}

  - id: nvidia-many-cores-head
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, n: ..8, m: 32000.., k: 4096, epilogue: store}
    set: {workgroup: 512}
    evidence: {measured: "H100, driver 580, q6_k 128256x1x4096: 145 us against 149"}

  # Experts, timed on Qwen3-30B-A3B: gate and up, then down in q4_k and in q6_k.
  - id: nvidia-experts-lone-picks
    when: {vendor: nvidia, kernel: matvec_fragments, experts: 33.., n: 1, epilogue: gated, k: 1024..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, one token: 9.5 us against 9.8; four: 24.9 against 25.2. Mixtral's lose 7%"}

  - id: nvidia-experts-merged-long-rows
    when: {vendor: nvidia, kernel: matvec_fragments, merged: 2.., k: 2048..}
    set: {workgroup: 512}
    evidence: {measured: "H100, driver 580, Mixtral's down in q2_k: 24.2 us against 26.4; gpt-oss's: 18.9 against 20.2"}

  - id: nvidia-experts-merged-one-token
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, merged: 4..8, tokens: 1, k: 512..1536}
    set: {workgroup: 1024, ahead: 3}
    evidence: {measured: "H100, driver 580, down: 7.6, 8.7 us against 8.5, 10.0; GLM-4.7-Flash's: 8.6 against 12.5"}

  - id: nvidia-experts-twelve-teams
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, experts: 1.., n: 1, type: mxfp4, k: 2880}
    unless: {tokens: 2..}
    set: {workgroup: 384}
    evidence: {measured: "H100, driver 580, gpt-oss's gate and up: 18.6 us against 22.7"}

  - id: nvidia-experts-merged-twelve-teams
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, merged: 4, tokens: 1, type: mxfp4, k: 2880}
    set: {ahead: 3}
    evidence: {measured: "H100, driver 580, gpt-oss's down: 12.3 us against 13.4"}

  - id: nvidia-experts-merged-in-one-wave
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, merged: 4..8, tokens: 4..8}
    set: {tile_rows: 32}
    evidence: {measured: "H100, driver 580, down: 14.9, 19.7 us against 17.0, 21.7; GLM-4.7-Flash's: 23.1 against 27.1"}

  - id: nvidia-short-rows
    when: {vendor: nvidia, cores: 100.., kernel: matvec_fragments, n: 2..4, m: 4097..8192, k: 1024..2048}
    unless: [{experts: 1..}, {epilogue: gated}, {epilogue: rope, mixed: false}]
    set: {workgroup: 256, ahead: 2}
    evidence: {measured: "H100, driver 580, q4_k and q6_k 5120x2048: 10.4 us at four columns without, 7.6 at five with"}

  - id: nvidia-experts-two-tiles
    when: {vendor: nvidia, kernel: matvec_fragments, experts: 1.., n: 2..}
    set: {workgroup: 128, tile_rows: 32}
    evidence: {measured: "H100, driver 580, 16 tokens: 59, 33, 44 us against 58, 37, 44"}

  - id: nvidia-head-matrices
    when: {vendor: nvidia, kernel: matvec_fragments, experts: 1.., epilogue: store, n: ..8, m: ..16384, k: 512}
    set: {workgroup: 256, tile_rows: 16}
    evidence: {measured: "H100, driver 580, latent attention's values, 8 tokens: 4.8 us against 6.1"}

  - id: nvidia-experts-narrow-buckets
    when: {vendor: nvidia, kernel: matmul_fragments, experts: 1.., n: ..16}
    set: {workgroup: 128, tile_rows: 128, subgroup_rows: 32, ahead: 2}
    evidence: {measured: "H100, driver 580, 128 tokens: 98, 56, 73 us against 107, 85, 95"}

  - id: nvidia-experts-middling-buckets
    when: {vendor: nvidia, kernel: matmul_fragments, experts: 1.., n: 17..32}
    set: {workgroup: 256, tile_rows: 256, subgroup_rows: 32, ahead: 2}
    evidence: {measured: "H100, driver 580, 256 tokens: 109, 70, 92 us against 132, 82, 94"}

  - id: nvidia-experts-wide-buckets
    when: {vendor: nvidia, kernel: matmul_fragments, experts: 1.., n: 33..}
    set: {workgroup: 256, tile_rows: 256, subgroup_rows: 32, ahead: 1}
    evidence: {measured: "H100, driver 580, 512 tokens: 147, 95, 112 us against 164, 111, 121"}

  - id: nvidia-router
    when: {vendor: nvidia, kernel: matmul_fragments, type: f32, m: ..512, k: 2048..}
    unless: {experts: 1..}
    set: {workgroup: 256, tile_rows: 128, subgroup_rows: 16, ahead: 1, tile_columns: 32, split_k: 8}
    evidence: {measured: "H100, driver 580, f32 128x512x2048: 7.5 us against 12.6"}

  - id: turing-attention-off-coopmat1
    when: {class: turing, op: flash_attn}
    forbid: coopmat1
    evidence: {inherited: "llama.cpp PR 19290: a compiler fault"}
