"""Plans as plain data, for `pumice explain` and the server's /kernels routes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pumice.device_facts import DeviceFacts
from pumice.errors import PumiceError
from pumice.heuristics.devices import device_class, load_profile, profile_names
from pumice.heuristics.documents import parse_integer, suggestion
from pumice.heuristics.loading import load_overrides
from pumice.heuristics.overrides import Overrides
from pumice.heuristics.selection import Plan, select
from pumice.heuristics.vocabulary import condition_keys, op_record
from pumice.kernels.attentions import CACHE_BITS
from pumice.kernels.copies import ELEMENT_BYTES, permuted_copy
from pumice.kernels.ops import Copy, Op

LARGEST_EXTENT = 1 << 24
TYPES_OF_OP = {"flash_attn": tuple(CACHE_BITS), "copy": tuple(ELEMENT_BYTES)}


def op_label(op: Op, without: str = "") -> str:
    fields = {name: value for name, value in vars(op).items() if name not in ("name", "type", without)}
    return " ".join(
        [op.name, *([op.type] if hasattr(op, "type") else []), *(f"{key}={value}" for key, value in fields.items())]
    )


def plan_report(plan: Plan) -> dict[str, Any]:
    return {
        "op": {"name": plan.op.name, **vars(plan.op)},
        "rules": plan.rules,
        "dispatches": [
            {
                "kernel": dispatch.kernel.name,
                "family": dispatch.kernel.family,
                "reduction": "subgroup" if dispatch.kernel.family.startswith("coopmat") else "shared",
                **dispatch.constants,
                "columns": dispatch.columns,
            }
            for dispatch in plan.dispatches
        ],
        "fuse": plan.fuse,
        "defer_norm": plan.defer_norm,
        "sources": {
            rule.id: {"file": rule.file, "line": rule.line, "evidence": rule.evidence} for rule in plan.applied
        },
        "lost": dict(plan.lost),
        "dropped": dict(plan.dropped),
    }


def kernels_report(device: DeviceFacts, overrides: Overrides, ops: Iterable[Op]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(ops))
    return {
        "device": device.name,
        "class": device_class(overrides.profile or device),
        "profile": overrides.profile and overrides.profile.name,
        "switches": sorted(name.upper() for name in overrides.switches),
        "substitutions": substitutions(device, overrides, distinct),
        "plans": [plan_report(select(device, op, overrides)) for op in distinct],
    }


def plan_for(
    device: DeviceFacts | str | Path,
    op: str = "mul_mat",
    *,
    rules: Iterable[str | Path] | str | Path = (),
    deterministic: bool = False,
    **description: object,
) -> Plan:
    """`pumice.select`: the plan for one op, described as to `pumice explain`, on a profile or a `Device.facts`."""
    facts = device if isinstance(device, DeviceFacts) else load_profile(device)
    profile = None if facts is device else facts
    overrides = load_overrides(facts, rule_files=rules, profile=profile, deterministic=deterministic)
    return select(facts, make_op(op, **description), overrides)


def select_report(device: DeviceFacts, overrides: Overrides, request: object) -> dict[str, Any]:
    """Answers `{"op", "type", "shape", "profile"}`. A request may name a shipped profile, but never a file."""
    if not isinstance(request, Mapping):
        raise PumiceError('expected an object such as {"op": "mul_mat", "type": "q8_0", "shape": [4096, 1, 4096]}')
    known = ("op", "type", "shape", "epilogue", "permute", "profile")
    for key in request.keys() - set(known):
        raise PumiceError(f"unknown field {key!r}; {suggestion(str(key), known)}")
    fields = {key: value for key, value in request.items() if value is not None}
    if "profile" in fields:
        device = load_profile(_choice("profile", fields.pop("profile"), profile_names()))
        overrides = dataclasses.replace(overrides, profile=None, left_out=frozenset(), rejected=frozenset())
    return plan_report(select(device, make_op(**fields), overrides))


def substitutions(device: DeviceFacts, overrides: Overrides, ops: Iterable[Op]) -> list[str]:
    """Where the present device cannot run what the profile's GPU would: one line for each kind of difference."""
    if overrides.profile is None:
        return []
    unlimited = dataclasses.replace(overrides, rejected=frozenset())
    lines = []
    for op in ops:
        wanted, got = select(overrides.profile, op, unlimited), select(device, op, overrides)
        name = wanted.kernel.name
        if got.kernel is not wanted.kernel:
            lines.append(f"{got.kernel.name} in place of {name}: {got.lost.get(name, 'it cannot run here')}")
            continue
        lines += [f"{name} without {rule}: {why}" for rule, why in got.dropped.items() if rule not in wanted.dropped]
        theirs, ours = (_matrix_shape(plan) for plan in (wanted, got))
        if ours != theirs:
            lines.append(f"{name} at {ours} in place of {theirs}")
    return list(dict.fromkeys(lines))


def _matrix_shape(plan: Plan) -> str:
    constants = plan.dispatches[0].constants
    if "matrix_m" not in constants:
        return ""
    return "{matrix_m}x{matrix_n}x{matrix_k} in subgroups of {subgroup_size}".format_map(constants)


def make_op(
    op: object = "mul_mat", type: object = None, shape: object = None, epilogue: object = None, permute: object = None
) -> Op:
    """An op from what a user typed. `shape` holds the op's sizes in order: M, N, K for a matmul."""
    keys: Mapping[str, Any] = condition_keys()
    name = _choice("op", op, keys["op"])
    record = op_record(name)
    fields = {field.name: field for field in dataclasses.fields(record)}
    values: dict[str, Any] = {"name": name} if "name" in fields else {}
    if "type" in fields:
        values["type"] = _choice("type", type, TYPES_OF_OP.get(name, keys["type"]))
    if record is Copy:
        order = _numbers("permute", permute or (0, 1, 2, 3), ("A0", "A1", "A2", "A3"), smallest=0)
        if sorted(order) != [0, 1, 2, 3]:
            raise PumiceError("permute must hold each of 0, 1, 2 and 3 once")
        return permuted_copy(values["type"], _numbers("shape", shape, ("NE0", "NE1", "NE2", "NE3")), order).op
    if epilogue is not None and "epilogue" in fields:
        values["epilogue"] = _choice("epilogue", epilogue, keys["epilogue"])
    sizes = [key for key, field in fields.items() if field.type is int and field.default is dataclasses.MISSING]
    made: Op = record(
        **values, **dict(zip(sizes, _numbers("shape", shape, [key.upper() for key in sizes]), strict=True))
    )
    return made


def _choice(what: str, given: object, known: Sequence[str]) -> str:
    if given is None:
        raise PumiceError(f"the {what} is missing; {suggestion('', known)}")
    word = str(given).strip().lower()
    if word not in known:
        raise PumiceError(f"unknown {what} {str(given)[:60]!r}; {suggestion(word[:60], known)}")
    return word


def _numbers(what: str, given: object, names: Sequence[str], smallest: int = 1) -> list[int]:
    parts = given if isinstance(given, list | tuple) else str(given).replace(",", " ").split()
    numbers = [parse_integer(str(part)) for part in parts]
    valid = [number for number in numbers if number is not None and smallest <= number <= LARGEST_EXTENT]
    if not len(numbers) == len(valid) == len(names):
        raise PumiceError(f"the {what} must be {','.join(names)}: whole numbers from {smallest} to {LARGEST_EXTENT}")
    return valid
