# Vulkan on the CPU.
version: 1
rules:
  - id: software-no-coopmat
    when: {class: software}
    forbid: [coopmat1, fp16]
    evidence: {reasoned: "a CPU emulates cooperative matrices and fp16 arithmetic"}
