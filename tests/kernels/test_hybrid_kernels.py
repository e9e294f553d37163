"""The kernels of DeltaNet, gated attention and latent attention, in the forms that this device's rules do not use."""

import pytest

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import FORMS


def error(dispatcher, name, n, k, **implied):
    return CHECKS[name](dispatcher, Launch(dispatcher.planner.row_variant(name, n, k, **implied), (), {}))


@pytest.mark.parametrize(("n", "size", "tokens", "form"), [(1, 128, 8, "q8"), (9, 64, 8, "q8_32"), (9, 32, 3, "f16")])
def test_delta_rule(using, n, size, tokens, form):
    assert error(using("delta_rule", tokens=tokens), "delta_rule", n, size, output_form=FORMS.index(form)) <= 1


@pytest.mark.parametrize("form", ["f16", "q8"])
def test_output_gate(using, form):
    assert error(using("output_gate"), "output_gate", 3, 192, output_form=FORMS.index(form)) <= 1


@pytest.mark.parametrize(("size", "bits"), [(576, 4), (192, 8)])
def test_latent_stage(using, size, bits):
    sizes = {"head_size": size, "kv_heads": 1, "group": 3, "key_bits": bits}
    assert error(using("latent_stage"), "latent_stage", 3, size, **sizes) <= 1
