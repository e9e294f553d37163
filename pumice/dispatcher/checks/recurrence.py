"""The check of dispatcher/recurrence.py's kernel."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.trial import FORM_ERROR, FP32, Trial, excess
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.recurrence import TAPS, DeltaHeads
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.reference import Array

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

EPSILON = 1e-6


def check_delta_rule(dispatcher: "Dispatcher", launch: Launch) -> float:
    """A fresh span that saves on its way, one that updates its cell in place, and one that only reads."""
    with Trial(dispatcher, launch) as trial:
        rng, heads = trial.rng, DeltaHeads(trial.constants["workgroup"] // 2, keys=2, values=4)
        width = heads.values * heads.size
        channels = heads.channels + width
        spans, saves = [(0, 19, 0, 0), (19, 20, 1, 0), (0, 0, 0, 0), (20, 23, 2, 0)], np.zeros(23, int)
        saves[[1, 9, 18, 19]] = 3, 4, 5, 1
        projected = trial.random(len(saves), channels + 2 * heads.values)
        taps, weights = rng.standard_normal((channels, TAPS)) / 2, rng.uniform(0.5, 2, heads.size)
        terms = np.array([[-8, -3], [0, -0.1], [1, -1], [25, -0.01]])
        cells = rng.standard_normal((2, heads.values, heads.cell_bytes // 4 // heads.values))
        arguments: dict[str, Argument] = {
            "spans": trial.put(np.array(spans), np.uint32),
            "saves": trial.put(saves, np.uint32),
            "projected": trial.put(projected),
            "taps": trial.put(taps),
            "decay_terms": trial.put(terms),
            "norm_weights": trial.put(weights),
            "states": trial.put(cells, size=5 * heads.cell_bytes),
            "outputs": trial.outputs(len(saves), width),
            "input_width": projected.shape[1],
            "key_heads": heads.keys,
            "epsilon": EPSILON,
        }
        trial.run((heads.values, len(spans)), arguments)

        outputs, stored = [], {2: cells[1]}
        for first, end, source, _ in spans:
            cell = cells[source - 1] * bool(source)
            for column in range(first, end):
                output, cell = _advance(heads, cell, projected[column].astype(np.float64), taps, terms)
                outputs.append(output * weights)
                stored[saves[column]] = cell
        found = trial.activations(arguments["outputs"], len(saves), width)
        states = np.stack([stored[cell] for cell in range(1, 6)])
        return max(
            excess(found, np.stack(outputs), 5 * FP32 + FORM_ERROR[trial.form]),
            excess(trial.get(arguments["states"]), states, 5 * FP32),
        )


def _advance(heads: DeltaHeads, cell: Array, projected: Array, taps: Array, terms: Array) -> tuple[Array, Array]:
    """One token's output, before the norm's weights, and the cell after it."""
    size, own = heads.size, np.arange(heads.values)
    # The rows of `size` channels that each head takes its query, key, value and gate from.
    shared, later = own % heads.keys, 2 * heads.keys + own
    rows = np.stack([shared, heads.keys + shared, later, heads.values + later], 1)
    state, history = (
        cell[:, : size * size].reshape(-1, size, size),
        cell[:, size * size :].reshape(len(own), -1, 4, size),
    )
    history = np.concatenate([history, projected[: len(taps)].reshape(-1, size)[rows][:, None]], 1)
    convolved = np.einsum("htrc,hrct->rhc", history, taps.reshape(-1, size, TAPS)[rows])
    query, key, value, gate = reference.activate(convolved, "silu")
    query, key = (each / np.sqrt((each**2).sum(1, keepdims=True) + 1e-6) for each in (query, key))
    strength, decay = projected[len(taps) :].reshape(2, -1)
    state = state * np.exp(terms[:, 1] * np.logaddexp(0, decay + terms[:, 0]))[:, None, None]
    correction = (value - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-strength))[:, None]
    state = state + key[:, :, None] * correction[:, None]
    output = reference.rms_norm(np.einsum("hk,hkv->hv", query / size**0.5, state), EPSILON) * gate
    return output, np.concatenate([state.reshape(len(own), -1), history[:, 1:].reshape(len(own), -1)], 1)
