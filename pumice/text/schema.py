"""The little that parsers and grammars must know about a JSON schema. It comes from a request, so may be any JSON."""

from collections.abc import Mapping
from typing import Any

_MAX_REFERENCES = 16
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def resolve(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows $ref within the root. What cannot be followed allows anything."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return {}


def types_of_value(value: object) -> set[str]:
    return _TYPES.get(type(value), {"null"})


def choices_of(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def branches_of(schema: Mapping[str, Any]) -> list[Any]:
    """The schemas of which a value must match one."""
    only = as_list(schema.get("allOf"))
    return as_list(schema.get("anyOf")) or as_list(schema.get("oneOf")) or (only if len(only) == 1 else [])


def types_of(schema: object, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names, in any of its branches. Empty if it names none."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        node = resolve(pending.pop(), root)
        if node and id(node) not in seen:
            seen.add(id(node))
            named = node.get("type")
            types.update(name for name in (as_list(named) or [named]) if isinstance(name, str))
            types.update(*map(types_of_value, choices_of(node)))
            pending += branches_of(node)
    return types


def string_branch(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a schema that describes its strings, as in an optional one's `anyOf`."""
    resolved = resolve(schema, root)
    branches = (resolve(branch, root) for branch in branches_of(resolved))
    return next((branch for branch in branches if branch.get("type") == "string"), resolved)


def closed(schema: Any) -> Any:
    """The schema with no extra keys allowed in objects that list theirs, as llama.cpp reads it. Objects whose keys
    could also be named elsewhere stay open, so whatever matches the result matches the original."""
    combines = any(f"'{keyword}'" in (text := repr(schema)) for keyword in ("allOf", "oneOf"))
    return schema if combines or "'not'" in text else _closed(schema)


def _closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            result[keyword] = {name: _closed(inner) for name, inner in schema[keyword].items()}
    if "items" in schema:
        result["items"] = _closed(schema["items"])
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not properties:
        if isinstance(schema.get("anyOf"), list):
            result["anyOf"] = [_closed(branch) for branch in schema["anyOf"]]
    elif not schema.keys() & {"anyOf", "$ref", "patternProperties", "minProperties"} and all(
        isinstance(name, str) and name in properties for name in as_list(schema.get("required"))
    ):
        result.setdefault("additionalProperties", False)
    return result
