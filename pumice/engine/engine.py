"""The step loop: plan a step, submit it, and read the one before while it runs."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from pumice.engine.devices import Devices
from pumice.engine.kernel_times import log_step, profile_step
from pumice.engine.loading import load
from pumice.engine.protocol import EngineSettings, Output, Progress, Request, SlotStats, Stats, Usage
from pumice.engine.recurrent import RecurrentScheduler
from pumice.engine.runner import Flight
from pumice.engine.sampler import Rows
from pumice.engine.scheduler import Batch, Scheduler
from pumice.engine.speculation import Speculator
from pumice.engine.steering import Steering
from pumice.engine.stream import Stream
from pumice.engine.validation import objection
from pumice.engine.windows import WindowPool
from pumice.errors import PumiceError
from pumice.kernels.ops import Op
from pumice.kernels.sampling import NOT_FINITE
from pumice.models.prefixes import sharing_order
from pumice.models.span import Span
from pumice.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pumice.text.matcher import Matcher, Matchers

LEAD_SECONDS, LEAD_SHARE = 0.004, 0.2  # how long before a step's expected end the next is planned
POLL_SECONDS = 0.0003
LONG_STEP_SECONDS = 0.1
NOT_FINITE_ERROR = "the model gave logits that are not finite; run `pumice check` to test the kernels on this device"
ALL_BANNED_ERROR = "logit_bias, ignore_eos and the grammar leave no token to sample"


class Engine:
    """Synchronous and for one thread: call `step` for as long as it is `busy`."""

    def __init__(self, settings: EngineSettings, progress: Progress | None = None) -> None:
        self._devices = Devices(settings)
        try:
            self._devices.open()
            parts = load(self._devices, settings, progress or (lambda what, fraction: None))
        except PumiceError:
            self._devices.close()
            raise
        self.dispatcher = parts.runner.forward.dispatcher  # of the device that has the logits
        self.info, self.runner, self.pace = parts.info, parts.runner, parts.pace
        self._metadata = parts.metadata
        limits = self.runner.forward.limits
        windows = WindowPool(limits.twins - 1, self.runner.forward.model.window) if limits.twins else None
        self.scheduler = Scheduler(limits.pages - 1, limits.slots, limits.logit_rows, windows)
        if limits.cells:
            self.scheduler = RecurrentScheduler(limits.pages - 1, limits.slots, limits.logit_rows, limits.cells)
        lookup = settings.ngram and settings.max_draft > 0
        self.speculator = Speculator(self.scheduler, settings.max_draft, self.pace.token_cost, lookup)
        if parts.draft:
            self.speculator.use_model(parts.draft, parts.draft_cost)
        self._open: dict[int, Steering] = {}
        self._compiling: dict[Future[Matcher], Steering] = {}
        self._compiler = ThreadPoolExecutor(1)
        self._outputs: list[Output] = []
        self._in_flight: tuple[Batch, Flight] | None = None
        self._landed_at = 0.0
        # With a command buffer for every few dispatches, recordings take too much memory to make them all.
        forwards = () if self.dispatcher.switches.max_nodes_per_submit else self.runner.forwards
        self._unrecorded = chain.from_iterable(forward.record_ahead() for forward in forwards)

    @property
    def busy(self) -> bool:
        return bool(self._open or self._outputs or self._in_flight)

    def add(self, request: Request) -> None:
        reason = "this request id is in use" if request.id in self._open else objection(request, self.info)
        if reason:
            self._refuse(request.id, reason)
            return
        stream = Stream(request, self.info.context)
        steering = self._open[request.id] = Steering(stream, self.info.vocabulary, self._spell)
        if (grammar := request.grammar) is None:
            self.scheduler.add(stream)
        else:
            self._compiling[self._compiler.submit(lambda: self._matchers.start(grammar))] = steering

    def cancel(self, request_id: int) -> Usage | None:
        self._outputs = [output for output in self._outputs if output.id != request_id]
        if (steering := self._open.pop(request_id, None)) is None:
            return None
        if compiling := next((job for job, each in self._compiling.items() if each is steering), None):
            compiling.cancel()
            del self._compiling[compiling]
        else:
            self.scheduler.close(steering.stream)
        return steering.stream.usage()

    def step(self) -> list[Output]:
        if self._compiling:
            self._collect_grammars()
        if not self._in_flight or not self._too_early(*self._in_flight):
            self._advance()
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        slots = [
            SlotStats(
                slot=stream.slot,
                request_id=stream.request.id,
                state="decode" if len(stream.tokens) > stream.prompt_length else "prefill",
                prompt_tokens=stream.prompt_length,
                cached_tokens=stream.cached,
                computed_tokens=stream.computed,
                generated_tokens=len(stream.tokens) - stream.prompt_length,
            )
            for stream in scheduler.running
        ]
        return replace(
            scheduler.totals,
            slots=slots,
            waiting=len(scheduler.waiting) + len(self._compiling),
            pages=pool.capacity,
            pages_in_use=pool.capacity - pool.available,
            pages_cached=len(pool.idle),
        )

    def kernel_times(self) -> dict[str, Any]:
        """Times each kernel of a step like the running streams' next. They wait meanwhile."""
        spans = [Span(each.slot, [0], each.computed - 1, each.pages_to(each.computed), 1) for each in self._decoding()]
        spans.sort(key=sharing_order)
        return profile_step(self.runner.forwards, self.runner.sampler, spans or [Span(0, [0], 0, [0], 1)])

    @cached_property
    def ops(self) -> list[Op]:
        """Of every step, though some may not have been needed yet."""
        self.runner.forward.plan_every_step()
        return self.dispatcher.ops

    def record_another(self) -> bool:
        """For idle moments: records a step that no request has needed yet. False once there is none."""
        return next(self._unrecorded, None) is not None

    def prepare_grammars(self) -> None:
        """Indexes the vocabulary in the background. Left to the first grammar, that would stall the streams."""
        self._compiler.submit(lambda: self._matchers)

    def close(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self._devices.close()

    def _too_early(self, batch: Batch, flight: Flight) -> bool:
        """Planning far ahead would only keep new requests out of the next step, so this waits a little instead."""
        expected = self.pace.seconds(batch.work) * (1 - LEAD_SHARE) - LEAD_SECONDS
        due = max(flight.submitted_at, self._landed_at) + expected
        until = min(due, time.perf_counter() + LEAD_SECONDS)
        while time.perf_counter() < until:
            if flight.done():
                return False
            time.sleep(POLL_SECONDS)
        return until < due

    def _advance(self) -> None:
        decoding = self._decoding()
        if self._in_flight:
            batch, flight = self._in_flight
            if self.speculator.needs_last_tokens(decoding) or batch.drafts or flight.done():
                self._land()
                decoding = self._decoding()
        drafts = {}
        if decoding and not self._in_flight:
            guesses = self.speculator.draft(decoding, lambda stream: self._open[stream.request.id].settings)
            drafts = {stream: self._open[stream.request.id].allowed(draft) for stream, draft in guesses.items()}
        batch = self.scheduler.next_batch(self.pace.budget(len(decoding) + self.scheduler.replaying), drafts)
        if not (batch.spans or batch.copies):
            self._land()
            return
        steerings = [self._open[stream.request.id] for stream, span in batch.spans.items() if span.logit_rows]
        # Only sampling waits for a grammar's mask: the device computes the logits meanwhile.
        late = any(steering.needs_last_token for steering in steerings)
        long = self.pace.seconds(batch.work) > LONG_STEP_SECONDS
        spans = list(batch.spans.values())
        rows = None if late else self._rows(batch, steerings)
        flight = self.runner.start(spans, batch.copies, rows, long, batch.twin_copies)
        self._land()
        if late:
            flight.sample(self._rows(batch, steerings))
        self.speculator.follow(batch)
        self._in_flight = batch, flight
        switches = self.dispatcher.switches
        if switches.perf_logger and spans and self.scheduler.totals.steps % switches.perf_logger_frequency == 0:
            log_step(self.runner.forwards, spans)

    def _decoding(self) -> list[Stream]:
        return [stream for stream in self.scheduler.running if stream.decoding]

    @staticmethod
    def _rows(batch: Batch, steerings: list[Steering]) -> Rows:
        rows = Rows()
        for steering in steerings:
            steering.add_rows(rows, batch.spans[steering.stream], batch.drafts.get(steering.stream, ()))
        return rows

    def _land(self) -> None:
        """Waits for the step in flight, if there is one, and turns it into outputs."""
        if not self._in_flight:
            return
        (batch, flight), self._in_flight = self._in_flight, None
        sampled = flight.tokens()
        now = time.perf_counter()
        self._count_time(batch, now - max(flight.submitted_at, self._landed_at))
        self._landed_at = now
        for stream, row, tokens in self.scheduler.commit(batch, sampled):
            output = Output(stream.request.id, tokens)
            span = batch.spans[stream]
            if stream.finish == "error":
                output.bad_request = NOT_FINITE not in sampled[row : row + span.logit_rows]
                reason = self._open[output.id].error or ALL_BANNED_ERROR
                output.error = reason if output.bad_request else NOT_FINITE_ERROR
            elif stream.request.logprobs is not None or stream.request.prompt_logprobs:
                self._open[output.id].report(output, flight.sampler, row, span)
                if not (tokens or stream.finish):
                    continue
            self.speculator.learn(stream, len(tokens))
            if stream.finish or not stream.first_token_at:
                stream.first_token_at = stream.first_token_at or now
                output.usage, output.finish = stream.usage(), stream.finish
            if stream.finish:
                del self._open[output.id]
            self._outputs.append(output)

    def _count_time(self, batch: Batch, seconds: float) -> None:
        totals = self.scheduler.totals
        prompt_share = batch.prompt_tokens / max(batch.tokens, 1)
        totals.steps += 1
        totals.prompt_seconds += seconds * prompt_share
        totals.generate_seconds += seconds * (1 - prompt_share)
        self.pace.observe(batch.work, seconds)

    def _refuse(self, request_id: int, reason: str) -> None:
        self._outputs.append(Output(request_id, [], finish="error", error=reason, bad_request=True))

    def _collect_grammars(self) -> None:
        idle = len(self._open) == len(self._compiling) and not self._in_flight
        compiled = wait(self._compiling, LEAD_SECONDS if idle else 0, FIRST_COMPLETED).done
        for job in [job for job in self._compiling if job in compiled]:
            steering = self._compiling.pop(job)
            try:
                steering.matcher = job.result()
                self.scheduler.add(steering.stream)
            except PumiceError as error:
                del self._open[steering.stream.request.id]
                self._refuse(steering.stream.request.id, str(error))

    def _spell(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def _matchers(self) -> "Matchers":
        from pumice.text.matcher import Matchers

        return Matchers(self._tokenizer, self.info.vocabulary)
