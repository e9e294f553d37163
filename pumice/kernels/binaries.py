"""Finds a kernel's SPIR-V. Most choices are specialisation constants; the few that need other code are builds."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pumice.kernels.kernel import Kernel

SPIRV_DIR = Path(__file__).parent / "spirv"


def binary_name(kernel: Kernel, constants: Mapping[str, Any]) -> str:
    if constants.get("on_cpu"):
        return f"{kernel.name}.cpu"
    # A module must not so much as declare subgroup operations on a device that lacks them.
    return kernel.name + (".subgroup" if constants.get("reduction") == "subgroup" else "")


def builds(kernel: Kernel) -> dict[str, tuple[str, ...]]:
    """The kernel's binaries by name, each with its preprocessor defines."""
    found = {kernel.name: kernel.defines}
    if "reduction" in kernel.defaults:
        found[binary_name(kernel, {"reduction": "subgroup"})] = (*kernel.defines, "SUBGROUP_REDUCTION")
    if "fragment_order" in kernel.needs:  # for tests on devices with other fragments, or none
        found[f"{kernel.name}.emulated"] = (*kernel.defines, "EMULATED")
    if "matrix_m" in kernel.defaults:
        found[binary_name(kernel, {"on_cpu": True})] = (*kernel.defines, "ON_CPU")
    return found


@cache
def load_binary(name: str) -> bytes:
    return (SPIRV_DIR / f"{name}.spv").read_bytes()
