"""Checks of the kernels in dispatcher/latent.py."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.matmul import DISTINCT_COLUMNS, EpilogueTrial, allowed_error, as_inputs
from pumice.dispatcher.checks.trial import CACHE_ERROR, FP16, Trial, excess
from pumice.dispatcher.expert_matrices import ExpertSegment
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import input_bytes, matmul_groups
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.attentions import cache_bytes
from pumice.kernels.formats import STEP_COLUMNS
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS, MatMul

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher


def check_head_matmul(dispatcher: "Dispatcher", launch: Launch) -> float:
    """Up to three heads run, in two stacks, and both stacks start with the same weights."""
    variant, op = launch.variant, launch.variant.op
    assert isinstance(op, MatMul)
    with Trial(dispatcher, launch) as trial:
        constants, form = trial.constants, variant.kernel.input
        heads, columns, stride = min(constants["heads"], 3), constants["tile_columns"] + 3, constants["head_steps"]
        rows, order = round_up(constants["tile_rows"] + 1, STEP_COLUMNS), np.arange(columns) % DISTINCT_COLUMNS
        matrix, weights, picks = trial.weights(op.type, 2 * rows, op.k)
        _, values = as_inputs(trial.random(DISTINCT_COLUMNS * heads, op.k), weights, form)
        values = values.reshape(DISTINCT_COLUMNS, heads, op.k)
        inputs = np.ones((columns, constants["heads"], stride * STEP_COLUMNS), np.float32)
        inputs[:, :heads, : op.k] = values[order]
        encoded = reference.encode_activations(inputs.reshape(columns, -1), form)
        sums = np.take_along_axis(values @ weights.T, picks.reshape(1, 2, rows)[:, [0, 0, 1][:heads]], 2)[order]
        epilogue = EpilogueTrial(trial, heads * rows, columns)
        arguments = {**epilogue.arguments, "columns": columns, "split_stride": rows, "splits": 1}
        arguments["inputs"] = trial.put(encoded, np.uint8, input_bytes(form, columns, inputs[0].size))
        for stack in filter(None, (range(1), range(1, heads))):
            segment = ExpertSegment(op.type, 0, rows, stack, matrix.segments[0].buffer, None)
            trial.run(matmul_groups(variant, rows, columns, len(stack)), arguments | segment.arguments)
        return epilogue.error(sums.reshape(columns, -1), 0, allowed_error(variant.kernel))


def check_latent_stage(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        size, heads, bits = (trial.constants[name] for name in ("head_size", "group", "key_bits"))
        columns, turning, query_size, places = 3, 64, 192, np.array([70, 5, 6])
        rank, rng = size - turning, trial.rng
        absorbed, projected = trial.random(columns, heads, size), trial.random(columns, heads, query_size)
        latents, weights = rng.standard_normal((columns, 1, size)), rng.uniform(0.5, 2, rank)
        angles = rng.uniform(0, 7, (columns, turning // 2))
        rotations = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(columns, -1)
        arguments: dict[str, Argument] = {
            "projected": trial.put(projected),
            "latents": trial.put(3 * latents),
            "norm_weights": trial.put(weights),
            "rotations": trial.put(rotations),
            "places": trial.put(places, np.uint32),
            "queries": trial.put(absorbed, np.float16),
            "keys": trial.poisoned(cache_bytes(2 * PAGE_TOKENS * size, bits)),
            "rank": rank,
            "query_size": query_size,
            "epsilon": 0.1,
        }
        trial.run((columns,), arguments)
        queries = np.concatenate([absorbed[..., :rank], reference.rotate(projected[..., -turning:], rotations)], -1)
        normed = reference.rms_norm(3 * latents[..., :rank], 0.1) * weights
        keys = np.concatenate([normed, reference.rotate(3 * latents[..., rank:], rotations)], -1)
        cached = reference.decode_cache(trial.get(arguments["keys"], np.uint8), bits, 1, size)
        return max(
            excess(trial.get(arguments["queries"], np.float16), queries, FP16),
            excess(cached[places], keys, CACHE_ERROR[bits]),
        )
