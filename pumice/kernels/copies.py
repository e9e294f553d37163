"""Copies between strided views of up to four axes. Axes are counted from the innermost, as in ggml."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pumice.device_facts import DeviceFacts
from pumice.kernels.kernel import Constants, Kernel, ceil_div, require
from pumice.kernels.ops import Copy

ELEMENT_BYTES = {"f32": 4, "f16": 2}
VECTOR_BYTES = 16
GRID_WIDTH = 32768  # some drivers allow only 65535 workgroups along an axis


def dense_strides(extents: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(extents[:-1], operator.mul, initial=1))


@dataclass(frozen=True)
class StridedCopy:
    """Strides count elements."""

    type: str
    extents: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]

    @property
    def op(self) -> Copy:
        swap = {0: "none", 1: "0-1", 2: "0-2"}.get(self._source_axis, "other")
        return Copy(self.type, swap, self._is_dense(self.source_strides), self._is_dense(self.target_strides))

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def _source_axis(self) -> int:
        """The axis along which the source is contiguous, or -1."""
        return next((axis for axis in range(4) if self.source_strides[axis] == 1 and self.extents[axis] > 1), -1)

    def _is_dense(self, strides: Sequence[int]) -> bool:
        dense = dense_strides(self.extents)
        return all(self.extents[axis] == 1 or strides[axis] == dense[axis] for axis in range(4))

    def launch(self, kernel: Kernel, constants: Mapping[str, int]) -> tuple[tuple[int, int], dict[str, int]]:
        """The grid and the shader's arguments, but for the two addresses, which must be aligned to 16 bytes."""
        per_vector = VECTOR_BYTES // ELEMENT_BYTES[self.type]
        if kernel.name == "copy_plain":
            return _grid(ceil_div(self.count, constants["workgroup"] * constants["repeat"] * per_vector)), {
                "count": self.count
            }
        tiled = kernel.name == "copy_tiled"
        axes = (0, 2, 1, 3) if tiled and self._source_axis == 2 else (0, 1, 2, 3)  # the tile lies on the first two
        named = {"extent": self.extents, "source_stride": self.source_strides, "target_stride": self.target_strides}
        arguments = {
            f"{name}{place}": values[axis] for name, values in named.items() for place, axis in enumerate(axes)
        }
        if not tiled:
            return _grid(ceil_div(self.count, constants["workgroup"] * constants["repeat"])), arguments
        across, along, *batches = (self.extents[axis] for axis in axes)
        offsets = [
            across,
            along,
            *(self.source_strides[axis] for axis in axes if axis != axes[1] and self.extents[axis] > 1),
        ]
        tiles = (
            ceil_div(across, constants["tile"])
            * ceil_div(along, constants["tile"] * per_vector // 4)
            * math.prod(batches)
        )
        return _grid(tiles), {**arguments, "aligned": all(offset % per_vector == 0 for offset in offsets)}


def permuted_copy(type: str, shape: Sequence[int], order: Sequence[int]) -> StridedCopy:
    """Makes a dense array contiguous again after its axis i has moved to place order[i], as by ggml_permute."""
    origins = [list(order).index(place) for place in range(4)]
    extents = tuple(shape[axis] for axis in origins)
    return StridedCopy(type, extents, tuple(dense_strides(shape)[axis] for axis in origins), dense_strides(extents))


def _grid(groups: int) -> tuple[int, int]:
    rows = ceil_div(groups, GRID_WIDTH)
    return ceil_div(groups, rows), rows


def _fit_strided(device: DeviceFacts, op: Copy, constants: Constants) -> int:
    require(op.type in ELEMENT_BYTES, f"it copies f32 and f16, not {op.type}")
    require(1 <= constants.get("repeat", 1) <= 16, "repeat is not in 1..16")
    constants["element_bytes"] = ELEMENT_BYTES[op.type]
    return 0


def _fit_plain(device: DeviceFacts, op: Copy, constants: Constants) -> int:
    require(op.source_contiguous and op.destination_contiguous, "it needs a contiguous source and destination")
    return _fit_strided(device, op, constants)


def _fit_tiled(device: DeviceFacts, op: Copy, constants: Constants) -> int:
    require(op.swap in ("0-1", "0-2"), "it swaps only axes 0 and 1, or 0 and 2")
    require(op.destination_contiguous and not op.source_contiguous, "it needs a strided source and a dense destination")
    _fit_strided(device, op, constants)
    tile: int = constants["tile"]
    require(tile >= 8 and tile % 8 == 0, f"tile {tile} is not a multiple of 8")
    return tile * (tile + 1) * 4


COPY_KERNELS = (
    Kernel("copy_plain", "copy", "fp32", "copy_plain.comp", defaults={"workgroup": 256, "repeat": 2}, fit=_fit_plain),
    Kernel("copy_tiled", "copy", "fp32", "copy_tiled.comp", defaults={"workgroup": 256, "tile": 64}, fit=_fit_tiled),
    Kernel(
        "copy_strided", "copy", "fp32", "copy_strided.comp", defaults={"workgroup": 128, "repeat": 4}, fit=_fit_strided
    ),
)
