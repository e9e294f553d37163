"""What `pumice tune` may try, from configs/tuning.yaml, and the rules that it writes."""

import fnmatch
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pumice.device_facts import DeviceFacts
from pumice.errors import PumiceError
from pumice.heuristics.documents import CONFIGS, FORMAT_VERSION, Value, parse_integer, read_document
from pumice.heuristics.rule_files import number_range, read_guard, read_rules
from pumice.heuristics.rules import Condition, Guard, Layer, Rule
from pumice.heuristics.vocabulary import condition_keys, constants_of
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.ops import Op
from pumice.storage import write_atomically

HEADER = "# Written by `pumice tune`, which will rewrite it. Keep rules of your own in another file.\n"


@dataclass(frozen=True)
class Candidate:
    """A kernel, and where it departs from what the rules give it."""

    kernel: str
    changes: tuple[tuple[str, Any], ...] = ()  # constants, and perhaps "chunks"

    def rule(self) -> Rule:
        """Proposes the candidate for every op that its kernel computes."""
        constants = dict(self.changes)
        chunks = constants.pop("chunks", None)
        guard = Guard((Condition("op", frozenset({KERNELS[self.kernel].op})),))
        return Rule("candidate", "", 0, Layer.TUNED, guard, use=(self.kernel,), constants=constants, chunks=chunks)

    def neighbours(self, step: int) -> Iterator["Candidate"]:
        for values in _entry(self.kernel)["steps"].each()[step : step + 1]:
            settable = {*constants_of(self.kernel), "chunks"}
            axes = {name: [*map(_option, axis.each())] for name, axis in values.fields().items() if name in settable}
            for combination in itertools.product(*axes.values()):
                changes = dict(self.changes) | dict(zip(axes, combination, strict=True))
                yield Candidate(self.kernel, tuple(changes.items()))


def first_candidates(op: Op) -> list[Candidate]:
    entries = {name: _entry(name) for name, kernel in KERNELS.items() if kernel.op == op.name}
    return [
        Candidate(name)
        for name, entry in entries.items()
        if entry and read_guard(entry, condition_keys()).holds(vars(op))
    ]


def step_count() -> int:
    return max(len(entry.fields()["steps"].each()) for entry in _tables()["kernels"].fields().values())


def width_ranges() -> list[range]:
    return [number_range(value) for value in _tables()["widths"].each()]


def tuned_id(ops: Sequence[Op], widths: range) -> str:
    fields = (str(value) for values in _shape(ops).values() for value in values)
    return f"tuned-{'-'.join(fields)}-n{widths[-1]}"


def tuned_rule(
    device: DeviceFacts, ops: Sequence[Op], widths: range, candidate: Candidate, evidence: str
) -> dict[str, Any]:
    """The entry of a rule file that gives the candidate to these ops at these widths. The widest range has no end."""
    last = "" if widths[-1] == width_ranges()[-1][-1] else widths[-1]
    when = {
        "vendor_id": f"0x{device.vendor_id:04x}",
        "device_id": f"0x{device.device_id:04x}",
        "op": ops[0].name,
        **{key: values if len(values) > 1 else values[0] for key, values in _shape(ops).items()},
        "n": widths[0] if len(widths) == 1 else f"{widths[0]}..{last}",
    }
    constants = dict(candidate.changes)
    chunks = {"chunks": list(constants.pop("chunks"))} if "chunks" in constants else {}
    actions = {"use": candidate.kernel, **({"set": constants} if constants else {}), **chunks}
    measured = f"{device.name}, driver {device.driver_version}: {evidence}"
    return {"id": tuned_id(ops, widths), "when": when, **actions, "evidence": {"measured": measured}}


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(HEADER.strip().encode())):
        raise PumiceError(
            f"{path} was not written by `pumice tune`, so it will not be overwritten; choose another file"
        )


def save_tuned(path: Path, entries: Sequence[Mapping[str, Any]], retuned: Iterable[str]) -> None:
    """The file's rules for other shapes stay. Those whose ids are in `retuned` go, replaced or not."""
    try:
        kept = {rule.id for rule in read_rules(path)} - set(retuned)
        earlier = [entry for entry in yaml.safe_load(path.read_bytes())["rules"] if entry["id"] in kept]
    except (PumiceError, LookupError, TypeError):  # missing or damaged
        earlier = []
    document = {
        "version": FORMAT_VERSION,
        "rules": list({entry["id"]: entry for entry in (*earlier, *entries)}.values()),
    }
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=sys.maxsize)
    try:
        write_atomically(path, (HEADER + text).encode())
    except OSError as error:
        raise PumiceError(f"cannot write {path}: {error.strerror}") from error


def _shape(ops: Sequence[Op]) -> dict[str, list[Any]]:
    return {key: list(dict.fromkeys(vars(op)[key] for op in ops)) for key in vars(ops[0]) if key != "n"}


@cache
def _tables() -> dict[str, Value]:
    return read_document(CONFIGS / "tuning.yaml", ("widths", "kernels"))


@cache
def _entry(kernel: str) -> dict[str, Value]:
    """The first entry whose name or pattern fits."""
    entries = _tables()["kernels"].fields()
    return next(
        (
            entry.fields("key", ("when", "steps"))
            for name, entry in entries.items()
            if fnmatch.fnmatchcase(kernel, name)
        ),
        {},
    )


def _option(value: Value) -> int | str | tuple[int, ...]:
    if isinstance(value.node, yaml.SequenceNode):
        return tuple(item.integer() for item in value.each())
    return value.word() if parse_integer(value.word()) is None else value.integer()
