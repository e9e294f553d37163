"""Working memory that every recorded step shares."""

from collections.abc import Mapping

from pumice.dispatcher.matrices import Allocate
from pumice.gpu.memory import Buffer


class Scratch:
    """Buffers by name. Steps are traced widest first, so a name seldom needs a second, larger buffer."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._buffers: dict[str, Buffer] = {}
        self.allocated: list[Buffer] = []

    def get(self, name: str, size: int) -> Buffer:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = self._allocate(size)
            self.allocated.append(self._buffers[name])
        return self._buffers[name]

    def sizes(self) -> dict[str, int]:
        return {name: buffer.size for name, buffer in self._buffers.items()}

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """For steps that will be traced in any order. The buffers that are already there stay."""
        for name in sizes.keys() - self._buffers.keys():
            self.get(name, sizes[name])
