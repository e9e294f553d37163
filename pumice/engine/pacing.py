"""How much a step may compute, given how fast the device is."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pumice.models.tracing import padded_width, unpadded_width
from pumice.storage import save_cache

STREAM_SECONDS = 0.04  # a step's length while streams wait for it
WATCHDOG_SECONDS = 0.45
LEAST_PROMPT_WORK = 16
SAME_SPEED = 1.5  # timings within this factor are of one device on different days


@dataclass(frozen=True, slots=True)
class Budget:
    tokens: int
    work: float = math.inf  # a token at the start of a prompt is one unit
    doubling_depth: float = math.inf  # where attention makes a token cost two
    step_tokens: float = math.inf  # as many as take the time that any step takes
    # Where reading the weights is slow, a step wide enough to need them all costs `knee`, and `share` for each token.
    knee: float = 0.0
    share: float = 1.0

    def width_cost(self, tokens: int) -> float:
        return min(tokens, self.knee + self.share * tokens)

    def cost(self, position: int, count: int, tokens_spent: int = 0) -> float:
        attention = count * (position + count / 2) / self.doubling_depth
        return self.width_cost(tokens_spent + count) - self.width_cost(tokens_spent) + attention

    def slice(self, position: int, wanted: int, tokens_spent: int, work_spent: float) -> int:
        """How many of the `wanted` tokens from `position` on still fit."""
        count = min(wanted, self.tokens - tokens_spent)
        while count > 0 and self.cost(position, count, tokens_spent) > self.work - work_spent:
            # Down to the next round total, since steps are padded to round widths.
            total = tokens_spent + count - 1
            unit = 1 << max(total.bit_length() - 2, 0)
            count = total // unit * unit - tokens_spent
        return max(count, 0)

    def without_waste(self, count: int, tokens_spent: int) -> int:
        """A step's last slice, less its last few tokens if padding them would cost more than a step of their own."""
        total = tokens_spent + count
        kept = unpadded_width(total) - tokens_spent
        return kept if kept > 0 and padded_width(total, self.tokens) - total > self.step_tokens else count


def _bound_by_weights(one_token: float, narrower: float, twice_as_wide: float) -> bool:
    """From seconds: whether more tokens cost little, or less and less as they share more experts."""
    return twice_as_wide < 1.3 * narrower or twice_as_wide - one_token < 1.9 * (narrower - one_token)


class Pace:
    """A step takes about `fixed + unit * work` seconds.

    The figures are kept from start to start, so that a lone request is always sliced alike and gives the same text.
    Only the budget for steps that several requests share follows the clock.
    """

    token_cost = 0.08  # what a drafted token adds to a one-token step

    def __init__(
        self, tokens: int, fixed: float, unit: float, doubling_depth: float, knee: float = 0.0, share: float = 1.0
    ) -> None:
        self.tokens, self.fixed, self.unit, self.doubling_depth = tokens, fixed, unit, doubling_depth
        self.knee, self.share = knee, share
        # Seconds measured over seconds expected, for steps that are mostly prompt and for the rest.
        self._drift = self._narrow_drift = 1.0

    @classmethod
    def measure(cls, run: Callable[[int, int], float], tokens: int, context: int) -> "Pace":
        """`run(position, count)` computes a slice and returns the seconds that it took."""

        def best(count: int, runs: int = 2) -> float:
            return min(run(0, count) for _ in range(runs))

        fixed = best(1, runs=3)
        most = max(min(tokens, context // 2, 256), 1)
        count = min(32, most)
        while (seconds := run(0, count)) < WATCHDOG_SECONDS / 8 and count < most:
            count = min(count * 4, most)
        seconds = min(seconds, run(0, count))
        unit = wide_unit = max(seconds - fixed, seconds / 2) / count
        knee = 0.0
        if count < most:  # slow, but perhaps no slower for more tokens, as with weights in host memory
            narrower = best(count // 2)
            while _bound_by_weights(fixed, narrower, seconds) and 2 * count <= most:
                count, narrower, seconds = 2 * count, seconds, best(2 * count)
            slope = 2 * max(seconds - narrower, seconds / 8) / count
            wide_unit, knee = min(unit, slope), max(seconds - fixed - slope * count, 0) / unit
        depth = min(context - count, 4096)
        attention = max(run(depth, count) - seconds, seconds / 50)
        return cls(tokens, fixed, unit, max(depth, 1) * unit * count / attention, knee, wide_unit / unit)

    def as_before(self, path: Path) -> "Pace":
        """The figures saved at an earlier start, unless the device's speed has really changed since."""
        with suppress(OSError, ValueError, TypeError, ZeroDivisionError):
            saved = Pace(self.tokens, *map(float, json.loads(path.read_bytes())))
            ratios = [saved._slice_seconds(*at) / self._slice_seconds(*at) for at in ((0, 64), (0, 256), (16_384, 256))]
            if saved.unit > 0 and all(1 / SAME_SPEED < ratio < SAME_SPEED for ratio in ratios):
                return saved
        save_cache(path, json.dumps([self.fixed, self.unit, self.doubling_depth, self.knee, self.share]).encode())
        return self

    def _slice_seconds(self, position: int, count: int) -> float:
        return self.seconds(self.budget(0).cost(position, count))

    def budget(self, decoding: int) -> Budget:
        # As long for arithmetic as for reading the weights, up to a limit: the step is submitted in only a few pieces.
        reading = self.knee * self.unit
        seconds = max(WATCHDOG_SECONDS - self.fixed, reading + min(self.fixed + reading, 2 * WATCHDOG_SECONDS))
        if decoding:
            # Where one token takes most of the allowance, prompts would crawl: there streams wait a few steps' time.
            # And a few prompt tokens already need most of the experts, so the step that reads those takes many more.
            shared = max(STREAM_SECONDS / self._drift - self.fixed, 3 * self.fixed, 1.5 * reading)
            seconds = min(seconds, shared)
        step_tokens = (self.fixed / self.unit + self.knee) / self.share
        costs = Budget(self.tokens, math.inf, self.doubling_depth, step_tokens, self.knee, self.share)
        return replace(costs, work=max(seconds / self.unit, costs.width_cost(decoding) + LEAST_PROMPT_WORK))

    def seconds(self, work: float) -> float:
        return (self.fixed + self.unit * work) * (self._narrow_drift if self._narrow(work) else self._drift)

    def _narrow(self, work: float) -> bool:
        return self.unit * work < 2 * self.fixed

    def observe(self, work: float, seconds: float) -> None:
        # Bounded, so that a suspend or a stalled host does not throttle what follows.
        error = min(max(seconds / self.seconds(work), 0.2), 2.0)
        if self._narrow(work):
            self._narrow_drift *= error ** (0.1 if error > 1 else 0.7)  # to expect too much would idle the device
            return
        self._drift *= error ** (0.7 if error > 1 else 0.3)
        if seconds > 2 * WATCHDOG_SECONDS and self._drift > 2:
            self.unit *= 2
            self.knee /= 2  # or the budget, which grows with it, would stay as it is
            self._drift /= 2


class SoftwarePace(Pace):
    """A CPU has no watchdog, and is too slow to measure at start-up. Short steps keep it answering."""

    LONGEST = 256
    token_cost = 0.5

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens, fixed=0.0, unit=0.0, doubling_depth=math.inf)

    def budget(self, decoding: int) -> Budget:
        return Budget(min(self.tokens, max(64, 2 * decoding)) if decoding else self.tokens)

    def observe(self, work: float, seconds: float) -> None:
        self.unit = seconds / max(work, 1)
