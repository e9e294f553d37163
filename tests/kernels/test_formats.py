"""Every weight format against the `gguf` package's dequantiser, and its size on the device."""

import gguf
import numpy as np
import pytest

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.launch import Launch
from pumice.kernels import reference
from pumice.kernels.codebooks import codebook
from pumice.kernels.formats import FORMATS, TILE_ROWS, codebook_bytes, tile_layout

CODEBOOK_TYPES = [type for type in FORMATS if codebook_bytes(type)]
REAL_DEPTHS = [512, 576, 768, 896, 1024, 1152, 1536, 2048, 2880, 3584, 4096, 5120, 11008, 14336, 28672]


def embed_error(dispatcher, type, depth):
    variant = dispatcher.planner.row_variant("embed", 1, depth, weight_type=type, **tile_layout(type, depth))
    return CHECKS["embed"](dispatcher, Launch(variant, (), {}))


@pytest.mark.parametrize("type", FORMATS)
def test_blocks_are_those_of_gguf(type):
    format, kind = FORMATS[type], gguf.GGMLQuantizationType[type.upper()]
    assert (format.gguf_type, format.block_columns, format.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("type", FORMATS)
def test_weights_take_at_most_a_tenth_more_than_in_the_file(type):
    format = FORMATS[type]
    for depth in (depth for depth in REAL_DEPTHS if depth % format.block_columns == 0):
        assert tile_layout(type, depth)["tile_bytes"] <= 1.1 * TILE_ROWS * format.row_bytes(depth), depth


@pytest.mark.parametrize("type", CODEBOOK_TYPES)
def test_codebooks_have_the_size_that_kernels_reserve(type):
    assert codebook(type).nbytes == codebook_bytes(type)


@pytest.mark.parametrize(
    ("type", "depth"),
    [(type, 768 if FORMATS[type].block_columns == 256 else 288) for type in FORMATS]
    + [("mxfp4", 2880), ("iq2_s", 256)],
)
def test_repacking_loses_nothing(kernel_device, type, depth):
    """Codebook formats are exact. Others may round a sum in fp32 where `gguf` rounds a product."""
    assert embed_error(kernel_device, type, depth) <= (0 if type in CODEBOOK_TYPES else 1)


def test_mxfp4_at_the_ends_of_its_scale(kernel_device, monkeypatch):
    """Converters write exponent 0 for a block of zeros, and whole rows of them occur."""
    values = np.random.default_rng(0).standard_normal((67, 5, 32)) * np.logspace(-30, 30, 67)[:, None, None]
    values[::2, 1] = values[3] = 0
    blocks = gguf.quants.quantize(values.reshape(67, -1).astype(np.float32), gguf.GGMLQuantizationType.MXFP4)
    monkeypatch.setattr(reference, "random_weights", lambda *_: blocks)
    assert embed_error(kernel_device, "mxfp4", 160) == 0
