"""An open Vulkan device with its one queue."""

from collections.abc import Callable
from typing import Any

from pumice.gpu import adapters
from pumice.gpu.adapters import Adapter
from pumice.gpu.api import create, vk
from pumice.gpu.memory import Arena, MemoryPolicy
from pumice.gpu.pipelines import Pipelines

EXTENSIONS = {
    adapters.COOPMAT1,
    adapters.COOPMAT2,
    adapters.INT_DOT,
    adapters.MAINTENANCE4,
    adapters.MEMORY_BUDGET,
    adapters.PORTABILITY,
    adapters.SIZE_CONTROL,
    adapters.STATISTICS,
}


class Gpu:
    """`memory` lasts as long as the device; `arena()` gives memory that can be freed sooner."""

    def __init__(self, adapter: Adapter, policy: MemoryPolicy | None = None, pipeline_cache: bytes = b"") -> None:
        self.adapter, self._policy = adapter, policy or MemoryPolicy()
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(adapter.handle)
        family = next(index for index, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.timestamp_bits: int = families[family].timestampValidBits
        # Named, because the list below copies it without keeping its priorities alive.
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=adapter.features[0],
            ppEnabledExtensionNames=sorted(EXTENSIONS & adapter.extensions) or None,
            pQueueCreateInfos=[queue],
        )
        self.handle = create(vk.lib.vkCreateDevice, adapter.handle, info)
        self.queue = vk.vkGetDeviceQueue(self.handle, family, 0)
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool = vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family)
        self._owned: list[tuple[Callable[..., None], Any]] = []
        self.command_pool = self.own("CommandPool", pool)
        self.pipelines = Pipelines(adapter, self.handle, pipeline_cache)
        self.memory = self.arena()

    def arena(self) -> Arena:
        return Arena(self.adapter, self.handle, self._policy)

    def own(self, kind: str, info: Any) -> Any:
        """Creates a Vulkan object that is destroyed with the device."""
        handle = create(getattr(vk.lib, f"vkCreate{kind}"), self.handle, info)
        self._owned.append((getattr(vk.lib, f"vkDestroy{kind}"), handle))
        return handle

    def close(self) -> None:
        if self.handle is None:
            return
        vk.lib.vkDeviceWaitIdle(self.handle)
        self.memory.free()
        self.pipelines.destroy()
        for destroy, handle in self._owned:
            destroy(self.handle, handle, vk.ffi.NULL)
        vk.lib.vkDestroyDevice(self.handle, vk.ffi.NULL)
        self.handle = None
