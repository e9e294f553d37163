"""Where a layer's experts go on the device: stacked, in as many allocations as it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.matrices import Repack, Rows, WeightLayout, tile_bytes
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS
from pumice.kernels.kernel import round_up


@dataclass(frozen=True)
class ExpertRows:
    """Each expert has `count` of the tensor's rows, from `first` on within its part."""

    tensor: Rows
    experts: int
    count: int
    first: int = 0
    bias: NDArray[np.float32] | None = None  # [expert, row]

    def runs(self, experts: range) -> list[Rows]:
        """These experts' rows: as one run where they need no padding and nothing lies between them."""
        each = self.tensor.count // self.experts
        run = len(experts) if self.count == each and each % STEP_COLUMNS == 0 else 1
        return [self.tensor.part(expert * each + self.first, run * self.count) for expert in experts[::run]]


@dataclass(frozen=True)
class ExpertSegment:
    """The same rows of a run of experts, which share a format and an allocation."""

    type: str
    first_row: int
    rows: int
    experts: range
    buffer: Buffer
    bias: Buffer | None

    @property
    def arguments(self) -> dict[str, Argument]:
        sizes = {"rows": self.rows, "first_row": self.first_row}
        expert_range = len(self.experts) << 16 | self.experts.start
        return {"weights": self.buffer, "bias": self.bias, "expert_range": expert_range, **sizes}


@dataclass(frozen=True)
class ExpertMatrices:
    segments: tuple[ExpertSegment, ...]
    experts: int
    rows: int  # of each, padded like a Matrix
    depth: int
    interleaved: bool


def stack_experts(layout: WeightLayout, *parts: ExpertRows) -> ExpertMatrices:
    """`parts` are the down matrices, or the gate and the up matrices."""
    experts, rows = parts[0].experts, round_up(parts[0].count, STEP_COLUMNS)
    together = [parts] if len({part.tensor.type for part in parts}) == 1 else [(part,) for part in parts]
    segments = []
    for index, group in enumerate(together):
        most = max(1, layout.max_allocation // (len(group) * rows // TILE_ROWS * tile_bytes(group[0].tensor)))
        for first in range(0, experts, most):
            segments.append(_segment(layout, group, index * rows, range(first, min(first + most, experts))))
    return ExpertMatrices(tuple(segments), experts, len(parts) * rows, parts[0].tensor.depth, len(together[0]) > 1)


def _segment(layout: WeightLayout, parts: Sequence[ExpertRows], first_row: int, experts: range) -> ExpertSegment:
    """The parts' tiles alternate."""
    like, rows = parts[0].tensor, round_up(parts[0].count, STEP_COLUMNS)
    tiles, size = len(experts) * rows // TILE_ROWS, tile_bytes(like)
    buffer, bias = layout.allocate(like, len(parts) * tiles * size), None
    for which, part in enumerate(parts):
        runs = part.runs(experts)
        for index, run in enumerate(runs):
            target = buffer.part((index * tiles // len(runs) * len(parts) + which) * size)
            layout.repacks.append(Repack(run, 0, tiles // len(runs), target, len(parts)))
    if biases := [part.bias[experts] for part in parts if part.bias is not None]:
        padded = np.pad(biases, ((0, 0), (0, 0), (0, rows - parts[0].count)))
        bias = layout.vector(padded.reshape(len(parts), -1, TILE_ROWS).transpose(1, 0, 2).ravel())
    return ExpertSegment(like.type, first_row, len(parts) * rows, experts, buffer, bias)
