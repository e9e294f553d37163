"""YAML read as nodes that remember their line, so that every mistake is reported where it was made."""

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from pumice.errors import PumiceError

CONFIGS = Path(__file__).parent.parent / "configs"
FORMAT_VERSION = 1
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
INTEGER = re.compile(r"0x[0-9a-f]{1,16}|[0-9]{1,19}")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_integer(text: str) -> int | None:
    """Decimal or hexadecimal. Unlike in YAML 1.1, a leading zero does not mean octal."""
    return int(text, 16 if "x" in text else 10) if INTEGER.fullmatch(text) else None


def suggestion(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use one of: {', '.join(names)}"


@dataclass(frozen=True)
class Value:
    """One value of a YAML file. Each accessor returns it as one type, or raises an error that names the line."""

    file: str
    node: yaml.Node

    @property
    def line(self) -> int:
        return int(self.node.start_mark.line) + 1

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_empty(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    def error(self, problem: str) -> PumiceError:
        return PumiceError(f"{self.file}:{self.line}: {problem}")

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or self.is_empty:
            raise self.error("expected one value here")
        return str(self.node.value).strip()

    def word(self) -> str:
        return self.text().lower()

    def choice(self, what: str, known: Collection[str]) -> str:
        word = self.word()
        if word not in known:
            raise self.error(f"unknown {what} {self.text()!r}; {suggestion(word, known)}")
        return word

    def integer(self) -> int:
        number = parse_integer(self.word())
        if number is None:
            raise self.error(f"{self.text()!r} is not a whole number; write it like 256 or 0x1586")
        return number

    def boolean(self) -> bool:
        if self.word() not in BOOLEANS:
            raise self.error(f"{self.text()!r} should be true or false")
        return BOOLEANS[self.word()]

    def each(self) -> list["Value"]:
        """The items of a list. A lone value counts as a list of one."""
        if isinstance(self.node, yaml.SequenceNode):
            return [Value(self.file, item) for item in self.node.value]
        return [] if self.is_empty else [self]

    def fields(self, what: str = "key", known: Collection[str] | None = None) -> dict[str, "Value"]:
        """The entries of a mapping, by lower-case key."""
        if self.is_empty:
            return {}
        if not self.is_mapping:
            raise self.error(f"expected `{what}: value` pairs here")
        found = {}
        for key_node, value_node in self.node.value:
            key = Value(self.file, key_node)
            name = key.word() if known is None else key.choice(what, known)
            if name in found:
                raise key.error(f"{name!r} is given twice; keep one, or start the next item with `-`")
            found[name] = Value(self.file, value_node)
        return found


def read_document(path: Path, keys: Collection[str]) -> dict[str, Value]:
    """The top-level entries of a file, after a check of its format version."""
    name = path.relative_to(CONFIGS.parent.parent).as_posix() if path.is_relative_to(CONFIGS) else str(path)
    try:
        node = yaml.compose(path.read_bytes(), LOADER)
    except OSError as error:
        raise PumiceError(f"cannot read {name}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PumiceError(
            f"{name}:{line}: not valid YAML ({error.problem}); "
            "indent with spaces, close every bracket, and quote text that holds `:`, `*` or `>`"
        ) from error
    except yaml.YAMLError as error:
        raise PumiceError(f"{name}:1: not UTF-8 text; save it as UTF-8") from error
    if node is None:
        return {}
    document = Value(name, node)
    if isinstance(node, yaml.SequenceNode) and "rules" in keys:
        return {"rules": document}
    entries = document.fields("key", {"version", *keys})
    version = entries.pop("version", None)
    if version and version.integer() != FORMAT_VERSION:
        raise version.error(f"format version {version.text()} is unknown; this pumice reads version {FORMAT_VERSION}")
    return entries
