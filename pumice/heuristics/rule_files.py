"""Reads rule files. Every mistake names its file, its line and the likely fix."""

import fnmatch
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pumice.heuristics import vocabulary
from pumice.heuristics.documents import CONFIGS, Value, parse_integer, read_document, suggestion
from pumice.heuristics.rules import Condition, Guard, Layer, Rule
from pumice.heuristics.vocabulary import Kind
from pumice.kernels.catalogue import KERNELS

ACTIONS = ("use", "forbid", "set", "scale", "chunks", *vocabulary.OPTIONS, "withdraw", "skip")
RULE_KEYS = ("id", "when", "unless", *ACTIONS, "confirm", "evidence")
EVIDENCE_KINDS = ("measured", "inherited", "reasoned")
LARGEST_CONSTANT = 1 << 20

# A shipped rule's layer follows from the narrowest thing that it says about the device.
LAYER_OF_KEY = {
    **dict.fromkeys(("vendor", "vendor_id", "driver", "driver_id"), Layer.VENDOR),
    "class": Layer.ARCHITECTURE,
    **dict.fromkeys(("device_id", "name"), Layer.DEVICE),
    **dict.fromkeys(("switch", "deterministic"), Layer.SWITCH),
}


@cache
def shipped_rules() -> tuple[Rule, ...]:
    rules = [rule for path in sorted(CONFIGS.glob("rules/*.yaml")) for rule in read_rules(path)]
    return (*rules, *map(_rule, vocabulary.switch_tables()["rules"].each()))


def read_rules(path: Path, layer: Layer | None = None) -> list[Rule]:
    listed = read_document(path, ("rules",)).get("rules")
    rules: dict[str, Rule] = {}
    for value in listed.each() if listed else ():
        rule = _rule(value, layer)
        if rule.id in rules:
            raise value.error(f"the id {rule.id!r} is already used on line {rules[rule.id].line}; rename one")
        rules[rule.id] = rule
    return list(rules.values())


def read_guard(fields: Mapping[str, Value], keys: Mapping[str, Kind]) -> Guard:
    def conditions(value: Value) -> tuple[Condition, ...]:
        return tuple(_condition(key, keys[key], wanted) for key, wanted in value.fields("condition", keys).items())

    when = conditions(fields["when"]) if "when" in fields else ()
    exceptions = map(conditions, fields["unless"].each()) if "unless" in fields else ()
    return Guard(when, tuple(group for group in exceptions if group))


def kernels_in_scope(guard: Guard, use: tuple[str, ...]) -> list[str]:
    """The kernels whose constants a rule can reach."""
    return [
        name
        for name in use or KERNELS
        if guard.may_hold({"kernel": name, "family": KERNELS[name].family, "op": KERNELS[name].op})
    ]


def _rule(value: Value, layer: Layer | None = None) -> Rule:
    fields = value.fields("key", RULE_KEYS)
    if "id" not in fields:
        raise value.error("this rule has no id; add one, such as `id: my-rule`")
    if not any(action in fields for action in ACTIONS):
        raise value.error(f"this rule does nothing; add one of: {', '.join(ACTIONS)}")

    def listed(key: str) -> list[Value]:
        return fields[key].each() if key in fields else []

    guard = read_guard(fields, vocabulary.condition_keys())
    for action in fields.keys() & {"withdraw", "skip"}:
        if late := guard.keys - vocabulary.device_keys().keys():
            raise fields[action].error(f"`{action}` acts on the whole device; remove the condition on {min(late)!r}")
    use = tuple(dict.fromkeys(name for item in listed("use") for name in _kernels(item)))
    scope = kernels_in_scope(guard, use)
    if not scope and (use or "set" in fields or "scale" in fields):
        raise value.error("no kernel fits this rule's op, kernel and family together; check `when` against `use`")
    if layer is None:
        layer = max((LAYER_OF_KEY.get(condition.key, Layer.GENERIC) for condition in guard.when), default=Layer.GENERIC)
    return Rule(
        id=fields["id"].word(),
        file=value.file,
        line=value.line,
        layer=layer,
        guard=guard,
        adjustment_line=next((fields[key].line for key in ("set", "scale", "chunks") if key in fields), 0),
        evidence=_evidence(fields["evidence"]) if "evidence" in fields else "",
        confirm="confirm" in fields and fields["confirm"].boolean(),
        use=use,
        forbid=frozenset(name for item in listed("forbid") for name in _kernels(item)),
        constants=_constants(fields["set"], scope) if "set" in fields else {},
        scale=_factors(fields["scale"], scope) if "scale" in fields else {},
        chunks=_chunks(fields["chunks"]) if "chunks" in fields else None,
        options={name: fields[name].boolean() for name in vocabulary.OPTIONS if name in fields},
        withdraw=tuple(item.choice("capability", vocabulary.CAPABILITIES) for item in listed("withdraw")),
        skip=frozenset(item.word() for item in listed("skip")),
    )


def _condition(key: str, kind: Kind, value: Value) -> Condition:
    items = value.each()
    if not items:
        raise value.error(f"the condition on {key!r} has no value; give one, or remove it")
    if key == "kernel":
        return Condition(key, frozenset(name for item in items for name in _kernels(item)))
    if key == "matrix_shape":
        return Condition(key, frozenset(map(matrix_shape, items)))
    if key in ("vendor", "driver") and isinstance(kind, tuple):
        return Condition(key, frozenset(parse_integer(item.word()) or item.choice(key, kind) for item in items))
    if isinstance(kind, tuple):
        return Condition(key, frozenset(item.choice(key, kind) for item in items))
    if kind is bool:
        return Condition(key, frozenset(item.boolean() for item in items))
    if kind is int:
        return Condition(key, ranges=tuple(map(number_range, items)))
    return Condition(key, patterns=tuple(item.word() for item in items))


def matrix_shape(value: Value) -> tuple[int, int, int]:
    match = re.fullmatch(r"(\d{1,4})x(\d{1,4})x(\d{1,4})", value.word())
    if not match:
        raise value.error(f"{value.text()!r} is not a matrix shape; write MxNxK, such as 16x16x16")
    return int(match[1]), int(match[2]), int(match[3])


def number_range(value: Value) -> range:
    help_text = (
        "write a number or a range, such as 4, 2..8, 1024.. or ..8192 (hexadecimal starts with 0x, as in 0x150e)"
    )
    if value.is_mapping:
        raise value.error(help_text)
    first, dots, last = (part.strip() for part in value.word().partition(".."))
    low = parse_integer(first) if first else 0
    high = low if not dots else parse_integer(last) if last else sys.maxsize - 1
    if low is None or high is None or low > high or not (first or last):
        raise value.error(f"{value.text()!r} is not understood; {help_text}")
    return range(low, high + 1)


def _kernels(value: Value) -> list[str]:
    """The kernels that a name, a family or a pattern stands for."""
    word = value.word()
    if word in vocabulary.FAMILIES:
        return [name for name, kernel in KERNELS.items() if kernel.family == word]
    names = fnmatch.filter(KERNELS, word)
    if not names:
        raise value.error(f"unknown kernel {value.text()!r}; {suggestion(word, [*KERNELS, *vocabulary.FAMILIES])}")
    return names


def _constants(value: Value, scope: list[str]) -> dict[str, int | str]:
    known = {name: default for kernel in scope for name, default in vocabulary.constants_of(kernel).items()}
    constants: dict[str, int | str] = {}
    for name, chosen in value.fields("constant", known).items():
        if name in vocabulary.CONSTANT_CHOICES:
            constants[name] = chosen.choice(name, vocabulary.CONSTANT_CHOICES[name])
        elif isinstance(known.get(name), str):
            constants[name] = chosen.word()
        else:
            constants[name] = _bounded(chosen, smallest=0)
    return constants


def _factors(value: Value, scope: list[str]) -> dict[str, int]:
    numeric = {
        name
        for kernel in scope
        for name, default in vocabulary.constants_of(kernel).items()
        if isinstance(default, int)
    }
    return {name: _bounded(factor, smallest=1) for name, factor in value.fields("constant", numeric).items()}


def _chunks(value: Value) -> tuple[int, ...]:
    return tuple(sorted({_bounded(item, smallest=1) for item in value.each()}, reverse=True))


def _bounded(value: Value, smallest: int) -> int:
    number = value.integer()
    if not smallest <= number <= LARGEST_CONSTANT:
        raise value.error(f"{number} is out of range; use {smallest}..{LARGEST_CONSTANT}")
    return number


def _evidence(value: Value) -> str:
    if not value.is_mapping:
        return "" if value.is_empty else value.text()
    return "; ".join(
        f"{kind}: {text.text()}" for kind, text in value.fields("kind of evidence", EVIDENCE_KINDS).items()
    )
