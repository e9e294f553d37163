"""The launches of one matmul over a stack of experts, and the work lists that they read."""

import math
from typing import Protocol, cast

from pumice.dispatcher.checks.experts import check_expert_matmul
from pumice.dispatcher.checks.latent import check_head_matmul
from pumice.dispatcher.expert_matrices import ExpertMatrices, ExpertSegment
from pumice.dispatcher.launch import Launch, Planner, Variant
from pumice.dispatcher.matmul import Epilogue, Inputs, Product, is_matvec, matmul_groups
from pumice.dispatcher.ops import Ops
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import STEP_COLUMNS, tile_layout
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
        self._ops, self._experts, self.used, self.slots, self.picks = ops, experts, used, slots, ops.columns * used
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

    def fused(self, lists: Buckets, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        launches = []
        for segment in self.matrices.segments:
            variant, arguments = self.bound(segment, inputs, epilogue)
            work, buckets = lists.of(variant.constants["tile_columns"])
            columns = buckets * variant.constants["tile_columns"] // self._merged
            arguments = {"places": work, "columns": columns, **arguments}
            # For reports, as if all experts were equally likely.
            experts = self.matrices.experts
            read = int(segment.buffer.size * (1 - (1 - 1 / experts) ** lists.picks))
            flops = 2 * segment.rows * self.matrices.depth * lists.picks * len(segment.experts) // experts
            groups = matmul_groups(variant, segment.rows, columns, 1)
            launches.append(Launch(variant, groups, arguments, self._label, True, read, flops, check_expert_matmul))
        launches[-1].overlaps = False
        return launches

    def bound(self, segment: ExpertSegment, inputs: Inputs, epilogue: Epilogue) -> tuple[Variant, dict[str, Argument]]:
        """A segment's kernel, and the arguments that do not depend on its columns."""
        op = self._ops[segment.type]
        implied = {"biased": segment.bias is not None, "ends_norm": inputs.squares is not None}
        variant = self._planner.variant(op, **tile_layout(op.type, op.k), **implied, **epilogue.constants)
        arguments: dict[str, Argument] = {"inputs": inputs.by_form[variant.kernel.input], "splits": 1}
        return variant, {**arguments, **segment.arguments, **epilogue.arguments, **inputs.norm_arguments(op.k)}


class MergedProduct(Product):
    """The down matrices of all of a token's picks as one matmul, which adds to the stream as a dense one does.

    If the lists have a slot for a shared expert, `results` must already hold its result there.
    """

    def __init__(self, product: ExpertProduct, lists: WorkLists, results: Buffer | None) -> None:
        self._product, self._lists, self._results, self.fuses, self.defers_norm = product, lists, results, True, True

    def fused(self, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        lists = self._lists
        merging = {"picks_per_input": 1, "merged": True, "used": lists.used, "shared": lists.slots > lists.used}
        arguments = {**epilogue.arguments, "rotations": lists.weights, "values": self._results}
        return self._product.fused(lists, inputs, Epilogue({**epilogue.constants, **merging}, arguments))


class HeadProduct(Product):
    """A matrix for each head, planned like experts that every token picks. Heads' inputs lie `stride` apart."""

    def __init__(self, planner: Planner, matrices: ExpertMatrices, columns: int, label: str, stride: int) -> None:
        heads = matrices.experts
        self._product = ExpertProduct(planner, matrices, busy_columns(columns, heads, heads), "store", label)
        self._constants = {"heads": heads, "head_steps": stride // STEP_COLUMNS}
        self.rows, self.columns, self.label = heads * matrices.rows, columns, label
        self.forms, self.all_matvec = self._product.forms, self._product.all_matvec
        self.fuses, self.defers_norm = True, False  # K is never split, so nothing is left for a dispatch to finish

    def fused(self, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        matrices, launches = self._product.matrices, []
        spacing = cast(int, epilogue.arguments["output_width"]) // matrices.experts
        sizes = {"columns": self.columns, "split_stride": spacing}
        epilogue = Epilogue({**epilogue.constants, **self._constants}, {**epilogue.arguments, **sizes})
        for segment in matrices.segments:
            variant, arguments = self._product.bound(segment, inputs, epilogue)
            groups = matmul_groups(variant, segment.rows, self.columns, len(segment.experts))
            read, flops = segment.buffer.size, 2 * len(segment.experts) * segment.rows * matrices.depth * self.columns
            launches.append(Launch(variant, groups, arguments, self.label, True, read, flops, check_head_matmul))
        launches[-1].overlaps = False
        return launches
