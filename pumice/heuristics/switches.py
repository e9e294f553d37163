"""The GGML_VK_* environment variables. configs/switches.yaml lists them and holds the rules that they turn on."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pumice.errors import PumiceError
from pumice.heuristics.documents import parse_integer
from pumice.heuristics.vocabulary import switch_tables

PREFIX = "GGML_VK_"
OFF = ("", "0", "false", "off")


@dataclass(frozen=True)
class SwitchSettings:
    """The switches that choose no kernel, each under its own name in lower case. A zero or empty value is unset."""

    visible_devices: tuple[int, ...] = ()  # positions in Vulkan's own list, in the order given
    perf_logger: bool = False
    perf_logger_frequency: int = 1
    pipeline_stats: str = ""  # part of the names of the pipelines to report on
    max_nodes_per_submit: int = 0
    prefer_host_memory: bool = False
    allow_sysmem_fallback: bool = False
    memory_logger: bool = False
    force_max_allocation_size: int = 0
    force_max_buffer_size: int = 0
    suballocation_block_size: int = 0


def active_switches(environ: Mapping[str, str] = os.environ) -> frozenset[str]:
    return frozenset(name for name, text in _given(environ).items() if name in _known() and text.lower() not in OFF)


def switch_settings(environ: Mapping[str, str] = os.environ) -> SwitchSettings:
    given, active = _given(environ), active_switches(environ)
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(SwitchSettings):
        if field.name in active and field.type in (bool, int, str):
            text = given[field.name]
            settings[field.name] = (
                _number(field.name, text) if field.type is int else text if field.type is str else True
            )
    indices = given.get("visible_devices", "").replace(",", " ").split()
    if "visible_devices" in active or indices == ["0"]:  # here 0 is a device
        settings["visible_devices"] = tuple(dict.fromkeys(_number("visible_devices", index) for index in indices))
    settings["perf_logger_frequency"] = settings.get("perf_logger_frequency") or 1
    return SwitchSettings(**settings)


def switch_warnings(environ: Mapping[str, str] = os.environ) -> list[str]:
    """One line for each GGML_VK_ variable that pumice does not act on."""
    lines = []
    for variable in sorted(environ):
        name = variable.removeprefix(PREFIX).lower()
        if variable.upper().startswith(PREFIX) and name not in _known():
            nearest = difflib.get_close_matches(name, _known(), n=1, cutoff=0)[0]
            lines.append(f"{variable} has no effect; the nearest known name is {PREFIX}{nearest.upper()}")
    return lines


def _known() -> list[str]:
    return list(switch_tables()["switches"].fields())


def _given(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name.removeprefix(PREFIX).lower(): text.strip() for name, text in environ.items() if name.startswith(PREFIX)
    }


def _number(name: str, text: str) -> int:
    number = parse_integer(text.lower())
    if number is None:
        raise PumiceError(f"{PREFIX}{name.upper()} takes whole numbers without a unit, and {text!r} is not one")
    return number
