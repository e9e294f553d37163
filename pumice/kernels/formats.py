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


@dataclass(frozen=True)
class Format:
    gguf_type: int
    block_columns: int
    block_bytes: int
    quant_bits: int
    scaling: Scaling = Scaling.UNSCALED
    zero: int = 0
    half_fields: tuple[int, ...] = ()  # where a block's fp16 scales lie, for making random blocks

    @property
    def quantised(self) -> bool:
        return self.scaling != Scaling.UNSCALED

    def row_bytes(self, depth: int) -> int:
        return depth // self.block_columns * self.block_bytes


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
}

SUPER_BYTES_PER_STEP = {
    Scaling.HALF_MINIMUM: 64,
    Scaling.BYTE_MINIMUM: 16,
    Scaling.SIGNED_BYTE: 8,
    Scaling.NIBBLE_MINIMUM: 16,
}
CACHE_LINE = 128


@cache
def tile_layout(type: str, depth: int) -> dict[str, int]:
    """The constants of glsl/tile_layout.glsl for rows of `depth` weights. Callers must not change the result."""
    format, steps = FORMATS[type], ceil_div(depth, STEP_COLUMNS)
    bits = format.quant_bits
    bytes_per_bit = steps * TILE_ROWS * STEP_COLUMNS // 8
    layout = {"steps": steps, "quant_bits": bits, "scaling": int(format.scaling), "zero": format.zero}
    layout["bfloat"] = type == "bf16"
    layout["crumbs_at"] = (bits & ~3) * bytes_per_bit
    layout["bits_at"] = (bits & ~1) * bytes_per_bit
    layout["scales_at"] = bits * bytes_per_bit
    layout["supers_at"] = layout["scales_at"] + steps * 64 * format.quantised
    layout["gains_at"] = layout["supers_at"] + steps * SUPER_BYTES_PER_STEP.get(format.scaling, 0)
    size = layout["gains_at"] + 2 * TILE_ROWS * format.quantised
    # Tiles start on a cache line where that wastes under 1%.
    layout["tile_bytes"] = round_up(size, CACHE_LINE if size > 100 * CACHE_LINE else 32)
    return layout
