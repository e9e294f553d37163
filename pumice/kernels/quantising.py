"""Floats to GGUF blocks. The `gguf` package writes most types; it reads Q4_K and Q6_K but cannot write them."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pumice.kernels.reference import Array

REFITS = 2  # of a block's scale to its rounded values, by least squares


def quantise(values: Array, type: Type) -> Array:
    """Rows of floats as rows of blocks. Raises NotImplementedError for a type that cannot be written."""
    if type not in (Type.Q4_K, Type.Q6_K):
        return np.asarray(gguf.quants.quantize(values, type))
    fields = _q4_k(values.reshape(-1, 8, 32)) if type == Type.Q4_K else _q6_k(values.reshape(-1, 16, 16))
    blocks = np.hstack([np.ascontiguousarray(field).reshape(len(field), -1).view(np.uint8) for field in fields])
    return blocks.reshape(*values.shape[:-1], -1)


def gets_more_bits(layer: int, layers: int) -> bool:
    """For Q4_K_M's values and down projections: the outer eighths of the layers, and every third one between."""
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _q4_k(values: Array) -> list[Array]:
    """A value is scale * quant - depth."""
    depth = -np.minimum(values.min(-1, keepdims=True), 0)
    scale = (values.max(-1, keepdims=True) + depth) / 15
    for _ in range(REFITS):
        quants = _rounded(values + depth, scale, 0, 15)
        centred = quants - quants.mean(-1, keepdims=True)
        fitted = _least_squares(centred, values)
        scale = np.where(fitted > 0, fitted, scale)
        depth = np.maximum((scale * quants - values).mean(-1, keepdims=True), 0)
    units = [(each.max(1, keepdims=True) / 63).astype(np.float16) for each in (scale, depth)]
    scale, depth = _rounded(scale, units[0], 0, 63), _rounded(depth, units[1], 0, 63)
    quants = _rounded(values + depth * units[1], scale * units[0], 0, 15).astype(np.uint8)
    scales, depths = (each.astype(np.uint8) for each in (scale, depth))
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, depths)]
    return [*units, *firsts, scales[:, 4:] & 15 | depths[:, 4:] << 4, quants[:, 0::2] | quants[:, 1::2] << 4]


def _q6_k(values: Array) -> list[Array]:
    """A value is scale * (quant - 32)."""
    scale = _extreme(values, -1) / -32
    for _ in range(REFITS):
        scale = _least_squares(_rounded(values, scale, -32, 31), values)
    unit = (_extreme(scale, 1) / -128).astype(np.float16)
    scale = _rounded(scale, unit, -128, 127)
    quants = (_rounded(values, scale * unit, -32, 31) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
    highs = np.bitwise_or.reduce(quants >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None], 2)
    return [quants[:, :, :2] & 15 | quants[:, :, 2:] << 4, highs, scale.astype(np.int8), unit]


def _extreme(values: Array, axis: int) -> Array:
    """The value furthest from zero, with its sign."""
    least, most = values.min(axis, keepdims=True), values.max(axis, keepdims=True)
    return np.asarray(np.where(most > -least, most, least))


def _rounded(values: Array, unit: Array, least: int, most: int) -> Array:
    return np.asarray(np.rint(values / np.where(unit, unit, np.inf)).clip(least, most))


def _least_squares(quants: Array, values: Array) -> Array:
    squares = np.square(quants).sum(-1, keepdims=True)
    return np.asarray((quants * values).sum(-1, keepdims=True) / np.where(squares, squares, 1))
