"""The kernels around matmuls and attention against NumPy."""

import pytest

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import EPILOGUES, FORMS

HEADS = {"head_size": 96, "kv_heads": 2, "group": 3, "key_bits": 16, "value_bits": 16}
NORM = {"width": 576, "normalised": True, "gathered": False}
GATED = {"epilogue": EPILOGUES.index("gated"), "activation": 0, "biased": True}


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        *(("norm", NORM | {"output_form": form}) for form in range(len(FORMS))),
        ("norm", NORM | {"normalised": False, "gathered": True, "output_form": FORMS.index("f16")}),
        ("norm", NORM | {"splits": 3, "biased": True, "post_normed": True}),
        ("finish", {"epilogue": EPILOGUES.index("store"), "biased": True, "stacked": False}),
        ("finish", {"epilogue": EPILOGUES.index("rope"), "biased": False, "stacked": False, **HEADS}),
        ("finish", GATED | {"stacked": True, "output_form": FORMS.index("q8_32")}),
        ("head_stage", HEADS | {"head_normed": True, "biased": True}),
        ("head_stage", HEADS | {"head_normed": False, "biased": False, "key_bits": 8, "value_bits": 4}),
        ("head_stage", HEADS | {"head_normed": True, "biased": False, "values_normed": True, "queries_grow": True}),
        ("head_stage", HEADS | {"head_normed": True, "biased": False, "queries_only": True}),
        ("rotations", {}),
        ("soft_cap", {}),
        ("layer_input", {"output_form": FORMS.index("q8")}),
    ],
)
def test_row_kernel(using, name, constants):
    dispatcher = using(name)
    variant = dispatcher.planner.row_variant(name, 3, 96, **constants)
    assert CHECKS[name](dispatcher, Launch(variant, (), {})) <= 1


@pytest.mark.parametrize("size", [32, 288, 512])
def test_heads_are_normed_and_mixed_whatever_their_size(using, size):
    dispatcher = using("head_stage")
    constants = HEADS | {"head_size": size, "key_bits": 8, "head_normed": True, "biased": False}
    variant = dispatcher.planner.row_variant("head_stage", 3, size, **constants)
    assert CHECKS["head_stage"](dispatcher, Launch(variant, (), {})) <= 1
