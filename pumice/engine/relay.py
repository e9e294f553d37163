"""Runs a model whose layers are split over several devices. They take turns, and the host carries the stream."""

import time
from collections.abc import Sequence

import numpy as np

from pumice.engine.runner import Flight, Runner
from pumice.engine.sampler import Rows
from pumice.gpu.memory import Buffer
from pumice.gpu.transfer import Transfer
from pumice.models.forward import Forward
from pumice.models.span import Span


class Relay(Runner):
    """A runner of the last part. `start` runs the earlier ones to their end before it submits that."""

    def __init__(self, forwards: Sequence[Forward], vocabulary: int) -> None:
        super().__init__(forwards[-1], vocabulary)
        self.forwards = forwards
        self._transfers = [Transfer(each.dispatcher.gpu, each.staging_bytes) for each in forwards[:-1]]

    def start(
        self,
        spans: Sequence[Span],
        copies: Sequence[tuple[int, int]],
        rows: Rows | None,
        long: bool = False,
        twin_copies: Sequence[tuple[int, int]] = (),
    ) -> Flight:
        self.wait()  # the first device embeds what the last has sampled
        began, first, last = time.perf_counter(), self.forwards[0], self.forward
        _carry(last, last.last_sampled, first, first.last_sampled)
        for transfer, forward, following in zip(self._transfers, self.forwards, self.forwards[1:], strict=False):
            transfer.submit(forward.prepare(spans, transfer, copies, twin_copies), apart=long or self._always_apart)
            transfer.wait()
            if spans:
                _carry(forward, forward.stream(spans), following, following.stream(spans))
        flight = super().start(spans, copies, rows, long, twin_copies)
        flight.submitted_at = began
        return flight


def _carry(giver: Forward, source: Buffer, taker: Forward, target: Buffer) -> None:
    taker.dispatcher.transfer.write(target, giver.dispatcher.transfer.read(source, np.uint8))
