"""What can be told without a device: real models' shapes are planned, and what is not handled is refused by name."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from pumice.bench.random_weights import random_tensor
from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.kernel_options import step_launches
from pumice.dispatcher.launch import Planner
from pumice.engine.protocol import MAX_BATCH, EngineSettings
from pumice.engine.sizing import window_pool
from pumice.errors import PumiceError
from pumice.heuristics import load_overrides, load_profile
from pumice.models.forward import page_bytes, plan_model
from pumice.models.tracing import Limits

GIB = 1 << 30


def checkpoint(shape, keys=None, tensors=(), without=(), **changes):
    made = synthetic_checkpoint(replace(SHAPES[shape], vocabulary=512, **changes), "Q4_K_M")
    architecture = made.metadata["general.architecture"]
    metadata = {**made.metadata, **{f"{architecture}.{key}": value for key, value in (keys or {}).items()}}
    kept = {name: tensor for name, tensor in made.tensors.items() if name not in without}
    return replace(made, metadata=metadata, tensors=kept | {tensor.name: tensor for tensor in tensors})


def vector(name, size, mean=1.0):
    return random_tensor(name, (size,), Type.F32, 0.01, mean)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("tiny", {"architecture": "mamba"}, "architecture 'mamba'"),
        ("tiny", {"keys": {"logit_scale": 8.0}}, "llama.logit_scale"),
        ("tiny", {"keys": {"attention.causal": False}}, "attention.causal"),
        ("tiny", {"keys": {"rope.scaling.type": "dynamic"}}, "'dynamic'"),
        ("tiny", {"keys": {"rope.scaling.type": "longrope"}}, "rope_factors_short"),
        ("tiny", {"keys": {"rope.freq_base": 1.0}}, "freq_base"),
        ("tiny", {"keys": {"block_count": 10**7}}, "10000000 layers"),
        ("tiny", {"keys": {"nextn_predict_layers": 2}}, "nextn"),
        ("tiny", {"keys": {"attention.head_count": [4]}}, "for each layer"),
        ("tiny", {"keys": {"feed_forward_length": [512, 0]}}, "blk.1"),
        ("tiny", {"tensors": [vector("blk.0.attn_sinks.weight", 4)]}, "attn_sinks"),
        ("tiny", {"tensors": [vector("rope_freqs.weight", 32, mean=-1.0)]}, "positive"),
        ("gemma3-4b", {"keys": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        ("gemma3-4b", {"without": ["blk.3.attn_v.weight"]}, "blk.3.attn_v"),
        ("gemma4-31b", {"keys": {"expert_count": 128}}, "expert_used_count"),
        ("gemma4-31b", {"keys": {"attention.shared_kv_layers": 58}}, "no earlier layer"),
    ],
)
def test_refuses_by_name(shape, options, message):
    with pytest.raises(PumiceError, match=message):
        plan_model(checkpoint(shape, **options))


def test_gemma_3_27b_scales_scores_by_its_width():
    sizes = {"width": 5376, "heads": 32, "kv_heads": 16, "head_size": 128}
    scales = [plan_model(checkpoint("gemma3-4b", layers=layers, **sizes)).caches[0].scale for layers in (62, 48)]
    assert scales == [168**-0.5, 128**-0.5]


def test_phi_3_turns_by_its_long_factors_only_past_the_original_context():
    factors = [vector(f"rope_factors_{length}.weight", 48) for length in ("long", "short")]
    (rope,) = plan_model(checkpoint("phi-4b", {"rope.scaling.original_context_length": 4096}, factors)).ropes
    assert rope.table_for(4096) is rope.table and rope.table_for(4097) is rope.long_table


@pytest.mark.parametrize(
    ("shape", "settings", "room", "slots", "twins"),
    [
        ("mistral3-8b", {}, 8, 32, 0),
        ("gemma4-31b", {"context": 4096}, 8, 32, 0),  # the whole cache is smaller than the slots' windows
        ("gemma4-31b", {"context": 131072, "slots": 1}, 20, 1, 90),
        ("gemma4-31b", {}, 60, 16, 405),
        ("gemma3-4b", {}, 60, 32, 741),
    ],
)
def test_sliding_windows_get_a_pool_of_their_own_where_that_saves_memory(shape, settings, room, slots, twins):
    model = plan_model(checkpoint(shape))
    sizes = (page_bytes(model, "f16", "f16", windows_only) for windows_only in (False, True))
    limits = Limits(1, settings.get("slots", 32), 2048, 64)
    assert window_pool(EngineSettings("", **settings), limits, model, *sizes, room * GIB) == (slots, twins)


@pytest.mark.parametrize("shape", ["llama-8b", "qwen3moe-30b", "qwen35moe-35b", "deepseek2-30b"])
@pytest.mark.parametrize("profile", ["rx-470", "arc-a770", "h100"])
def test_the_widest_step_keeps_to_the_workgroups_that_vulkan_promises(shape, profile):
    facts = load_profile(profile)
    model, planner = plan_model(checkpoint(shape, layers=4)), Planner(facts, load_overrides(facts))
    assert max(max(launch.groups) for launch in step_launches(model, planner, MAX_BATCH, "f16")) <= 65_535
