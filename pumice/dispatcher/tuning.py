"""Lets measurements decide: the search behind `pumice tune`, and the confirmation of rules at a first start."""

import logging
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.dispatcher.dispatcher import Dispatcher, Progress
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.workloads import AttentionWork, Bench, ModelWork, workloads_of
from pumice.errors import DeviceLostError, OutOfDeviceMemoryError, PumiceError
from pumice.heuristics import Overrides, rulebook
from pumice.heuristics.candidates import Candidate, first_candidates, step_count, width_ranges
from pumice.heuristics.saved import read_confirmations, save_confirmations

log = logging.getLogger(__name__)

LEAST_GAIN = 0.03
DUEL_ROUNDS = 5
SEARCH_SHARE = 0.7  # of the time; the rest verifies the winners and times them again
FIRST_SHARE = 0.15  # of the work, roughly: each kernel as the rules give it
STEP_SHARE = 0.6  # of the time left for searching, the most that one step may take
RUNNER_UP = 1.25  # a second kernel this close to the best one is tuned too
BATCH_CANDIDATES = 6 * (os.cpu_count() or 1)  # compiled together, between two looks at the clock
MOST_LOGIT_ROWS = 64


@dataclass
class Case:
    """A workload over a range of widths. The search runs at the widest."""

    work: ModelWork
    widths: range
    calls: int
    baseline: float = math.inf
    times: dict[Candidate, float] = field(default_factory=dict)
    seen: dict[str, float] = field(default_factory=dict)  # by plan: different candidates often settle to the same one

    def ranking(self) -> list[Candidate]:
        return sorted((each for each, seconds in self.times.items() if seconds < math.inf), key=self.times.__getitem__)

    def leaders(self) -> list[Candidate]:
        """The best candidate of each of the kernels that are worth more time."""
        best = sorted({each.kernel: each for each in reversed(self.ranking())}.values(), key=self.times.__getitem__)
        return [each for each in best[:2] if self.times[each] <= RUNNER_UP * self.times[best[0]]]

    @property
    def promise(self) -> float:
        """Seconds that the best candidate may save for each token."""
        return (self.baseline - min(self.times.values(), default=self.baseline)) * self.calls / self.widths[-1]


Proposal = tuple[Case, Candidate | None]  # without a candidate, the rules' own plan


@dataclass(frozen=True)
class Verdict:
    case: Case
    winner: Candidate | None  # none where the rules' own choice stands
    before: float = 0.0
    after: float = 0.0


def cases_of(workloads: Mapping[ModelWork, int], most_columns: int) -> list[Case]:
    """`workloads` are a step's, in order, so the last is the head, which only sampled rows go through."""
    ranges = [widths for widths in width_ranges() if widths[0] <= most_columns]
    head = list(workloads)[-1]
    cases = []
    for work, calls in workloads.items():
        own = [widths for widths in ranges if work != head or widths[-1] <= MOST_LOGIT_ROWS]
        if isinstance(work, AttentionWork):
            own = [range(1, 2), *([range(2, ranges[-1].stop)] if most_columns > 1 else [])]
        cases += [Case(work.at(widths[-1]), widths, calls) for widths in own]
    return sorted(cases, key=lambda case: case.widths[-1])


class Tuner:
    def __init__(self, bench: Bench, seconds: float, progress: Progress = lambda _: None) -> None:
        self._bench, self._dispatcher = bench, bench.dispatcher
        self._start, self._seconds, self._progress = time.monotonic(), seconds, progress
        self.cut_short = False

    def run(self, cases: Sequence[Case]) -> list[Verdict]:
        """A verdict for each case that there was time for."""
        proposals = [(case, each) for case in cases for each in (None, *first_candidates(case.work.ops[0]))]
        steps = step_count()
        self._search(proposals, until=SEARCH_SHARE, done=(0, FIRST_SHARE))
        for step in range(steps):
            proposals = [(case, each) for case in cases for best in case.leaders() for each in best.neighbours(step)]
            random.Random(0).shuffle(proposals)  # so that a shortage of time falls on all cases alike
            left = (SEARCH_SHARE - self._spent()) * (1 if step == steps - 1 else STEP_SHARE)
            start, end = (FIRST_SHARE + (SEARCH_SHARE - FIRST_SHARE) * at / steps for at in (step, step + 1))
            self._search(proposals, until=self._spent() + left, done=(start, end))
        timed = sorted((case for case in cases if case.baseline < math.inf), key=lambda case: -case.promise)
        finals = [(case, each) for case in timed for best in self._finalists(case)[:1] for each in (None, best)]
        self._build((case.work.at(case.widths[0]), self._planner(each)) for case, each in finals)
        return [
            self._decide(case)
            for done, case in enumerate(timed)
            if self._in_time(1, SEARCH_SHARE + (1 - SEARCH_SHARE) * done / len(timed))
        ]

    def _spent(self) -> float:
        return (time.monotonic() - self._start) / self._seconds

    def _in_time(self, until: float, done: float) -> bool:
        """`until` is a share of the time, and `done` a share of the work."""
        spent = self._spent()
        self._progress(min(1, max(spent, done)))
        self.cut_short |= spent >= until
        return spent < until

    def _search(self, proposals: Sequence[Proposal], until: float, done: tuple[float, float]) -> None:
        for start in range(0, len(proposals), BATCH_CANDIDATES):
            if self._in_time(until, done[0] + (done[1] - done[0]) * start / len(proposals)):
                self._time(proposals[start : start + BATCH_CANDIDATES])

    def _planner(self, candidate: Candidate | None) -> Planner:
        if candidate is None:
            return self._dispatcher.planner
        return Planner(self._dispatcher.facts, self._dispatcher.overrides.adding(candidate.rule()))

    def _build(self, trials: Iterable[tuple[ModelWork, Planner]]) -> None:
        trials = list(trials)
        self._dispatcher.build(
            launch.variant for work, planner in trials for launch in work.trace(self._bench, planner)
        )
        if trials:
            self._bench.warm_up(trials[0][0], 0.1)

    def _time(self, proposals: Sequence[Proposal]) -> None:
        trials = [(case, each, self._planner(each)) for case, each in proposals if each not in case.times]
        trials = [(case, each, planner) for case, each, planner in trials if _follows(planner, case.work, each)]
        self._build((case.work, planner) for case, _, planner in trials)
        for case, candidate, planner in trials:
            plans = _signature(planner, case.work)
            if plans not in case.seen:
                case.seen[plans] = _measure(self._bench, case.work, planner, give_up=3 * case.baseline + 1e-4)
            if candidate:
                case.times[candidate] = case.seen[plans]
            else:
                case.baseline = case.seen[plans]

    def _finalists(self, case: Case) -> list[Candidate]:
        return [each for each in case.ranking()[:2] if case.times[each] < (1 - LEAST_GAIN) * case.baseline]

    def _decide(self, case: Case) -> Verdict:
        """The best of many noisy timings flatters itself, so it is timed afresh, turn about with the rules' plan."""
        narrowest, rules = case.work.at(case.widths[0]), self._dispatcher.planner
        for candidate in self._finalists(case):
            planner = self._planner(candidate)
            if any(map(self._dispatcher.verify, case.work.trace(self._bench, planner))):
                continue
            self._bench.warm_up(case.work, 0.3)  # the GPU sat idle while NumPy verified
            before, after = duel(self._bench, case.work, rules, planner)
            if not beats(after, before):
                continue
            if narrowest == case.work or not beats(*duel(self._bench, narrowest, rules, planner)):
                return Verdict(case, candidate, statistics.median(before), statistics.median(after))
        return Verdict(case, None)


def duel(bench: Bench, work: ModelWork, first: Planner, second: Planner) -> tuple[list[float], list[float]]:
    pairs = [(_measure(bench, work, first), _measure(bench, work, second)) for _ in range(DUEL_ROUNDS)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def beats(times: Sequence[float], others: Sequence[float]) -> bool:
    """Faster by a margin, both typically and at best, and with no overlap but for one outlier on each side."""
    apart = sorted(times)[-2] < sorted(others)[1]
    return apart and all(figure(times) < (1 - LEAST_GAIN) * figure(others) for figure in (statistics.median, min))


def confirm_rules(dispatcher: Dispatcher, trace: Callable[[], Iterable[Launch]]) -> None:
    """Times each unconfirmed rule that bears on these launches against the plans without it; keeps the faster."""
    decided = read_confirmations(dispatcher.facts)
    pending = [rule for rule in rulebook(dispatcher.facts, dispatcher.overrides).to_confirm if rule.id not in decided]
    if not pending:
        return
    workloads = workloads_of(trace())
    with Bench(dispatcher) as bench:
        for rule in reversed(pending):  # later rules refine earlier ones, which are then judged at their best
            without = dispatcher.overrides.without(rule.id)
            try:
                seconds = _time_both(bench, workloads, without)
            except OutOfDeviceMemoryError:
                log.warning("Rule %s applies unconfirmed: there is no memory left to time it", rule.id)
                continue
            if seconds is None:
                continue
            kept = seconds[0] <= seconds[1]
            message = "Rule %s is %s: %.0f us with it, %.0f us without"
            log.info(message, rule.id, "kept" if kept else "dropped", seconds[0] * 1e6, seconds[1] * 1e6)
            save_confirmations(dispatcher.facts, {rule.id: kept})
            if not kept:
                dispatcher.overrides = without


def _time_both(bench: Bench, workloads: Mapping[ModelWork, int], other: Overrides) -> tuple[float, float] | None:
    """Seconds under the dispatcher's rules and under the others, over the workloads whose plans differ."""
    planners = bench.dispatcher.planner, Planner(bench.dispatcher.facts, other)
    differing = [work for work in workloads if _signature(planners[0], work) != _signature(planners[1], work)]
    if not differing:
        return None
    launches = [launch for work in differing for planner in planners for launch in work.trace(bench, planner)]
    bench.dispatcher.build(launch.variant for launch in launches)
    bench.warm_up(differing[0], 0.5)
    totals = [0.0, 0.0]
    for work in differing:
        for side, times in enumerate(duel(bench, work, *planners)):
            totals[side] += workloads[work] * statistics.median(times)
    return totals[0], totals[1]


def _measure(bench: Bench, work: ModelWork, planner: Planner, give_up: float = math.inf) -> float:
    try:
        return bench.measure(work, planner, give_up)
    except (DeviceLostError, OutOfDeviceMemoryError):
        raise
    except PumiceError:  # the driver refused the pipeline
        return math.inf


def _follows(planner: Planner, work: ModelWork, candidate: Candidate | None) -> bool:
    """Whether the candidate can run as it is, and no switch forbids it."""
    plans = map(planner.plan, work.ops)
    return candidate is None or all(
        plan.kernel.name == candidate.kernel and "candidate" not in plan.dropped for plan in plans
    )


def _signature(planner: Planner, work: ModelWork) -> str:
    plans = map(planner.plan, work.ops)
    return repr(
        [
            (
                plan.kernel.name,
                plan.fuse,
                plan.defer_norm,
                [(each.columns, sorted(each.constants.items())) for each in plan.dispatches],
            )
            for plan in plans
        ]
    )
