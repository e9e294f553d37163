"""What a driver says about a device, as plain data: the live GPU and a saved profile look the same."""

from dataclasses import dataclass
from typing import Literal

DeviceType = Literal["discrete", "integrated", "virtual", "software", "other"]


@dataclass(frozen=True)
class Heap:
    size: int
    device_local: bool


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    vendor_id: int
    device_id: int
    device_type: DeviceType
    driver_id: int
    driver_name: str = ""
    driver_version: str = ""
    platform: str = "linux"  # sys.platform
    heaps: tuple[Heap, ...] = ()
    max_allocation: int = 1 << 30
    max_workgroup: int = 1024
    shared_memory: int = 32768
    cores: int = 0  # SMs or compute units; 0 where the driver does not say
    waves_per_core: int = 0  # shaderWarpsPerSM or wavefrontsPerSimd; 0 where the driver does not say
    subgroup_size: int = 32
    min_subgroup_size: int = 32
    max_subgroup_size: int = 32
    subgroup_size_control: bool = False  # a compute pipeline may pin its subgroup size
    subgroup_arithmetic: bool = False  # with clustered operations and shuffles
    fp16: bool = False  # arithmetic
    bf16: bool = False
    int_dot: bool = False  # accelerated for packed signed bytes
    int_dot_mixed: bool = False  # accelerated for mixed signedness too
    int_dot_supported: bool = False  # runs, accelerated or not
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # M, N, K of coopmat1's fp16 products with fp32 sums
    coopmat2: bool = False
    fragment_order: bool = False  # a probe found the register order that the `*_fragments` kernels assume
