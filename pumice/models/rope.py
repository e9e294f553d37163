"""Rotary position embeddings: the frequencies that a checkpoint's settings call for."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.gpu.memory import Buffer
from pumice.models.reader import Reader


@dataclass(frozen=True, eq=False)
class Rope:
    table: Buffer  # as glsl/rotations.comp reads it
    head_size: int
    rotary_size: int
    split_halves: bool  # dimension i turns with i + rotary_size / 2, not with its neighbour


def load_rope(reader: Reader, head_size: int, split_halves: bool) -> Rope:
    size = reader.count("rope.dimension_count", head_size)
    if size > head_size or size % 2:
        raise reader.fault(f"RoPE cannot turn {size} dimensions of heads of {head_size}")
    base = reader.number("rope.freq_base", 10000.0) or 10000.0
    frequencies = base ** -(np.arange(0, size, 2) / size)
    if reader.has("rope_freqs.weight"):
        frequencies /= reader.floats("rope_freqs.weight", size // 2)
    scaling = reader.setting("rope.scaling.type", "linear")
    factor = reader.number("rope.scaling.factor", reader.number("rope.scale_linear", 1.0)) or 1.0
    magnitude = reader.number("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        stretched = _yarn_ramp(reader, size, base)
        frequencies *= 1 - stretched + stretched / factor
        magnitude *= 1 + 0.1 * math.log(factor)
    elif scaling != "none":
        raise reader.fault(f"RoPE scaling of type {str(scaling)[:40]!r} is not supported")
    return make_rope(reader, frequencies, magnitude, head_size, split_halves)


def make_rope(
    reader: Reader, frequencies: NDArray[np.float64], magnitude: float, head_size: int, split_halves: bool
) -> Rope:
    """Pairs past the last frequency stay as they are."""
    turns, magnitudes = np.zeros(head_size // 2, np.uint32), np.ones(head_size // 2, np.float32)
    turns[: len(frequencies)] = np.rint(frequencies / (2 * np.pi) % 1 * 2**32)
    magnitudes[: len(frequencies)] = magnitude
    table = reader.layout.vector(np.stack([turns, magnitudes.view(np.uint32)], -1).ravel())
    return Rope(table, head_size, 2 * len(frequencies), split_halves)


def _yarn_ramp(reader: Reader, size: int, base: float) -> NDArray[np.float64]:
    """Per pair, from 0 where it turns often within the original context to 1 where it hardly does."""
    original = reader.count("rope.scaling.original_context_length", reader.count("context_length"))

    def pair_turning(times: float) -> float:
        return size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(base))

    first = max(0, math.floor(pair_turning(reader.number("rope.scaling.yarn_beta_fast", 32.0))))
    last = min(size - 1, math.ceil(pair_turning(reader.number("rope.scaling.yarn_beta_slow", 1.0))))
    return np.asarray(np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1))
