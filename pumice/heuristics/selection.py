"""Turns a device, an op and the rules into a plan. Pure: no Vulkan and no model."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.device_facts import DeviceFacts
from pumice.errors import PumiceError
from pumice.heuristics.overrides import Overrides, Rulebook, rulebook, variant
from pumice.heuristics.rules import Facts, Rule
from pumice.heuristics.vocabulary import FLOAT_TYPES, OPTIONS, constants_of
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.kernel import Constants, Kernel, UnrunnableError, require
from pumice.kernels.ops import Op

NO_OVERRIDES = Overrides()
MOST_ATTEMPTS = 64  # subsets of adjustments to try for one kernel


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    columns: int  # the width of this chunk
    constants: Constants


@dataclass(frozen=True)
class Plan:
    op: Op
    dispatches: tuple[Dispatch, ...]  # one kernel; their columns add up to n
    fuse: bool  # the epilogue runs inside the matmul
    defer_norm: bool
    applied: tuple[Rule, ...] = field(compare=False)  # first the rule that proposed the kernel
    lost: Mapping[str, str] = field(compare=False)  # why each other kernel for this op was not chosen
    dropped: Mapping[str, str] = field(compare=False)  # by rule id: adjustments that could not run, and why

    @property
    def rules(self) -> list[str]:
        return [rule.id for rule in self.applied]

    @property
    def kernel(self) -> Kernel:
        return self.dispatches[0].kernel


@dataclass(frozen=True)
class Fit:
    """One kernel with as many of its adjustments as can run."""

    dispatches: tuple[Dispatch, ...]
    applied: list[Rule]
    dropped: dict[str, str]


def select(device: DeviceFacts, op: Op, overrides: Overrides = NO_OVERRIDES) -> Plan:
    """Rules propose kernels, strongest rule first. The first proposal that is allowed and can run is the plan."""
    book = rulebook(device, overrides)
    facts = op_facts(book, op)
    rules = [rule for rule in book.for_op(op.name) if rule.guard.may_hold(facts)]
    lost: dict[str, str] = {}
    vetoes: list[Rule] = []
    for proposer, kernel in _proposals(rules, facts):
        if kernel.name in lost:
            continue
        if veto := next((book.withdrawn[need] for need in kernel.needs if need in book.withdrawn), None):
            lost[kernel.name] = f"{veto.id} withdraws {', '.join(veto.withdraw)}"
            vetoes.append(veto)
            continue
        try:
            fit = fit_kernel(book, kernel, op, rules)
        except UnrunnableError as error:
            lost[kernel.name] = str(error)
            continue
        chunks = _chunk_facts(facts, kernel, [dispatch.columns for dispatch in fit.dispatches])
        stronger = reversed(rules[rules.index(proposer) + 1 :])
        if veto := next((rule for rule in stronger if kernel.name in rule.forbid and _holds(rule, chunks)), None):
            lost[kernel.name] = f"{veto.id} forbids it"
            vetoes.append(veto)
            continue
        deciders = {name: rule for rule in rules for name in rule.options if _holds(rule, chunks)}
        options = {**OPTIONS, **{name: rule.options[name] for name, rule in deciders.items()}}
        applied = tuple(dict.fromkeys([proposer, *fit.applied, *vetoes, *deciders.values()]))
        for other in KERNELS.values():
            if other.op == op.name and other is not kernel and other.name not in lost:
                lacking = [need for need in other.needs if not getattr(book.subject, need)]
                lost[other.name] = f"the device lacks {lacking[0]}" if lacking else f"{proposer.id} outranks it"
        return Plan(op, fit.dispatches, applied=applied, lost=lost, dropped=fit.dropped, **options)
    reasons = "; ".join(f"{name}: {reason}" for name, reason in lost.items()) or "there is no kernel for this op"
    raise PumiceError(f"no kernel can run {op} on {device.name} ({reasons})")


def op_facts(book: Rulebook, op: Op) -> Facts:
    facts = {**vars(op), **book.facts, "op": op.name}
    if "type" in facts:
        facts["quantized"] = facts["type"] not in FLOAT_TYPES
    return facts


def fit_kernel(book: Rulebook, kernel: Kernel, op: Op, rules: Sequence[Rule]) -> Fit:
    """Tries the kernel with all its adjustments, then without the weakest, and so on. Raises UnrunnableError."""
    for need in kernel.needs:
        require(getattr(book.subject, need) and getattr(book.device, need), f"the device lacks {need}")
    facts = {**op_facts(book, op), "kernel": kernel.name, "family": kernel.family}
    strongest_first = [
        rule
        for rule in reversed(rules)
        if rule.adjusts and (not rule.use or kernel.name in rule.use) and rule.guard.may_hold(facts)
        if "columns" in rule.guard.keys or rule.guard.holds(facts)
    ]
    reasons: dict[Rule | None, str] = {}
    subsets = itertools.product((True, False), repeat=len(strongest_first))
    for keep in (*itertools.islice(subsets, MOST_ATTEMPTS), ()):
        kept = list(itertools.compress(strongest_first, keep))
        try:
            dispatches, applied = _adjust(book, kernel, op, facts, kept[::-1])
        except UnrunnableError as error:
            reasons |= dict.fromkeys([None, *kept], str(error))
        else:
            dropped = {rule.id: reasons[rule] for rule in strongest_first if rule not in kept}
            return Fit(dispatches, applied, dropped)
    raise UnrunnableError(reasons[None])


def split_columns(count: int, widths: Sequence[int]) -> list[int]:
    """Takes the widest chunk that fits, again and again. What none of the widths fits is a chunk of its own."""
    chunks = []
    for width in widths:
        whole, count = divmod(count, width)
        chunks += [width] * whole
    return [*chunks, count] if count or not chunks else chunks


def _proposals(rules: Sequence[Rule], facts: Facts) -> Iterator[tuple[Rule, Kernel]]:
    for rule in reversed(rules):
        for kernel in map(KERNELS.__getitem__, rule.use):
            if kernel.op == facts["op"] and _holds(rule, _chunk_facts(facts, kernel, [facts.get("n", 1)])):
                yield rule, kernel


def _chunk_facts(facts: Facts, kernel: Kernel, widths: Sequence[object]) -> list[Facts]:
    return [{**facts, "kernel": kernel.name, "family": kernel.family, "columns": width} for width in set(widths)]


def _holds(rule: Rule, chunks: Sequence[Facts]) -> bool:
    return any(map(rule.guard.holds, chunks))


def _adjust(
    book: Rulebook, kernel: Kernel, op: Op, facts: Facts, rules: Sequence[Rule]
) -> tuple[tuple[Dispatch, ...], list[Rule]]:
    """The dispatches under exactly these adjustments, and those of them that no stronger one overwrote."""
    count = getattr(op, "n", 1)
    chunking = [rule for rule in rules if rule.chunks is not None and rule.guard.holds({**facts, "columns": count})][
        -1:
    ]
    widths = split_columns(count, chunking[0].chunks or () if chunking else ())
    require(len(widths) == 1 or kernel.name.startswith("matvec"), "only mat-vec kernels run in chunks")
    effective = set(chunking)
    defaults = constants_of(kernel.name)
    dispatches = {}
    for width in set(widths):
        chosen: Constants = {}
        authors: dict[str, list[Rule]] = {}
        for rule in rules:
            if rule.guard.holds({**facts, "columns": width}):
                for name in rule.constants.keys() & defaults.keys():
                    chosen[name], authors[name] = rule.constants[name], [rule]
                for name in rule.scale.keys() & defaults.keys():
                    chosen[name] = chosen.get(name, defaults[name]) * rule.scale[name]
                    authors.setdefault(name, []).append(rule)
        effective.update(*authors.values())
        chunk = op if width == count else dataclasses.replace(op, n=width)  # type: ignore[arg-type]
        dispatches[width] = Dispatch(kernel, width, _settle(book, kernel, chunk, chosen))
    return tuple(dispatches[width] for width in widths), [rule for rule in rules if rule in effective]


def _settle(book: Rulebook, kernel: Kernel, op: Op, chosen: Constants) -> Constants:
    if book.overrides.profile:
        kernel.settle(book.subject, op, chosen)
    constants = kernel.settle(book.device, op, chosen)
    rejected = book.overrides.rejected
    require(not rejected or variant(kernel, constants) not in rejected, "it failed verification")
    return constants
