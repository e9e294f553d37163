"""Sizes at the edges. test_architectures.py runs the "odd" cases against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli import flags
from pumice.dispatcher.launch import Planner
from pumice.dispatcher.matrices import Rows, nowhere, row_bytes
from pumice.engine.engine import Engine
from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError
from pumice.heuristics import load_overrides, load_profile
from pumice.kernels.reference import dequantise, random_weights
from pumice.models.forward import plan_model
from pumice.models.head_padding import pad_columns, pad_rows
from pumice.models.tracing import Limits, Tracer


def read_in_pieces(rows):
    raw = np.empty((rows.count, row_bytes(rows)), np.uint8)
    for offset in range(0, raw.size, 701):
        rows.read_into(raw.reshape(-1).data[offset : offset + 701], offset)
    return dequantise(raw, rows.type)


@pytest.mark.parametrize("type", ["f32", "bf16", "q8_0", "q4_k", "iq2_xs"])
@pytest.mark.parametrize("size", [48, 96])
def test_padded_heads_keep_their_weights(type, size):
    blocks = random_weights(np.random.default_rng(0), type, 96, 768)
    rows, values = Rows.of(blocks, type, 768), dequantise(blocks, type)
    taller = np.pad(values.reshape(-1, size, 768), ((0, 0), (0, 128 - size), (0, 0))).reshape(-1, 768)
    np.testing.assert_array_equal(read_in_pieces(pad_rows(rows, size, 128)), taller)
    wider = np.pad(values.reshape(96, -1, size), ((0, 0), (0, 0), (0, 128 - size))).reshape(96, -1)
    np.testing.assert_allclose(read_in_pieces(pad_columns(rows, size, 128)), wider, rtol=2**-11, atol=2**-25)


def test_the_widest_steps_have_room_for_their_work_lists():
    model = plan_model(synthetic_checkpoint(replace(SHAPES["deepseek2-30b"], layers=2, vocabulary=512), "Q8_0", "m", 0))
    facts, limits = load_profile("rx-470"), Limits(64, 1024, 8192, 1024)
    trace = Tracer(model, limits, nowhere).step(Planner(facts, load_overrides(facts)), "body", limits.tokens)
    assert trace.inputs.pages.size >= 4 * limits.slots * limits.pages


def test_absurdly_many_slots_are_refused():
    with pytest.raises(PumiceError, match=r"-np: .* to 1024"):
        flags.parse(["-m", "model.gguf", "-np", "1000000"], {})


def test_too_low_a_buffer_limit_is_named(tiny_model, monkeypatch):
    monkeypatch.setenv("GGML_VK_FORCE_MAX_BUFFER_SIZE", "200000")
    with pytest.raises(PumiceError, match=r"^a buffer of .* bytes is past the limit that GGML_VK_FORCE_MAX_\* sets"):
        Engine(EngineSettings(str(tiny_model), context=256, slots=1, batch=8))
