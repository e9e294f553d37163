"""The words that a rule may use, gathered from the device facts, the ops, the catalogue and configs/."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from pumice.device_facts import DeviceFacts, DeviceType
from pumice.heuristics.documents import CONFIGS, Value, read_document
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.formats import FORMATS
from pumice.kernels.kernel import COMMON_CONSTANTS, Family
from pumice.kernels.ops import Op, RowOp

FAMILIES: tuple[str, ...] = get_args(Family)
FLOAT_TYPES = tuple(name for name, format in FORMATS.items() if not format.quantised)
OPTIONS = {"fuse": True, "defer_norm": False}  # of a plan as a whole, with their values where no rule speaks
CAPABILITIES = (*(fact.name for fact in dataclasses.fields(DeviceFacts) if fact.type is bool), "matrix_shapes")
CONSTANT_CHOICES = {"reduction": ("subgroup", "shared")}

# What a condition compares with: any value of a Python type, or one of some names.
Kind = type | tuple[str, ...]


@cache
def device_tables() -> dict[str, Value]:
    return read_document(CONFIGS / "devices.yaml", ("vendors", "drivers", "classes", "cores"))


@cache
def switch_tables() -> dict[str, Value]:
    return read_document(CONFIGS / "switches.yaml", ("switches", "rules"))


@cache
def device_keys() -> Mapping[str, Kind]:
    """The keys that are known before any op is."""
    tables = device_tables()
    return {
        **_scalar_fields(DeviceFacts),
        "device_type": get_args(DeviceType),
        "vendor": tuple(tables["vendors"].fields()),
        "driver": tuple(tables["drivers"].fields()),
        "class": tuple(tables["classes"].fields()),
        "matrix_shape": str,
        "switch": tuple(switch_tables()["switches"].fields()),
        "deterministic": bool,
    }


@cache
def condition_keys() -> Mapping[str, Kind]:
    op_fields = {name: kind for op in get_args(Op) for name, kind in _scalar_fields(op).items()}
    return {
        **op_fields,
        **device_keys(),
        "op": tuple(dict.fromkeys(kernel.op for kernel in KERNELS.values())),
        "type": tuple(FORMATS),
        "quantized": bool,
        "epilogue": ("store", "residual", "gated", "rope"),
        "swap": ("none", "0-1", "0-2", "other"),
        "kernel": tuple(KERNELS),
        "family": FAMILIES,
        "columns": int,
    }


def op_record(name: str) -> Any:
    """The dataclass that describes an op."""
    return next((record for record in get_args(Op) if getattr(record, "name", None) == name), RowOp)


def constants_of(kernel_name: str) -> Mapping[str, int | str]:
    """The constants that rules may set for a kernel, with their defaults."""
    return {**COMMON_CONSTANTS, **KERNELS[kernel_name].defaults}


def _scalar_fields(record: type) -> dict[str, Kind]:
    return {field.name: field.type for field in dataclasses.fields(record) if field.type in (int, bool, str)}
