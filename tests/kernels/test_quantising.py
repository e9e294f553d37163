"""The K-quant writers, read back by the `gguf` package."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pumice.kernels.quantising import quantise
from pumice.models.sources import open_checkpoint


def round_trip(values, type):
    return gguf.quants.dequantize(quantise(values, type), type)


@pytest.mark.parametrize(("type", "simpler"), [(Type.Q4_K, Type.Q4_0), (Type.Q6_K, Type.Q5_1)])
def test_each_row_loses_less_than_in_a_simpler_type(type, simpler):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((8, 4096), np.float32) * np.logspace(-2, 2, 8, dtype=np.float32)[:, None]
    values[1], values[2] = abs(values[1]), -abs(values[2])
    ours, theirs = (np.linalg.norm(round_trip(values, each) - values, axis=1) for each in (type, simpler))
    assert (ours < theirs * [1, 2, 2, 1, 1, 1, 1, 1]).all()  # Q5_1 needs no zero in its range


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q6_K])
def test_flat_rows(type):
    values = np.repeat(np.float32([[0], [1], [-3], [1e-30]]), 256, 1)
    np.testing.assert_allclose(round_trip(values, type), values, rtol=2e-3, atol=1e-20)


def test_q4_k_m_mixes_types_as_llama_quantize_does(smol_folder):
    tensors = open_checkpoint(smol_folder, "q4_k_m").tensors
    names = ("blk.0.ffn_down", "blk.3.ffn_down", "blk.5.ffn_down", "blk.0.attn_v", "blk.3.attn_v", "token_embd")
    assert [tensors[f"{name}.weight"].type.name for name in names] == ["Q6_K", "Q4_K", "Q6_K", "Q8_0", "Q5_0", "Q8_0"]
