"""Command buffers: recorded once, replayed often."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.gpu.api import check, vk
from pumice.gpu.device import Gpu
from pumice.gpu.memory import Buffer
from pumice.gpu.pipelines import Pipeline

Argument = Buffer | int | float | None


@cache
def _barriers() -> dict[str, tuple[int, int, Any]]:
    """Source stages, destination stages and memory barrier of each kind."""
    shader, copy = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
    shader_access = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
    any_access = shader_access | vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
    any_write = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT

    def memory(source: int, destination: int) -> Any:
        return vk.ffi.new("VkMemoryBarrier*", [vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, vk.ffi.NULL, source, destination])

    return {
        "shaders": (shader, shader, memory(vk.VK_ACCESS_SHADER_WRITE_BIT, shader_access)),
        "copies": (shader | copy, shader | copy, memory(any_write, any_access)),
        "host": (shader | copy, vk.VK_PIPELINE_STAGE_HOST_BIT, memory(any_write, vk.VK_ACCESS_HOST_READ_BIT)),
    }


@cache
def _begin_info(replayed: bool) -> Any:
    # A step is submitted while the one before it, often the same recording, still runs.
    usage = (
        vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT if replayed else vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
    )
    return vk.ffi.new("VkCommandBufferBeginInfo*", [vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, vk.ffi.NULL, usage])


class Commands:
    """Record inside `with`; each `with` starts afresh."""

    def __init__(self, gpu: Gpu, replayed: bool = True) -> None:
        self._gpu, self._replayed = gpu, replayed
        info = vk.VkCommandBufferAllocateInfo(commandPool=gpu.command_pool, commandBufferCount=1)
        self.handle = vk.vkAllocateCommandBuffers(gpu.handle, info)[0]
        self._bound: Pipeline | None = None

    def __enter__(self) -> "Commands":
        check(vk.lib.vkBeginCommandBuffer(self.handle, _begin_info(self._replayed)))
        self._bound = None
        return self

    def __exit__(self, *_: object) -> None:
        check(vk.lib.vkEndCommandBuffer(self.handle))

    def free(self) -> None:
        vk.lib.vkFreeCommandBuffers(self._gpu.handle, self._gpu.command_pool, 1, [self.handle])

    def dispatch(self, pipeline: Pipeline, groups: Sequence[int], arguments: Mapping[str, Argument]) -> None:
        """Arguments go by the names of the shader's push constants; those left out are zero."""
        interface = pipeline.interface
        assert set(arguments).issubset(interface.arguments), set(arguments).difference(interface.arguments)
        values = (arguments.get(name) or 0 for name in interface.arguments)
        packed = interface.packing.pack(*(value.address if isinstance(value, Buffer) else value for value in values))
        if pipeline is not self._bound:
            vk.lib.vkCmdBindPipeline(self.handle, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
            self._bound = pipeline
        layout = self._gpu.pipelines.layout
        vk.lib.vkCmdPushConstants(self.handle, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(packed), packed)
        vk.lib.vkCmdDispatch(self.handle, *(*groups, 1, 1)[:3])

    def barrier(self, between: str = "shaders") -> None:
        """Orders earlier "shaders" before later ones; or "copies" as well; or everything before the "host" reads."""
        source, destination, memory = _barriers()[between]
        vk.lib.vkCmdPipelineBarrier(self.handle, source, destination, 0, 1, memory, 0, vk.ffi.NULL, 0, vk.ffi.NULL)

    def copy(self, source: Buffer, target: Buffer) -> None:
        assert source.size <= target.size, "a copy must fit its target"
        if source.size:
            region = [(source.offset, target.offset, source.size)]
            vk.lib.vkCmdCopyBuffer(self.handle, source.handle, target.handle, 1, region)

    def fill(self, target: Buffer, word: int = 0) -> None:
        if target.size:
            vk.lib.vkCmdFillBuffer(self.handle, target.handle, target.offset, -(-target.size // 4) * 4, word)


class Stopwatch:
    """Device timestamps. `start` and `lap` record; `laps` reads the last finished run."""

    CAPACITY = 8192

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self.CAPACITY)
        self._pool = gpu.own("QueryPool", info)
        self._count = 0

    def start(self, commands: Commands) -> None:
        vk.lib.vkCmdResetQueryPool(commands.handle, self._pool, 0, self.CAPACITY)
        self._count = 0
        self.lap(commands)

    def lap(self, commands: Commands) -> None:
        vk.lib.vkCmdWriteTimestamp(commands.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, self._count)
        self._count += 1

    def laps(self) -> NDArray[np.float64]:
        """Seconds between consecutive timestamps."""
        ticks = np.zeros(self._count, np.uint64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        target = vk.ffi.from_buffer(ticks)
        check(vk.lib.vkGetQueryPoolResults(self._gpu.handle, self._pool, 0, len(ticks), ticks.nbytes, target, 8, flags))
        elapsed = np.diff(ticks) & np.uint64((1 << self._gpu.timestamp_bits) - 1)  # 36 bits wrap within hours
        return elapsed.astype(np.float64) * float(self._gpu.adapter.limits.timestampPeriod) * 1e-9
