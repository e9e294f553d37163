"""Heads of a size that no attention kernel takes are widened with zeros, which change neither scores nor results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pumice.dispatcher.attention import Heads
from pumice.dispatcher.matrices import Rows, row_bytes
from pumice.kernels.formats import FORMATS, STEP_COLUMNS
from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.reference import Array, dequantise


def runnable_size(heads: Heads) -> int:
    fits = heads.size % 32 == 0 and heads.queries * heads.size % STEP_COLUMNS == 0
    return heads.size if fits else round_up(heads.size, STEP_COLUMNS)


def pad_values(values: Array, size: int, padded: int) -> Array:
    """Zeros follow each run of `size` values."""
    return np.pad(values.reshape(-1, size), ((0, 0), (0, padded - size))).ravel()


def pad_rows(rows: Rows, size: int, padded: int) -> Rows:
    """For a projection into heads. In every format, a block of zero bytes holds zeros."""
    if size == padded:
        return rows
    head, wider = size * row_bytes(rows), padded * row_bytes(rows)
    read_into = _converting(rows, head, wider, lambda raw: pad_values(raw, head, wider))
    return replace(rows, count=rows.count // size * padded, read_into=read_into)


def pad_columns(rows: Rows, size: int, padded: int) -> Rows:
    """For a projection out of heads. Where a block spans two heads, the weights become fp16."""
    if size == padded:
        return rows
    stored, format = row_bytes(rows), FORMATS[rows.type]
    aligned = size % format.block_columns == 0

    def convert(raw: Array) -> Array:
        if aligned:
            return pad_values(raw, format.row_bytes(size), format.row_bytes(padded))
        return pad_values(dequantise(raw, rows.type).astype(np.float16), size, padded).view(np.uint8)

    wider = replace(rows, type=rows.type if aligned else "f16", depth=rows.depth // size * padded)
    return replace(wider, read_into=_converting(rows, stored, row_bytes(wider), convert))


def _converting(
    rows: Rows, stored: int, converted: int, convert: Callable[[Array], Array]
) -> Callable[[memoryview, int], None]:
    """Reads as if every `stored` bytes of the rows were the `converted` bytes that `convert` makes of them."""

    def read_into(view: memoryview, offset: int) -> None:
        first, within = divmod(offset, converted)
        raw = np.empty(ceil_div(within + len(view), converted) * stored, np.uint8)
        rows.read_into(raw.data, first * stored)
        view[:] = convert(raw.reshape(-1, stored))[within : within + len(view)].data

    return read_into
