"""Checks of the ops in dispatcher/elementwise.py."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.trial import FORM_ERROR, FP32, Trial, excess
from pumice.dispatcher.launch import Launch
from pumice.gpu.commands import Argument
from pumice.kernels import reference

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher


def check_soft_cap(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        columns, quads, cap = 3, trial.constants["workgroup"] + 16, 30.0
        values = trial.random(columns, 4 * quads) * np.array([[10], [100], [1e5]])
        logits = trial.put(values)
        trial.run((2, columns), {"logits": logits, "quads": quads, "cap": cap})
        return excess(trial.get(logits), cap * np.tanh(values / cap), FP32)


def check_layer_input(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        columns, layers, width = 3, 4, trial.constants["workgroup"] // 32 * 64
        gates, weights = trial.random(columns, width), trial.random(width)
        projected, embedded = trial.random(2, columns, layers, width)
        arguments: dict[str, Argument] = {
            "gates": trial.put(gates),
            "projected": trial.put(projected),
            "embedded": trial.put(embedded),
            "norm_weights": trial.put(weights),
            "outputs": trial.outputs(columns, width),
            "width": width,
            "first": 2 * width,
            "all_layers": layers * width,
            "epsilon": 0.1,
        }
        trial.run((columns,), arguments)
        inputs = reference.rms_norm(projected[:, 2], 0.1) * weights + embedded[:, 2]
        found = trial.activations(arguments["outputs"], columns, width)
        return excess(found, reference.activate(gates, "gelu") * inputs, FP32 + FORM_ERROR[trial.form])


def check_output_gate(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        columns, splits, width = 3, 2, 2 * trial.constants["workgroup"] + 64
        attended, shares = trial.random(columns, width), trial.random(splits, columns, width + 128)
        arguments: dict[str, Argument] = {
            "attended": trial.put(attended),
            "shares": trial.put(shares),
            "outputs": trial.outputs(columns, width),
            "width": width,
            "first_gate": 128,
            "input_width": width + 128,
            "split_stride": shares[0].size,
            "splits": splits,
        }
        trial.run((2, columns), arguments)
        expected = attended / (1 + np.exp(-shares.sum(0, np.float64)[:, 128:]))
        return excess(trial.activations(arguments["outputs"], columns, width), expected, FP32 + FORM_ERROR[trial.form])
