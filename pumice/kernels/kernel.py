"""How a kernel is described: what it computes, what it needs from a device, and the constants a rule may set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pumice.device_facts import DeviceFacts
from pumice.kernels.ops import Op

Family = Literal["fp32", "fp16", "int_dot", "coopmat1", "coopmat2"]
Constants = dict[str, Any]

# Every kernel takes these. A subgroup size of 0 leaves the choice to the driver.
COMMON_CONSTANTS: Mapping[str, int] = {"workgroup": 128, "subgroup_size": 0}
SPARE_BYTES = 64  # of shared memory, for the small variables of the includes


class UnrunnableError(Exception):
    """The kernel cannot run this op with these constants on this device. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnrunnableError(reason)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    family: Family
    source: str  # under glsl/
    defines: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # fields of DeviceFacts that must be true
    input: str = ""  # the form of activations that a matmul reads
    quantises_output: bool = False  # an attention kernel that can write the q8 form
    defaults: Mapping[str, int | str] = field(default_factory=dict)
    # Checks the constants, fits them to the op in place, and returns the bytes of shared memory that they take.
    fit: Callable[[DeviceFacts, Any, Constants], int] = lambda device, op, constants: 0

    def settle(self, device: DeviceFacts, op: Op, chosen: Mapping[str, int | str]) -> Constants:
        """The constants to build the pipeline with, given those that rules chose. Raises UnrunnableError."""
        for need in self.needs:
            require(getattr(device, need), f"the device lacks {need}")
        constants: Constants = {**COMMON_CONSTANTS, **self.defaults, **chosen}
        shared_bytes = self.fit(device, op, constants)
        workgroup, subgroup = constants["workgroup"], constants["subgroup_size"]
        require(0 < workgroup <= device.max_workgroup, f"workgroup {workgroup} is not in 1..{device.max_workgroup}")
        require(
            shared_bytes <= device.shared_memory,
            f"it needs {shared_bytes} bytes of shared memory and the device has {device.shared_memory}",
        )
        if subgroup:
            fixed = device.min_subgroup_size == device.max_subgroup_size
            in_range = device.min_subgroup_size <= subgroup <= device.max_subgroup_size
            require(
                in_range and subgroup.bit_count() == 1 and (fixed or device.subgroup_size_control),
                f"the device cannot pin subgroups to {subgroup} lanes",
            )
            require(workgroup % subgroup == 0, f"workgroup {workgroup} is not a multiple of the subgroup, {subgroup}")
        return constants
