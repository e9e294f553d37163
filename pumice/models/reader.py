"""Hands a checkpoint's settings and tensors to an architecture, and refuses a file that has more than was asked for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.matrices import Rows, WeightLayout
from pumice.dispatcher.ops import Norm
from pumice.errors import PumiceError
from pumice.kernels.reference import dequantise
from pumice.models.checkpoint import Checkpoint, StoredTensor
from pumice.models.files import split_into_runs

# Keys under the architecture's name that do not bear on the result.
DESCRIPTIVE_KEYS = {
    "vocab_size",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",  # llama.cpp writes it down, but takes the factor from rope.scaling.attn_factor
    "tensor_data_layout",
}
LARGEST_COUNT = 1 << 24


class Reader:
    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout) -> None:
        self.layout, self._checkpoint = layout, checkpoint
        self.architecture = str(checkpoint.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._unread_keys = {key.removeprefix(prefix) for key in checkpoint.metadata if key.startswith(prefix)}
        self._unread_tensors = set(checkpoint.tensors)
        self.expect("attention.causal", True)
        if self.setting("block_count", 0) and self.count("block_count") > len(checkpoint.tensors):
            raise self.fault(f"it names {self.count('block_count')} layers, but has {len(checkpoint.tensors)} tensors")

    def fault(self, problem: str) -> PumiceError:
        return PumiceError(f"{self._checkpoint.name}: {problem}")

    def setting(self, key: str, default: Any = None) -> Any:
        """A key under the architecture's name, which must be there unless it has a default."""
        self._unread_keys.discard(key)
        value = self._checkpoint.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise self.fault(f"{self.architecture}.{key} is missing")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """Zero is allowed only as a default."""
        value = self.setting(key, default)
        if not isinstance(value, int) or not (0 < value <= LARGEST_COUNT or value == default):
            raise self.fault(f"{self.architecture}.{key} must be a positive whole number, not {str(value)[:40]}")
        return value

    def layer_count(self, key: str, layer: str, default: int | None = None) -> int:
        """A count that the file may list for each layer, where zeros are allowed too. `layer` is such as "blk.3"."""
        listed = self.setting(key, default)
        if not isinstance(listed, list):
            return self.count(key, default)
        index = int(layer.removeprefix("blk."))
        if len(listed) != self.count("block_count") or not isinstance(listed[index], int) or listed[index] < 0:
            raise self.fault(f"{self.architecture}.{key} must list a whole number for each layer")
        return int(listed[index])

    def number(self, key: str, default: float | None = None) -> float:
        value = self.setting(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
            raise self.fault(f"{self.architecture}.{key} must be a number of at least 0, not {str(value)[:40]}")
        return float(value)

    def expect(self, key: str, supported: Any) -> None:
        if (value := self.setting(key, supported)) != supported:
            raise self.fault(f"{self.architecture}.{key} = {str(value)[:40]} is not supported")

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.tensors[name].shape

    def skip(self, prefix: str) -> None:
        """Marks tensors that the result does not depend on."""
        self._unread_tensors = {name for name in self._unread_tensors if not name.startswith(prefix)}

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        """A size of 0 in `shape` stands for any."""
        if not self.has(name):
            raise self.fault(f"the tensor {name} is missing")
        tensor = self._checkpoint.tensors[name]
        if len(shape) != len(tensor.shape) or any(
            size not in (0, found) or not found for size, found in zip(shape, tensor.shape, strict=True)
        ):
            raise self.fault(f"the tensor {name} has shape {tensor.shape}, but the model's settings call for {shape}")
        self._unread_tensors.discard(name)
        return tensor

    def rows(self, name: str, count: int, depth: int) -> Rows:
        tensor = self.tensor(f"{name}.weight", count, depth)
        return Rows(tensor.type.name.lower(), tensor.shape[0], depth, tensor.read_into, name=tensor.name)

    def stack(self, name: str, matrices: int, count: int, depth: int) -> Rows:
        """The rows of several matrices of one shape, one after another."""
        tensor = self.tensor(f"{name}.weight", matrices, count, depth)
        return Rows(tensor.type.name.lower(), matrices * count, depth, tensor.read_into, name=tensor.name)

    def parts(self, name: str, counts: Sequence[int], depth: int) -> list[Rows]:
        """Matrices that the file keeps one after another in one tensor."""
        whole = self.rows(name, sum(counts), depth)
        return [whole.part(sum(counts[:index]), count) for index, count in enumerate(counts)]

    def alternating(self, name: str, run: int, count: int, depth: int) -> list[Rows]:
        """Two matrices of `count` rows that take turns in one tensor, `run` rows at a time."""
        tensor, whole = self.tensor(f"{name}.weight", 2 * count, depth), self.rows(name, 2 * count, depth)
        run_bytes = run * tensor.row_bytes

        def read_into(which: int, view: memoryview, offset: int) -> None:
            for turn, within, part in split_into_runs(view, offset, run_bytes):
                tensor.read_into(part, (2 * turn + which) * run_bytes + within)

        return [replace(whole, count=count, read_into=partial(read_into, which)) for which in range(2)]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        tensor = self.tensor(name, *shape)
        raw = np.empty(tensor.size, np.uint8)
        tensor.read_into(raw.data, 0)
        type = tensor.type.name.lower()
        if type not in ("f32", "f16", "bf16"):
            raise self.fault(f"the tensor {name} must hold floats, not {tensor.type.name}")
        return (raw.view(np.float32) if type == "f32" else dequantise(raw, type)).reshape(tensor.shape)

    def bias(self, name: str, count: int) -> NDArray[np.float32] | None:
        return self.floats(f"{name}.bias", count) if self.has(f"{name}.bias") else None

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.layout.vector(self.floats(f"{name}.weight", width)), self.epsilon)

    @property
    def epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def refuse_the_rest(self) -> None:
        """Running without them would give a wrong answer in silence."""
        for key in sorted(self._unread_keys - DESCRIPTIVE_KEYS):
            raise self.fault(f"the setting {self.architecture}.{key} is not supported")
        for name in sorted(self._unread_tensors):
            raise self.fault(f"the tensor {name} is not supported in a {self.architecture} model")
