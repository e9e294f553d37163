"""The tables of glsl/codebooks.glsl, made from those in the `gguf` package."""

import numpy as np
from numpy.typing import NDArray

from pumice.kernels.formats import FORMATS
from pumice.kernels.reference import QUAD_ORDER


def codebook(type: str) -> NDArray[np.uint32]:
    from gguf import quants  # slow to import

    format, source = FORMATS[type], getattr(quants, "IQ4_NL" if type == "iq4_xs" else type.upper())
    if format.quant_bits == 4:
        levels = (np.array(source.kvalues) + format.zero).astype(np.uint32)
        if type == "mxfp4":  # its bits lie as tiny_sign_shift and tiny_magnitude_shift say
            byte = np.arange(256)
            return np.asarray(levels[byte >> 4 & 8 | byte >> 1 & 7] | levels[byte << 3 & 8 | byte >> 4 & 7] << 8)
        return np.asarray(levels | levels[:, None] << 16).ravel()
    source.init_grid()
    quads = source.grid.reshape(-1, 4)[:, QUAD_ORDER]
    # Three levels need only a nibble, so two quads share a word.
    entries = (quads[::2] + 1) + 16 * (quads[1::2] + 1) if format.quant_bits == 1 else quads + format.zero
    return np.ascontiguousarray(entries, np.uint8).view(np.uint32).ravel()
