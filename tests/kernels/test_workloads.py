"""What the tuner and `bench ops` take a model's matmuls to be."""

import pytest

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.kernel_options import step_launches
from pumice.dispatcher.launch import Planner
from pumice.dispatcher.workloads import ProductWork, workloads_of
from pumice.heuristics import load_overrides
from pumice.heuristics.devices import load_profile
from pumice.models.forward import plan_model


@pytest.mark.parametrize("shape", ["deepseek2-30b", "qwen35moe-35b", "gemma4-26b"])
@pytest.mark.parametrize(("profile", "width"), [("h100", 1), ("strix-halo", 7)])
def test_matmuls_that_run_side_by_side_are_timed_apart(shape, profile, width):
    model, facts = plan_model(synthetic_checkpoint(SHAPES[shape], "Q4_K_M")), load_profile(profile)
    works = workloads_of(step_launches(model, Planner(facts, load_overrides(facts)), width))
    products = [work for work in works if isinstance(work, ProductWork)]
    assert {"ffn_gate_inp", "ffn_gate_up", "head"} <= {work.label for work in products}
    for work in products:
        assert len({(op.m, op.k, op.epilogue) for op in work.ops}) == 1
        assert sum(work.segment_rows) in (0, work.ops[0].m)
