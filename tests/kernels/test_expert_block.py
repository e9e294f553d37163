"""A whole mixture of experts against NumPy, on each way that its launches can be put together."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from test_expert_kernels import SMALL

from pumice.bench.random_weights import random_tensor
from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.dispatcher.checks.trial import excess
from pumice.dispatcher.matrices import WeightLayout
from pumice.dispatcher.ops import Ops, Stream
from pumice.dispatcher.scratch import Scratch
from pumice.dispatcher.upload import upload
from pumice.errors import PumiceError
from pumice.kernels import reference
from pumice.models.architectures import build_model
from pumice.models.checkpoint import Checkpoint
from pumice.models.forward import plan_model

WIDTH, HIDDEN, EXPERTS, USED = 256, 96, 8, 2
SHAPE = replace(SHAPES["tiny-qwen3moe"], layers=1, ffn=HIDDEN)
SHARED = {"gate_shexp": (512, WIDTH), "up_shexp": (512, WIDTH), "down_shexp": (WIDTH, 512), "gate_inp_shexp": (WIDTH,)}


def checkpoint(up_type=Type.Q4_0, shared=False, biased=True, **keys):
    plain = synthetic_checkpoint(SHAPE, "Q4_0")
    extra = [random_tensor("blk.0.ffn_up_exps.weight", (EXPERTS, HIDDEN, WIDTH), up_type, WIDTH**-0.5)]
    for part, rows in {"gate": HIDDEN, "up": HIDDEN, "down": WIDTH}.items() if biased else ():
        extra.append(random_tensor(f"blk.0.ffn_{part}_exps.bias", (EXPERTS, rows), Type.F32, 0.2))
    if biased:
        extra.append(random_tensor("blk.0.ffn_gate_inp.bias", (EXPERTS,), Type.F32, 1.0))
    for part, shape in SHARED.items() if shared else ():
        kind = Type.Q8_0 if shape[1:] else Type.F32
        extra.append(random_tensor(f"blk.0.ffn_{part}.weight", shape, kind, shape[-1] ** -0.5))
    metadata = {**plain.metadata, **{f"qwen3moe.{key}": value for key, value in keys.items()}}
    return Checkpoint(plain.name, metadata, {**plain.tensors, **{tensor.name: tensor for tensor in extra}})


def expected_addition(source, x):
    def values(name):
        tensor = source.tensors[f"blk.0.ffn_{name}"]
        raw = np.empty(tensor.size, np.uint8)
        tensor.read_into(raw.data, 0)
        return reference.dequantise(raw, tensor.type.name.lower()).reshape(tensor.shape).astype(np.float64)

    def project(part, inputs):
        bias = values(f"{part}_exps.bias")[:, None] if f"blk.0.ffn_{part}_exps.bias" in source.tensors else 0
        return inputs @ values(f"{part}_exps.weight").swapaxes(1, 2) + bias

    normed = reference.rms_norm(x, 1e-5) * values("norm.weight")
    steering = values("gate_inp.bias") if "blk.0.ffn_gate_inp.bias" in source.tensors else 0
    odds = np.exp(normed @ values("gate_inp.weight").T + steering)
    odds *= odds >= np.sort(odds)[:, -USED, None]
    results = project("down", reference.activate(project("gate", normed), "silu") * project("up", normed))
    total = np.einsum("te,etw->tw", odds / odds.sum(1, keepdims=True), results)
    if "blk.0.ffn_up_shexp.weight" in source.tensors:
        gate, up, down, scale = (values(f"{part}.weight").T for part in SHARED)
        total += (
            (reference.activate(normed @ gate, "silu") * (normed @ up)) @ down / (1 + np.exp(-normed @ scale))[:, None]
        )
    return total


def run(dispatcher, source, x, max_allocation=1 << 30):
    """What the block adds, and its launches. It follows an addition of nothing, which may start its norm."""
    with dispatcher.gpu.arena() as arena:
        attention, block = build_model(source, layout := WeightLayout(arena.allocate, max_allocation)).blocks
        upload(dispatcher, layout)
        ops, stream = Ops(dispatcher.planner, Scratch(arena.allocate), len(x)), Stream(arena.allocate(x.nbytes), WIDTH)
        zeros = arena.allocate(x.nbytes)
        dispatcher.transfer.write_all([(stream.buffer, x), (zeros, np.zeros_like(x))])
        ops.add(stream, attention.output, ops.floats(zeros, WIDTH), "attn_output")
        block.apply(ops, stream)
        ops.settle(stream)
        dispatcher.run(ops.launches)
        return dispatcher.transfer.read(stream.buffer, np.float32).reshape(x.shape) - x, ops.launches


def tokens(count):
    return np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)


@pytest.mark.parametrize(
    ("kernel", "count", "allowed"),
    [
        ("matvec_int_dot", 1, 3e-2),
        ("matvec_fragments", 3, 4e-3),
        ("matmul_fragments", 21, 4e-3),
        ("matmul_int_dot", 21, 3e-2),
    ],
)
def test_with_a_shared_expert(using, kernel, count, allowed):
    splits = {"split_k": 2} if kernel.startswith("matmul") else {}
    source, x = checkpoint(shared=True), tokens(count)
    found, launches = run(using(kernel, **SMALL[kernel], **splits), source, x)
    assert {launch.variant.kernel.name for launch in launches if launch.label.endswith("exps")} == {kernel}
    assert excess(found, expected_addition(source, x), allowed) <= 1


@pytest.mark.parametrize(("biased", "shared"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("kernel", "allowed"), [("matvec_float", 1e-4), ("matvec_fragments", 4e-3)])
def test_one_token_waits_three_times(using, kernel, allowed, biased, shared):
    source, x = checkpoint(biased=biased, shared=shared), tokens(1)
    found, launches = run(using(kernel, workgroup=64), source, x)
    waits = [launch.label for launch in launches if not launch.overlaps]
    assert waits[-4:] == [
        "attn_output",
        "ffn_gate_up" if shared else "ffn_gate_inp",
        "ffn_gate_up_exps",
        "ffn_down_exps",
    ]
    assert excess(found, expected_addition(source, x), allowed) <= 1


@pytest.mark.parametrize("up_type", [Type.Q4_0, Type.Q8_0])
def test_experts_in_several_allocations_and_formats(using, up_type):
    source, x = checkpoint(up_type), tokens(21)
    found, launches = run(using("matmul_direct"), source, x, max_allocation=120_000)
    assert sum(launch.label == "ffn_gate_up_exps" for launch in launches) >= 3
    assert excess(found, expected_addition(source, x), 1e-4) <= 1


def test_a_token_does_not_depend_on_its_bucket(using):
    dispatcher, source, x = using("matmul_direct"), checkpoint(), tokens(40)
    mixed = x[::-1].copy()
    mixed[::4], mixed[1] = np.nan, np.inf
    sound = np.isfinite(mixed).all(1)
    with np.errstate(invalid="ignore"):
        assert (run(dispatcher, source, mixed)[0][sound] == run(dispatcher, source, x)[0][::-1][sound]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_used_count": 9}, "9 of 8 experts"),
        ({"expert_used_count": 0}, "expert_used_count"),
        ({"expert_count": 4}, "ffn_gate_exps"),
        ({"expert_group_count": 4, "expert_group_used_count": 2}, "expert_group_count"),
        ({"expert_gating_func": 2}, "expert_gating_func"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(PumiceError, match=message):
        plan_model(checkpoint(**keys))
