version: 1
rules:
  - id: nvidia-large-workgroup
    when: {vendor: nvidia, kernel: [matvec_float, matvec_int_dot], k: 1024.., m: ..8192}
    unless: [{class: pre-turing}, {type: q6_k, m: 4096..}]
    scale: {workgroup: 4}
    evidence: {inherited: "llama.cpp PR 15355: few rows leave cores idle; RTX 5090, q8_0, m = 512, from 6.2 to 4.1 us"}

  - id: turing-attention-off-coopmat1
    when: {class: turing, op: flash_attn}
    forbid: coopmat1
    evidence: {inherited: "llama.cpp PR 19290: a compiler fault"}
