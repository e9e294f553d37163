"""Experts that a Hugging Face folder keeps as one tensor, under names and in the order that GGUF's name map knows."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pumice.models.checkpoint import StoredTensor
from pumice.models.files import split_into_runs

_RENAMES = {
    r"(\.experts\.(gate_up|down)_proj|\.sinks)$": r"\1.weight",
    r"(\.experts\.(gate_up|down)_proj)_bias$": r"\1.bias",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}


def with_usual_experts(tensor: StoredTensor, transposed: bool) -> Iterator[StoredTensor]:
    """If `transposed`, an expert's matrix is stored by column, and its gate and up rows alternate."""
    for pattern, name in _RENAMES.items():
        tensor = replace(tensor, name=re.sub(pattern, name, tensor.name))
    if not transposed or ".experts." not in tensor.name:
        yield tensor
    elif "gate_up" in tensor.name:
        for first, part in enumerate(("gate", "up")):
            yield replace(_by_row(tensor, first, 2), name=tensor.name.replace("gate_up", part))
    else:
        yield _by_row(tensor, 0, 1)


def _by_row(tensor: StoredTensor, first: int, step: int) -> StoredTensor:
    experts, *depth, rows = tensor.shape
    size = tensor.size // experts

    @lru_cache(maxsize=2)  # reads are far smaller than an expert
    def expert_bytes(expert: int) -> bytes:
        stored = np.empty(tensor.shape[1:], f"u{tensor.size // math.prod(tensor.shape)}")
        tensor.read_into(stored.data.cast("B"), expert * size)
        return stored.T[first::step].tobytes()

    def read_into(view: memoryview, offset: int) -> None:
        for expert, within, part in split_into_runs(view, offset, size // step):
            part[:] = expert_bytes(expert)[within : within + len(part)]

    return StoredTensor(tensor.name, (experts, rows // step, *depth), tensor.type, read_into)
