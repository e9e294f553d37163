"""Qwen 2 and 3: Llama with QKV biases or a norm over each head, whose files keep RoPE's two halves apart."""

from pumice.models.architectures import llama
from pumice.models.model import Model
from pumice.models.reader import Reader


def build(reader: Reader) -> Model:
    return llama.build(reader, split_halves=True)
