"""Layers on several devices, which are one device opened several times. test_architectures.py has more models."""

import logging
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.flags import parse
from pumice.engine import devices, sizing
from pumice.engine.devices import Devices
from pumice.engine.engine import Engine
from pumice.engine.protocol import GREEDY, Request
from pumice.errors import PumiceError
from pumice.gpu.adapters import Adapter
from pumice.models import tracing
from pumice.models.forward import plan_model

GIB = 1 << 30


@pytest.fixture(autouse=True)
def three_devices(monkeypatch, repeat_device):
    repeat_device(monkeypatch, 3)
    monkeypatch.setattr(tracing, "PADDING", ((1, 1), (32, 32)))  # fewer widths, whose pipelines take most of the time


@pytest.fixture(scope="module")
def large():
    """48 layers in 17.4 GiB."""
    return plan_model(synthetic_checkpoint(SHAPES["qwen3moe-30b"], "Q4_K_M"))


def settings(flags, path="a.gguf"):
    return parse(["-m", str(path), *flags.split()], {}).settings.for_engine()


def pretend(monkeypatch, free):
    """Cards with so many bytes free."""
    monkeypatch.setattr(sizing, "SHARE_HOST_MEMORY", ())
    monkeypatch.setattr(Adapter, "free_memory", lambda adapter: free[adapter.index])
    monkeypatch.setattr(devices, "JOINS_UNASKED", devices.list_adapters(None)[0].facts.device_type)


def layers_by_device(flags, model):
    with closing(Devices(settings(flags))) as chosen:
        chosen.open()
        chosen.add_to_fit(model, model.weight_bytes, 0)
        indices = [each.gpu.adapter.index for each in chosen.dispatchers]
        return [(index, part and len(part)) for index, part in zip(indices, chosen.divide([model], 0), strict=True)]


@pytest.mark.parametrize(
    ("flags", "free", "expected"),
    [
        ("", (24, 24, 24), [(0, None)]),
        ("", (13, 4, 9), [(0, 29), (2, 19)]),
        ("", (8, 8, 8), [(0, 16), (1, 16), (2, 16)]),
        ("", (5, 5, 5), [(0, None)]),
        ("-cmoe", (8, 8, 8), [(0, None)]),
        ("-sm none", (8, 8, 8), [(0, None)]),
        ("-dev Vulkan1", (8, 8, 8), [(1, None)]),
        ("-dev Vulkan2,Vulkan0", (31, 0, 11), [(2, 12), (0, 36)]),
        ("-ts 3,1", (24, 24, 24), [(0, 37), (1, 11)]),
        ("-ts 999,0,1", (24, 24, 24), [(0, 47), (2, 1)]),
        ("-ts 0,1", (24, 24, 24), [(1, None)]),
    ],
)
def test_flags_and_free_memory_choose_the_layers(large, monkeypatch, flags, free, expected):
    pretend(monkeypatch, [size * GIB for size in free])
    assert layers_by_device(flags, large) == expected


def test_only_discrete_devices_join_unasked(large, monkeypatch):
    if devices.list_adapters(None)[0].facts.device_type == "discrete":
        pytest.skip("this GPU is discrete")
    monkeypatch.setattr(sizing, "SHARE_HOST_MEMORY", ())
    monkeypatch.setattr(Adapter, "free_memory", lambda _: 8 * GIB)
    assert layers_by_device("", large) == [(0, None)]


def test_what_cannot_be_split_is_refused(large):
    tiny = plan_model(synthetic_checkpoint(SHAPES["tiny"], "F16"))
    for flags, model, message in [
        ("-dev Vulkan0,vulkan0", large, "names a device twice"),
        ("-dev Vulkan0,Vulkan7", large, "unknown device 'Vulkan7'"),
        ("-dev Vulkan0 -ts 0,1", large, "no share to Vulkan0"),
        ("-ts 1,1,1", tiny, "2 layers cannot be split over 3"),
        ("-ts 1,1", replace(large, indivisible="shared caches"), "shared caches cannot be split"),
    ]:
        with pytest.raises(PumiceError, match=message):
            layers_by_device(flags, model)


def test_the_answer_is_that_of_one_device(make_model, caplog):
    path, prompt = make_model(layers=3), list(range(40))

    def answer(flags):
        with closing(Engine(settings(f"-c 256 -np 1 -b 32 {flags}", path))) as engine:
            outputs = []
            for index, tokens in enumerate([prompt, [*prompt[:30], 7]]):  # the second copies a page
                engine.add(Request(index, tokens, GREEDY, max_tokens=6, logprobs=0))
                while engine.busy:
                    outputs += engine.step()
            assert outputs[-1].usage.cached_tokens == 30
            calls = {each["label"]: each["calls"] for each in engine.kernel_times()["kernels"]}
            assert calls["ffn_down"] == 3 and calls["embed"] == calls["head"] == 1
            held = [forward.model.weight_bytes for forward in engine.runner.forwards]
        logprobs = [each.logprob for output in outputs for each in output.logprobs]
        return [token for output in outputs for token in output.tokens], logprobs, held

    tokens, logprobs, (whole,) = answer("")
    for flags in ("-dev Vulkan0,Vulkan1,Vulkan2", f"-ts 1,2 -ngl 2 -md {path}"):
        with caplog.at_level(logging.INFO):
            found, theirs, held = answer(flags)
        assert found == tokens and sum(held) < 1.01 * whole
        np.testing.assert_allclose(theirs, logprobs, atol=0.01)
    assert caplog.text.count("layers are split") == 2
