"""NumPy versions of the layouts and operations, which kernels are checked against."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.kernels.formats import FORMATS, TILE_ROWS
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS

Array = NDArray[Any]
HALF_HEADROOM = 64
QUAD_ORDER = [0, 2, 1, 3]


def dequantise(blocks: Array, type: str) -> Array:
    import gguf  # slow to import, and needed only when a kernel has no saved verdict

    return np.asarray(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(FORMATS[type].gguf_type)))


def random_weights(rng: np.random.Generator, type: str, rows: int, depth: int) -> Array:
    """Rows of GGUF bytes. One in five is far smaller than the rest, down to subnormal scales."""
    format = FORMATS[type]
    sizes = 10 ** np.where(rng.random((rows, 1)) < 0.2, rng.uniform(-5.5, -3, (rows, 1)), -2.3)
    if not format.quantised:
        values = (rng.standard_normal((rows, depth), np.float32) * sizes * 300).astype(np.float32)
        stored = {"f32": values, "f16": values.astype(np.float16), "bf16": values.view(np.uint16)[:, 1::2]}[type]
        return np.ascontiguousarray(stored).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, depth // format.block_columns, format.block_bytes), np.uint8)
    for offset in format.half_fields:
        scales = (rng.uniform(-1, 1, blocks.shape[:2]) * sizes).astype(np.float16)[..., None]
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    if type == "iq1_m":  # its scale lies in the top nibbles of its last four 16-bit words
        blocks[..., -7::2] = blocks[..., -7::2] & 15 | (scales.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    if type == "mxfp4":
        blocks[..., 0] = 128 + np.log2(sizes) - rng.integers(0, 4, blocks.shape[:2])
    return blocks.reshape(rows, -1)


def encode_activations(values: Array, form: str) -> Array:
    """[column, width] as the bytes of a form in glsl/activations.glsl. The width is a multiple of 64."""
    columns, width = values.shape
    if form == "f32":
        return values.astype(np.float32).view(np.uint8).ravel()
    if form == "f16":
        halves = np.zeros((round_up(columns, 8), width), np.float16)
        halves[:columns] = values / HALF_HEADROOM
        return halves.reshape(-1, 8, width // 64, 4, 2, 8).transpose(0, 2, 4, 1, 3, 5).ravel().view(np.uint8)
    sharing = 32 if form == "q8_32" else 16
    scales = np.repeat(np.abs(values).reshape(columns, -1, sharing).max(-1) / 127, sharing // 16, axis=1)
    quants = np.rint(values.reshape(columns, -1, 16) / np.where(scales, scales, 1)[..., None])
    factors = np.stack([scales, scales * quants.sum(-1)], -1).astype(np.float32)
    ordered = quants.astype(np.int8).reshape(columns, -1, 4)[..., QUAD_ORDER].reshape(columns, width)
    return np.hstack(
        [np.ascontiguousarray(ordered).view(np.uint8), factors.reshape(columns, -1).view(np.uint8)]
    ).ravel()


def decode_activations(raw: Array, form: str, columns: int, width: int) -> Array:
    if form == "f32":
        return raw.view(np.float32)[: columns * width].reshape(columns, width)
    if form == "f16":
        halves = raw.view(np.float16)[: round_up(columns, 8) * width].reshape(-1, width // 64, 2, 8, 4, 8)
        return halves.transpose(0, 3, 1, 4, 2, 5).reshape(-1, width)[:columns].astype(np.float32) * HALF_HEADROOM
    stored = raw[: columns * width * 3 // 2].reshape(columns, -1)
    quants = stored[:, :width].view(np.int8).reshape(columns, -1, 4)[..., QUAD_ORDER].reshape(columns, -1, 16)
    factors = stored[:, width:].view(np.float32).reshape(columns, -1, 2)
    # A wrong sum spoils its whole group, so that checks notice it.
    sum_error = factors[..., 1:] - factors[..., :1] * quants.sum(-1, keepdims=True)
    return np.asarray(quants * factors[..., :1] + sum_error).reshape(columns, width)


def _cache_shifts(bits: int) -> Array:
    """Where each of a word's quants lies: evens in the low half, odds in the high one."""
    index = np.arange(32 // bits, dtype=np.uint32)
    return index // 2 * bits + index % 2 * 16


def encode_cache(values: Array, bits: int) -> Array:
    """[place, head, dim] as the bytes of glsl/kv_cache.glsl. The places are whole pages."""
    _, heads, size = values.shape
    paged = values.reshape(-1, PAGE_TOKENS, heads, size).transpose(0, 2, 1, 3).reshape(-1, PAGE_TOKENS * size // 32, 32)
    if bits == 16:
        return paged.astype(np.float16).ravel().view(np.uint8)
    zero = 1 << bits - 1
    scales = np.abs(paged).max(-1, keepdims=True) / (zero - 1)
    quants = (np.nan_to_num(np.rint(paged / np.where(scales, scales, 1))) + zero).astype(np.uint32)
    words = (quants.reshape(len(paged), -1, 32 // bits) << _cache_shifts(bits)).sum(-1, dtype=np.uint32)
    return np.hstack([words.view(np.uint8), scales[..., 0].astype(np.float16).view(np.uint8)]).ravel()


def decode_cache(raw: Array, bits: int, heads: int, size: int) -> Array:
    if bits == 16:
        paged = raw.view(np.float16).astype(np.float32)
    else:
        quant_bytes = PAGE_TOKENS * size * bits // 8
        stored = raw.reshape(-1, quant_bytes + PAGE_TOKENS * size // 16)
        quants = stored[:, :quant_bytes].view(np.uint32)[..., None] >> _cache_shifts(bits) & (1 << bits) - 1
        centred = quants.reshape(len(stored), -1, 32).astype(np.float32) - (1 << bits - 1)
        paged = centred * stored[:, quant_bytes:].view(np.float16)[..., None]
    return paged.reshape(-1, heads, PAGE_TOKENS, size).transpose(0, 2, 1, 3).reshape(-1, heads, size)


def rms_norm(values: Array, epsilon: float) -> Array:
    return np.asarray(values / np.sqrt(np.mean(np.square(values, dtype=np.float64), -1, keepdims=True) + epsilon))


def activate(gate: Array, activation: str) -> Array:
    gate = gate.astype(np.float64)
    inner = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if activation == "gelu" else gate / 2
    return np.asarray(gate * (1 + np.tanh(inner)) / 2)


def gate_tiles(sums: Array, activation: str) -> Array:
    """Of columns whose tiles alternate between gate and up."""
    gate, up = sums.reshape(len(sums), -1, 2, TILE_ROWS).transpose(2, 0, 1, 3).reshape(2, len(sums), -1)
    if activation == "clamped":
        return np.asarray(activate(1.702 * np.minimum(gate, 7), "silu") / 1.702 * (np.clip(up, -7, 7) + 1))
    return np.asarray(activate(gate, activation) * up)


def rotate(heads: Array, rotations: Array) -> Array:
    """Turns the adjacent pairs of [column, head, dim] by [column, dim], which holds cosines and sines in turn."""
    turned = (heads[..., ::2] + 1j * heads[..., 1::2]) * (rotations[:, None, ::2] + 1j * rotations[:, None, 1::2])
    return np.stack([turned.real, turned.imag], -1).reshape(heads.shape)


def hadamard(heads: Array) -> Array:
    """Mixes runs of each head's dimensions, as long as the largest power of two that divides their number."""
    matrix = np.ones((1, 1))
    while heads.shape[-1] % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return np.asarray(heads.reshape(-1, len(matrix)) @ matrix).reshape(heads.shape)


def attend(
    queries: Array, keys: Array, values: Array, mask: Array, soft_cap: float = 0, sinks: Array | None = None
) -> Array:
    """Scaled queries [token, head, dim] over [key, KV head, dim], with `mask` [token, key] added to the scores."""
    group = queries.shape[1] // keys.shape[1]
    scores = queries.transpose(1, 0, 2).astype(np.float64) @ np.repeat(keys, group, 1).transpose(1, 2, 0)
    scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + mask
    weights = np.exp(scores - (largest := scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - largest))
    return np.asarray((weights / total) @ np.repeat(values, group, 1).transpose(1, 0, 2)).transpose(1, 0, 2)
