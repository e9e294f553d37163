"""One trip to the device: uploads, recorded commands, downloads, and the fence that says they are done."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pumice.gpu.api import check, vk
from pumice.gpu.commands import Commands
from pumice.gpu.device import Gpu
from pumice.gpu.memory import Arena, Buffer

WAIT_SLICE_NS = 200_000_000  # Python handles signals between slices


class Transfer:
    """Reusable once `wait` has returned. Two of them keep two steps in flight."""

    def __init__(self, gpu: Gpu, staging_bytes: int, arena: Arena | None = None) -> None:
        self._gpu = gpu
        self.staging = (arena or gpu.memory).allocate(min(staging_bytes, gpu.memory.max_allocation), "host")
        self._before, self._after = Commands(gpu, replayed=False), Commands(gpu, replayed=False)
        self._fence = vk.ffi.new("VkFence[]", [gpu.own("Fence", vk.VkFenceCreateInfo())])
        self._submit = vk.ffi.new("VkSubmitInfo*", [vk.VK_STRUCTURE_TYPE_SUBMIT_INFO])
        self._uploads: list[tuple[Buffer, Buffer]] = []
        self._downloads: list[tuple[Buffer, Buffer]] = []
        self._used = 0
        self._pending = False

    def _stage(self, size: int) -> Buffer:
        assert not self._pending, "wait for a transfer before using it again"
        staged = self.staging.part(self._used, size)
        self._used += -(-size // 16) * 16
        return staged

    def reserve(self, target: Buffer) -> NDArray[np.uint8]:
        """Bytes for the caller to fill, which land in `target` before the commands run."""
        staged = self._stage(target.size)
        self._uploads.append((staged, target))
        return staged.bytes

    def upload(self, target: Buffer, data: NDArray[Any]) -> None:
        self.reserve(target.part(0, data.nbytes))[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def copy(self, source: Buffer, target: Buffer) -> None:
        """A copy within the device, made along with the uploads and in no order among them."""
        self._uploads.append((source, target))

    def download(self, source: Buffer, dtype: DTypeLike) -> NDArray[Any]:
        """An array that holds `source` as the commands left it, from `wait` until this transfer's next use."""
        staged = self._stage(source.size)
        self._downloads.append((source, staged))
        return staged.bytes.view(dtype)

    def submit(self, recorded: Sequence[Commands] = (), apart: bool = False) -> None:
        """With `apart`, each recording is its own submission, which keeps each short for the driver's watchdog."""
        assert not self._pending, "wait for a transfer before using it again"
        with self._before as commands:
            commands.barrier("copies")
            for source, target in self._uploads:
                commands.copy(source, target)
            commands.barrier("copies")
        with self._after as commands:
            commands.barrier("copies")
            for source, target in self._downloads:
                commands.copy(source, target)
            commands.barrier("host")
        self._uploads, self._downloads, self._used = [], [], 0
        handles = [each.handle for each in (self._before, *recorded, self._after)]
        submissions = [[handle] for handle in handles] if apart else [handles]
        for submission in submissions:
            array = vk.ffi.new("VkCommandBuffer[]", submission)
            self._submit.commandBufferCount, self._submit.pCommandBuffers = len(submission), array
            fence = self._fence[0] if submission is submissions[-1] else vk.ffi.NULL
            check(vk.lib.vkQueueSubmit(self._gpu.queue, 1, self._submit, fence))
        self._pending = True

    def done(self) -> bool:
        return not self._pending or check(vk.lib.vkGetFenceStatus(self._gpu.handle, self._fence[0])) == vk.VK_SUCCESS

    def wait(self) -> None:
        if not self._pending:
            return
        while check(vk.lib.vkWaitForFences(self._gpu.handle, 1, self._fence, True, WAIT_SLICE_NS)) == vk.VK_TIMEOUT:
            pass
        check(vk.lib.vkResetFences(self._gpu.handle, 1, self._fence))
        self._pending = False

    def run(self, recorded: Sequence[Commands] = ()) -> None:
        self.submit(recorded)
        self.wait()

    def write(self, target: Buffer, data: NDArray[Any]) -> None:
        self.write_all([(target, data)])

    def write_all(self, arrays: Iterable[tuple[Buffer, NDArray[Any]]]) -> None:
        """Uploads arrays of any size and waits."""
        for target, data in arrays:
            raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            for start in range(0, len(raw), self.staging.size):
                piece = raw[start : start + self.staging.size]
                if self._used + len(piece) > self.staging.size:
                    self.run()
                self.upload(target.part(start), piece)
        self.run()

    def read(self, source: Buffer, dtype: DTypeLike) -> NDArray[Any]:
        """Downloads a buffer of any size and waits."""
        raw = np.empty(source.size, np.uint8)
        for start in range(0, source.size, self.staging.size):
            piece = self.download(source.part(start, min(self.staging.size, source.size - start)), np.uint8)
            self.run()
            raw[start : start + len(piece)] = piece
        return raw.view(dtype)
