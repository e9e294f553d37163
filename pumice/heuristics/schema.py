"""The JSON schema of rule files, for editors. `python -m pumice.heuristics.schema` rewrites the shipped copy."""

import json
from typing import Any

from pumice.heuristics import vocabulary
from pumice.heuristics.documents import CONFIGS, FORMAT_VERSION
from pumice.heuristics.rule_files import EVIDENCE_KINDS

SCHEMA_PATH = CONFIGS / "rules.schema.json"
TEXT: dict[str, Any] = {"type": "string"}
BOOLEAN: dict[str, Any] = {"type": "boolean"}
POSITIVE = {"type": "integer", "minimum": 1}
RANGE: dict[str, Any] = {
    "type": ["integer", "string"],
    "pattern": r"^(\d+|0x[0-9a-fA-F]+)?(\.\.(\d+|0x[0-9a-fA-F]+)?)?$",
}


def rule_schema() -> dict[str, Any]:
    conditions = {"$ref": "#/$defs/conditions"}
    rule = {
        "id": TEXT,
        "when": conditions,
        "unless": _one_or_many(conditions),
        "use": _one_or_many(TEXT),
        "forbid": _one_or_many(TEXT),
        "set": {"type": "object", "additionalProperties": {"type": ["integer", "string"]}},
        "scale": {"type": "object", "additionalProperties": POSITIVE},
        "chunks": _one_or_many(POSITIVE),
        **dict.fromkeys(vocabulary.OPTIONS, BOOLEAN),
        "withdraw": _one_or_many({"enum": vocabulary.CAPABILITIES}),
        "skip": _one_or_many(TEXT),
        "confirm": BOOLEAN,
        "evidence": {"anyOf": [TEXT, _closed(dict.fromkeys(EVIDENCE_KINDS, TEXT))]},
    }
    keys = {key: _one_or_many(_condition(key, kind)) for key, kind in vocabulary.condition_keys().items()}
    rules = {"type": "array", "items": {**_closed(rule), "required": ["id"]}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "pumice rule file",
        **_closed({"version": {"const": FORMAT_VERSION}, "rules": rules}),
        "$defs": {"conditions": _closed(keys)},
    }


def _condition(key: str, kind: vocabulary.Kind) -> dict[str, Any]:
    if not isinstance(kind, tuple):
        return {int: RANGE, bool: BOOLEAN, str: TEXT}[kind]
    if key in ("kernel", "op"):  # open, so that a new kernel needs no new schema
        return TEXT
    names = {"enum": [name.upper() for name in kind] if key == "switch" else kind}
    return {"anyOf": [names, POSITIVE]} if key in ("vendor", "driver") else names


def _one_or_many(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


if __name__ == "__main__":
    SCHEMA_PATH.write_text(json.dumps(rule_schema()) + "\n", encoding="utf-8")
