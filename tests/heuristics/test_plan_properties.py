"""Any device, shape and set of switches gives a plan that can run."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.device_facts import DeviceFacts
from pumice.heuristics import Overrides, load_profile, profile_names, rulebook, select
from pumice.heuristics.vocabulary import device_keys
from pumice.kernels.attentions import CACHE_BITS
from pumice.kernels.catalogue import KERNELS
from pumice.kernels.formats import FORMATS
from pumice.kernels.ops import Attention, Copy, MatMul, RowOp

BANNED_FAMILIES = {
    "disable_coopmat": {"coopmat1"},
    "disable_coopmat2": {"coopmat2"},
    "disable_integer_dot_product": {"int_dot"},
    "disable_f16": {"fp16", "coopmat1", "coopmat2"},
}
profiles = st.sampled_from(profile_names()).map(load_profile)
widths = st.integers(1, 20) | st.integers(1, 8192)


@st.composite
def devices(draw):
    sizes = sorted(draw(st.lists(st.sampled_from([4, 8, 16, 32, 64, 128]), min_size=3, max_size=3)))
    flags = {name: draw(st.booleans()) for name, kind in DeviceFacts.__annotations__.items() if kind is bool}
    shapes = st.sampled_from([(16, 16, 16), (16, 8, 16), (8, 16, 16), (8, 8, 16), (8, 8, 8), (64, 64, 16)])
    return replace(
        draw(profiles),
        **flags,
        vendor_id=draw(st.sampled_from([0x1002, 0x10DE, 0x8086, 0x106B, 0x5143, 0x1234])),
        device_type=draw(st.sampled_from(["discrete", "integrated", "software"])),
        driver_id=draw(st.integers(1, 28)),
        platform=draw(st.sampled_from(["linux", "win32", "darwin"])),
        max_workgroup=draw(st.sampled_from([256, 512, 1024])),
        shared_memory=draw(st.sampled_from([32768, 49152, 65536])),
        cores=draw(st.integers(0, 200)),
        min_subgroup_size=sizes[0],
        subgroup_size=sizes[1],
        max_subgroup_size=sizes[2],
        matrix_shapes=tuple(draw(st.lists(shapes, max_size=3, unique=True))),
    )


ops = st.one_of(
    st.builds(
        MatMul,
        type=st.sampled_from(list(FORMATS)),
        m=st.integers(1, 300_000),
        n=widths,
        k=st.integers(1, 65536),
        epilogue=st.sampled_from(["store", "residual", "gated", "rope"]),
    ),
    st.builds(
        Attention,
        type=st.sampled_from(list(CACHE_BITS)),
        head_size=st.sampled_from([32, 64, 96, 128, 192, 256]),
        group=st.integers(1, 32),
        n=widths,
    ),
    st.builds(Copy, type=st.sampled_from(["f32", "f16"]), swap=st.sampled_from(["none", "0-1", "0-2", "other"])),
    st.builds(
        RowOp, name=st.sampled_from(["norm", "finish", "embed", "sample_pick"]), n=widths, k=st.integers(1, 16384)
    ),
)
overrides = st.builds(
    Overrides,
    switches=st.frozensets(st.sampled_from(device_keys()["switch"][:8])),
    profile=st.none() | profiles,
    deterministic=st.booleans(),
)


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(profiles | devices(), ops, overrides)
def test_every_plan_runs_and_covers_its_columns(device, op, overrides):
    plan = select(device, op, overrides)
    assert sum(dispatch.columns for dispatch in plan.dispatches) == getattr(op, "n", 1)
    assert plan.rules and plan.kernel.op == op.name
    assert {plan.kernel.name, *plan.lost} == {name for name, kernel in KERNELS.items() if kernel.op == op.name}
    assert not any(plan.kernel.family in BANNED_FAMILIES.get(switch, ()) for switch in overrides.switches)
    for dispatch in plan.dispatches:
        assert dispatch.kernel is plan.kernel and dispatch.columns > 0
        assert all(getattr(device, need) for need in dispatch.kernel.needs)
        assert 0 < dispatch.constants["workgroup"] <= device.max_workgroup
        if dispatch.constants.get("reduction") == "subgroup":
            assert rulebook(device, overrides).device.subgroup_arithmetic
        if lanes := dispatch.constants["subgroup_size"]:
            assert device.min_subgroup_size <= lanes <= device.max_subgroup_size
