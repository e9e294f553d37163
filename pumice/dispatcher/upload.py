"""Fills the weights that matrices.py laid out: file to staging memory in threads, then a shader repacks them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pumice.dispatcher.launch import Launch, Planner, Variant
from pumice.dispatcher.matrices import Repack, Rows, WeightLayout, row_bytes, tile_bytes
from pumice.gpu.commands import Commands
from pumice.gpu.memory import MIB, Buffer
from pumice.gpu.transfer import Transfer
from pumice.kernels.formats import FORMATS, TILE_ROWS, tile_layout
from pumice.kernels.kernel import round_up

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

BATCH_BYTES = 96 * MIB
READ_BYTES = 8 * MIB  # a thread's share of a batch
READERS = min(12, os.cpu_count() or 1)


@dataclass(frozen=True)
class _Piece:
    """Part of a repack, with the whole heads of source rows that it draws on."""

    repack: Repack
    first_tile: int
    tiles: int
    source_rows: range

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.repack.source)

    @property
    def size(self) -> int:
        return len(self.source_rows) * self.row_bytes

    @property
    def staged_size(self) -> int:
        return round_up(self.size + 4, 16)  # unaligned loads read one word further

    def launch(self, dispatcher: "Dispatcher", staged: Buffer) -> Launch:
        repack, source = self.repack, self.repack.source
        arguments = {
            "source": staged,
            "codebook": dispatcher.codebook(source.type),
            "target": repack.target.part(self.first_tile * repack.tile_stride * tile_bytes(source)),
            "first_row": repack.first_row + self.first_tile * TILE_ROWS - self.source_rows.start,
            "rows": len(self.source_rows),
            "depth": source.depth,
            "row_bytes": self.row_bytes,
            "tile_stride": repack.tile_stride,
            "head_size": source.head_size,
            "rotary_size": source.rotary_size,
        }
        return Launch(repack_variant(dispatcher.planner, source), (self.tiles,), arguments, overlaps=True)


def repack_variant(planner: Planner, source: Rows) -> Variant:
    format = FORMATS[source.type]
    block = {"gguf_type": format.gguf_type, "block_columns": format.block_columns, "block_bytes": format.block_bytes}
    return planner.row_variant("repack", TILE_ROWS, source.depth, **block, **tile_layout(source.type, source.depth))


def _pieces(repack: Repack, limit: int) -> Iterator[_Piece]:
    source = repack.source
    head = source.head_size or 1
    most = max(1, (limit // row_bytes(source) - 2 * head) // TILE_ROWS)
    for first_tile in range(0, repack.tiles, most):
        tiles = min(most, repack.tiles - first_tile)
        start = repack.first_row + first_tile * TILE_ROWS
        end = min(round_up(start + tiles * TILE_ROWS, head), source.count)
        yield _Piece(repack, first_tile, tiles, range(start // head * head, end))


def _batches(pieces: list[_Piece], capacity: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        if sum(each.staged_size for each in batch) + piece.staged_size > capacity:
            yield batch
            batch = []
        batch.append(piece)
    yield batch


def upload(
    dispatcher: "Dispatcher",
    layout: WeightLayout,
    progress: Callable[[float], None] = lambda _: None,
    meanwhile: Iterable[object] = (),
) -> None:
    """`meanwhile` is advanced while the file is read. In a thread, it would make every driver call wait for the GIL."""
    gpu, chores = dispatcher.gpu, iter(meanwhile)
    limit = min(BATCH_BYTES, gpu.memory.max_allocation)
    pieces = [piece for repack in layout.repacks for piece in _pieces(repack, limit // 4)]
    total = sum(piece.staged_size for piece in pieces)
    capacity = max([min(total, limit), *(piece.staged_size for piece in pieces)])
    dispatcher.build(repack_variant(dispatcher.planner, repack.source) for repack in layout.repacks)
    dispatcher.transfer.write_all(layout.vectors)
    with gpu.arena() as arena, ThreadPoolExecutor(READERS) as readers:
        blocks = arena.allocate(capacity)
        # While the device repacks one batch, the next is read.
        turns = [(Transfer(gpu, capacity, arena), Commands(gpu)) for _ in range(math.ceil(min(2, total / capacity)))]
        try:
            done = 0
            for index, batch in enumerate(_batches(pieces, capacity)):
                transfer, commands = turns[index % 2]
                transfer.wait()
                reads, launches, used = [], [], 0
                for piece in batch:
                    view = transfer.reserve(blocks.part(used, piece.size)).data
                    start, read_into = piece.source_rows.start * piece.row_bytes, piece.repack.source.read_into
                    for at in range(0, piece.size, READ_BYTES):
                        reads.append(readers.submit(read_into, view[at : at + READ_BYTES], start + at))
                    launches.append(piece.launch(dispatcher, blocks.part(used)))
                    used += piece.staged_size
                with commands:
                    dispatcher.encode(commands, launches)
                for read in reads:
                    while not read.done() and next(chores, None) is not None:
                        pass
                    read.result()
                transfer.submit([commands])
                done += used
                progress(done / total)
        finally:
            for transfer, commands in turns:
                transfer.wait()
                commands.free()
