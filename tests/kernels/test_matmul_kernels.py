"""The mat-vec and fragment kernels against NumPy, through the checks that also guard serving."""

from dataclasses import replace

import numpy as np
import pytest

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.checks.trial import FP16, Trial, excess
from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import EPILOGUES, FORMS
from pumice.dispatcher.ops import Ops
from pumice.dispatcher.scratch import Scratch
from pumice.kernels.formats import FORMATS, tile_layout
from pumice.kernels.ops import MatMul

SMALL = {
    "matvec_float": {"workgroup": 64, "tile_rows": 16, "tile_columns": 2, "ahead": 2},
    "matvec_int_dot": {"workgroup": 64, "tile_rows": 16, "tile_columns": 2, "ahead": 2},
    "matvec_fragments": {"workgroup": 64, "tile_rows": 16, "tile_columns": 8, "ahead": 1},
    "matmul_fragments": {"workgroup": 64, "tile_rows": 32, "tile_columns": 8, "subgroup_rows": 16, "ahead": 1},
}
TYPES = list(FORMATS)
HEADS = {"head_size": 32, "kv_heads": 1, "group": 3, "key_bits": 16, "value_bits": 16}
EPILOGUE_CONSTANTS = {"residual": {}, "gated": {"activation": 0, "output_form": FORMS.index("f16")}, "rope": HEADS}


def error(dispatcher, kernel, op, **implied):
    constants = {"epilogue": EPILOGUES.index(op.epilogue), "biased": False, "ends_norm": False, **implied}
    variant = dispatcher.planner.variant(op, **tile_layout(op.type, op.k), **constants)
    assert variant.kernel.name == kernel
    return CHECKS["mul_mat"](dispatcher, Launch(variant, (), {}))


def ragged_depth(type):
    """Not a multiple of the teams' steps; and for small blocks, not of a step either."""
    return {256: 768, 32: 288, 1: 291}[FORMATS[type].block_columns]


@pytest.mark.parametrize(
    ("kernel", "type"), [(kernel, type) for kernel in SMALL for type in TYPES[3 * (kernel == "matvec_int_dot") :]]
)
def test_every_format(using, kernel, type):
    assert error(using(kernel, **SMALL[kernel]), kernel, MatMul(type, 64, 2, ragged_depth(type))) <= 1


@pytest.mark.parametrize("kernel", SMALL)
@pytest.mark.parametrize("epilogue", EPILOGUE_CONSTANTS)
def test_epilogues(using, kernel, epilogue):
    op = MatMul("q4_k", 64, 3, 256, epilogue)
    assert error(using(kernel, **SMALL[kernel]), kernel, op, biased=True, **EPILOGUE_CONSTANTS[epilogue]) <= 1


@pytest.mark.parametrize(
    ("kernel", "form"), [("matvec_float", "f32"), ("matvec_int_dot", "q8"), ("matvec_fragments", "f16")]
)
def test_deferred_norm(using, kernel, form):
    dispatcher, output = using(kernel, **SMALL[kernel]), {"output_form": FORMS.index(form)}
    assert error(dispatcher, kernel, MatMul("q8_0", 64, 1, 576, "residual"), starts_norm=True, **output) <= 1
    assert error(dispatcher, kernel, MatMul("q8_0", 64, 1, 576, "gated"), ends_norm=True, activation=1, **output) <= 1
    both = {"epilogue": EPILOGUES.index("projected"), "starts_norm": True, "ends_norm": True}
    assert error(dispatcher, kernel, MatMul("q8_0", 64, 1, 576), **both, **output) <= 1


@pytest.mark.parametrize(
    ("kernel", "constants"),
    [
        ("matvec_float", {"workgroup": 96, "tile_rows": 32, "tile_columns": 5, "ahead": 3, "reduction": "shared"}),
        ("matvec_int_dot", {"workgroup": 32, "tile_rows": 48, "tile_columns": 3, "ahead": 1, "reduction": "subgroup"}),
        ("matvec_fragments", {"workgroup": 96, "tile_rows": 32, "tile_columns": 16, "ahead": 2}),
        ("matmul_fragments", {"workgroup": 128, "tile_rows": 32, "tile_columns": 32, "subgroup_rows": 16, "ahead": 2}),
    ],
)
def test_other_tilings(using, kernel, constants):
    assert error(using(kernel, **constants), kernel, MatMul("q4_0", 64, 30, 14 * 64)) <= 1


def test_the_rows_of_a_thin_last_wave_take_narrower_tiles(using, monkeypatch):
    """Five tiles of rows on four cores. The format has a codebook, which the tail must find too."""
    dispatcher = using("matmul_fragments", workgroup=32, tile_rows=64, subgroup_rows=64, tile_columns=16)
    monkeypatch.setattr(dispatcher, "planner", Planner(replace(dispatcher.facts, cores=4), dispatcher.overrides))
    with Trial(dispatcher, Launch(dispatcher.planner.row_variant("norm", 16, 64), (), {})) as trial:
        matrix, weights, picks = trial.weights("iq4_nl", 320, 64)
        inputs, outputs = trial.random(16, 64), trial.outputs(16, 320)
        ops = Ops(dispatcher.planner, Scratch(trial.zeros), 16)
        ops.project(matrix, ops.floats(trial.put(inputs), 64), outputs, "product")
        tiles = [(each.arguments["rows"], each.variant.constants["tile_columns"]) for each in ops.launches[1:]]
        assert tiles == [(256, 16), (64, 8)]
        trial.upload()
        dispatcher.run(ops.launches)
        assert excess(trial.get(outputs), (inputs @ weights.T)[:, picks], FP16) <= 1


def test_a_check_sees_one_wrong_column_and_nan():
    expected = np.ones((50, 64))
    wrong, unwritten = expected.copy(), expected.copy()
    wrong[7] *= 1.01
    unwritten[49, 63] = np.nan
    assert excess(expected, expected, 2e-3) == 0
    assert excess(wrong, expected, 2e-3) == pytest.approx(5)
    assert excess(unwritten, expected, 2e-3) == np.inf
