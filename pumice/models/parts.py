"""Consecutive layers of a model, as a model of their own for one of several devices.

Architectures know nothing of this. The whole model is laid out once with numbered buffers, to see which of them the
part refers to, and then again with memory for only those.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from itertools import count
from typing import Any

from pumice.dispatcher.matrices import Allocate, WeightLayout
from pumice.gpu.memory import Buffer
from pumice.models.architectures import build_model
from pumice.models.checkpoint import Checkpoint
from pumice.models.model import Model

ABSENT = object()  # the handle of weights that only other devices have


def layer_of(tensor: str) -> int | None:
    match = re.match(r"blk\.(\d+)\.", tensor)
    return int(match[1]) if match else None


def build_part(
    checkpoint: Checkpoint, layers: range, allocate: Allocate, max_allocation: int, elsewhere: Mapping[str, Allocate]
) -> Model:
    """The last three arguments are those of a WeightLayout."""
    blocks, needed = _survey(checkpoint, layers, max_allocation)
    numbers = count()

    def if_needed(real: Allocate) -> Allocate:
        return lambda size: real(size) if next(numbers) in needed else Buffer(ABSENT, 0, size, 0)

    layout = WeightLayout(if_needed(allocate), max_allocation, {key: if_needed(to) for key, to in elsewhere.items()})
    whole = build_model(checkpoint, layout)
    layout.repacks = [repack for repack in layout.repacks if repack.target.handle is not ABSENT]
    layout.vectors = [vector for vector in layout.vectors if vector[0].handle is not ABSENT]
    names = {repack.source.name for repack in layout.repacks}
    layout.matrix_bytes = Counter({name: size for name, size in layout.matrix_bytes.items() if name in names})
    layout.bytes = sum(needed.values())
    return _cut(whole, layers, blocks)


def _survey(checkpoint: Checkpoint, layers: range, max_allocation: int) -> tuple[list[int], dict[int, int]]:
    """The indices of the layers' blocks, and the sizes of the buffers that the part needs, by order of allocation."""
    numbers = count()
    whole = build_model(checkpoint, WeightLayout(lambda size: Buffer(next(numbers), 0, size, 0), max_allocation))
    layer_by_number = {repack.target.handle: layer_of(repack.source.name) for repack in whole.layout.repacks}
    blocks = [
        index
        for index, block in enumerate(whole.blocks)
        if any(layer_by_number.get(buffer.handle) in layers for buffer in _buffers(block))
    ]
    part = _cut(whole, layers, blocks)
    used = [part.blocks, [part.embedding] * part.has_embedding, [part.final_norm, part.head] * part.has_head]
    return blocks, {buffer.handle: buffer.size for buffer in _buffers(used)}


def _cut(whole: Model, layers: range, indices: list[int]) -> Model:
    blocks: list[Any] = [whole.blocks[index] for index in indices]
    blocks, caches = _renumbered(blocks, "cache")
    blocks, states = _renumbered(blocks, "state")
    return replace(
        whole,
        blocks=blocks,
        caches=[whole.caches[number] for number in caches],
        states=[whole.states[number] for number in states],
        ropes=[rope for rope in whole.ropes if any(getattr(block, "rope", None) is rope for block in blocks)],
        has_embedding=layers.start == 0,
        has_head=layers.stop == whole.config.layers,
    )


def _renumbered(blocks: list[Any], field: str) -> tuple[list[Any], list[int]]:
    """The blocks with this field counted from 0, and the numbers that it had."""
    old = sorted({getattr(block, field) for block in blocks if hasattr(block, field)})
    return [
        replace(block, **{field: old.index(getattr(block, field))}) if hasattr(block, field) else block
        for block in blocks
    ], old


def _buffers(value: object) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _buffers(each)
    elif is_dataclass(value):
        yield from _buffers(list(vars(value).values()))
