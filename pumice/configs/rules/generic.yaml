# What any device gets, from its capabilities alone. Later rules are stronger.
version: 1
rules:
  - id: any-kernel
    use: "*"
    evidence: {reasoned: "an op with one kernel needs no rule, and any kernel that runs is better than none"}

  - id: matmul-family
    when: {op: mul_mat}
    use: [matmul_coopmat2, matmul_fragments, matmul_coopmat1, matmul_int_dot, matmul_fp16, matmul_fp32]
    evidence: {inherited: "llama.cpp PR 12135, RTX 3090, q4_0 pp512: coopmat2 4259, coopmat1 3154, int-dot 2896, fp16 1020 t/s"}

  - id: matvec
    when: {op: mul_mat, n: ..8}
    use: [matvec_int_dot, matvec_float]
    evidence: {inherited: "llama.cpp keeps up to 8 columns on mat-vec, with int-dot where it is accelerated"}

  - id: matvec-fragments
    when: {op: mul_mat, n: ..32}
    use: matvec_fragments
    evidence: {reasoned: "matrix cores take a batch at the price of one column, and the weights never touch shared memory"}

  - id: int-dot-only-if-accelerated
    when: {int_dot: false}
    forbid: int_dot
    evidence: {inherited: "llama.cpp asks for integerDotProduct4x8BitPackedSignedAccelerated"}

  - id: reduce-in-shared-memory
    when: {kernel: matvec_*}
    set: {reduction: shared}
    evidence: {reasoned: "needs nothing of the device, so it is what a failed subgroup reduction falls to"}

  - id: reduce-in-subgroups
    when: {kernel: matvec_*, subgroup_arithmetic: true}
    set: {reduction: subgroup}
    evidence: {inherited: llama.cpp PR 15355}

  - id: matvec-registers-for-columns
    when: {kernel: [matvec_int_dot, matvec_float], columns: 3..}
    set: {ahead: 1}
    evidence: {measured: "H100, driver 580, q4_k 28672x8x4096: 54 us against 73 with two steps in flight"}

  - id: matvec-two-tiles-for-columns
    when: {kernel: [matvec_int_dot, matvec_float], columns: 5..}
    set: {tile_rows: 32}
    evidence: {measured: "H100, driver 580, q4_k 4096x8x14336: 64 us against 92, as each input serves twice the rows"}

  - id: merged-experts-long-rows
    when: {kernel: matvec_*, merged: 2.., k: 2048..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, Mixtral's down in q2_k: 26.4 us against 39.7, as the picks share the workgroup"}

  - id: merged-experts-few-tokens
    when: {kernel: matvec_*, merged: 2.., tokens: ..3, k: 1024..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, GLM-4.7-Flash's down for two tokens: 14% faster"}

  - id: route-thread-per-expert
    when: {op: route, k: 129..}
    set: {workgroup: 256}
    evidence: {measured: "H100, driver 580, 256 experts: a layer of Qwen3.5-35B takes 7 us less"}

  - id: defer-norm
    when: {op: mul_mat, n: ..16}
    defer_norm: true
    evidence: {reasoned: "at decode widths a norm's own dispatch costs more than its arithmetic"}

  - id: attention-family
    when: {op: flash_attn}
    use: [attention_coopmat2, attention_fragments_tiled, attention_coopmat1, attention_scalar_tiled, attention_scalar]
    evidence: {inherited: "llama.cpp takes coopmat2, else coopmat1, else scalar"}

  - id: attention-decode
    when: {op: flash_attn, n: 1}
    use: [attention_fragments, attention_scalar]
    evidence: {inherited: "llama.cpp finds matrix tiles slower than scalar code for one query token"}

  - id: attention-wide-heads
    when: {op: flash_attn, head_size: 257..}
    use: attention_fragments_wide
    evidence: {reasoned: "the only kernel on matrix cores whose sums fit the registers at these sizes"}

  - id: attention-decode-256
    when: {op: flash_attn, head_size: 256, n: 1}
    use: attention_fragments_wide
    set: {groups_per_core: 2}
    evidence: {measured: "H100, driver 580, 16 heads at depth 15,000: 39 us against 58 on attention_fragments, which spills"}

  - id: attention-wide-heads-decode
    when: {kernel: attention_fragments_wide, n: 1}
    set: {block_rows: 16, block_keys: 32, split_keys: 128}
    evidence: {measured: "H100, driver 580, 8 streams, 20 heads of 576, depth 4,000: 44 us, against 55 with 8 rows and 50 with 32"}

  - id: attention-decode-key-per-thread
    when: {kernel: attention_scalar, n: 1, group: ..4}
    set: {block_keys: 128}
    evidence: {measured: "H100, driver 580, 8 sequences of 160 tokens: 13.5 us against 20.5"}

  - id: copy-strided
    when: {op: copy}
    use: copy_strided
    evidence: {reasoned: takes any strides}

  - id: copy-plain
    when: {op: copy, source_contiguous: true, destination_contiguous: true}
    use: copy_plain
    evidence: {reasoned: needs no index arithmetic}

  - id: copy-tiled
    when: {op: copy, swap: [0-1, 0-2], source_contiguous: false, destination_contiguous: true}
    use: copy_tiled
    evidence: {inherited: "llama.cpp PR 26585, Strix Halo: from 7-20 to 86-580 GB/s"}
