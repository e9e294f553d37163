"""Every shipped rule at its boundaries, on every profile."""

from dataclasses import replace

import pytest

from pumice.heuristics import Overrides, device_class, load_profile, profile_names, select
from pumice.heuristics.report import make_op
from pumice.kernels.ops import Attention, MatMul, RowOp

#                 class              family     without matrix cores
EXPECTED = {
    "h100": ("ampere-or-later", None, "int_dot"),  # NVIDIA's order of matrix kernels follows measurement
    "rtx-4070": ("ampere-or-later", None, "int_dot"),
    "rtx-4080": ("ampere-or-later", None, "int_dot"),
    "gtx-1080": ("pre-turing", "int_dot", "int_dot"),
    "rx-470": ("gcn", "fp32", "fp32"),
    "rx-6800": ("rdna2", "int_dot", "int_dot"),
    "rx-7900-xtx": ("rdna3", "coopmat1", "int_dot"),
    "strix-halo": ("rdna3.5", "coopmat1", "int_dot"),
    "rx-9070": ("rdna4", "coopmat1", "int_dot"),
    "arc-a770": ("xe1", "int_dot", "int_dot"),
    "arc-b580": ("xe2", "coopmat1", "int_dot"),
    "meteor-lake": ("xe1", "int_dot", "int_dot"),
    "m2-ultra": ("apple-silicon", "fp16", "fp16"),
}
LARGE_WORKGROUPS = {"h100", "rtx-4070", "rtx-4080", "arc-a770", "arc-b580", "meteor-lake"}
NO_MATRICES = ("disable_coopmat", "disable_coopmat2")
STRIX = load_profile("strix-halo")
every_profile = pytest.mark.parametrize("profile", EXPECTED)


def plan(device, op, *switches, **overrides):
    facts = load_profile(device) if isinstance(device, str) else device
    return select(facts, op, Overrides(switches=frozenset(switches), **overrides))


def matmul(n, type="q4_0", m=3008, k=2816, epilogue="store"):
    return MatMul(type, m, n, k, epilogue)


def chunks(*arguments):
    return [dispatch.columns for dispatch in plan(*arguments).dispatches]


def constant(name, *arguments):
    return plan(*arguments).dispatches[0].constants[name]


def test_every_profile_is_in_the_table():
    assert {name: device_class(load_profile(name)) for name in profile_names()} == {
        name: row[0] for name, row in EXPECTED.items()
    }


@pytest.mark.parametrize(
    ("device_id", "expected"),
    [
        *((each, "rdna3.5") for each in (0x1586, 0x150E, 0x1114, 0x1902)),
        *((each, "rdna3") for each in (0x15BF, 0x15C8, 0x1900, 0x1901, 0x744C)),
        *((each, "rdna4") for each in (0x7550, 0x7551, 0x7590)),
    ],
)
def test_only_rdna35_is_chunked_whatever_its_name(device_id, expected):
    device = replace(STRIX, device_id=device_id)
    assert device_class(device) == expected
    assert chunks(device, matmul(5)) == ([2, 2, 1] if expected == "rdna3.5" else [5])


def test_classes_without_a_profile():
    assert device_class(replace(load_profile("rx-6800"), waves_per_core=20)) == "rdna1"
    assert device_class(replace(load_profile("rtx-4070"), waves_per_core=32)) == "turing"
    assert device_class(replace(STRIX, vendor_id=0x1234)) == "other"


@pytest.mark.parametrize("epilogue", ["store", "residual", "gated", "rope"])
@pytest.mark.parametrize("type", ["q8_0", "q6_k"])
def test_rdna35_chunks_of_4_2_1(type, epilogue):
    expected = {1: [1], 2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 7: [4, 2, 1], 9: [4, 4, 1], 16: [4] * 4, 17: [17]}
    assert {n: chunks(STRIX, matmul(n, type, epilogue=epilogue)) for n in expected} == expected
    assert "rdna3.5-chunks-4-2-1" in plan(STRIX, matmul(5, type)).rules


@pytest.mark.parametrize("type", ["q4_0", "q5_1", "q2_k", "q4_k", "q5_k"])
def test_rdna35_pairs(type):
    expected = {1: [1], 2: [2], 3: [2, 1], 4: [2, 2], 5: [2, 2, 1], 16: [2] * 8, 17: [17]}
    assert {n: chunks(STRIX, matmul(n, type)) for n in expected} == expected
    assert "rdna3.5-chunks-pairs" in plan(STRIX, matmul(5, type)).rules


def test_rdna35_leaves_float_weights_alone():
    assert chunks(STRIX, matmul(5, "f16")) == [5]
    assert plan(STRIX, matmul(12, "f16")).kernel.name == "matmul_coopmat1"


def test_rdna35_keeps_9_to_16_on_matvec():
    assert [n for n in range(1, 40) if "rdna3.5-wide-matvec" in plan(STRIX, matmul(n)).rules] == list(range(9, 17))
    assert [plan(STRIX, matmul(n)).kernel.name for n in (9, 16, 17)] == [*["matvec_int_dot"] * 2, "matmul_coopmat1"]


def test_rdna35_runs_no_pair_of_q8_0_columns_on_int_dot():
    off = [n for n in range(1, 17) if plan(STRIX, matmul(n, "q8_0")).kernel.family != "int_dot"]
    assert off == [2, 3, 6, 7, 10, 11, 14, 15]
    assert "rdna3.5-q8_0-pair-off-int-dot" in plan(STRIX, matmul(2, "q8_0")).rules
    assert plan(STRIX, matmul(2, "q6_k")).kernel.family == "int_dot"


@pytest.mark.parametrize("type", ["q8_0", "q6_k", "q4_k"])
def test_mmv_no_split_makes_rdna35_plain_rdna3(type):
    for n in range(1, 18):
        assert plan(STRIX, matmul(n, type), "mmv_no_split") == plan(replace(STRIX, device_id=0x744C), matmul(n, type))


@every_profile
def test_no_other_profile_is_chunked(profile):
    chunked = any(len(chunks(profile, matmul(n, type))) > 1 for n in range(1, 18) for type in ("q8_0", "q6_k", "q4_k"))
    assert chunked == (profile == "strix-halo")


@every_profile
@pytest.mark.parametrize(
    ("type", "m", "k", "small"),
    [
        ("q4_0", 8192, 1024, True),
        ("q4_0", 8193, 1024, False),
        ("q4_0", 8192, 1023, False),
        ("f16", 16, 1024, True),
        ("q6_k", 4095, 1024, True),
        ("q6_k", 4096, 1024, False),
    ],
)
def test_large_workgroups_for_small_m(profile, type, m, k, small):
    op = matmul(1, type, m, k)
    generic = constant("workgroup", replace(load_profile(profile), vendor_id=0x1234), op, *NO_MATRICES)
    factor = 4 if small and profile in LARGE_WORKGROUPS else 1
    assert constant("workgroup", profile, op, *NO_MATRICES) == factor * generic


@every_profile
def test_reduction(profile):
    assert constant("reduction", profile, matmul(1), *NO_MATRICES) == ("shared" if profile == "rx-470" else "subgroup")
    lacking = replace(load_profile(profile), subgroup_arithmetic=False)
    assert constant("reduction", lacking, matmul(1), *NO_MATRICES) == "shared"


def test_amd_on_macos_reduces_in_shared_memory():
    assert (
        constant("reduction", replace(load_profile("rx-6800"), platform="darwin", driver_id=14), matmul(1)) == "shared"
    )


@every_profile
def test_matmul_family(profile):
    _, family, without_matrices = EXPECTED[profile]
    facts, op = load_profile(profile), matmul(512)
    assert plan(profile, op).kernel.family in ([family] if family else ["coopmat1", "coopmat2"])
    assert plan(profile, op, *NO_MATRICES).kernel.family == without_matrices
    floats = (*NO_MATRICES, "disable_integer_dot_product")
    assert plan(profile, op, *floats).kernel.family == ("fp16" if facts.fp16 else "fp32")
    assert plan(profile, matmul(512, "f16"), *NO_MATRICES).kernel.family == ("fp16" if facts.fp16 else "fp32")
    assert plan(profile, op, "disable_integer_dot_product", "disable_f16").kernel.name == "matmul_fp32"


@every_profile
def test_matvec_ends_at_eight_columns(profile):
    names = [plan(profile, matmul(n), *NO_MATRICES, "mmv_no_split").kernel.name for n in (1, 8, 9)]
    assert [name.split("_")[0] for name in names] == ["matvec", "matvec", "matmul"]


def test_an_unknown_gpu_goes_by_its_capabilities():
    unknown = replace(load_profile("rtx-4070"), vendor_id=0x1234, driver_id=99, fragment_order=False)
    assert plan(unknown, matmul(512)).kernel.name == "matmul_coopmat2"
    assert plan(unknown, matmul(512), "disable_coopmat2").kernel.name == "matmul_coopmat1"
    assert plan(unknown, matmul(512), "disable_coopmat").kernel.name == "matmul_coopmat2"
    assert plan(unknown, Attention("f16", 128, 4, 512)).kernel.name == "attention_coopmat2"
    assert constant("block_rows", unknown, Attention("f16", 128, 4, 3)) == 64


@pytest.mark.parametrize("profile", ["rtx-4070", "rtx-4080"])
def test_nvidia_takes_the_fragment_kernels(profile):
    vector, matrix = "matvec_fragments", "matmul_fragments"
    expected = {(8193, 8): vector, (8193, 9): matrix, (8192, 9): vector, (8192, 32): vector, (8192, 33): matrix}
    assert {(m, n): plan(profile, matmul(n, m=m)).kernel.name for m, n in expected} == expected
    for n in (1, 4 if profile == "h100" else 8):
        small, large = (constant("workgroup", profile, matmul(n, m=m)) for m in (8192, 8193))
        assert small == 4 * large


@pytest.mark.parametrize(
    ("rule", "op", "profiles"),
    [
        ("gcn-small-matmul-tile", matmul(512), {"rx-470"}),
        ("rdna-wave32-matmul", matmul(512), {"rx-6800"}),
        ("rdna-park-wide-queries", Attention("f16", 256, 4, 512), {"rx-7900-xtx", "strix-halo", "rx-9070"}),
        (
            "rdna-wave64-for-wide-quantised-heads",
            Attention("q8_0", 256, 4, 512),
            {"rx-7900-xtx", "strix-halo", "rx-9070"},
        ),
        ("intel-small-matmul-tile", matmul(512), {"arc-a770", "meteor-lake"}),
        ("intel-coopmat-tile", matmul(512), {"arc-b580"}),
        ("xe2-matrices-at-16-lanes", matmul(512), {"arc-b580"}),
    ],
)
def test_tile_rules_reach_their_gpus_and_no_others(rule, op, profiles):
    assert {profile for profile in EXPECTED if rule in plan(profile, op).rules} == profiles


def test_coopmat1_exceptions():
    claims = {"matrix_shapes": ((16, 16, 16),), "driver_id": 1, "shared_memory": 32768}
    assert plan(replace(load_profile("rx-6800"), **claims), matmul(512)).kernel.family == "int_dot"
    assert plan(replace(load_profile("rx-7900-xtx"), **claims), matmul(512)).kernel.family == "coopmat1"
    lake = replace(load_profile("meteor-lake"), matrix_shapes=((8, 8, 16),))
    assert plan(lake, matmul(512)).kernel.family == "int_dot"
    assert plan(replace(lake, driver_id=5), matmul(512)).kernel.family == "coopmat1"
    assert plan(replace(load_profile("arc-a770"), driver_id=5), matmul(512)).kernel.family == "int_dot"


def test_k_is_split_by_the_listed_cores_of_a_gpu_whose_driver_names_none():
    arc, op = load_profile("arc-a770"), matmul(32, m=256, k=8192)
    assert arc.cores == 0 and constant("split_k", arc, op) > 1
    assert constant("split_k", replace(arc, device_id=0x1234), op) == 1


def test_intel_on_windows_keeps_one_column_off_int_dot():
    windows = replace(load_profile("arc-b580"), driver_id=5, platform="win32")
    families = [plan(windows, matmul(n, type)).kernel.family for n, type in ((1, "q4_0"), (2, "q4_0"), (1, "q6_k"))]
    assert families == ["fp32", "int_dot", "int_dot"]


@every_profile
def test_attention_family(profile):
    family, prompt = EXPECTED[profile][1], Attention("f16", 128, 4, 512)
    scalar = "attention_scalar_tiled" if load_profile(profile).fp16 else "attention_scalar"
    expected = {None: "attention_fragments_tiled", "coopmat1": "attention_coopmat1"}.get(family, scalar)
    assert plan(profile, prompt).kernel.name == plan(profile, replace(prompt, n=2)).kernel.name == expected
    assert plan(profile, prompt, *NO_MATRICES).kernel.name == scalar
    assert plan(profile, prompt, "disable_f16").kernel.name == "attention_scalar"
    decode = "attention_fragments" if family is None else "attention_scalar"
    assert plan(profile, replace(prompt, n=1)).kernel.name == decode


def test_turing_keeps_attention_off_coopmat1():
    turing = replace(load_profile("rtx-4070"), waves_per_core=32, coopmat2=False)
    assert [plan(turing, Attention("f16", 128, 4, n)).kernel.family for n in (1, 512)] == ["fp32", "fp16"]


@every_profile
def test_copy_kernels(profile):
    expected = {"0,1,2,3": "plain", "2,1,0,3": "tiled", "1,2,0,3": "tiled", "0,2,1,3": "strided", "3,1,2,0": "strided"}
    for order, kind in expected.items():
        op = make_op("copy", "f16", "100,64,8,2", permute=order)
        assert plan(profile, op).kernel.name == f"copy_{kind}"
        assert plan(profile, replace(op, destination_contiguous=False)).kernel.name == "copy_strided"


@every_profile
def test_mmvq_switches(profile):
    for n in (1, 2, 8):
        assert plan(profile, matmul(n, "q8_0"), "force_mmvq").kernel.name == "matvec_int_dot"
        for switches in (
            ["disable_mmvq"],
            ["force_mmvq", "disable_mmvq"],
            ["force_mmvq", "disable_integer_dot_product"],
        ):
            assert plan(profile, matmul(n), *switches).kernel.family != "int_dot"
    assert plan(profile, matmul(512), "disable_mmvq") == plan(profile, matmul(512))


@every_profile
def test_fusion_and_deferred_norms(profile):
    assert plan(profile, matmul(16)).defer_norm and plan(profile, matmul(512)).fuse
    assert not plan(profile, matmul(512)).defer_norm
    unfused = plan(profile, matmul(1), "disable_fusion")
    assert not unfused.fuse and not unfused.defer_norm and "switch-disable-fusion" in unfused.rules


@every_profile
@pytest.mark.parametrize("switches", [(), NO_MATRICES])
def test_deterministic_plans_do_not_change_with_the_width(profile, switches):
    def order_of_sums(op):
        made = plan(profile, op, *switches, deterministic=True)
        (dispatch,) = made.dispatches
        harmless = ("tile_columns", "block_rows") if made.kernel.name != "attention_scalar" else ()
        fixed = frozenset(item for item in dispatch.constants.items() if item[0] not in harmless)
        assert not dispatch.constants.get("groups_per_core") and not made.dropped
        return made.kernel.name, fixed, made.fuse, made.defer_norm

    ops = [matmul(1, type, 4096, 4096, epilogue) for type in ("q4_k", "q8_0", "f16") for epilogue in ("gated", "rope")]
    for op in (*ops, Attention("f16", 128, 4, 1), Attention("q8_0", 64, 7, 1), RowOp("norm", 1, 4096)):
        assert len({order_of_sums(replace(op, n=n)) for n in (1, 2, 5, 8, 9, 16, 17, 64, 512, 2048)}) == 1


def test_a_rejected_pipeline_falls_to_fewer_adjustments_and_then_to_another_kernel():
    overrides, seen = Overrides(), []
    for _ in range(3):
        made = select(load_profile("rx-6800"), matmul(1), overrides)
        seen.append((made.kernel.name, made.dispatches[0].constants["reduction"]))
        overrides = overrides.rejecting(made.kernel, made.dispatches[0].constants)
    assert seen == [("matvec_int_dot", "subgroup"), ("matvec_int_dot", "shared"), ("matvec_float", "subgroup")]
    assert made.lost["matvec_int_dot"] == "it failed verification"
