"""Traces a model's steps into launches, for the widths that are recorded. Needs no device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.dispatcher.attention import Cache, Heads, attention_variant, rotations
from pumice.dispatcher.attention_work import ITEM_WORDS, WorkPlan
from pumice.dispatcher.elementwise import soft_cap
from pumice.dispatcher.launch import Launch, Planner, Variant
from pumice.dispatcher.matrices import Allocate
from pumice.dispatcher.ops import Ops, Source, Stream
from pumice.dispatcher.recurrence import StateWork
from pumice.dispatcher.scratch import Scratch
from pumice.kernels.formats import STEP_COLUMNS
from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.model import Block, Model, Tokenwise
from pumice.models.step import Step
from pumice.models.step_inputs import StepInputs

# Up to each width, steps are padded to a multiple of this. Narrow ones stay exact, since rules differ among them.
PADDING = ((16, 1), (160, 8), (256, 16), (512, 32), (1024, 64), (1 << 30, 128))
SPLIT_LIST_BYTES = 1 << 18  # ample for the work items that splitting the keys adds, for a shape of attention
COLUMN_BYTES = 48  # of a step's inputs, for each token and beside its work items


def _padding_unit(count: int) -> int:
    return next(unit for limit, unit in PADDING if count <= limit)


def padded_width(count: int, most: int) -> int:
    return min(most, round_up(count, _padding_unit(count)))


def unpadded_width(count: int) -> int:
    """The widest step that so many tokens fill."""
    return count - count % _padding_unit(count)


def recorded_widths(most: int) -> list[int]:
    """Widest first, so that scratch buffers are made at their full size."""
    return sorted({padded_width(count, most) for count in range(1, most + 1)}, reverse=True)


@dataclass(frozen=True)
class Limits:
    pages: int
    slots: int
    tokens: int
    logit_rows: int
    key_type: str = "f16"
    value_type: str = "f16"
    twins: int = 0  # the pages of sliding-window layers, if they have a pool of their own
    cells: int = 0  # for the states of recurrent layers; there is at least one for each slot

    @property
    def streams(self) -> int:
        """The most that a step decodes."""
        return min(self.slots, self.tokens, self.logit_rows)

    def pages_of(self, heads: Heads) -> int:
        return self.twins if self.twins and heads.window else self.pages


@dataclass(frozen=True, eq=False)
class Trace:
    """A "decode" step has one token and one row of logits for each sequence. Any other is a "body" and a "head"."""

    kind: str
    width: int
    launches: list[Launch]
    inputs: StepInputs | None = None


def _cache(heads: Heads, limits: Limits, allocate: Allocate) -> Cache:
    keys = allocate(limits.pages_of(heads) * heads.page_bytes(limits.key_type))
    if heads.keys_are_values:
        return Cache(keys, keys, limits.key_type, limits.key_type)
    values = allocate(limits.pages_of(heads) * heads.page_bytes(limits.value_type))
    return Cache(keys, values, limits.key_type, limits.value_type)


def _list_bytes(model: Model, limits: Limits) -> int:
    """Of the input block, less its page lists. At worst every query head of a group is a work item of its own."""
    items = sum(heads.queries // heads.kv for heads in model.head_shapes)
    columns = limits.tokens + 2 * limits.slots + limits.logit_rows
    return SPLIT_LIST_BYTES * max(len(model.head_shapes), 1) + columns * (COLUMN_BYTES + 4 * ITEM_WORDS * items)


class Tracer:
    def __init__(self, model: Model, limits: Limits, allocate: Allocate) -> None:
        self.model, self.limits, self.scratch = model, limits, Scratch(allocate)
        self.caches = [_cache(heads, limits, allocate) for heads in model.caches]
        self.states = [allocate(max(limits.cells, limits.slots) * size) for size in model.states]
        listed_pages = limits.slots * min(limits.pages, ceil_div(model.config.trained_context, PAGE_TOKENS) + 1)
        listed_pages *= 2 if limits.twins else 1
        self.block = self.scratch.get("inputs", _list_bytes(model, limits) + 4 * listed_pages)
        self.last_sampled = self.scratch.get("last sampled", 4 * limits.slots)
        self.logits = self.scratch.get("logits", 4 * (limits.logit_rows * model.head.rows if model.has_head else 1))
        self.residual = self.scratch.get("residual", 4 * limits.tokens * round_up(model.config.width, STEP_COLUMNS))

    def kinds_and_widths(self) -> list[tuple[str, int]]:
        limits = self.limits
        widest = {"body": limits.tokens, "head": limits.logit_rows * self.model.has_head, "decode": limits.streams}
        return [(kind, width) for kind, most in widest.items() for width in recorded_widths(most)]

    def samples(self, planner: Planner) -> Iterator[Launch]:
        """Launches of every variant that any step uses. Layers repeat, so one of each kind is enough to trace."""
        blocks = self._distinct_blocks(planner)
        for kind, width in self.kinds_and_widths():
            yield from self.step(planner, kind, width, blocks, sharing=True).launches

    def step(
        self, planner: Planner, kind: str, width: int, blocks: Sequence[Block] = (), sharing: bool = False
    ) -> Trace:
        """With `sharing`, attention reads the pages that streams have in common once for all of them."""
        if kind == "head":
            return self._head(planner, width)
        blocks, has_head = blocks or self.model.blocks, self.model.has_head
        step, x, inputs = self._begin(planner, width, kind == "body", sharing)
        for block in blocks[:-1] if has_head and kind == "body" and isinstance(blocks[-1], Tokenwise) else blocks:
            block(step, x)
        if has_head and kind == "decode":
            self._logits(step.ops, step.ops.norm(x, self.model.final_norm))
        else:
            step.ops.settle(x)
        return Trace(kind, width, step.ops.launches, inputs)

    def _distinct_blocks(self, planner: Planner) -> list[Block]:
        """Each block whose launches are new, after the two before it: they leave it their last matmul to launch."""
        blocks = self.model.blocks
        step, x, _ = self._begin(planner, self.limits.tokens, prompts=True)
        firsts: dict[tuple[Variant, ...], int] = {}
        for index, block in enumerate(blocks):
            step.ops.launches.clear()
            block(step, x)
            firsts.setdefault(tuple(launch.variant for launch in step.ops.launches), index)
        kept = {index - back for index in (*firsts.values(), len(blocks) - 1) for back in range(3)}
        return [block for index, block in enumerate(blocks) if index in kept]

    def _begin(
        self, planner: Planner, width: int, prompts: bool, sharing: bool = False
    ) -> tuple[Step, Stream, StepInputs]:
        model, limits = self.model, self.limits
        plans = {heads: partial(self._work_plan, planner, heads) for heads in model.head_shapes}
        inputs = StepInputs(
            self.block, width, limits.slots, limits.logit_rows, plans, limits.twins, bool(self.states), prompts, sharing
        )
        ops, x = Ops(planner, self.scratch, width), Stream(self.residual, model.config.width)
        context = min((limits.pages - 1) * PAGE_TOKENS, model.config.trained_context)
        tables = {
            rope: rotations(ops, str(index), rope.table_for(context), rope.head_size, inputs.positions)
            for index, rope in enumerate(model.ropes)
        }
        step = Step(
            ops,
            self.caches,
            tables,
            inputs.work,
            inputs.places,
            inputs.pages,
            inputs.window_places,
            inputs.positions,
            inputs.tokens,
            self.last_sampled,
            self.states,
            StateWork(inputs.state_spans, inputs.state_saves, width if prompts else 1),
        )
        if model.has_embedding:
            ops.embed(x, model.embedding, inputs.tokens, self.last_sampled, model.embedding_scale)
        elif tables:
            ops.launches[-1].overlaps = False  # there is no embedding for the tables to run beside
        return step, x, inputs

    def _head(self, planner: Planner, width: int) -> Trace:
        ops, last = Ops(planner, self.scratch, width), self.model.blocks[-1]
        x = ops.gather(Stream(self.residual, self.model.config.width), picks=self.block)
        if isinstance(last, Tokenwise):
            last.apply(ops, x)
        self._logits(ops, ops.norm(x, self.model.final_norm))
        return Trace("head", width, ops.launches)

    def _logits(self, ops: Ops, normed: Source) -> None:
        ops.project(self.model.head, normed, self.logits, "head")
        if self.model.logit_cap:
            soft_cap(ops, self.logits, self.model.head.rows, self.model.logit_cap)

    def _work_plan(self, planner: Planner, heads: Heads, tokens: int) -> WorkPlan:
        return WorkPlan.of(attention_variant(planner, heads, self.caches[0], tokens).constants, planner.facts.cores)
