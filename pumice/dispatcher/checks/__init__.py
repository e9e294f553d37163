"""Runs the very pipelines that will serve on small inputs with tails and outliers, and compares them with NumPy.

A check reads what its pipeline does from the launch's constants, and returns the error as a multiple of what is
allowed.
"""

from collections.abc import Callable
from typing import Any

from pumice.dispatcher.checks.attention import check_attention, check_head_stage, check_rotations
from pumice.dispatcher.checks.copy import check_copy
from pumice.dispatcher.checks.elementwise import check_layer_input, check_output_gate, check_soft_cap
from pumice.dispatcher.checks.experts import check_bucket, check_route
from pumice.dispatcher.checks.fragments import fragment_order_holds
from pumice.dispatcher.checks.latent import check_latent_stage
from pumice.dispatcher.checks.matmul import check_embed, check_finish, check_matmul, check_norm
from pumice.dispatcher.checks.recurrence import check_delta_rule
from pumice.dispatcher.checks.sampling import check_edit, check_pick, check_scan
from pumice.dispatcher.launch import Launch

__all__ = ["CHECKS", "fragment_order_holds"]

CHECKS: dict[str, Callable[[Any, Launch], float]] = {
    "mul_mat": check_matmul,
    "finish": check_finish,
    "norm": check_norm,
    "embed": check_embed,
    "flash_attn": check_attention,
    "head_stage": check_head_stage,
    "rotations": check_rotations,
    "soft_cap": check_soft_cap,
    "layer_input": check_layer_input,
    "route": check_route,
    "bucket": check_bucket,
    "output_gate": check_output_gate,
    "delta_rule": check_delta_rule,
    "latent_stage": check_latent_stage,
    "copy": check_copy,
    "sample_scan": check_scan,
    "sample_edit": check_edit,
    "sample_pick": check_pick,
}
