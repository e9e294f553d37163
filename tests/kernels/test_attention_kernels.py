"""The scalar and fragment attention kernels against NumPy, with unused cache entries full of NaN."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pumice.dispatcher.attention import Cache, Heads, attention_variant
from pumice.dispatcher.attention_work import Queries, WorkPlan
from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import FORMS

SMALL = {
    "attention_scalar": {"workgroup": 64, "block_rows": 8, "block_keys": 32},
    "attention_fragments": {"workgroup": 64, "block_rows": 12, "block_keys": 32},
    "attention_fragments_tiled": {"workgroup": 64, "block_rows": 32, "block_keys": 16},
}
CASES = {
    "plain": (Heads(64, 6, 2, 1), ("f16", "f16"), {}),
    "quantised cache": (Heads(64, 2, 1, 1), ("q8_0", "q4_0"), {"output_form": FORMS.index("f16")}),
    "window, cap and sinks": (Heads(64, 1, 1, 1, window=100, soft_cap=3), ("f16", "f16"), {"has_sinks": True}),
    "half a slab": (Heads(96, 2, 1, 1), ("f16", "q8_0"), {}),
    "explicit mask": (Heads(128, 5, 1, 1), ("f16", "f16"), {"masked": True}),
}


def error(dispatcher, kernel, heads, types, implied, tokens=2):
    variant = attention_variant(dispatcher.planner, heads, Cache(None, None, *types), tokens, **implied)
    assert variant.kernel.name == kernel
    return CHECKS["flash_attn"](dispatcher, Launch(variant, (), {}))


@pytest.mark.parametrize("kernel", SMALL)
@pytest.mark.parametrize("case", CASES)
def test_attention(using, kernel, case):
    assert error(using(kernel, **SMALL[kernel]), kernel, *CASES[case]) <= 1


@pytest.mark.parametrize("kernel", ["attention_scalar", "attention_fragments"])
def test_decoding_into_bytes(using, kernel):
    implied = {"output_form": FORMS.index("q8")}
    assert error(using(kernel, **SMALL[kernel]), kernel, Heads(64, 4, 1, 1), ("f16", "f16"), implied, tokens=1) <= 1


@pytest.mark.parametrize("size", [96, 576])
def test_scalar_takes_any_head_size(using, size):
    dispatcher = using("attention_scalar", workgroup=128)
    assert error(dispatcher, "attention_scalar", Heads(size, 2, 1, 1), ("f16", "f16"), {}) <= 1


@pytest.mark.parametrize(
    ("heads", "types", "constants"),
    [
        (Heads(320, 5, 1, 1), ("f16", "f16"), {}),
        (Heads(320, 4, 2, 1, window=100), ("q8_0", "q4_0"), {"block_rows": 8, "block_keys": 32}),
    ],
)
def test_a_subgroup_for_each_part_of_a_wide_head(using, heads, types, constants):
    assert error(using("attention_fragments_wide", **constants), "attention_fragments_wide", heads, types, {}) <= 1


def test_two_row_tiles_in_a_subgroup(using):
    dispatcher = using("attention_fragments_tiled", workgroup=32, block_rows=32, block_keys=32)
    assert error(dispatcher, "attention_fragments_tiled", *CASES["plain"]) <= 1


@given(
    spans=st.lists(st.tuples(st.just(1) | st.integers(1, 40), st.integers(0, 20000)), min_size=1, max_size=6),
    plan=st.builds(
        WorkPlan,
        st.integers(1, 9),
        st.sampled_from([0, 100]),
        st.sampled_from([1, 4, 64]),
        st.just(64),
        st.integers(0, 300),
        st.just(32),
        st.sampled_from([0.5, 1, 4]),
        st.integers(0, 5),
    ),
)
def test_work_covers_each_rows_keys_once_within_the_recorded_room(spans, plan):
    starts = [sum(count for count, _ in spans[:index]) for index in range(len(spans))]
    sequences = [
        Queries(start, count, position, range(400), 0) for start, (count, position) in zip(starts, spans, strict=True)
    ]
    items = plan.items(sequences)
    assert len(items) <= plan.capacity(sum(count for count, _ in spans), len(spans))
    covered = {}
    for item in items:
        assert item.first_key == item.first_page * 64
        results_end = item.results_at + item.rows * item.splits
        assert item.splits == 1 or results_end <= 2 * plan.wanted_items * plan.block_rows
        for row in range(item.first_row, item.first_row + item.rows):
            covered.setdefault(row, []).append((item.first_key, item.end_key))
    for start, (count, position) in zip(starts, spans, strict=True):
        for row in range(count * plan.group):
            runs, own = covered[start * plan.group + row], position + row // plan.group
            assert runs[0][0] <= (max(0, own + 1 - plan.window) if plan.window else 0) and runs[-1][1] > own
            assert [end for _, end in runs[:-1]] == [first for first, _ in runs[1:]]


def test_a_lone_token_spreads_its_heads_over_idle_cores():
    plan = WorkPlan(
        group=20, window=0, block_rows=16, split_keys=256, wanted_items=132, block_keys=32, merged_rows=1, least_rows=1
    )

    def rows(streams, depth, plan=plan):
        items = plan.items([Queries(column, 1, depth, range(400), 0) for column in range(streams)])
        return max(item.rows for item in items)

    assert rows(1, 560) <= 2 < rows(8, 560) < rows(8, 4000) <= rows(100, 4000) == 16
    assert rows(1, 560, replace(plan, least_rows=16)) == 16
