"""The tiles and subgroup sizes that each profile's wide kernels get."""

from dataclasses import replace

import pytest
from test_rule_table import every_profile, matmul, plan

from pumice.heuristics import load_profile
from pumice.kernels.formats import FORMATS
from pumice.kernels.ops import Attention

PROMPT = Attention("f16", 128, 4, 512)


@pytest.mark.parametrize(
    ("profile", "op", "expected"),
    [
        ("rx-470", matmul(512), {"tile_rows": 64, "tile_columns": 64}),
        ("rx-6800", matmul(512), {"tile_rows": 128, "subgroup_size": 32}),
        ("rx-7900-xtx", matmul(512), {"matrix_m": 16, "matrix_n": 16, "matrix_k": 16, "subgroup_size": 32}),
        ("rx-7900-xtx", PROMPT, {"subgroup_size": 32, "block_rows": 64}),
        ("rx-7900-xtx", replace(PROMPT, head_size=160), {"subgroup_size": 32, "held_size": 32}),
        ("rx-7900-xtx", replace(PROMPT, head_size=256, type="q8_0"), {"subgroup_size": 64, "block_rows": 32}),
        ("arc-a770", matmul(512), {"tile_rows": 64, "tile_columns": 64}),
        ("arc-b580", matmul(512), {"matrix_m": 8, "matrix_n": 16, "subgroup_size": 16, "subgroup_rows": 32}),
        ("arc-b580", PROMPT, {"matrix_m": 8, "subgroup_size": 16}),
        ("m2-ultra", matmul(512), {"tile_rows": 64, "tile_columns": 64}),
    ],
)
def test_vendor_tiles(profile, op, expected):
    made = plan(profile, op)
    assert not made.dropped
    assert expected.items() <= made.dispatches[0].constants.items()


@every_profile
def test_32_kb_of_shared_memory_keeps_the_family(profile):
    """As under AMD's and Intel's Windows drivers."""
    facts = replace(load_profile(profile), fragment_order=False, coopmat2=False)
    small = replace(facts, shared_memory=32768)
    ops = [matmul(n, type, epilogue=epilogue) for type in FORMATS for n in (17, 512) for epilogue in ("store", "gated")]
    for op in (*ops, PROMPT):
        assert plan(small, op).kernel is plan(facts, op).kernel


def test_a_cpu_needs_two_matmul_pipelines_for_all_widths():
    cpu = replace(load_profile("m2-ultra"), device_type="software", vendor_id=0x10005, driver_id=13)
    dispatches = [plan(cpu, matmul(n)).dispatches[0] for n in (*range(1, 18), 512)]
    assert len({(each.kernel.name, *each.constants.items()) for each in dispatches}) == 2


def test_nvidia_narrows_its_coopmat_tiles_for_small_batches():
    card = replace(load_profile("rtx-4070"), fragment_order=False, coopmat2=False)
    found = [plan(card, matmul(n)).dispatches[0].constants["groups_per_core"] for n in (16, 17, 64, 65)]
    assert found == [6, 3, 3, 2]
    assert plan(card, PROMPT).dispatches[0].constants["block_rows"] == 128
    assert plan(card, replace(PROMPT, head_size=256)).dispatches[0].constants["block_rows"] == 64


@pytest.mark.parametrize(("lanes", "family"), [(8, "coopmat1"), (16, "int_dot")])
def test_lavapipe_keeps_its_matrices_only_at_eight_lanes(lanes, family):
    sizes = dict.fromkeys(("subgroup_size", "min_subgroup_size", "max_subgroup_size"), lanes)
    cpu = replace(load_profile("m2-ultra"), device_type="software", driver_id=13, matrix_shapes=((8, 8, 8),), **sizes)
    assert plan(cpu, matmul(512), profile=load_profile("rx-7900-xtx")).kernel.family == family
