"""Submits steps to the device, two at a time."""

import time
from collections.abc import Sequence

from pumice.engine.sampler import Logits, Rows, Sampler
from pumice.gpu.transfer import Transfer
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.forward import Forward
from pumice.models.span import Span


class Flight:
    """A submitted step. Its results last until the next step but one is started."""

    def __init__(self, transfer: Transfer, late_transfer: Transfer, sampler: Sampler) -> None:
        self.transfer, self._late_transfer, self.sampler = transfer, late_transfer, sampler
        self.submitted_at = 0.0

    def sample(self, rows: Rows) -> None:
        """For a step that was started without its rows."""
        self._late_transfer.submit(self.sampler.prepare(rows))

    def done(self) -> bool:
        return self.transfer.done() and self._late_transfer.done()

    def wait(self) -> None:
        self.transfer.wait()
        self._late_transfer.wait()

    def tokens(self) -> list[int]:
        self.wait()
        return self.sampler.tokens()


class Runner:
    def __init__(self, forward: Forward, vocabulary: int) -> None:
        """It samples no token past `vocabulary`."""
        self.forward, self.vocabulary = forward, min(vocabulary, forward.model.config.vocabulary)
        self.forwards: Sequence[Forward] = [forward]  # on all devices
        dispatcher, rows = forward.dispatcher, forward.limits.logit_rows
        self._always_apart = bool(dispatcher.switches.max_nodes_per_submit)
        logits = Logits(forward.logits, rows, forward.logit_stride, self.vocabulary, forward.last_sampled)
        self._flights = [
            Flight(
                Transfer(dispatcher.gpu, forward.staging_bytes),
                Transfer(dispatcher.gpu, 0),
                Sampler(dispatcher, logits),
            )
            for _ in range(2)
        ]

    @property
    def sampler(self) -> Sampler:
        return self._flights[0].sampler

    def start(
        self,
        spans: Sequence[Span],
        copies: Sequence[tuple[int, int]],
        rows: Rows | None,
        long: bool = False,
        twin_copies: Sequence[tuple[int, int]] = (),
    ) -> Flight:
        """Without `rows` only the logits are computed, until `Flight.sample`. A `long` step goes in pieces."""
        self._flights.reverse()
        flight = self._flights[0]
        flight.wait()
        commands = self.forward.prepare(spans, flight.transfer, copies, twin_copies)
        sampling = [] if rows is None else flight.sampler.prepare(rows)
        flight.transfer.submit([*commands, *sampling], apart=long or self._always_apart)
        flight.submitted_at = time.perf_counter()
        return flight

    def wait(self) -> None:
        for flight in self._flights:
            flight.wait()

    def time_slice(self, position: int, count: int) -> float:
        """Seconds to compute tokens whose keys and values all go to the scratch page."""
        span = Span(
            0,
            [token % self.vocabulary for token in range(count)],
            position,
            [0] * ceil_div(position + count, PAGE_TOKENS),
            0,
        )
        flight = self.start([span], (), Rows(), long=count > 1)
        flight.wait()
        return time.perf_counter() - flight.submitted_at
