"""Weights in host memory: which ones, and that the answers stay the same."""

import logging
from contextlib import closing

import pytest

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.flags import parse
from pumice.engine import devices, loading, placement, sizing
from pumice.engine.engine import Engine
from pumice.engine.protocol import EngineSettings, Request, Sampling
from pumice.errors import OutOfDeviceMemoryError, PumiceError
from pumice.gpu.adapters import Adapter
from pumice.models import tracing
from pumice.models.forward import plan_model

GIB = 1 << 30
EXPERTS = {f"blk.{layer}.ffn_{part}_exps" for layer in (0, 1) for part in ("gate", "down")}


def asked(flags):
    settings = parse(["-m", "a.gguf", *flags.split()], {}).settings.for_engine()
    model = plan_model(synthetic_checkpoint(SHAPES["tiny-qwen3moe"], "Q4_0"))
    return {weight.name.removesuffix(".weight") for weight in placement.asked_for_host(model, settings)}


def test_flags_choose_the_tensors():
    assert asked("") == asked("-ngl 999") == asked("-ngl auto") == asked("-ngl 3") == set()
    assert asked("-cmoe") == asked("-ncmoe 5") == asked("-ot .ffn_.*_exps.=CPU") == EXPERTS
    assert asked("-ncmoe 1") == asked(r"-ot blk\.1\.=Vulkan0,exps=CPU") == {name for name in EXPERTS if ".0." in name}
    assert {name[:5] for name in asked("-ngl 2")} == {"token", "blk.0"}
    assert asked("-ngl 0") - asked("-ngl 1") == {"output"}
    with pytest.raises(PumiceError, match="-ot"):
        asked("-ot (=CPU")


def test_experts_leave_first_and_no_more_than_needed():
    model = plan_model(synthetic_checkpoint(SHAPES["qwen3moe-30b"], "Q4_K_M"))
    chosen = placement.fitted(model, [], 7 * GIB)
    assert [weight.name for weight in chosen if not weight.is_experts] == ["token_embd.weight"]
    assert placement.total_bytes(chosen[:-1]) < 7 * GIB <= placement.total_bytes(chosen)
    line = placement.describe(chosen, model, by_choice=False)
    assert f"each token reads {placement.total_bytes(chosen[1:]) * 8 / 128 / 1e6:.0f} MB" in line
    assert placement.fitted(model, [], 70 * GIB) == []


def answer(path, **options):
    """The tokens, their log probabilities, and how many of the expert stacks are in host memory."""
    with closing(Engine(EngineSettings(str(path), context=128, slots=1, batch=8, max_draft=0, **options))) as engine:
        engine.add(Request(0, list(range(20)), max_tokens=6, logprobs=2, sampling=Sampling(temperature=0)))
        outputs = []
        while engine.busy:
            outputs += engine.step()
        layers = [block.experts for block in engine.runner.forward.model.blocks[1::2]]
        stacks = [stack.segments[0].buffer for each in layers for stack in (each.gate_up, each.down)]
        return [(each.tokens, each.logprobs) for each in outputs], sum(each.view is not None for each in stacks)


def test_the_answer_is_the_same_from_host_memory(make_model, monkeypatch, caplog):
    path, needs = make_model("tiny-qwen3moe", "Q4_0"), []
    place = loading._place
    monkeypatch.setattr(tracing, "PADDING", ((1, 1), (32, 32)))  # fewer widths, whose pipelines take most of the time
    monkeypatch.setattr(loading, "_place", lambda *given: needs.append(given) or place(*given))
    expected, in_host = answer(path)
    assert in_host == 0
    if needs[0][0] == "integrated":
        pytest.skip("this GPU's memory is the host's")
    assert answer(path, host_expert_layers=1) == (expected, 2)

    # A card that is half a megabyte short.
    for module in (loading, sizing):
        monkeypatch.setattr(module, "SHARE_HOST_MEMORY", ())
    for module in (devices, sizing):
        monkeypatch.setattr(module, "MARGIN", 0)
    monkeypatch.setattr(Adapter, "free_memory", lambda _: needs[0][3] - 500_000)
    with caplog.at_level(logging.WARNING):
        assert answer(path, spare_memory=0) == (expected, 1)
    assert caplog.text.count("To fit the device") == 1
    with pytest.raises(OutOfDeviceMemoryError):
        answer(path, spare_memory=0, fit=False)
