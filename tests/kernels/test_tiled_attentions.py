"""The attention kernels that stage keys and values in shared memory, against NumPy."""

import pytest
from test_attention_kernels import CASES, error

from pumice.dispatcher.attention import Heads

SMALL = {
    "attention_scalar_tiled": {"workgroup": 32, "block_rows": 8, "block_keys": 16},
    "attention_coopmat1": {"workgroup": 64, "block_rows": 32, "block_keys": 16},
}


@pytest.mark.parametrize("kernel", SMALL)
@pytest.mark.parametrize("case", CASES)
def test_attention(using, kernel, case):
    assert error(using(kernel, **SMALL[kernel]), kernel, *CASES[case]) <= 1


@pytest.mark.parametrize("kernel", SMALL)
def test_default_blocks_at_a_head_size_that_is_no_power_of_two(using, kernel):
    assert error(using(kernel), kernel, Heads(96, 2, 1, 1), ("f16", "f16"), {}) <= 1


def test_rounding_quantised_keys_is_no_part_of_the_error(using):
    kernel = "attention_coopmat1"
    assert error(using(kernel, **SMALL[kernel]), kernel, *CASES["quantised cache"]) <= 0.3


def test_queries_parked_in_shared_memory(using):
    kernel = "attention_coopmat1"
    assert error(using(kernel, **SMALL[kernel], held_size=32), kernel, *CASES["explicit mask"]) <= 1
