"""The launches of one matmul over a stack of experts, and the work lists that they read."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from pumice.dispatcher.checks.experts import check_expert_matmul
from pumice.dispatcher.expert_matrices import ExpertMatrices
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import Epilogue, Inputs, Product, is_matvec, matmul_groups
from pumice.dispatcher.ops import Ops
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import tile_layout
from pumice.kernels.ops import ExpertMatMul

BUCKET_WIDTHS = (2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512)  # few, since each costs pipelines
RARE = 0.5  # picks for each expert, up to which sorting costs more than taking a few experts twice


def busy_columns(tokens: int, used: int, experts: int) -> int:
    """What few experts get more of. Those that do take several buckets."""
    mean = tokens * used / experts
    if mean <= RARE or tokens == 1:
        return 1
    wanted = min(tokens, mean + 2 * math.sqrt(mean))
    return next((width for width in BUCKET_WIDTHS if width >= wanted), BUCKET_WIDTHS[-1])


class Buckets(Protocol):
    picks: int

    def of(self, columns: int) -> tuple[Buffer, int]: ...


class WorkLists:
    """The router's list, and that list sorted into buckets of any width that a kernel asks for."""

    def __init__(self, ops: Ops, experts: int, used: int, slots: int) -> None:
        self._ops, self._experts, self.slots, self.picks = ops, experts, slots, ops.columns * used
        self.routed = ops.scratch.get("routed", 4 * self.picks)
        self.weights = ops.scratch.get("slot weights", 4 * ops.columns * slots)
        self._lists = {1: (self.routed, self.picks)}

    def of(self, columns: int) -> tuple[Buffer, int]:
        """The list, and the most buckets that it can have."""
        if columns not in self._lists:
            ops, busy = self._ops, min(self._experts, self.picks)
            buckets = (self.picks + busy * (columns - 1)) // columns
            work = ops.scratch.get(f"buckets {len(self._lists)}", 4 * buckets * columns)
            variant = ops.planner.row_variant("bucket", self.picks, self._experts, experts=self._experts)
            sizes = {"picks": self.picks, "columns": columns, "buckets": buckets}
            ops.launches.append(Launch(variant, (1,), {"routed": self.routed, "work": work, **sizes}, "bucket"))
            self._lists[columns] = work, buckets
        return self._lists[columns]


class ExpertProduct:
    """Like Product, for the matmul of every pick with its expert."""

    def __init__(
        self,
        planner: Planner,
        matrices: ExpertMatrices,
        columns: int,
        epilogue: str,
        label: str,
        merged: int = 1,
        tokens: int = 1,
    ) -> None:
        self._planner, self.matrices, self._label, self._merged = planner, matrices, label, merged
        rows = matrices.experts * matrices.rows
        self._ops = {
            each.type: ExpertMatMul(
                each.type, rows, columns, matrices.depth, epilogue, matrices.experts, merged, tokens
            )
            for each in matrices.segments
        }
        plans = [planner.plan(op) for op in self._ops.values()]
        self.forms = sorted({plan.kernel.input for plan in plans})
        self.all_matvec = all(is_matvec(plan.kernel) for plan in plans)
        self.lone_picks = self.all_matvec and all(plan.dispatches[0].constants["tile_columns"] == 1 for plan in plans)
        self.fuses = all(plan.fuse for plan in plans)
        self.defers_norm = self.all_matvec and self.fuses and all(plan.defer_norm for plan in plans)

    def launches(
        self, lists: Buckets, inputs: Inputs, constants: Mapping[str, Any], outputs: Buffer, width: int
    ) -> list[Launch]:
        return self.fused(lists, inputs, Epilogue(constants, {"outputs": outputs, "output_width": width}))

    def fused(self, lists: Buckets, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        common, launches = {"splits": 1, **epilogue.arguments, **inputs.norm_arguments(self.matrices.depth)}, []
        for segment in self.matrices.segments:
            op = self._ops[segment.type]
            implied = {"biased": segment.bias is not None, "ends_norm": inputs.squares is not None}
            variant = self._planner.variant(op, **tile_layout(op.type, op.k), **implied, **epilogue.constants)
            work, buckets = lists.of(variant.constants["tile_columns"])
            columns = buckets * variant.constants["tile_columns"] // self._merged
            own: dict[str, Argument] = {"inputs": inputs.by_form[variant.kernel.input], "places": work}
            arguments = {**own, **segment.arguments, "columns": columns, **common}
            # For reports, as if all experts were equally likely.
            read = int(segment.buffer.size * (1 - (1 - 1 / op.experts) ** lists.picks))
            flops = 2 * segment.rows * op.k * lists.picks * len(segment.experts) // op.experts
            groups = matmul_groups(variant, segment.rows, columns, 1)
            launches.append(Launch(variant, groups, arguments, self._label, True, read, flops, check_expert_matmul))
        launches[-1].overlaps = False
        return launches


class MergedProduct(Product):
    """The down matrices of all of a token's picks as one matmul, which adds to the stream as a dense one does."""

    def __init__(self, product: ExpertProduct, lists: WorkLists) -> None:
        self._product, self._lists, self.fuses, self.defers_norm = product, lists, True, True

    def fused(self, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        constants = {**epilogue.constants, "picks_per_input": 1, "merged": True, "used": self._lists.slots}
        arguments = {**epilogue.arguments, "rotations": self._lists.weights}
        return self._product.fused(self._lists, inputs, Epilogue(constants, arguments))
