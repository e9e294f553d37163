"""`pumice.Device` against NumPy, under this device's rules and under every profile's."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import pumice
from pumice.errors import PumiceError
from pumice.heuristics import profile_names

rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def device():
    with pumice.Device() as opened:
        yield opened


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def error(found, expected):
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def q8_0(rows, depth):
    blocks = gguf.quantize(normal(rows, depth), gguf.GGMLQuantizationType.Q8_0)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)


def attend(queries, keys, values, seen):
    keys, values = (np.repeat(each, queries.shape[1] // keys.shape[1], 1) for each in (keys, values))
    weights = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(queries.shape[2])) * seen
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


def test_matmul_with_ragged_sizes_and_columns_of_any_size(device):
    weights, inputs = normal(37, 100), normal(3, 100) * np.array([[1e-12], [1], [1e12]], np.float32)
    assert error(device.matmul(weights, inputs).astype(float), inputs.astype(float) @ weights.T) < 2e-3
    assert device.matmul(weights, inputs[1]).shape == (37,)


@pytest.mark.parametrize("tokens", [1, 3, 65])
def test_attention_needs_no_padding(device, tokens):
    queries, keys, values = normal(tokens, 4, 40), normal(70, 2, 40), normal(70, 2, 40)
    causal, mask = np.tri(tokens, 70, 70 - tokens), rng.random((tokens, 70)) < 0.5
    assert error(device.attention(queries, keys, values), attend(queries, keys, values, causal)) < 3e-3
    assert error(device.attention(queries, keys, values, mask), attend(queries, keys, values, mask)) < 3e-3


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("extents", [(64, 64, 8, 2), (33, 5, 70, 3), (1024, 72, 64, 1)])
@pytest.mark.parametrize(
    ("order", "kind"), [((2, 1, 0, 3), "tiled"), ((1, 2, 0, 3), "tiled"), ((0, 2, 1, 3), "strided")]
)
def test_permuted_copies_are_exact(device, dtype, extents, order, kind):
    bits = np.frombuffer(rng.bytes(np.prod(extents) * np.dtype(dtype).itemsize), dtype)  # NaNs and subnormals too
    view = np.moveaxis(bits.reshape(extents, order="F"), range(4), order).T
    copied = device.copy(view)
    assert copied.flags.c_contiguous and copied.shape == view.shape and copied.tobytes() == view.tobytes()
    assert device.last_plan.kernel.name == f"copy_{kind}"


def test_copies_of_contiguous_arrays_and_into_strided_ones(device):
    source, target = normal(7, 9), np.zeros((9, 14), np.float32)
    assert np.array_equal(device.copy(source), source) and device.last_plan.kernel.name == "copy_plain"
    device.copy(source.T, out=target[:, ::2])
    assert device.last_plan.kernel.name == "copy_strided"
    assert np.array_equal(target[:, ::2], source.T) and not target[:, 1::2].any()


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    assert error(names["transposed"].T, names["inputs"] @ names["weights"].T) < 0.02


def test_bad_arrays_get_a_message(device):
    calls = {
        "k = 8 and inputs k = 9": lambda: device.matmul(normal(4, 8), normal(9)),
        "did you mean 'q8_0'": lambda: device.matmul(normal(4, 32), normal(32), "q80"),
        "cannot quantise to q3_k": lambda: device.matmul(normal(4, 256), normal(256), "q3_k"),
        "has 34 bytes, not 33": lambda: device.matmul(np.zeros((4, 33), np.uint8), normal(32), "q8_0"),
        "whole groups": lambda: device.attention(normal(2, 3, 64), normal(2, 2, 64), normal(2, 2, 64)),
        "the mask must be": lambda: device.attention(*normal(3, 2, 1, 64), mask=np.zeros((64, 2))),
        "finite": lambda: device.attention(normal(1, 1, 64), *np.full((2, 1, 1, 64), np.nan), cache_type="Q8_0"),
        "reversed": lambda: device.copy(normal(4)[::-1]),
        "2- or 4-byte": lambda: device.copy(np.zeros(4)),
    }
    for message, call in calls.items():
        with pytest.raises(PumiceError, match=message):
            call()


@pytest.mark.parametrize("profile", profile_names())
def test_every_profiles_plans_run_here(profile, caplog):
    caplog.set_level(logging.INFO, "pumice")
    blocks, weights = q8_0(40, 1024)
    with pumice.Device(profile=profile) as device:
        ran = []
        for columns in (1, 7, 40):
            inputs = normal(columns, 1024)
            assert error(device.matmul(blocks, inputs, "q8_0"), inputs @ weights.T) < 1.5e-2
            ran.append((device.last_plan, pumice.select(profile, type="q8_0", shape=(64, columns, 1024))))
        for tokens in (1, 20):
            queries, keys, values = normal(tokens, 2, 64), normal(20, 1, 64), normal(20, 1, 64)
            expected = attend(queries, keys, values, np.tri(tokens, 20, 20 - tokens))
            assert error(device.attention(queries, keys, values), expected) < 3e-3
            ran.append((device.last_plan, pumice.select(profile, "flash_attn", type="f16", shape=(64, 2, tokens))))
    assert "falling to the next rule" not in caplog.text
    for found, wanted in ran:
        if found.kernel is not wanted.kernel:
            assert f"{found.kernel.name} in place of {wanted.kernel.name}" in caplog.text
        elif found.dispatches[0].constants.get("matrix_m") != wanted.dispatches[0].constants.get("matrix_m"):
            assert f"{found.kernel.name} at {found.dispatches[0].constants['matrix_m']}x" in caplog.text
        assert [each.columns for each in found.dispatches] == [each.columns for each in wanted.dispatches]


def test_a_driver_that_lies_about_its_subgroups_gives_right_answers_or_none(device):
    if device.facts.driver_name != "llvmpipe":
        pytest.skip("only lavapipe can be made to lie")
    program = """
import numpy as np, pumice
from pumice.errors import PumiceError
weights, inputs = np.random.default_rng(0).standard_normal((2, 40, 256), np.float32)
try:
    with pumice.Device() as device:
        print(np.abs(device.matmul(weights, inputs[0]) - weights @ inputs[0]).max() < 1e-3)
except PumiceError:
    print("refused")
"""
    environment = {**os.environ, "LP_NATIVE_VECTOR_WIDTH": "1024"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.strip() in ("True", "refused")
