"""Reads llama-server's command line and LLAMA_ARG_* variables into Settings, by the table in flag_table.py."""

import difflib
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.cli.flag_table import IMPLEMENTED, KV_TYPES, REFUSED, WITHOUT_EFFECT, Implemented
from pumice.cli.flag_values import BOOLEANS, unescaped
from pumice.errors import PumiceError
from pumice.server.settings import Settings

ACTIONS = ("help", "version", "list_devices")


@dataclass(frozen=True)
class Flag:
    names: list[str]
    off_names: list[str]
    values: list[str]  # a word for each value that it takes
    variables: list[str]
    harmless: str | None  # the value with which a refused flag passes
    implemented: Implemented | None
    reason: str  # why it is not implemented

    @classmethod
    def spelled(cls, spelling: str, implemented: Implemented | None = None, reason: str = "") -> "Flag":
        parts = spelling.split()
        off = [part for part in spelling.partition(" / ")[2].split() if part[0] == "-"]
        return cls(
            names=[part for part in parts if part[0] == "-"],
            off_names=off,
            values=[part for part in parts if part[0] not in "-$=/"],
            variables=[part[2:] if part[1] == "$" else f"LLAMA_ARG_{part[1:]}" for part in parts if part[0] == "$"],
            harmless=next((part[1:] for part in parts if part[0] == "="), None),
            implemented=implemented,
            reason=reason,
        )


FLAGS = [Flag.spelled(row.spelling, row) for rows in IMPLEMENTED.values() for row in rows] + [
    Flag.spelled(spelling, reason=reason)
    for reason, spellings in (WITHOUT_EFFECT | REFUSED).items()
    for spelling in spellings.split(";")
]
BY_NAME = {name: flag for flag in FLAGS for name in flag.names}


class Given(NamedTuple):
    flag: Flag
    name: str  # as the user wrote it
    value: str


class CommandLine(NamedTuple):
    settings: Settings
    notes: list[str]  # for the log
    action: str | None  # one of ACTIONS, to do instead of serving


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> CommandLine:
    flags = list(from_arguments(arguments))
    named = [given.flag for given in flags]
    if BY_NAME["-m"] in named or BY_NAME["-hf"] in named:  # a model in a flag beats any model in a variable
        named += [BY_NAME["-m"], BY_NAME["-hf"], BY_NAME["-hff"]]
    variables = [
        Given(flag, name, environment[name])
        for flag in FLAGS
        for name in flag.variables
        if environment.get(name) and flag not in named
    ]
    values: dict[str, Any] = {}
    notes: list[str] = []
    for flag, name, value in variables + flags:
        if row := flag.implemented:
            try:
                converted = row.convert(value)
            except ValueError as error:
                raise PumiceError(f"{name}: {error}") from None
            values[row.target] = values.get(row.target, ()) + converted if isinstance(converted, tuple) else converted
        elif flag.reason in WITHOUT_EFFECT:
            notes.append(f"{name} has no effect: {flag.reason}")
        elif not same_value(value, flag.harmless):
            raise PumiceError(f"{name} is not supported: {flag.reason}")
    action = next(iter([action for action in ACTIONS if values.pop(action, False)]), None)
    if not (action or "model" in values or "hf_repo" in values):
        raise PumiceError("no model: give -m FILE.gguf, -m FOLDER or -hf USER/REPO (--help lists the flags)")
    return CommandLine(settle(values, notes), notes, action)


def from_arguments(arguments: Sequence[str]) -> Iterator[Given]:
    rest, name = deque(arguments), None
    while rest:
        word = rest.popleft()
        if not word.startswith("-"):  # not shown after a flag: it may be part of a key
            raise PumiceError(f"one value too many after {name}" if name else f"expected a flag, such as -m {word}")
        name, equals, value = word.partition("=")
        if (flag := BY_NAME.get(name.replace("_", "-"))) is None:
            close = difflib.get_close_matches(name, BY_NAME, 1, 0.75)
            raise PumiceError(f"unknown flag {name}" + (f"; did you mean {close[0]}?" if close else ""))
        off = name.replace("_", "-") in flag.off_names
        if equals:
            if off:
                raise PumiceError(f"{name} takes no value")
        elif not flag.values or (flag.values[0][0] == "[" and (not rest or re.match(r"-\D", rest[0]))):
            value = "off" if off else "on"
        elif len(rest) < len(flag.values) or rest[0] in BY_NAME:
            raise PumiceError(f"{name} needs a value: {' '.join(flag.values)}")
        else:
            value = " ".join(rest.popleft() for _ in flag.values)
        yield Given(flag, name, value)


def same_value(given: str, harmless: str | None) -> bool:
    if harmless in ("on", "off"):
        return BOOLEANS.get(given.lower()) is BOOLEANS[harmless]
    try:
        return harmless is not None and float(given) == float(harmless)
    except ValueError:
        return False


def settle(values: dict[str, Any], notes: list[str]) -> Settings:
    """Resolves the flags that are not simply one field of Settings."""
    requests = {key.removeprefix("request."): values.pop(key) for key in list(values) if key.startswith("request.")}
    if values.pop("escape", True):
        for key in requests.keys() & {"stop", "dry_sequence_breakers"}:
            requests[key] = tuple(map(unescaped, requests[key]))
    if requests.get("dry_sequence_breakers") == ("none",):
        requests["dry_sequence_breakers"] = ()
    values["request_defaults"] = {key: list(v) if isinstance(v, tuple) else v for key, v in requests.items()}

    settle_devices(values, notes)

    for key in ("key_type", "value_type"):
        if (asked := values.get(key)) and KV_TYPES[asked] != asked:
            values[key] = KV_TYPES[asked]
            notes.append(f"storing the KV cache as {values[key]} in place of {asked}")

    speculation = values.pop("speculation", ())
    if speculation == ("none",):
        values["max_draft"] = 0
    elif others := [kind for kind in speculation if not kind.startswith(("ngram", "draft-simple"))]:
        notes.append(f"--spec-type {','.join(others)} has no effect: pumice drafts by n-grams or with -md")

    if (budget := values.pop("reasoning_budget", -1)) == 0:
        values["reasoning"] = "off"
    elif budget > 0:
        values["request_defaults"]["reasoning_budget"] = budget
    if effort := values.pop("reasoning_effort", None):
        values["chat_template_kwargs"] = values.get("chat_template_kwargs", {}) | {"reasoning_effort": effort}
    if ("ssl_key_file" in values) != ("ssl_cert_file" in values):
        raise PumiceError("--ssl-key-file and --ssl-cert-file go together")
    verbose, quiet = values.pop("verbose", False), values.pop("quiet", False)
    values["log_level"] = "DEBUG" if verbose else "ERROR" if quiet else "INFO"
    values["slots"] = max(values.get("slots", 0), 0)
    return Settings(**values)


def settle_devices(values: dict[str, Any], notes: list[str]) -> None:
    devices, main, mode = values.pop("devices", ()), values.pop("main_gpu", 0), values.pop("split_mode", "layer")
    shares = tuple(values.pop("tensor_split", ()))
    if devices and main >= len(devices):
        raise PumiceError(f"--main-gpu is {main}, but --device names only {len(devices)}")
    if mode in ("row", "tensor"):
        notes.append(f"--split-mode {mode} is taken as layer: pumice splits a model only between layers")
    if mode != "none" and (len(devices) > 1 or any(shares)):
        values["device"], values["tensor_split"] = ",".join(devices) or None, shares
        if main:
            notes.append("--main-gpu has no effect without --split-mode none: the layers are split")
        return
    values["device"] = devices[main] if devices else f"Vulkan{main}" if main else None
    values["may_split"] = mode != "none"
    if any(shares):
        notes.append("--tensor-split has no effect with --split-mode none")


def help_text(command: str) -> str:
    lines = [f"Usage: {command} (-m PATH | -hf REPO[:QUANT]) [FLAGS]"]
    for section, rows in IMPLEMENTED.items():
        lines += ["", section]
        for row in rows:
            flag = Flag.spelled(row.spelling)
            usage = f"{', '.join(flag.names)} {' '.join(flag.values)}"
            usage += "\n" + " " * 40 if len(usage) > 38 else ""
            lines.append(f"  {usage:38}  {row.help}" + (f"  [{flag.variables[0]}]" if flag.variables else ""))
    lines += ["", "llama-server's other flags are accepted if they change only speed, and refused by name otherwise."]
    return "\n".join(lines)
