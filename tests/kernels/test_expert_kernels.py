"""Routing, buckets, and every matmul kernel over experts, against NumPy."""

import itertools

import numpy as np
import pytest
from test_matmul_kernels import SMALL as MATVECS
from test_tiled_matmuls import SMALL as TILED

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.checks.experts import check_expert_matmul, work_list
from pumice.dispatcher.checks.latent import check_head_matmul
from pumice.dispatcher.expert_product import busy_columns
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import ACTIVATIONS, EPILOGUES, FORMS
from pumice.kernels.formats import tile_layout
from pumice.kernels.ops import ExpertMatMul

SMALL = MATVECS | TILED


def error(dispatcher, kernel, op, **implied):
    constants = {"epilogue": EPILOGUES.index(op.epilogue), "biased": False, "ends_norm": False, **implied}
    variant = dispatcher.planner.variant(op, **tile_layout(op.type, op.k), **constants)
    assert variant.kernel.name == kernel
    return check_expert_matmul(dispatcher, Launch(variant, (), {}))


@pytest.mark.parametrize("kernel", SMALL)
def test_gate_up_and_down(using, kernel):
    dispatcher = using(kernel, **SMALL[kernel])
    gated = {"activation": ACTIVATIONS.index("clamped"), "output_form": FORMS.index("f16"), "biased": True}
    assert error(dispatcher, kernel, ExpertMatMul("mxfp4", 512, 16, 160, "gated", 4), picks_per_input=3, **gated) <= 1
    assert error(dispatcher, kernel, ExpertMatMul("q4_k", 512, 16, 256, "store", 4), picks_per_input=1) <= 1


@pytest.mark.parametrize(
    ("kernel", "form", "columns"),
    [("matvec_int_dot", "q8", 5), ("matvec_fragments", "f16", 1)],
)
def test_deferred_norm(using, kernel, form, columns):
    dispatcher = using(kernel, workgroup=32, tile_rows=32, tile_columns=columns)
    op, gated = ExpertMatMul("q8_0", 512, columns, 192, "gated", 4), {"activation": 0, "output_form": FORMS.index(form)}
    assert error(dispatcher, kernel, op, picks_per_input=2, ends_norm=True, **gated) <= 1


@pytest.mark.parametrize("kernel", ["matvec_float", "matvec_int_dot", "matvec_fragments"])
def test_lone_picks_choose_and_merge_by_themselves(using, kernel):
    dispatcher, form = using(kernel, workgroup=128, tile_rows=32), {"output_form": FORMS.index("f16")}
    gate_up, down = (ExpertMatMul("q8_0", 512, 1, 192, *rest) for rest in (("gated", 200), ("residual", 200, 3)))
    assert error(dispatcher, kernel, gate_up, picks_per_input=4, used=3, ranked_experts=200, activation=0, **form) <= 1
    assert error(dispatcher, kernel, down, picks_per_input=1, used=3, merged=True, starts_norm=True, **form) <= 1
    assert error(dispatcher, kernel, down, picks_per_input=1, used=3, merged=True, biased=True, shared=True) <= 1


@pytest.mark.parametrize("kernel", SMALL)
@pytest.mark.parametrize(("epilogue", "form"), [("store", "f32"), ("halves", "f32"), ("projected", "f16")])
def test_a_matrix_for_each_head(using, kernel, epilogue, form):
    dispatcher, op = using(kernel, **SMALL[kernel]), ExpertMatMul("q8_0", 512, 16, 128, "store", 4)
    kind = {"epilogue": EPILOGUES.index(epilogue), "output_form": FORMS.index(form), "biased": False}
    variant = dispatcher.planner.variant(op, **tile_layout(op.type, op.k), **kind, heads=4, head_steps=3)
    assert variant.kernel.name == kernel
    assert check_head_matmul(dispatcher, Launch(variant, (), {})) <= 1


def test_a_gate_that_is_left_unfused(using):
    op, store = ExpertMatMul("q4_0", 512, 2, 64, "gated", 4), EPILOGUES.index("store")
    assert error(using("matmul_direct", tile_columns=2), "matmul_direct", op, picks_per_input=2, epilogue=store) <= 1


def test_long_stages_gather_their_inputs(using):
    dispatcher = using("matmul_fragments", workgroup=96, tile_rows=48, tile_columns=16, subgroup_rows=16, ahead=2)
    assert error(dispatcher, "matmul_fragments", ExpertMatMul("q4_0", 512, 16, 256, "store", 4), picks_per_input=2) <= 1


@pytest.mark.parametrize(("sigmoid", "renormalised", "steered"), list(itertools.product((False, True), repeat=3)))
@pytest.mark.parametrize(("groups", "groups_used"), [(1, 1), (7, 2), (35, 3)])
def test_routing(using, sigmoid, renormalised, steered, groups, groups_used):
    dispatcher, kind = using("route", workgroup=32), {"sigmoid": sigmoid, "renormalised": renormalised}
    extras = {"steered": steered, "biased": not steered, "shared_gate": sigmoid}
    extras |= {"groups": groups, "groups_used": groups_used}
    variant = dispatcher.planner.row_variant("route", 1, 70, experts=70, used=6, slots=8, splits=2, **kind, **extras)
    assert CHECKS["route"](dispatcher, Launch(variant, (), {})) <= 1


@pytest.mark.parametrize("experts", [2, 70])
def test_buckets(using, experts):
    dispatcher = using("bucket", workgroup=32)
    variant = dispatcher.planner.row_variant("bucket", 1, experts, experts=experts)
    assert CHECKS["bucket"](dispatcher, Launch(variant, (), {})) == 0


@pytest.mark.parametrize(("used", "experts"), [(8, 128), (2, 8), (4, 32), (10, 512)])
def test_few_experts_need_a_second_bucket(used, experts):
    rng = np.random.default_rng(0)
    for tokens in (count for count in (2, 4, 8, 16, 32, 64, 128, 512) if busy_columns(count, used, experts) > 1):
        picks = np.argsort(rng.random((20, tokens, experts)))[..., :used].reshape(20, -1)
        buckets = sum(len(work_list(each, busy_columns(tokens, used, experts))) for each in picks)
        assert buckets <= 1.15 * sum(len(set(each)) for each in picks)
