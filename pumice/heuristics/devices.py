"""Tells devices apart, by the tables of configs/devices.yaml, and reads and writes profiles of them."""

import dataclasses
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml

from pumice.device_facts import DeviceFacts, DeviceType, Heap
from pumice.errors import PumiceError
from pumice.heuristics import vocabulary
from pumice.heuristics.documents import CONFIGS, FORMAT_VERSION, Value, read_document, suggestion
from pumice.heuristics.rule_files import matrix_shape, read_guard
from pumice.heuristics.rules import Facts, Guard

PROFILE_FIELDS = {field.name: field for field in dataclasses.fields(DeviceFacts)}


@cache
def describe(device: DeviceFacts) -> Facts:
    """What conditions can ask about a device."""
    facts = {
        **vars(device),
        "vendor": _id_and_name("vendors", device.vendor_id),
        "driver": _id_and_name("drivers", device.driver_id),
        "matrix_shape": frozenset(device.matrix_shapes),
    }
    return {**facts, "class": _classify(facts)}


def device_class(device: DeviceFacts) -> str:
    return str(describe(device)["class"])


@cache
def core_count(device: DeviceFacts) -> int:
    """The driver's figure, else the table's, else 0."""
    rows = (row.fields("key", ("cores", "when")) for row in vocabulary.device_tables()["cores"].each())
    listed = (
        row["cores"].integer() for row in rows if read_guard(row, vocabulary.device_keys()).holds(describe(device))
    )
    return device.cores or next(listed, 0)


def banner(index: int, device: DeviceFacts) -> str:
    """The line that llama.cpp prints for a device, which scripts parse."""
    cores = "NV_coopmat2" if device.coopmat2 else "KHR_coopmat" if device.matrix_shapes else "none"
    return (
        f"ggml_vulkan: {index} = {device.name} ({device.driver_name}) | uma: {device.device_type == 'integrated':d}"
        f" | fp16: {device.fp16:d} | bf16: {device.bf16:d} | fp4: 0 | warp size: {device.subgroup_size}"
        f" | shared memory: {device.shared_memory} | int dot: {device.int_dot:d} | matrix cores: {cores}"
    )


def profile_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("profiles/*.yaml"))


def load_profile(name_or_path: str | Path) -> DeviceFacts:
    """A shipped profile by name, or a file that `pumice devices --save` wrote."""
    name, path = str(name_or_path).lower(), Path(name_or_path)
    if name in profile_names():
        path = CONFIGS / "profiles" / f"{name}.yaml"
    elif not path.exists():
        raise PumiceError(f"{str(name_or_path)!r} is neither a profile nor a file; {suggestion(name, profile_names())}")
    entries = read_document(path, PROFILE_FIELDS)
    for key, field in PROFILE_FIELDS.items():
        if field.default is dataclasses.MISSING and key not in entries:
            raise PumiceError(f"{path}:1: the profile lacks {key!r}; `pumice devices --save` writes a complete one")
    return DeviceFacts(**{key: _profile_value(key, value) for key, value in entries.items()})


def profile_text(device: DeviceFacts) -> str:
    entries = {
        "version": FORMAT_VERSION,
        **vars(device),
        "vendor_id": f"0x{device.vendor_id:04x}",
        "device_id": f"0x{device.device_id:04x}",
        "heaps": [vars(heap).copy() for heap in device.heaps],
        "matrix_shapes": ["x".join(map(str, shape)) for shape in device.matrix_shapes],
    }
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None)


def _profile_value(key: str, value: Value) -> Any:
    if key == "heaps":
        return tuple(map(_heap, value.each()))
    if key == "matrix_shapes":
        return tuple(map(matrix_shape, value.each()))
    if key == "device_type":
        return value.choice(key, get_args(DeviceType))
    kind = PROFILE_FIELDS[key].type
    if kind is str:
        return "" if value.is_empty else value.text()
    if kind is bool:
        return value.boolean()
    if key.endswith("subgroup_size") and value.integer().bit_count() != 1:
        raise value.error(f"{key} must be a power of two, such as 32")
    return value.integer()


def _heap(value: Value) -> Heap:
    fields = value.fields("key", ("size", "device_local"))
    if len(fields) < 2:
        raise value.error("a heap needs both `size` and `device_local`")
    return Heap(fields["size"].integer(), fields["device_local"].boolean())


def _id_and_name(table: str, number: int) -> frozenset[int | str]:
    ids = vocabulary.device_tables()[table].fields()
    return frozenset({number, *(name for name, value in ids.items() if value.integer() == number)})


def _classify(facts: Facts) -> str:
    return next(name for name, guard in _classes().items() if guard.holds(facts))


@cache
def _classes() -> dict[str, Guard]:
    classes = vocabulary.device_tables()["classes"].fields()
    return {
        name: read_guard(value.fields("key", ("when", "unless")), vocabulary.device_keys())
        for name, value in classes.items()
    }
