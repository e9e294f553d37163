"""A matmul over experts on made-up data, for timing like the workloads of workloads.py."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.checks.experts import work_list
from pumice.dispatcher.expert_matrices import ExpertMatrices, ExpertSegment
from pumice.dispatcher.expert_product import ExpertProduct
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import EPILOGUES, FORMS, Epilogue, Inputs, input_bytes
from pumice.gpu.commands import Argument
from pumice.gpu.memory import MIB, Buffer
from pumice.kernels.formats import TILE_ROWS, tile_layout
from pumice.kernels.ops import ExpertMatMul

if TYPE_CHECKING:
    from pumice.dispatcher.workloads import Bench

MOST_BYTES = 320 * MIB  # of the experts that take part
LONE_PICKS = 16  # a few tokens' worth


@dataclass
class _Buckets:
    bench: "Bench"
    experts: NDArray[np.int64]
    picks: int

    def of(self, columns: int) -> tuple[Buffer, int]:
        work = work_list(self.experts, columns)
        return self.bench.words(work.ravel()), len(work)


@dataclass(frozen=True)
class ExpertWork:
    """Its width is the op's: the columns of a busy expert."""

    ops: tuple[ExpertMatMul]
    label: str = field(default="experts", compare=False)

    def at(self, width: int) -> "ExpertWork":
        op, merges = replace(self.ops[0], n=width), self.ops[0].epilogue == "residual"
        return replace(self, ops=(replace(op, epilogue="store", merged=1, tokens=1) if merges and width > 1 else op,))

    def trace(self, bench: "Bench", planner: Planner) -> list[Launch]:
        op, rows = self.ops[0], self.ops[0].m // self.ops[0].experts
        size = rows // TILE_ROWS * tile_layout(op.type, op.k)["tile_bytes"]
        count = max(1, min(op.experts, min(MOST_BYTES, bench.dispatcher.gpu.memory.max_allocation) // size))
        if op.n == 1:
            experts = np.arange(op.merged * op.tokens if op.epilogue == "residual" else min(count, LONE_PICKS)) % count
        else:  # the mean is the one that busy_columns gives this width for
            mean = (math.sqrt(op.n + 1) - 1) ** 2
            experts = np.repeat(np.arange(count), np.random.default_rng(0).poisson(mean, count).clip(1))
        busy, picks = int(experts.max()) + 1, len(experts)
        segment = ExpertSegment(op.type, 0, rows, range(busy), bench.weights(op.type, busy * rows, op.k), None)
        matrices = ExpertMatrices((segment,), op.experts, rows, op.k, interleaved=op.epilogue == "gated")
        product = ExpertProduct(planner, matrices, op.n, op.epilogue, self.label, op.merged, op.tokens)
        if op.epilogue == "residual" and not product.lone_picks:
            return replace(self, ops=(replace(op, epilogue="store", merged=1, tokens=1),)).trace(bench, planner)
        outputs = bench.scratch.get("outputs", 4 * (picks + 8) * rows)
        constants = {"epilogue": EPILOGUES.index(op.epilogue), "picks_per_input": 1}
        arguments: dict[str, Argument] = {"outputs": outputs, "output_width": rows}
        if op.epilogue == "gated":
            constants |= {"activation": 0, "output_form": FORMS.index("f16")}
            arguments["output_width"] = rows // 2
        if op.epilogue == "residual":
            constants |= {"merged": True, "used": op.merged}
            arguments |= {"residual": outputs, "rotations": bench.resident(4 * picks)}
        inputs = Inputs({form: bench.resident(input_bytes(form, picks, op.k)) for form in product.forms})
        (launch,) = product.fused(_Buckets(bench, experts, picks), inputs, Epilogue(constants, arguments))
        return [replace(launch, bytes=busy * size, flops=2 * picks * rows * op.k)]
