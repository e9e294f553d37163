"""Checks of the router, of the sorting into buckets, and of the matmul kernels when they run over experts."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from pumice.dispatcher.checks.matmul import EPSILON, EpilogueTrial, allowed_error, as_inputs
from pumice.dispatcher.checks.trial import FORM_ERROR, FP32, Trial, excess
from pumice.dispatcher.expert_matrices import ExpertSegment
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import ACTIVATIONS, EPILOGUES, input_bytes, matmul_groups
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import MatMul
from pumice.kernels.reference import Array

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

# As in glsl/picks.glsl.
PICK_BITS = 20
PADDING = 0xFFF << PICK_BITS
TIE = 1e-3  # keys give their last bits to the expert's number


def work_list(experts: Array, columns: int, spare_buckets: int = 0) -> Array:
    """[bucket, column], for picks that went to these experts."""
    runs = [np.flatnonzero(experts == expert) | expert << PICK_BITS for expert in np.unique(experts)]
    padded = [np.append(run, [PADDING] * (-len(run) % columns)) for run in runs]
    return np.concatenate([*padded, [PADDING] * spare_buckets * columns]).astype(np.uint32).reshape(-1, columns)


def _in_best_groups(merits: Array, constants: Mapping[str, int]) -> Iterator[Array]:
    """Which experts each token may pick; then again with the next group in place of the last, if they nearly tie."""
    kept, grouped = constants["groups_used"], np.sort(merits.reshape(len(merits), constants["groups"], -1))
    scores = grouped[..., -2 if constants["sigmoid"] else -1 :].sum(-1)
    last = np.sort(scores)[:, -kept, None]
    for handicap in (0, TIE * merits.max()):
        ranks = np.argsort(handicap * (scores == last) - scores).argsort()
        yield np.repeat(ranks < kept, grouped.shape[-1], 1)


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
        merits = scores + steering[:-1] / experts * constants["steered"]
        best = np.minimum(chosen[:tokens], experts - 1)
        # Near ties may go either way, among groups as among experts.
        shortfalls = [
            np.abs(-np.sort(-np.where(allowed, merits, -np.inf))[:, :used] - np.take_along_axis(merits, best, 1)).max(1)
            for allowed in _in_best_groups(merits, constants)
        ]
        weights = np.take_along_axis(scores, best, 1)
        weights *= scales[best] / (weights.sum(1, keepdims=True) if constants["renormalised"] else 1)
        shared = np.repeat(gates[:, -1:] ** constants["shared_gate"], slots - used, 1)
        if (
            (np.min(shortfalls, 0) > TIE * merits.max()).any()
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


def _picks(trial: Trial) -> tuple[Array, Array, dict[str, Argument]]:
    """The expert of each output column, or -1; its input column; and the arguments that say so."""
    constants = trial.constants
    columns, sharing, used = constants["tile_columns"], constants["picks_per_input"], constants.get("used", 1)
    if count := constants.get("ranked_experts"):
        logits = trial.rng.permuted(np.tile(np.linspace(-3, 3, count), (3, 1)), axis=1)
        experts = np.pad(np.argsort(-logits)[:, :used], ((0, 0), (0, sharing - used)), constant_values=-1).ravel()
        arguments: dict[str, Argument] = {"places": trial.put(logits), "split_stride": count, "columns": 3 * used}
    elif constants.get("merged"):
        experts = trial.rng.integers(0, 3, 3 * used)
        arguments = {"places": trial.put(experts << PICK_BITS | np.arange(3 * used), np.uint32), "columns": 3}
    else:  # one expert gets a few picks, one none, and one more than a bucket
        experts = trial.rng.permutation([0] * 3 + [2] * (columns + 2))
        work = work_list(experts, columns, spare_buckets=1)
        arguments = {"places": trial.put(work, np.uint32), "columns": work.size}
    return experts, np.arange(len(experts)) // sharing, arguments


def check_expert_matmul(dispatcher: "Dispatcher", launch: Launch) -> float:
    """The experts are run in stacks of three, which all have the same weights."""
    variant, op = launch.variant, launch.variant.op
    assert isinstance(op, MatMul)
    with Trial(dispatcher, launch) as trial:
        constants, form, (experts, sources, arguments) = trial.constants, variant.kernel.input, _picks(trial)
        rows, depth = round_up(constants["tile_rows"] + 1, 2 * STEP_COLUMNS), round_up(op.k, STEP_COLUMNS)
        matrix, weights, distinct = trial.weights(op.type, 3 * rows, op.k)
        inputs = int(sources[-1]) + 1
        encoded, values = as_inputs(trial.random(inputs, op.k), weights, form)
        values = values[:, : op.k]
        squares, bias = trial.rng.uniform(8, 24, (inputs, depth // TILE_ROWS)), trial.random(3, rows)
        if constants["ends_norm"]:
            values = values / np.sqrt(squares.sum(1, keepdims=True) / op.k + EPSILON)
            arguments |= {"squares": trial.put(squares), "inverse_depth": 1 / op.k, "epsilon": EPSILON}
        expected = (values @ weights.T)[sources[:, None], distinct.reshape(3, rows)[experts % 3]]
        expected += bias[experts % 3] * constants["biased"]
        arguments |= {"inputs": trial.put(encoded, np.uint8, input_bytes(form, inputs, depth)), "splits": 1}

        def run(extra: Mapping[str, Argument]) -> None:
            groups, biases = matmul_groups(variant, rows, cast(int, arguments["columns"]), 1), trial.put(bias)
            for first in np.unique(experts[experts >= 0] // 3 * 3).tolist():
                segment = ExpertSegment(op.type, 0, rows, range(first, first + 3), matrix.segments[0].buffer, biases)
                trial.run(groups, {**arguments, **extra, **segment.arguments})

        allowed = allowed_error(variant.kernel)
        if constants.get("merged"):
            results = np.hstack([expected.reshape(3, -1, rows), trial.random(3, int(constants.get("shared", 0)), rows)])
            epilogue, shares = EpilogueTrial(trial, rows, 3), trial.rng.random((3, results.shape[1], 1))
            run({**epilogue.arguments, "rotations": trial.put(shares), "values": trial.put(results)})
            return epilogue.error((results * shares).sum(1), 0, allowed)
        if EPILOGUES[constants["epilogue"]] == "gated":
            expected, allowed = reference.gate_tiles(expected, ACTIVATIONS[constants["activation"]]), 2 * allowed
        outputs = trial.outputs(*expected.shape)
        run({"outputs": outputs, "output_width": expected.shape[1]})
        found, expected = trial.activations(outputs, *expected.shape)[experts >= 0], expected[experts >= 0]
        # A column whose few large products happen to cancel is measured against a usual one.
        usual = np.full((len(expected), 1), np.median(np.linalg.norm(expected, axis=1)) / 2)
        return excess(np.hstack([found, usual]), np.hstack([expected, usual]), allowed + FORM_ERROR[trial.form])
