"""The Vulkan binding, opened on first use so that `pumice explain --profile` runs on machines without a loader."""

import importlib
from typing import Any

from pumice.errors import DeviceLostError, OutOfDeviceMemoryError, PumiceError

NO_DRIVER = "install your GPU's Vulkan driver, or Mesa's software one (mesa-vulkan-drivers on Debian and Fedora)"


class _Binding:
    def __getattr__(self, name: str) -> Any:
        try:
            module = importlib.import_module("vulkan")
        except OSError:
            raise PumiceError(f"no Vulkan loader found: {NO_DRIVER}") from None
        # The wrapper module leaves out constants that later Vulkan versions promoted; the C declarations have them.
        value = getattr(module if hasattr(module, name) else module.lib, name)
        setattr(self, name, value)
        return value


vk: Any = _Binding()


def check(result: int) -> int:
    """Raises for a failed VkResult from a direct call, which is several times quicker than the binding's wrappers."""
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError("the Vulkan device was lost")
    if result in (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY):
        raise OutOfDeviceMemoryError("the Vulkan device is out of memory")
    if result < 0:
        raise PumiceError(f"a Vulkan call failed with VkResult {result}")
    return result


def create(function: Any, device: Any, info: Any) -> Any:
    """Calls one of the vkCreate* and vkAllocate* functions that make a single handle."""
    handle = vk.ffi.new(vk.ffi.typeof(function).args[-1])
    check(function(device, vk.ffi.addressof(info), vk.ffi.NULL, handle))
    return handle[0]


def chain(structs: list[Any]) -> Any:
    """Links the structs through pNext and returns the first. The caller keeps the list alive."""
    for struct, following in zip(structs, structs[1:], strict=False):  # noqa: RUF007
        struct.pNext = vk.ffi.addressof(following)
    return structs[0]
