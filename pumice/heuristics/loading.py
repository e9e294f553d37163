"""Gathers the overrides for a device from the command line's files, the environment and the cache."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pumice.device_facts import DeviceFacts
from pumice.errors import PumiceError
from pumice.heuristics.devices import load_profile
from pumice.heuristics.documents import suggestion
from pumice.heuristics.overrides import Overrides, Rulebook, rulebook
from pumice.heuristics.rule_files import kernels_in_scope, read_rules
from pumice.heuristics.rules import Layer, Rule
from pumice.heuristics.saved import read_confirmations, tuning_path
from pumice.heuristics.selection import fit_kernel, op_facts
from pumice.heuristics.switches import active_switches
from pumice.heuristics.vocabulary import op_record
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.kernel import UnrunnableError
from pumice.kernels.ops import Op

log = logging.getLogger(__name__)

# An ordinary op, on which a user's constants are tried where the rule's conditions leave a field open.
TYPICAL_OP = {"type": "q4_0", "m": 4096, "k": 4096, "head_size": 128, "group": 4, "swap": "0-2"}
TYPICAL_WIDTHS = (1, 16, 512)


def load_overrides(
    device: DeviceFacts,
    *,
    rule_files: Iterable[str | Path] | str | Path = (),
    profile: str | Path | DeviceFacts | None = None,
    deterministic: bool = False,
    environ: Mapping[str, str] = os.environ,
) -> Overrides:
    """Raises PumiceError for a mistake in a file. Under a profile, nothing measured on `device` is loaded."""
    subject = load_profile(profile) if isinstance(profile, str | Path) else profile
    paths = [rule_files] if isinstance(rule_files, str | Path) else rule_files
    user_rules: list[Rule] = []
    for path in paths:
        user_rules += (found := read_rules(Path(path), Layer.USER))
        if not found:
            log.warning("%s holds no rules", path)
    verdicts = {} if subject else read_confirmations(device)
    overrides = Overrides(
        rules=(*([] if subject else read_tuned_rules(device)), *user_rules),
        switches=active_switches(environ),
        profile=subject,
        deterministic=deterministic,
        left_out=frozenset(rule_id for rule_id, kept in verdicts.items() if not kept),
    )
    book = rulebook(subject or device, overrides)
    for rule in user_rules:
        _check_skips(book, rule)
        _check_limits(book, rule)
    return overrides


def read_tuned_rules(device: DeviceFacts) -> list[Rule]:
    path = tuning_path(device)
    try:
        return read_rules(path, Layer.TUNED) if os.path.exists(path) else []
    except PumiceError as error:
        log.warning("ignoring the tuned rules; run `pumice tune` again (%s)", error)
        return []


def _check_skips(book: Rulebook, rule: Rule) -> None:
    ids = {known.id for known in book.known}
    for unknown in rule.skip - ids:
        raise PumiceError(f"{rule.location}: there is no rule {unknown!r} to skip; {suggestion(unknown, ids)}")


def _check_limits(book: Rulebook, rule: Rule) -> None:
    """Refuses constants with which no kernel runs on this device. Those that only suit some shapes are fine."""
    reasons, most = [], book.subject.max_workgroup
    workgroup = int(rule.constants.get("workgroup", 0))
    if rule in book.rules and workgroup > most:  # some kernels would shrink it and say nothing
        problem = f"on {book.subject.name}, workgroup {workgroup} is not in 1..{most}"
        raise PumiceError(f"{rule.file}:{rule.adjustment_line}: {problem}; change the value, or narrow `when`")
    for name in kernels_in_scope(rule.guard, rule.use) if rule.adjusts and rule in book.rules else ():
        kernel = KERNELS[name]
        for op in _sample_ops(kernel.op, rule):
            rules = [other for other in book.for_op(op.name) if other.guard.may_hold(op_facts(book, op))]
            try:
                fit = fit_kernel(book, kernel, op, rules[: rules.index(rule) + 1] if rule in rules else [])
            except UnrunnableError:
                continue
            if rule in fit.applied:
                return
            if rule.id in fit.dropped:
                reasons.append(
                    f"{name} cannot run with rule {rule.id!r} on {book.subject.name}: {fit.dropped[rule.id]}"
                )
    if reasons:
        raise PumiceError(f"{rule.file}:{rule.adjustment_line}: {reasons[0]}; change the value, or narrow `when`")


def _sample_ops(name: str, rule: Rule) -> Iterator[Op]:
    record = op_record(name)
    for width in TYPICAL_WIDTHS:
        values: dict[str, object] = {**TYPICAL_OP, "n": width}
        for condition in rule.guard.when:
            if not condition.holds(values) and (condition.values or condition.ranges):
                values[condition.key] = (
                    max(condition.ranges[0].start, 1) if condition.ranges else min(condition.values, key=str)
                )
        values["name"] = name
        fields = [
            field
            for field in dataclasses.fields(record)
            if field.name in values or field.default is dataclasses.MISSING
        ]
        yield record(**{field.name: values.get(field.name, 1) for field in fields})
