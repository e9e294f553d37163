"""A model's files as the rest of pumice sees them: GGUF's names and conventions, whatever was on disk."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # NumPy's order: the last axis is a row
    type: GGMLQuantizationType
    # Fills the view with the tensor's GGUF bytes from an offset on. Safe to call from several threads.
    read_into: Callable[[memoryview, int], None]

    @property
    def row_bytes(self) -> int:
        per_block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // per_block * block_bytes

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Checkpoint:
    name: str  # what the server calls the model
    metadata: Mapping[str, Any]  # by GGUF key
    tensors: Mapping[str, StoredTensor]  # by GGUF name
