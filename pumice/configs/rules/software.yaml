# Vulkan on the CPU.
version: 1
rules:
  - id: software-no-coopmat
    when: {class: software}
    forbid: [coopmat1, fp16]
    evidence: {reasoned: "a CPU emulates cooperative matrices and fp16 arithmetic"}

  - id: software-matvec
    when: {class: software, op: mul_mat}
    use: matvec_float
    evidence: {reasoned: "a CPU has no shared memory that is faster than any other"}
