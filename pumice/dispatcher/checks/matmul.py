"""Checks of the matmul kernels and of the kernels that prepare their inputs and finish their results."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.heads import HeadsTrial
from pumice.dispatcher.checks.trial import FORM_ERROR, FP16, FP32, Trial, excess
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import ACTIVATIONS, EPILOGUES, input_bytes, is_matvec, matmul_groups
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS
from pumice.kernels.kernel import Kernel, ceil_div, round_up
from pumice.kernels.ops import MatMul, RowOp
from pumice.kernels.reference import Array

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

EPSILON = 1e-5
DISTINCT_COLUMNS = 19  # more repeat these; a prime, so that a kernel cannot mix up two that are alike


class EpilogueTrial:
    """The inputs of glsl/epilogue.glsl, and the error of what it wrote."""

    def __init__(self, trial: Trial, rows: int, columns: int) -> None:
        self._trial, constants = trial, trial.constants
        self.kind = EPILOGUES[constants["epilogue"]]
        self._heads = HeadsTrial(trial, columns) if self.kind == "rope" else None
        self.rows = round_up(self._heads.width, STEP_COLUMNS) if self._heads else rows
        self._width = self.rows // 2 if self.kind == "gated" else self.rows
        self._bias = trial.random(self.rows) * (constants["biased"] and not constants.get("merged"))
        self._residual, self._norm_weights = trial.random(columns, self.rows), trial.random(self.rows)
        self.arguments: dict[str, Argument] = {"bias": trial.put(self._bias), "output_width": self._width}
        if self._heads:
            self.arguments |= {**self._heads.arguments, "outputs": self._heads.queries}
        else:
            self.arguments["outputs"] = trial.outputs(columns, self._width)
        if self.kind in ("residual", "projected"):
            self.arguments |= {"residual": trial.put(self._residual), "norm_weights": trial.put(self._norm_weights)}
        if constants.get("starts_norm"):
            self._squares = trial.poisoned(columns * self.rows // TILE_ROWS * 4)
            self.arguments["keys" if self.kind == "projected" else "squares"] = self._squares

    def error(self, sums: Array, first_column: int, allowed: float) -> float:
        trial, columns, expected = self._trial, len(sums), sums + self._bias
        if self._heads:
            return self._heads.error(expected, first_column, allowed)
        compared = []
        if self.kind == "gated":
            expected = reference.gate_tiles(expected, ACTIVATIONS[trial.constants["activation"]])
            allowed *= 2  # both factors err
        if self.kind == "halves":
            halves = trial.get(self.arguments["outputs"], np.float16)[: expected.size].reshape(columns, -1)
            return excess(halves[first_column:], expected[first_column:], allowed + FP16)
        if self.kind in ("residual", "projected"):
            expected = expected + self._residual * (self.kind == "residual")
            compared.append((trial.get(self.arguments["residual"]), expected, allowed))
        if trial.constants.get("starts_norm"):
            squares = np.square(expected).reshape(columns, -1, TILE_ROWS).sum(-1)
            compared.append((trial.get(self._squares), squares, 2 * allowed))
            expected = expected * self._norm_weights
        if self.kind != "residual" or trial.constants.get("starts_norm"):
            found = trial.activations(self.arguments["outputs"], columns, self._width)
            compared.append((found, expected, allowed + FORM_ERROR[trial.form]))
        return max(
            excess(found.reshape(columns, -1)[first_column:], wanted[first_column:], limit)
            for found, wanted, limit in compared
        )


def check_matmul(dispatcher: "Dispatcher", launch: Launch) -> float:
    variant, op = launch.variant, launch.variant.op
    assert isinstance(op, MatMul)
    with Trial(dispatcher, launch) as trial:
        constants, form, matvec = trial.constants, variant.kernel.input, is_matvec(variant.kernel)
        # More than one workgroup each way, the last ones partly filled, in a chunk that is not the batch's first.
        first_column, columns = (1, constants["tile_columns"] + 1) if matvec else (0, constants["tile_columns"] + 3)
        total, width = first_column + columns, round_up(op.k, STEP_COLUMNS)
        epilogue = EpilogueTrial(trial, round_up(constants["tile_rows"] + 1, 2 * STEP_COLUMNS), total)
        matrix, weights, picks = trial.weights(op.type, epilogue.rows, op.k)
        distinct, order = min(total, DISTINCT_COLUMNS), np.arange(total) % DISTINCT_COLUMNS
        values = trial.random(distinct, op.k)
        if variant.kernel.family == "fp16":
            values = _least_cancelling(np.vstack([values, trial.random(distinct, op.k)]), weights, distinct)
        _, values = as_inputs(values, weights, form)
        encoded = reference.encode_activations(values[order], form)
        sums = (values[:, : op.k] @ weights.T)[order][:, picks]
        arguments = {
            **epilogue.arguments,
            "inputs": trial.put(encoded, np.uint8, input_bytes(form, total, width)),
            "columns": columns,
            "first_column": first_column,
            "splits": 1,
        }
        if constants["ends_norm"]:
            squares = trial.rng.uniform(8, 24, (total, width // TILE_ROWS))
            arguments |= {"squares": trial.put(squares), "inverse_depth": 1 / op.k, "epsilon": EPSILON}
            sums /= np.sqrt(squares.sum(1, keepdims=True) / op.k + EPSILON)

        def run(splits: int) -> None:
            for segment in matrix.segments:
                own: dict[str, Argument] = {
                    "weights": segment.buffer,
                    "rows": segment.rows,
                    "first_row": segment.first_row,
                    "splits": splits,
                }
                trial.run(matmul_groups(variant, segment.rows, columns, splits), arguments | own)

        run(splits=1)
        allowed = allowed_error(variant.kernel)
        error = epilogue.error(sums, first_column, allowed)
        if epilogue.kind == "store" and not matvec and not constants["biased"]:
            arguments |= {"outputs": trial.poisoned(3 * sums.size * 4), "split_stride": sums.size}
            run(splits=3)
            error = max(error, excess(trial.get(arguments["outputs"]).reshape(3, total, -1).sum(0), sums, allowed))
        return error


def allowed_error(kernel: Kernel) -> float:
    return FP32 if kernel.family in ("fp32", "int_dot") else FP16


def as_inputs(columns: Array, weights: Array, form: str) -> tuple[Array, Array]:
    """Their bytes in this form, and the padded values that those hold. Sums are about 1, like the epilogue's inputs."""
    (count, depth), width = columns.shape, round_up(columns.shape[1], STEP_COLUMNS)
    padded = np.pad(columns, ((0, 0), (0, width - depth)))
    padded /= np.sqrt(np.mean(np.square(columns[:4] @ weights.T)))
    encoded = reference.encode_activations(padded, form)
    return encoded, reference.decode_activations(encoded, form, count, width)


def _least_cancelling(columns: Array, weights: Array, count: int) -> Array:
    """Sums in fp16 err by the size of their terms, so a column whose terms cancel by chance would seem wrong."""
    gains = np.linalg.norm(columns @ weights.T, axis=1) / np.linalg.norm(columns, axis=1)
    return np.asarray(columns[np.sort(np.argsort(gains)[-count:])])


def check_finish(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        columns, splits = 3, 2
        epilogue = EpilogueTrial(trial, 5 * 2 * STEP_COLUMNS, columns)
        shares = trial.random(splits, columns, epilogue.rows)
        sums = shares.sum(0)
        if trial.constants["stacked"]:
            sums = sums.reshape(columns, 2, -1, TILE_ROWS).transpose(0, 2, 1, 3).reshape(columns, -1)
        own = {"inputs": trial.put(shares), "rows": epilogue.rows, "splits": splits, "split_stride": sums.size}
        trial.run((ceil_div(epilogue.rows // 2, trial.constants["workgroup"]), columns), epilogue.arguments | own)
        return epilogue.error(sums, 0, FP32)


def check_norm(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        constants, columns = trial.constants, 3
        width, picks = constants["width"], np.array([2, 0, 1] if constants["gathered"] else [0, 1, 2])
        stream, shares = 1000 * trial.random(columns, width), trial.random(constants.get("splits", 0), columns, width)
        bias, post_weights, weights = trial.random(3, width)
        mixed, share_weights = constants.get("mixed"), trial.rng.random((len(shares), columns, 1))
        arguments: dict[str, Argument] = {
            "source": trial.put(stream),
            "shares": trial.put(1000 * (shares.swapaxes(0, 1) if mixed else shares)),
            "share_weights": trial.put(share_weights.swapaxes(0, 1)),
            "bias": trial.put(1000 * bias),
            "post_norm_weights": trial.put(1000 * post_weights),
            "norm_weights": trial.put(weights),
            "picks": trial.put(picks, np.uint32),
            "outputs": trial.outputs(columns, width),
            "split_stride": stream.size,
            "stream_scale": 0.75,
            "inverse_depth": 1 / width,
            "epsilon": EPSILON,
        }
        trial.run((columns,), arguments)
        shares, stream = shares * share_weights if mixed else shares, stream * (not constants.get("fresh"))
        addend = 1000 * (shares.sum(0) + bias * constants.get("biased", False))
        stream = stream + (
            reference.rms_norm(addend, EPSILON) * 1000 * post_weights if constants.get("post_normed") else addend
        )
        stream *= 0.75 if constants.get("post_normed") else 1
        expected = reference.rms_norm(stream, EPSILON) * weights if constants["normalised"] else stream
        return max(
            excess(trial.get(arguments["source"]), stream, FP32),
            excess(trial.activations(arguments["outputs"], columns, width), expected[picks], FORM_ERROR[trial.form]),
        )


def check_embed(dispatcher: "Dispatcher", launch: Launch) -> float:
    """This is also the check that repacking loses nothing."""
    op = launch.variant.op
    assert isinstance(op, RowOp)
    with Trial(dispatcher, launch) as trial:
        rows, width = STEP_COLUMNS, round_up(op.k, STEP_COLUMNS)
        matrix, weights, _ = trial.weights(trial.constants["weight_type"], rows, op.k)
        arguments: dict[str, Argument] = {
            "weights": matrix.segments[0].buffer,
            "tokens": trial.put(np.array([*range(rows), ~1]), np.int32),
            "last_sampled": trial.put(np.array([0, 37]), np.int32),
            "residual": trial.poisoned((rows + 1) * width * 4),
            "rows": rows,
            "scale": 2.0,
        }
        trial.run((ceil_div(width // 16, trial.constants["workgroup"]), rows + 1), arguments)
        expected = np.pad(2 * weights[[*range(rows), 37]], ((0, 0), (0, width - op.k)))
        return excess(trial.get(arguments["residual"]), expected, 1e-6)
