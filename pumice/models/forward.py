"""A model on a device: its weights, its KV cache, and its steps, each recorded once and replayed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee

from pumice.dispatcher.attention import DECODE_LABEL
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matrices import Allocate, WeightLayout, nowhere
from pumice.dispatcher.tuning import confirm_rules
from pumice.dispatcher.upload import upload
from pumice.gpu.commands import Commands
from pumice.gpu.memory import LARGEST_BUFFER, Buffer
from pumice.gpu.transfer import Transfer
from pumice.heuristics import rulebook
from pumice.models.architectures import build_model
from pumice.models.checkpoint import Checkpoint
from pumice.models.model import Model
from pumice.models.parts import build_part
from pumice.models.prefixes import shared_prefixes
from pumice.models.span import Span
from pumice.models.tracing import Limits, Trace, Tracer, padded_width

Progress = Callable[[str, float], None]


def _silent(what: str, fraction: float) -> None:
    pass


def _build(
    checkpoint: Checkpoint, layers: range | None, allocate: Allocate, largest: int, elsewhere: Mapping[str, Allocate]
) -> Model:
    if layers is None:
        return build_model(checkpoint, WeightLayout(allocate, largest, elsewhere))
    return build_part(checkpoint, layers, allocate, largest, elsewhere)


def plan_model(checkpoint: Checkpoint, layers: range | None = None) -> Model:
    """The model with its weights nowhere: for sizes and plans before, or without, a device."""
    return _build(checkpoint, layers, nowhere, LARGEST_BUFFER, {})


def place_model(
    dispatcher: Dispatcher, checkpoint: Checkpoint, in_host: Iterable[str] = (), layers: range | None = None
) -> Model:
    """Finds memory for the weights, the host's for those in `in_host`. With `layers`, for that part of the model."""
    memory = dispatcher.gpu.memory
    elsewhere = dict.fromkeys(in_host, partial(memory.allocate, place="host"))
    return _build(checkpoint, layers, memory.allocate, memory.max_allocation, elsewhere)


def page_bytes(model: Model, key_type: str, value_type: str, windows_only: bool = False) -> int:
    caches = [heads for heads in model.caches if heads.window or not windows_only]
    return sum(each.page_bytes(key_type) + each.page_bytes(value_type) * (not each.keys_are_values) for each in caches)


def scratch_sizes(model: Model, planner: Planner, limits: Limits) -> list[int]:
    """The bytes of each working buffer of the widest step."""
    tracer = Tracer(model, limits, nowhere)
    tracer.step(planner, "body", limits.tokens, sharing=True)
    tracer.step(planner, "head", limits.logit_rows)
    return [buffer.size for buffer in tracer.scratch.allocated]


class Forward:
    """Loads a model that has been placed, and runs it.

    Page 0 of the cache is scratch. `logits` has a row of `logit_stride` floats for each row that spans ask for.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: Model,
        limits: Limits,
        progress: Progress = _silent,
        build_ahead: bool = True,
    ) -> None:
        self.dispatcher, self.model, self.limits = dispatcher, model, limits
        self._tracer = Tracer(model, limits, dispatcher.gpu.memory.allocate)
        self.logits, self.logit_stride = self._tracer.logits, model.head.rows
        self.last_sampled, self.staging_bytes = self._tracer.last_sampled, self._tracer.block.size
        self._traces: dict[tuple[str, int, bool], Trace] = {}
        self._recordings: dict[tuple[Trace, bool], list[Commands]] = {}
        self._cleared = 0  # of the scratch buffers
        self._sampled: dict[Planner, list[Launch]] = {}
        # What an earlier start has compiled and verified takes a millisecond to load, so it is left until it is needed.
        known = dispatcher.history.prepared(self._subject()) if build_ahead else {}
        building = build_ahead and not known
        self._tracer.scratch.reserve(known)
        early, samples = tee(self._tracer.samples(dispatcher.planner) if building else ())
        upload(dispatcher, model.layout, lambda done: progress("Loading weights", done), meanwhile=early)
        if building:
            self._sampled[dispatcher.planner] = list(samples)
        confirm_rules(dispatcher, self._samples)
        if building:
            self._prepare(self._samples, lambda done: progress("Building kernels", done))
            dispatcher.history.note_prepared(self._subject(), self._tracer.scratch.sizes())
            dispatcher.save_pipelines()
        self._sampled.clear()

    def traces_for(self, spans: Sequence[Span]) -> list[Trace]:
        limits = self.limits
        tokens, rows = sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
        assert tokens <= limits.tokens and rows <= limits.logit_rows, "a step must keep within the limits"
        sharing = bool(shared_prefixes(spans))
        if tokens == rows == len(spans):
            return [self._trace("decode", padded_width(tokens, limits.streams), sharing)]
        body = self._trace("body", padded_width(tokens, limits.tokens), sharing)
        if not (rows and self.model.has_head):
            return [body]
        return [body, self._trace("head", padded_width(rows, limits.logit_rows))]

    def stream(self, spans: Sequence[Span]) -> Buffer:
        """The step's residual stream, padding included: what one part of a model leaves and the next starts from."""
        residual = self._tracer.residual
        return residual.part(0, residual.size // self.limits.tokens * self.traces_for(spans)[0].width)

    def prepare(
        self,
        spans: Sequence[Span],
        transfer: Transfer,
        copies: Sequence[tuple[int, int]] = (),
        twin_copies: Sequence[tuple[int, int]] = (),
    ) -> list[Commands]:
        """Stages the step's page copies and inputs in `transfer`, and returns the recordings to submit with it."""
        for source, target in copies:
            self._copy_page(transfer, source, target)
        for source, target in twin_copies:
            self._copy_page(transfer, source, target, twins=True)
        if not spans:
            return []
        traces = self.traces_for(spans)
        assert traces[0].inputs is not None
        lone_tokens = any(len(span.tokens) == 1 for span in spans)
        transfer.upload(self._tracer.block, traces[0].inputs.words(spans))
        return [commands for trace in traces for commands in self._recorded(trace, lone_tokens)]

    def record_ahead(self) -> Iterator[Trace]:
        """Records one step at a time, narrowest first. Each takes about 10 ms, which a request would wait otherwise."""
        for kind, width in sorted(self._tracer.kinds_and_widths(), key=lambda step: step[1]):
            trace = self._trace(kind, width)
            for lone_tokens in (True,) if kind == "decode" else (True, False):
                self._recorded(trace, lone_tokens)
            yield trace

    def plan_every_step(self) -> None:
        self._samples()
        self._sampled.clear()

    def _copy_page(self, transfer: Transfer, source: int, target: int, twins: bool = False) -> None:
        for heads, cache in zip(self.model.caches, self._tracer.caches, strict=True):
            buffers = (cache.keys,) if heads.keys_are_values else (cache.keys, cache.values)
            for buffer in buffers if twins == bool(self.limits.twins and heads.window) else ():
                size = buffer.size // self.limits.pages_of(heads)
                transfer.copy(buffer.part(source * size, size), buffer.part(target * size, size))

    def _prepare(
        self, trace: Callable[[], Iterable[Launch]], progress: Callable[[float], None] = lambda _: None
    ) -> None:
        """Builds what `trace` launches, and zeroes the working buffers that it is first to use."""
        self.dispatcher.prepare(trace, progress)
        if fresh := self._tracer.scratch.allocated[self._cleared :]:
            self._cleared += len(fresh)
            with Commands(self.dispatcher.gpu) as commands:
                for buffer in fresh:
                    commands.fill(buffer)
            self.dispatcher.transfer.run([commands])

    def _subject(self) -> str:
        """All that decides which pipelines the steps need. The pools' sizes do not, and vary with free memory."""
        model, dispatcher = self.model, self.dispatcher
        limits = replace(self.limits, pages=0, twins=bool(self.limits.twins), cells=0)
        matrices = [
            (each.source.name, each.source.type, each.tiles, each.source.depth) for each in model.layout.repacks
        ]
        features = model.config, model.caches, model.states, model.logit_cap, len(model.layout.vectors)
        return repr((limits, matrices, features, rulebook(dispatcher.facts, dispatcher.overrides).fingerprint))

    def _samples(self) -> list[Launch]:
        if (planner := self.dispatcher.planner) not in self._sampled:
            self._sampled[planner] = list(self._tracer.samples(planner))
        return self._sampled[planner]

    def _trace(self, kind: str, width: int, sharing: bool = False) -> Trace:
        """In full, on first use. Its pipelines were built and verified with the samples, if those were."""

        def trace() -> list[Launch]:
            traced = self._traces[kind, width, sharing] = self._tracer.step(
                self.dispatcher.planner, kind, width, (), sharing
            )
            return traced.launches

        if (kind, width, sharing) not in self._traces:
            self._prepare(trace)
        return self._traces[kind, width, sharing]

    def _recorded(self, trace: Trace, lone_tokens: bool) -> list[Commands]:
        key = trace, lone_tokens
        if key not in self._recordings:
            needed = [launch for launch in trace.launches if lone_tokens or launch.label != DECODE_LABEL]
            self._recordings[key] = self.dispatcher.record(needed)
        return self._recordings[key]
