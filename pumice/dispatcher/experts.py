"""The launches of a mixture of experts: route, sort into buckets, and run the usual matmul kernels over them.

Each pick's result goes to a column of its own, and the next norm adds a token's results up in the order of their
ranks. So nothing depends on how the buckets came out.
"""

from dataclasses import dataclass
from typing import Any

from pumice.dispatcher.expert_matrices import ExpertMatrices
from pumice.dispatcher.expert_product import ExpertProduct, MergedProduct, WorkLists, busy_columns
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import ACTIVATIONS, EPILOGUES, FORMS, Epilogue, Inputs, Needs, Product, epilogue_forms
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Ops, Parts, Source, Stream
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import ceil_div

MOST_EXPERTS = 1024
MOST_PICKS = 65535  # in a step: a dispatch may have no more workgroups along an axis


@dataclass(frozen=True)
class Router:
    matrix: Matrix  # a row for each expert, then one for the shared expert's gate if it has one
    used: int
    scales: Buffer  # of each expert's weight
    sigmoid: bool = False
    renormalised: bool = True
    steering: Buffer | None = None  # added to the scores for choosing, but not for weighing
    shared_gate: bool = False
    groups: int = 1  # of consecutive experts
    groups_used: int = 1  # a token picks only from its best groups


@dataclass(frozen=True)
class Experts:
    router: Router
    gate_up: ExpertMatrices
    down: ExpertMatrices
    activation: str = "silu"
    shared: tuple[Matrix, Matrix] | None = None  # gate and up, down


class Mixture:
    """Traces the router and the gates on `source`. If the router has a source of its own, the two run side by side."""

    def __init__(self, ops: Ops, experts: Experts, source: Source, router_source: Source | None = None) -> None:
        self._ops, self._experts, planner, used = ops, experts, ops.planner, experts.router.used
        self._columns = busy_columns(ops.columns, used, experts.down.experts)
        logits = Product(planner, experts.router.matrix, ops.columns, "store", "ffn_gate_inp")
        epilogue = _epilogue(experts.gate_up)
        self._gate_up = ExpertProduct(planner, experts.gate_up, self._columns, epilogue, "ffn_gate_up_exps")
        readers: list[Product | ExpertProduct] = [self._gate_up] if router_source else [self._gate_up, logits]
        self._shared_down = None
        if experts.shared:
            readers.append(Product(planner, experts.shared[0], ops.columns, _epilogue(experts.shared[0]), ""))
            self._shared_down = Product(planner, experts.shared[1], ops.columns, "store", "ffn_down_shexp")
        slots = used + (self._shared_down.splits if self._shared_down else 0)
        self._lists = WorkLists(ops, experts.down.experts, used, slots)
        self._inputs = source(Needs(readers))
        if router_source:
            ops.launches[-1].overlaps = True
        self._ranking = self._route(logits, router_source(logits) if router_source else self._inputs)

    def add_to(self, x: Stream) -> None:
        ops, down, lists = self._ops, self._experts.down, self._lists
        if self._columns == 1 and lists.slots <= lists.used + 1 and len(down.segments) == 1:
            merged = ExpertProduct(ops.planner, down, 1, "residual", "ffn_down_exps", lists.used, ops.columns)
            if merged.lone_picks and merged.defers_norm:
                results = self._results() if self._shared_down else None
                return ops.add_product(x, MergedProduct(merged, lists, results), self._hidden()(merged))
        ops.add_parts(x, self.parts())

    def parts(self) -> Parts:
        ops, matrices, lists, results = self._ops, self._experts.down, self._lists, self._results()
        down = ExpertProduct(ops.planner, matrices, self._columns, "store", "ffn_down_exps")
        hidden, store = self._hidden()(down), Epilogue.storing(results, matrices.rows)
        launches = down.fused(lists, hidden, Epilogue({**store.constants, "picks_per_input": 1}, store.arguments))
        ops.launches += launches
        return Parts(results, lists.slots, lists.weights)

    def _results(self) -> Buffer:
        return self._ops.scratch.get(
            "expert results", 4 * self._ops.columns * self._lists.slots * self._experts.down.rows
        )

    def _run_shared(self) -> None:
        """It needs no routing, so it runs beside the router and the choice, which leave most cores idle."""
        ops, experts, lists, width = self._ops, self._experts, self._lists, self._experts.down.rows
        if experts.shared and self._shared_down:
            ops.launches[-1].overlaps = True
            hidden = ops.gated(experts.shared[0], lambda _: self._inputs, experts.activation)(self._shared_down)
            shares = self._results().part(4 * lists.used * width)
            ops.launches += self._shared_down.unfused(hidden, shares, lists.slots * width, width)
            ops.launches[-1].overlaps = True

    def _route(self, product: Product, inputs: Inputs) -> Epilogue:
        """Fills the work list. Returns what lets the gates choose for themselves, if they are not to wait for it."""
        ops, router, count, lists = self._ops, self._experts.router, self._experts.down.experts, self._lists
        logits = ops.scratch.get("router logits", 4 * product.splits * product.share_floats)
        sizes = {"experts": count, "used": router.used, "slots": lists.slots, "splits": product.splits}
        sizes |= {"groups": router.groups, "groups_used": router.groups_used}
        kind = {"sigmoid": router.sigmoid, "renormalised": router.renormalised, "shared_gate": router.shared_gate}
        extras = {"biased": bool(router.matrix.bias) and not product.fuses, "steered": bool(router.steering)}
        arguments: dict[str, Argument] = {
            "logits": logits,
            "bias": router.matrix.bias,
            "steering": router.steering,
            "scales": router.scales,
            "work": lists.routed,
            "slot_weights": lists.weights,
            "logit_width": router.matrix.rows,
            "split_stride": product.share_floats,
        }
        variant = ops.planner.row_variant("route", ops.columns, count, **sizes, **kind, **extras)
        by_logits_alone = router.groups == 1 and not any(extras.values())
        overlaps = self._gate_up.lone_picks and variant.plan.fuse and product.splits == 1 and by_logits_alone
        store = Epilogue.storing(logits, router.matrix.rows)
        ops.launches += product.fused(inputs, store) if product.fuses else product.unfused(inputs, logits)
        self._run_shared()
        ops.launches.append(Launch(variant, (ops.columns,), arguments, "route", overlaps))
        if not overlaps:
            return Epilogue()
        constants = {"ranked_experts": count, "used": router.used}
        return Epilogue(constants, {"places": logits, "split_stride": router.matrix.rows})

    def _hidden(self) -> Source:
        """activation(gate @ inputs) * (up @ inputs), with a column for each slot."""
        ops, product = self._ops, self._gate_up
        picks = Ops(ops.planner, ops.scratch, ops.columns * self._lists.slots)
        picks.launches = ops.launches
        rows, interleaved = product.matrices.rows, product.matrices.interleaved
        fuses = product.fuses and interleaved

        def write(form: str, outputs: Buffer) -> None:
            constants = {"activation": ACTIVATIONS.index(self._experts.activation), "output_form": FORMS.index(form)}
            constants["epilogue"] = EPILOGUES.index("gated")
            if fuses:
                return self._multiply(constants, outputs, rows // 2)
            sums = ops.scratch.get("expert sums", 4 * picks.columns * rows)
            self._multiply({"epilogue": EPILOGUES.index("store")}, sums, rows)
            constants |= {"stacked": not interleaved, "biased": False}
            variant = ops.planner.row_variant("finish", picks.columns, rows, **constants)
            sizes = {"output_width": rows // 2, "rows": rows, "splits": 1}
            groups = (ceil_div(rows // 4, variant.constants["workgroup"]), picks.columns)
            ops.launches.append(Launch(variant, groups, {"inputs": sums, "outputs": outputs, **sizes}, "finish"))

        return picks.source("expert hidden", rows // 2, epilogue_forms(product.all_matvec) if fuses else FORMS, write)

    def _multiply(self, constants: dict[str, Any], outputs: Buffer, width: int) -> None:
        constants = {**constants, **self._ranking.constants, "picks_per_input": self._lists.slots}
        arguments = {**self._ranking.arguments, "outputs": outputs, "output_width": width}
        launches = self._gate_up.fused(self._lists, self._inputs, Epilogue(constants, arguments))
        self._ops.launches += launches


def _epilogue(gate_up: Matrix | ExpertMatrices) -> str:
    return "gated" if gate_up.interleaved else "store"
