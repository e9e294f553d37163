"""Weight formats: how each GGUF type maps onto the tile layout that glsl/tile_layout.glsl describes."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from pumice.kernels.kernel import ceil_div, round_up

TILE_ROWS = 16
STEP_COLUMNS = 64


class Scaling(IntEnum):
    UNSCALED = 0
    HALF = 1
    HALF_MINIMUM = 2
    BYTE_MINIMUM = 3
    SIGNED_BYTE = 4
    NIBBLE_MINIMUM = 5
    ODD_NIBBLE = 6


@dataclass(frozen=True)
class Format:
    gguf_type: int
    block_columns: int
    block_bytes: int
    quant_bits: int
    scaling: Scaling = Scaling.UNSCALED
    zero: int = 0
    half_fields: tuple[int, ...] = ()  # where a block's fp16 scales lie, for making random blocks
    codebook_words: int = 0
    scale_bits: int = 16  # for each row and 32 columns
    high_bits: int = 0

    @property
    def quantised(self) -> bool:
        return self.scaling != Scaling.UNSCALED

    def row_bytes(self, depth: int) -> int:
        return depth // self.block_columns * self.block_bytes


def _grid(gguf_type: int, block_bytes: int, quant_bits: int, words: int, scale_bits: int, high_bits: int) -> Format:
    return Format(gguf_type, 256, block_bytes, quant_bits, Scaling.ODD_NIBBLE, 128, (0,), words, scale_bits, high_bits)


FORMATS = {
    "f32": Format(0, 1, 4, 32),
    "f16": Format(1, 1, 2, 16),
    "bf16": Format(30, 1, 2, 16),
    "q4_0": Format(2, 32, 18, 4, Scaling.HALF, zero=8, half_fields=(0,)),
    "q4_1": Format(3, 32, 20, 4, Scaling.HALF_MINIMUM, half_fields=(0, 2)),
    "q5_0": Format(6, 32, 22, 5, Scaling.HALF, zero=16, half_fields=(0,)),
    "q5_1": Format(7, 32, 24, 5, Scaling.HALF_MINIMUM, half_fields=(0, 2)),
    "q8_0": Format(8, 32, 34, 8, Scaling.HALF, zero=128, half_fields=(0,)),
    "q2_k": Format(10, 256, 84, 2, Scaling.NIBBLE_MINIMUM, half_fields=(80, 82)),
    "q3_k": Format(11, 256, 110, 3, Scaling.SIGNED_BYTE, zero=4, half_fields=(108,)),
    "q4_k": Format(12, 256, 144, 4, Scaling.BYTE_MINIMUM, half_fields=(0, 2)),
    "q5_k": Format(13, 256, 176, 5, Scaling.BYTE_MINIMUM, half_fields=(0, 2)),
    "q6_k": Format(14, 256, 210, 6, Scaling.SIGNED_BYTE, zero=32, half_fields=(208,)),
    "mxfp4": Format(39, 32, 17, 4, Scaling.HALF, zero=128, codebook_words=256),
    "iq4_nl": Format(20, 32, 18, 4, Scaling.HALF, zero=128, half_fields=(0,), codebook_words=256),
    "iq4_xs": Format(23, 256, 136, 4, Scaling.SIGNED_BYTE, zero=128, half_fields=(0,), codebook_words=256),
    "iq3_s": _grid(21, 110, 3, words=512, scale_bits=4, high_bits=8),
    "iq3_xxs": _grid(18, 98, 3, words=256, scale_bits=4, high_bits=0),
    "iq2_s": _grid(22, 82, 2, words=2048, scale_bits=8, high_bits=8),
    "iq2_xs": _grid(17, 74, 2, words=1024, scale_bits=8, high_bits=4),
    "iq2_xxs": _grid(16, 66, 2, words=512, scale_bits=4, high_bits=0),
    "iq1_m": _grid(29, 56, 1, words=2048, scale_bits=8, high_bits=16),
    "iq1_s": _grid(19, 50, 1, words=2048, scale_bits=0, high_bits=16),
}

SUPER_BYTES_PER_STEP = {
    Scaling.HALF_MINIMUM: 64,
    Scaling.BYTE_MINIMUM: 16,
    Scaling.SIGNED_BYTE: 8,
    Scaling.NIBBLE_MINIMUM: 16,
    Scaling.ODD_NIBBLE: 8,
}
CACHE_LINE = 128
ADDRESS_BYTES = 8


def codebook_bytes(type: str) -> int:
    """The shared memory that any kernel takes to decode the type."""
    return 4 * FORMATS[type].codebook_words


@cache
def tile_layout(type: str, depth: int) -> dict[str, int]:
    """The constants of glsl/tile_layout.glsl for rows of `depth` weights. Callers must not change the result."""
    format, steps = FORMATS[type], ceil_div(depth, STEP_COLUMNS)
    bits = format.quant_bits
    bytes_per_bit = steps * TILE_ROWS * STEP_COLUMNS // 8
    layout = {"steps": steps, "quant_bits": bits, "scaling": int(format.scaling), "zero": format.zero}
    layout |= {"codebook_words": format.codebook_words, "scale_bits": format.scale_bits, "high_bits": format.high_bits}
    layout |= {"bfloat": type == "bf16", "tiny_floats": type == "mxfp4"}
    layout["crumbs_at"] = (bits & ~3) * bytes_per_bit
    layout["bits_at"] = (bits & ~1) * bytes_per_bit
    layout["scales_at"] = bits * bytes_per_bit
    layout["highs_at"] = layout["scales_at"] + steps * 4 * format.scale_bits * format.quantised
    layout["supers_at"] = layout["highs_at"] + steps * 4 * format.high_bits
    layout["gains_at"] = layout["supers_at"] + steps * SUPER_BYTES_PER_STEP.get(format.scaling, 0)
    layout["address_at"] = layout["gains_at"] + 2 * TILE_ROWS * format.quantised
    size = layout["address_at"] + ADDRESS_BYTES * bool(format.codebook_words)
    # Tiles start on a cache line where that wastes under 1%.
    layout["tile_bytes"] = round_up(size, CACHE_LINE if size > 100 * CACHE_LINE else 32)
    return layout
