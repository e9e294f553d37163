"""Device and host-visible memory, handed out from large blocks and freed all at once."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pumice.errors import BufferTooLargeError, OutOfDeviceMemoryError
from pumice.gpu.adapters import Adapter
from pumice.gpu.api import check, create, vk

log = logging.getLogger(__name__)

Place = Literal["device", "host"]
ALIGNMENT = 256
MIB = 1 << 20
# A driver on the CPU makes uniform loads even when no lane is active, so one step past the end of a loop's buffer.
SOFTWARE_SLACK = 64 << 10
LARGEST_BUFFER = 2047 * MIB  # shaders index with 32 bits


@dataclass(frozen=True)
class MemoryPolicy:
    max_allocation: int = LARGEST_BUFFER
    block_size: int = 64 * MIB
    prefer_host: bool = False
    host_fallback: bool = False  # spill to host memory once the device's is full
    log_allocations: bool = False


@dataclass(frozen=True, slots=True)
class Buffer:
    """A range of a Vulkan buffer. Host-visible ones have a `view`."""

    handle: Any
    offset: int
    size: int
    address: int
    view: NDArray[np.uint8] | None = None

    def part(self, start: int, size: int | None = None) -> "Buffer":
        size = self.size - start if size is None else size
        assert start >= 0 and start + size <= self.size, "a part must lie inside its buffer"
        view = None if self.view is None else self.view[start : start + size]
        return Buffer(self.handle, self.offset + start, size, self.address + start, view)

    @property
    def bytes(self) -> NDArray[np.uint8]:
        assert self.view is not None, "only host-visible buffers can be read and written directly"
        return self.view


@dataclass
class _Block:
    memory: Any
    place: Place
    unused: Buffer


class Arena:
    """Buffers that live and die together."""

    def __init__(self, adapter: Adapter, device: Any, policy: MemoryPolicy) -> None:
        self._adapter, self._device, self._policy = adapter, device, policy
        self._blocks: list[_Block] = []
        self.max_allocation = min(policy.max_allocation, adapter.facts.max_allocation, LARGEST_BUFFER)
        self.max_allocation -= self.max_allocation % ALIGNMENT
        self.device_bytes = 0

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def allocate(self, size: int, place: Place = "device") -> Buffer:
        padded = max(1, -(-size // ALIGNMENT)) * ALIGNMENT
        if padded > self.max_allocation:
            forced = self._policy.max_allocation < min(self._adapter.facts.max_allocation, LARGEST_BUFFER)
            limit = "the limit that GGML_VK_FORCE_MAX_* sets" if forced else "the device's limit"
            raise BufferTooLargeError(f"a buffer of {size:,} bytes is past {limit}, {self.max_allocation:,}")
        block = next((each for each in self._blocks if each.place == place and each.unused.size >= padded), None)
        if block is None:
            # Blocks grow with the arena, so that a small one stays small; a large buffer gets a block to itself.
            shared = min(self._policy.block_size, self.max_allocation, max(MIB, self.device_bytes // 4))
            block = self._add_block(padded if padded > shared // 4 else shared, place)
        buffer, block.unused = block.unused.part(0, size), block.unused.part(padded)
        return buffer

    def free(self) -> None:
        for block in self._blocks:
            vk.lib.vkDestroyBuffer(self._device, block.unused.handle, vk.ffi.NULL)
            vk.lib.vkFreeMemory(self._device, block.memory, vk.ffi.NULL)
        self._blocks, self.device_bytes = [], 0

    def _memory_types(self, place: Place, allowed: int, size: int) -> list[int]:
        """Memory types to try, best first. Asking a heap for more than its size is undefined, not an error."""
        local, cached = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
        mappable = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        memory, facts = self._adapter.memory, self._adapter.facts
        # A discrete card's smaller device-local heap is the BAR window, which must not fill up with weights.
        largest = max(heap.size for heap in facts.heaps if heap.device_local)
        bars = [heap.device_local and heap.size < largest and facts.device_type != "integrated" for heap in facts.heaps]
        types = {
            index: each
            for index, each in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
            if allowed >> index & 1
            and not each.propertyFlags & ~(local | mappable | cached)
            and size <= facts.heaps[each.heapIndex].size
            and not bars[each.heapIndex]
        }
        host = [index for index, each in types.items() if each.propertyFlags & mappable == mappable]
        host.sort(key=lambda index: (not types[index].propertyFlags & cached, types[index].propertyFlags & local))
        if place == "host":
            return host
        device = [index for index, each in types.items() if each.propertyFlags & local]
        device.sort(key=lambda index: -facts.heaps[types[index].heapIndex].size)
        if self._policy.prefer_host:
            return host + device
        return device + host if self._policy.host_fallback or facts.device_type == "integrated" else device

    def _add_block(self, size: int, place: Place) -> _Block:
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        handle = create(vk.lib.vkCreateBuffer, self._device, vk.VkBufferCreateInfo(size=size, usage=usage))
        needs = vk.vkGetBufferMemoryRequirements(self._device, handle)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        total = needs.size + SOFTWARE_SLACK * (self._adapter.facts.device_type == "software")
        for memory_type in self._memory_types(place, needs.memoryTypeBits, total):
            info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=total, memoryTypeIndex=memory_type)
            try:
                memory = create(vk.lib.vkAllocateMemory, self._device, info)
                break
            except OutOfDeviceMemoryError:
                continue
        else:
            vk.lib.vkDestroyBuffer(self._device, handle, vk.ffi.NULL)
            raise OutOfDeviceMemoryError(f"could not allocate {size / MIB:.0f} MiB of {place} memory")
        check(vk.lib.vkBindBufferMemory(self._device, handle, memory, 0))
        address_info = vk.VkBufferDeviceAddressInfo(buffer=handle)
        address = vk.lib.vkGetBufferDeviceAddress(self._device, vk.ffi.addressof(address_info))
        view = np.frombuffer(vk.vkMapMemory(self._device, memory, 0, size, 0), np.uint8) if place == "host" else None
        self._blocks.append(_Block(memory, place, Buffer(handle, 0, size, address, view)))
        self.device_bytes += size if place == "device" else 0
        if self._policy.log_allocations:
            log.info("Allocated %.1f MiB of %s memory (type %d)", size / MIB, place, memory_type)
        return self._blocks[-1]
