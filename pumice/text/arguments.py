"""Readers for a tool call's arguments. Each passes JSON text to a sink and returns whether it saw their end."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pumice.text.families import GEMMA_QUOTE, CallFormat
from pumice.text.scanner import Reader, Scanner, Sink
from pumice.text.schema import resolve, types_of, types_of_value

INVALID = object()
_SCALAR = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates show past calls so; models copy them


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_json(text: str) -> Any:
    """The value, or INVALID."""
    try:
        value = json.loads(text)
        to_json(value).encode()  # Python also reads NaN and lone surrogates
    except (ValueError, RecursionError):
        return INVALID
    return value


def copy_json(scan: Scanner, sink: Sink, give_up_at: tuple[str, ...] = ()) -> Reader[bool]:
    """Copies one JSON value as it is written. If its brackets do not close, it ends before any of `give_up_at`."""
    if (yield from scan.peek()) not in ("{", "[", '"'):
        sink((yield from scan.take(_SCALAR)))
        return not scan.starved
    depth, in_string = 0, False
    while True:
        wanted = ('"', '\\"', "\\\\") if in_string else ('"', "{", "}", "[", "]", *give_up_at)
        found = yield from scan.until(wanted, sink, consume=False)
        if found is None or found in give_up_at:
            return found is not None
        sink(scan.advance(len(found)))
        in_string ^= found == '"'
        depth += (found in "{[") - (found in "}]")
        if depth == 0 and not in_string:
            return True


def read_json(scan: Scanner) -> Reader[Any]:
    parts: list[str] = []
    yield from copy_json(scan, parts.append)
    return parse_json("".join(parts))


def copy_pairs(scan: Scanner, sink: Sink, calls: CallFormat, schema: Mapping[str, Any]) -> Reader[bool]:
    """Keys and raw values between markers. Only the schema can tell the number 1 from the string "1"."""
    value_ends = ("".join(calls.value_close).rstrip(), "".join(calls.value_close).strip())
    properties = resolve(schema, schema).get("properties")
    separator = ""
    sink("{")
    while (yield from scan.accept(calls.key_open)):
        parts: list[str] = []
        if not (yield from scan.until(calls.key_close[:1], parts.append)):
            return False
        yield from scan.accept(calls.key_close[1:], exact=calls.key_close[-1].isspace())
        key = "".join(parts).strip()
        sink(f"{separator}{to_json(key)}: ")
        separator = ", "
        types = types_of(properties.get(key) if isinstance(properties, dict) else None, schema)
        if types == {"string"}:
            if not (yield from _copy_raw_string(scan, sink, value_ends)):
                return False
        else:
            parts.clear()
            if not (yield from scan.until(value_ends, parts.append)):
                return False
            sink(_typed("".join(parts), types))
    yield from scan.accept(calls.close[:1])
    sink("" if scan.starved else "}")
    return not scan.starved


def copy_gemma(scan: Scanner, sink: Sink, calls: CallFormat) -> Reader[bool]:
    depth = 0
    while True:
        parts: list[str] = []
        found = yield from scan.until((GEMMA_QUOTE, *"{}[],:", *calls.close), parts.append)
        if found is None:
            return False
        if bare := "".join(parts).strip():
            sink(to_json(bare) if found == ":" else _typed(bare, set()))
        if found == GEMMA_QUOTE:
            if not (yield from _copy_raw_string(scan, sink, (GEMMA_QUOTE,))):
                return False
        elif found in calls.close:
            sink("" if depth else "{}")
            return True
        else:
            sink(found + " " if found in ",:" else found)
            depth += (found in "{[") - (found in "}]")
            if depth == 0:
                return True


def _copy_raw_string(scan: Scanner, sink: Sink, ends: tuple[str, ...]) -> Reader[bool]:
    sink('"')
    closed = yield from scan.until(ends, lambda text: sink(to_json(text)[1:-1]))
    sink('"' if closed else "")
    return closed is not None


def _typed(raw: str, types: set[str]) -> str:
    """Raw text as JSON: the value that it spells, unless the schema would have a string and not that."""
    value = parse_json(_PYTHON_WORDS.get(raw.strip(), raw))
    if value is INVALID or ("string" in types and (isinstance(value, str) or not types_of_value(value) & types)):
        return to_json(raw)
    return to_json(value)
