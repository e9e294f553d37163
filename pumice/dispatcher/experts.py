"""The launches of a mixture of experts: route, sort into buckets, and run the usual matmul kernels over them.

Each pick's result goes to a column of its own, and the next norm adds a token's results up in the order of their
ranks. So nothing depends on how the buckets came out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pumice.dispatcher.checks.experts import check_expert_matmul
from pumice.dispatcher.expert_matrices import ExpertMatrices, ExpertSegment
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import (
    ACTIVATIONS,
    EPILOGUES,
    FORMS,
    Inputs,
    Needs,
    Product,
    is_matvec,
    matmul_groups,
)
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Ops, Parts, Source
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import tile_layout
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import ExpertMatMul

MOST_EXPERTS = 1024
MOST_PICKS = 65535  # in a step: a dispatch may have no more workgroups along an axis
BUCKET_WIDTHS = (2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512)  # few, since each costs pipelines
RARE = 0.25  # picks for each expert, up to which hardly any expert is picked twice


@dataclass(frozen=True)
class Router:
    matrix: Matrix  # a row for each expert, then one for the shared expert's gate if it has one
    used: int
    scales: Buffer  # of each expert's weight
    sigmoid: bool = False
    renormalised: bool = True
    steering: Buffer | None = None  # added to the scores for choosing, but not for weighing
    shared_gate: bool = False


@dataclass(frozen=True)
class Experts:
    router: Router
    gate_up: ExpertMatrices
    down: ExpertMatrices
    activation: str = "silu"
    shared: tuple[Matrix, Matrix] | None = None  # gate and up, down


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

    def __init__(self, planner: Planner, matrices: ExpertMatrices, columns: int, epilogue: str, label: str) -> None:
        self._planner, self._matrices, self._label = planner, matrices, label
        rows = matrices.experts * matrices.rows
        self._ops = {
            each.type: ExpertMatMul(each.type, rows, columns, matrices.depth, epilogue, matrices.experts)
            for each in matrices.segments
        }
        plans = [planner.plan(op) for op in self._ops.values()]
        self.forms = sorted({plan.kernel.input for plan in plans})
        self.all_matvec = all(is_matvec(plan.kernel) for plan in plans)
        self.fuses = all(plan.fuse for plan in plans)
        self.defers_norm = self.all_matvec and self.fuses and all(plan.defer_norm for plan in plans)

    def launches(
        self, lists: Buckets, inputs: Inputs, constants: Mapping[str, Any], outputs: Buffer, width: int
    ) -> list[Launch]:
        arguments: dict[str, Argument] = {"outputs": outputs, "output_width": width, "splits": 1}
        if inputs.squares is not None:
            norm = {"inverse_depth": 1 / self._matrices.depth, "epsilon": inputs.epsilon}
            arguments |= {"squares": inputs.squares, **norm}
        launches = [self._launch(each, lists, inputs, constants, arguments) for each in self._matrices.segments]
        launches[-1].overlaps = False
        return launches

    def _launch(
        self,
        segment: ExpertSegment,
        lists: Buckets,
        inputs: Inputs,
        constants: Mapping[str, Any],
        arguments: Mapping[str, Argument],
    ) -> Launch:
        op = self._ops[segment.type]
        implied = {"biased": segment.bias is not None, "ends_norm": inputs.squares is not None, **constants}
        variant = self._planner.variant(op, **tile_layout(op.type, op.k), **implied)
        work, buckets = lists.of(variant.constants["tile_columns"])
        columns = buckets * variant.constants["tile_columns"]
        own = {"inputs": inputs.by_form[variant.kernel.input], "places": work, "columns": columns}
        # For reports, as if all experts were equally likely.
        read = int(segment.buffer.size * (1 - (1 - 1 / op.experts) ** lists.picks))
        flops = 2 * segment.rows * op.k * lists.picks * len(segment.experts) // op.experts
        groups, all_arguments = matmul_groups(variant, segment.rows, columns, 1), {**arguments, **segment.arguments}
        return Launch(variant, groups, all_arguments | own, self._label, True, read, flops, check_expert_matmul)


def mix(ops: Ops, experts: Experts, source: Source, router_source: Source | None = None) -> Parts:
    """Runs the experts on `source`. The router reads the same, unless it has a source of its own."""
    planner, router, count = ops.planner, experts.router, experts.down.experts
    columns, epilogue = busy_columns(ops.columns, router.used, count), _epilogue(experts.gate_up.interleaved)
    logits = Product(planner, router.matrix, ops.columns, "store", "ffn_gate_inp")
    gate_up = ExpertProduct(planner, experts.gate_up, columns, epilogue, "ffn_gate_up_exps")
    down = ExpertProduct(planner, experts.down, columns, "store", "ffn_down_exps")
    readers: list[Product | ExpertProduct] = [gate_up] if router_source else [gate_up, logits]
    shared_down = None
    if experts.shared:
        readers.append(Product(planner, experts.shared[0], ops.columns, _epilogue(experts.shared[0].interleaved), ""))
        shared_down = Product(planner, experts.shared[1], ops.columns, "store", "ffn_down_shexp")
    slots = router.used + (shared_down.splits if shared_down else 0)
    lists = WorkLists(ops, count, router.used, slots)
    needs = Needs(sorted({form for each in readers for form in each.forms}), all(each.defers_norm for each in readers))
    if router_source:
        weights, inputs = _route(ops, experts, logits, router_source(logits), lists), source(needs)
    else:
        weights = _route(ops, experts, logits, inputs := source(needs), lists)

    hidden = _gated(ops, experts, gate_up, inputs, lists)(down)
    if experts.shared and shared_down:
        ops.launches[-1].overlaps = True
        shared_hidden = ops.gated(experts.shared[0], lambda _: inputs, experts.activation)(shared_down)
    width = experts.down.rows
    results = ops.scratch.get("expert results", 4 * ops.columns * slots * width)
    constants = {"epilogue": EPILOGUES.index("store"), "picks_per_input": 1}
    launches = down.launches(lists, hidden, constants, results, width)
    if shared_down:
        launches[-1].overlaps = True
        launches += shared_down.unfused(shared_hidden, results.part(4 * router.used * width), slots * width, width)
    ops.launches += launches
    return Parts(results, slots, weights)


def _epilogue(interleaved: bool) -> str:
    return "gated" if interleaved else "store"


def _route(ops: Ops, experts: Experts, logits: Product, inputs: Inputs, lists: WorkLists) -> Buffer:
    """Fills the router's work list, and returns the weights of each token's slots."""
    router, count = experts.router, experts.down.experts
    weights = ops.scratch.get("slot weights", 4 * ops.columns * lists.slots)
    sizes = {"experts": count, "used": router.used, "slots": lists.slots, "splits": logits.splits}
    kind = {"sigmoid": router.sigmoid, "renormalised": router.renormalised, "shared_gate": router.shared_gate}
    extras = {"biased": bool(router.matrix.bias), "steered": bool(router.steering)}
    arguments: dict[str, Argument] = {
        "logits": ops.shares(logits, inputs),
        "bias": router.matrix.bias,
        "steering": router.steering,
        "scales": router.scales,
        "work": lists.routed,
        "slot_weights": weights,
        "logit_width": router.matrix.rows,
        "split_stride": logits.share_floats,
    }
    variant = ops.planner.row_variant("route", ops.columns, count, **sizes, **kind, **extras)
    ops.launches.append(Launch(variant, (ops.columns,), arguments, "route"))
    return weights


def _gated(ops: Ops, experts: Experts, product: ExpertProduct, inputs: Inputs, lists: WorkLists) -> Source:
    """activation(gate @ inputs) * (up @ inputs), with a column for each slot."""
    picks, matrices = Ops(ops.planner, ops.scratch, ops.columns * lists.slots), experts.gate_up
    picks.launches = ops.launches
    rows, fuses = matrices.rows, product.fuses and matrices.interleaved

    def run(constants: Mapping[str, Any], outputs: Buffer, width: int) -> None:
        launches = product.launches(lists, inputs, {**constants, "picks_per_input": lists.slots}, outputs, width)
        ops.launches += launches

    def write(form: str, outputs: Buffer) -> None:
        constants = {"activation": ACTIVATIONS.index(experts.activation), "output_form": FORMS.index(form)}
        constants["epilogue"] = EPILOGUES.index("gated")
        if fuses:
            return run(constants, outputs, rows // 2)
        sums = ops.scratch.get("expert sums", 4 * picks.columns * rows)
        run({"epilogue": EPILOGUES.index("store")}, sums, rows)
        variant = ops.planner.row_variant(
            "finish", picks.columns, rows, **constants, stacked=not matrices.interleaved, biased=False
        )
        sizes = {"output_width": rows // 2, "rows": rows, "splits": 1}
        groups = (ceil_div(rows // 4, variant.constants["workgroup"]), picks.columns)
        ops.launches.append(Launch(variant, groups, {"inputs": sums, "outputs": outputs, **sizes}, "finish"))

    forms = FORMS if not fuses else FORMS[:3] if product.all_matvec else FORMS[:2]
    return picks.source("expert hidden", rows // 2, forms, write)
