version: 1
rules:
  - id: nvidia-large-workgroup
    when: {vendor: nvidia, kernel: matvec_*, k: 1024.., m: ..8192}
    unless: [{class: pre-turing}, {type: q6_k, m: 4096..}]
    scale: {workgroup: 4}
    evidence: {inherited: "llama.cpp PR 15355: few rows leave cores idle; RTX 5090, q8_0, m = 512, from 6.2 to 4.1 us"}

  - id: nvidia-short-k-off-int-dot
    when: {vendor: nvidia, op: mul_mat, n: 1, k: ..4096}
    unless: {type: [q2_k, q3_k, iq1_s, iq1_m]}
    forbid: matvec_int_dot
    evidence: {inherited: "llama.cpp: a short row does not repay quantising its input"}

  - id: nvidia-q8_0-off-int-dot
    when: {vendor: nvidia, op: mul_mat, n: 1, type: [q8_0, mxfp4]}
    unless: {class: pre-turing}
    forbid: matvec_int_dot
    evidence: {inherited: "llama.cpp keeps one column of these on int-dot only before Turing"}

  - id: turing-attention-off-coopmat1
    when: {class: turing, op: flash_attn}
    forbid: coopmat1
    evidence: {inherited: "llama.cpp PR 19290: a compiler fault"}
