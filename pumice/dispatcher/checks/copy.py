"""The check of the copy kernels."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.trial import Trial
from pumice.dispatcher.launch import Launch
from pumice.kernels.copies import ELEMENT_BYTES, permuted_copy
from pumice.kernels.ops import Copy

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

SHAPES = ((136, 72, 8, 2), (131, 3, 71, 1))  # aligned to 16 bytes, and ragged
ORDERS = {"copy_plain": [(0, 1, 2, 3)], "copy_tiled": [(2, 1, 0, 3), (1, 2, 0, 3)], "copy_strided": [(3, 0, 1, 2)]}


def check_copy(dispatcher: "Dispatcher", launch: Launch) -> float:
    """Every bit must arrive, and nothing may be written past the end."""
    variant, op = launch.variant, launch.variant.op
    assert isinstance(op, Copy)
    bits = np.dtype(f"u{ELEMENT_BYTES[op.type]}")
    with Trial(dispatcher, launch) as trial:
        for shape, order in itertools.product(SHAPES, ORDERS[variant.kernel.name]):
            copy = permuted_copy(op.type, shape, order)
            values = np.frombuffer(trial.rng.bytes(copy.count * bits.itemsize), bits)
            groups, arguments = copy.launch(variant.kernel, variant.constants)
            target = trial.poisoned(values.nbytes + 64)
            trial.run(groups, {**arguments, "source": trial.put(values, bits), "target": target})
            strides = [stride * bits.itemsize for stride in copy.source_strides]
            expected = np.lib.stride_tricks.as_strided(values, copy.extents, strides).tobytes("F")
            if trial.get(target, np.uint8).tobytes() != expected + b"\xff" * 64:
                return np.inf
    return 0
