"""Whether a device's matrix fragments have the element order that glsl/fragments.glsl assumes."""

import numpy as np

from pumice.errors import PumiceError
from pumice.gpu.commands import Commands
from pumice.gpu.device import Gpu
from pumice.gpu.transfer import Transfer
from pumice.kernels.binaries import load_binary

LANES = 32


def fragment_order_holds(gpu: Gpu, transfer: Transfer) -> bool:
    facts = gpu.adapter.facts
    if not (
        facts.fp16
        and (16, 8, 16) in facts.matrix_shapes
        and facts.min_subgroup_size == facts.max_subgroup_size == LANES
    ):
        return False
    rng = np.random.default_rng(0)
    left, right = rng.integers(-9, 10, (16, 16)), rng.integers(-9, 10, (16, 8))
    g, t = np.divmod(np.arange(LANES)[:, None], 4)
    depths = 2 * t + np.array([0, 1, 8, 9])
    operands = {"left": np.hstack([left[g, depths], left[g + 8, depths]]), "right": right[depths, g]}
    expected = (left @ right)[g + np.array([0, 0, 8, 8]), 2 * t + np.array([0, 1, 0, 1])]
    try:
        pipeline = gpu.pipelines.build(load_binary("probe_fragments"), {"workgroup": LANES}, LANES)
    except PumiceError:
        return False
    buffers = {name: gpu.memory.allocate(16 * LANES) for name in (*operands, "product")}
    for name, values in operands.items():
        transfer.upload(buffers[name], values.astype(np.float16))
    with Commands(gpu) as commands:
        commands.dispatch(pipeline, (1,), buffers)
    product = transfer.download(buffers["product"], np.float32)
    transfer.run([commands])
    return bool(np.array_equal(product, expected.ravel()))
