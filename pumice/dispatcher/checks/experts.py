"""Checks of the router, of the sorting into buckets, and of the matmul kernels when they run over experts."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.trial import FORM_ERROR, FP16, FP32, Trial, excess
from pumice.dispatcher.expert_matrices import ExpertSegment
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import ACTIVATIONS, EPILOGUES, input_bytes, matmul_groups
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS
from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.ops import MatMul
from pumice.kernels.reference import Array

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

# As in glsl/picks.glsl.
PICK_BITS = 20
PADDING = 0xFFF << PICK_BITS
EPSILON = 1e-5


def work_list(experts: Array, columns: int, spare_buckets: int = 0) -> Array:
    """[bucket, column], for picks that went to these experts."""
    runs = [np.flatnonzero(experts == expert) | expert << PICK_BITS for expert in np.unique(experts)]
    padded = [np.append(run, [PADDING] * (-len(run) % columns)) for run in runs]
    return np.concatenate([*padded, [PADDING] * spare_buckets * columns]).astype(np.uint32).reshape(-1, columns)


def check_route(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        constants, tokens, faulty = trial.constants, 8, 3
        experts, used, slots = constants["experts"], constants["used"], constants["slots"]
        shares = trial.rng.standard_normal((constants["splits"], tokens + faulty, experts + 1), np.float32)
        shares[:, tokens:] = np.array([np.nan, -np.inf, 0])[:, None]
        bias, steering, scales = trial.rng.standard_normal((3, experts + 1), np.float32)
        arguments: dict[str, Argument] = {
            "logits": trial.put(shares),
            "bias": trial.put(bias),
            "steering": trial.put(steering / experts),
            "scales": trial.put(scales),
            "work": trial.poisoned(4 * (tokens + faulty) * used),
            "slot_weights": trial.poisoned(4 * (tokens + faulty) * slots),
            "logit_width": experts + 1,
            "split_stride": shares[0].size,
        }
        trial.run((tokens + faulty,), arguments)
        chosen, picks = np.divmod(trial.get(arguments["work"], np.uint32).reshape(-1, used), 1 << PICK_BITS)
        odds = np.exp(shares[:, :tokens].sum(0, np.float64) + bias * constants["biased"])
        gates = odds / (1 + odds)
        scores = gates[:, :-1] if constants["sigmoid"] else odds[:, :-1] / odds[:, :-1].sum(1, keepdims=True)
        best = np.argsort(-scores - steering[:-1] / experts * constants["steered"])[:, :used]
        weights = np.take_along_axis(scores, best, 1)
        weights *= scales[best] / (weights.sum(1, keepdims=True) if constants["renormalised"] else 1)
        shared = np.repeat(gates[:, -1:] ** constants["shared_gate"], slots - used, 1)
        if (
            (chosen[:tokens] != best).any()
            or any(len(set(row[row < experts])) < used for row in chosen)
            or (picks != np.arange(len(picks) * slots).reshape(-1, slots)[:, :used]).any()
        ):
            return np.inf
        return excess(trial.get(arguments["slot_weights"])[: tokens * slots], np.hstack([weights, shared]), 5 * FP32)


def check_bucket(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        count, columns = 5 * trial.constants["workgroup"] + 3, 6
        experts = (trial.rng.random(count) ** 4 * trial.constants["experts"]).astype(np.int64)
        experts[experts == 1] = 0
        expected = work_list(experts, columns, spare_buckets=3)
        routed, work = trial.put(experts << PICK_BITS | np.arange(count), np.uint32), trial.poisoned(expected.nbytes)
        trial.run((1,), {"routed": routed, "work": work, "picks": count, "columns": columns, "buckets": len(expected)})
        found = trial.get(work, np.uint32).reshape(expected.shape)
        same_experts = (found >> PICK_BITS == expected >> PICK_BITS).all()
        return 0 if same_experts and (np.sort(found, None) == np.sort(expected, None)).all() else np.inf


def check_expert_matmul(dispatcher: "Dispatcher", launch: Launch) -> float:
    """Of three experts in two segments, one gets a few picks, one none, and one more than a bucket."""
    variant, op = launch.variant, launch.variant.op
    assert isinstance(op, MatMul)
    with Trial(dispatcher, launch) as trial:
        constants, form = trial.constants, variant.kernel.input
        columns, sharing = constants["tile_columns"], constants["picks_per_input"]
        experts = trial.rng.permutation([0] * 3 + [2] * (columns + 2))
        sources, depth = np.arange(len(experts)) // sharing, round_up(op.k, STEP_COLUMNS)
        rows, inputs = round_up(constants["tile_rows"] + 1, 2 * STEP_COLUMNS), ceil_div(len(experts), sharing)
        matrices = [trial.weights(op.type, count * rows, op.k) for count in (1, 2)]
        weights, distinct = matrices[0][1], np.concatenate([each[2] for each in matrices]).reshape(3, rows)
        values = np.pad(trial.random(inputs, op.k), ((0, 0), (0, depth - op.k)))
        values /= np.sqrt(np.mean(np.square(values[:4, : op.k] @ weights.T)))
        encoded = reference.encode_activations(values, form)
        values = reference.decode_activations(encoded, form, inputs, depth)[:, : op.k]
        squares, bias = trial.rng.uniform(8, 24, (inputs, depth // TILE_ROWS)), trial.random(3, rows)
        if constants["ends_norm"]:
            values = values / np.sqrt(squares.sum(1, keepdims=True) / op.k + EPSILON)
        expected = (values @ weights.T)[sources[:, None], distinct[experts]] + bias[experts] * constants["biased"]
        allowed = FP32 if variant.kernel.family in ("fp32", "int_dot") else FP16
        if EPILOGUES[constants["epilogue"]] == "gated":
            expected, allowed = reference.gate_tiles(expected, ACTIVATIONS[constants["activation"]]), 2 * allowed
        work = work_list(experts, columns, spare_buckets=1)
        arguments: dict[str, Argument] = {
            "inputs": trial.put(encoded, np.uint8, input_bytes(form, inputs, depth)),
            "outputs": trial.outputs(*expected.shape),
            "output_width": expected.shape[1],
            "places": trial.put(work, np.uint32),
            "columns": work.size,
            "splits": 1,
            "squares": trial.put(squares),
            "inverse_depth": 1 / op.k,
            "epsilon": EPSILON,
        }
        for (matrix, _, _), own in zip(matrices, (range(1), range(1, 3)), strict=True):
            segment = ExpertSegment(op.type, 0, rows, own, matrix.segments[0].buffer, trial.put(bias[own]))
            trial.run(matmul_groups(variant, rows, work.size, 1), arguments | segment.arguments)
        found = trial.activations(arguments["outputs"], *expected.shape)
        # A column whose few large products happen to cancel is measured against a usual one.
        usual = np.full((len(expected), 1), np.median(np.linalg.norm(expected, axis=1)) / 2)
        return excess(np.hstack([found, usual]), np.hstack([expected, usual]), allowed + FORM_ERROR[trial.form])
