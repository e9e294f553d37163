"""Attention on cooperative matrices through shared memory, against NumPy."""

import pytest
from test_attention_kernels import CASES, error

KERNEL = "attention_coopmat1"


@pytest.mark.parametrize("case", CASES)
def test_attention(using, case):
    dispatcher = using(KERNEL)
    lanes, rows = min(32, dispatcher.facts.max_subgroup_size), max(dispatcher.facts.matrix_shapes)[0]
    assert error(using(KERNEL, workgroup=2 * lanes, block_rows=2 * rows, block_keys=16), KERNEL, *CASES[case]) <= 1
