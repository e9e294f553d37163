"""Compute pipelines, built behind the driver's pipeline cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pumice.errors import PumiceError
from pumice.gpu.adapters import STATISTICS, Adapter
from pumice.gpu.api import check, create, vk
from pumice.gpu.reflection import Interface, read_interface

PUSH_CONSTANT_BYTES = 128  # the least that Vulkan promises


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Any
    interface: Interface


class Pipelines:
    """Builds pipelines, from any thread."""

    def __init__(self, adapter: Adapter, device: Any, saved_cache: bytes) -> None:
        self._adapter, self._device = adapter, device
        self._built: list[Any] = []
        push_constants = vk.VkPushConstantRange(vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_CONSTANT_BYTES)
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push_constants])
        self.layout = create(vk.lib.vkCreatePipelineLayout, device, layout)
        data = vk.ffi.from_buffer(saved_cache)
        cache = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved_cache), pInitialData=data)
        self._cache = create(vk.lib.vkCreatePipelineCache, device, cache)

    def build(
        self, spirv: bytes, constants: Mapping[str, int], subgroup_size: int = 0, stats: bool = False
    ) -> Pipeline:
        """Constants go by their GLSL names in lower case; those that the shader lacks are left out."""
        interface = read_interface(spirv)
        given = {spec_id: constants[name] for name, spec_id in interface.constant_ids.items() if name in constants}
        values = vk.ffi.new("uint32_t[]", [int(value) for value in given.values()])
        entries = [vk.VkSpecializationMapEntry(spec_id, 4 * index, 4) for index, spec_id in enumerate(given)]
        specialisation = vk.VkSpecializationInfo(pMapEntries=entries or None, dataSize=4 * len(given), pData=values)
        code = vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv)
        module = create(vk.lib.vkCreateShaderModule, self._device, code)
        pinned = subgroup_size and self._adapter.facts.subgroup_size_control
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup_size)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size if pinned else None,
            flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if pinned else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName="main",
            pSpecializationInfo=specialisation,
        )
        captured = stats and STATISTICS in self._adapter.extensions
        flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR if captured else 0
        info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        handle = vk.ffi.new("VkPipeline*")
        result = vk.lib.vkCreateComputePipelines(
            self._device, self._cache, 1, vk.ffi.addressof(info), vk.ffi.NULL, handle
        )
        vk.lib.vkDestroyShaderModule(self._device, module, vk.ffi.NULL)
        if result == vk.VK_ERROR_OUT_OF_HOST_MEMORY:  # which is how some drivers report any failure to compile
            raise PumiceError("the driver could not compile it")
        check(result)
        self._built.append(handle[0])
        return Pipeline(handle[0], interface)

    def statistics(self, pipeline: Pipeline) -> dict[str, float]:
        """The driver's figures (registers, spills, ...) for a pipeline that was built with `stats`."""
        if STATISTICS not in self._adapter.extensions:
            return {}
        name = "vkGetPipelineExecutableStatisticsKHR"
        query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(self._device, name.encode()))
        executable, count = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline.handle), vk.ffi.new("uint32_t*")
        check(query(self._device, vk.ffi.addressof(executable), count, vk.ffi.NULL))
        blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
        figures = vk.ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * count[0])
        check(query(self._device, vk.ffi.addressof(executable), count, figures))
        members = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR
        return {vk.ffi.string(each.name).decode(): getattr(each.value, members[each.format]) for each in figures}

    def cache_data(self) -> bytes:
        size = vk.ffi.new("size_t*")
        check(vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.NULL))
        data = bytearray(size[0])
        check(vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.from_buffer(data)))
        return bytes(data[: size[0]])

    def destroy(self) -> None:
        for handle in self._built:
            vk.lib.vkDestroyPipeline(self._device, handle, vk.ffi.NULL)
        vk.lib.vkDestroyPipelineCache(self._device, self._cache, vk.ffi.NULL)
        vk.lib.vkDestroyPipelineLayout(self._device, self.layout, vk.ffi.NULL)
