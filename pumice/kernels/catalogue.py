"""Every kernel that rules can choose from."""

from pumice.device_facts import DeviceFacts
from pumice.kernels.attentions import ATTENTIONS
from pumice.kernels.copies import COPY_KERNELS
from pumice.kernels.kernel import Constants, Kernel, require, round_up
from pumice.kernels.matmuls import MATMULS
from pumice.kernels.ops import RowOp
from pumice.kernels.sampling import KERNELS as SAMPLING_KERNELS
from pumice.kernels.tiled_attentions import TILED_ATTENTIONS
from pumice.kernels.tiled_matmuls import TILED_MATMULS


def _fit_rows(device: DeviceFacts, op: RowOp, constants: Constants) -> int:
    require(constants["workgroup"] % 32 == 0, "the workgroup is not a multiple of 32")
    return int(12 * constants["workgroup"] + 64)


def _fit_head_stage(device: DeviceFacts, op: RowOp, constants: Constants) -> int:
    constants["workgroup"] = max(constants["workgroup"], round_up(op.k // 2, 32))
    return _fit_rows(device, op, constants)


def _fit_delta_rule(device: DeviceFacts, op: RowOp, constants: Constants) -> int:
    require(1 <= constants["tokens"] <= 8, "tokens is not in 1..8")
    constants["workgroup"] = 2 * op.k
    if op.n == 1:
        constants["tokens"] = 1
    return int(op.k * (19 * constants["tokens"] + 84) + 256)


def _row_kernel(name: str, workgroup: int) -> Kernel:
    return Kernel(name, name, "fp32", f"{name}.comp", defaults={"workgroup": workgroup}, fit=_fit_rows)


ROW_KERNELS = (
    _row_kernel("repack", 128),
    _row_kernel("embed", 64),
    _row_kernel("rotations", 64),
    _row_kernel("norm", 256),
    _row_kernel("finish", 128),
    _row_kernel("soft_cap", 256),
    _row_kernel("output_gate", 128),
    Kernel("delta_rule", "delta_rule", "fp32", "delta_rule.comp", defaults={"tokens": 8}, fit=_fit_delta_rule),
    _row_kernel("route", 128),
    _row_kernel("bucket", 256),
    Kernel("layer_input", "layer_input", "fp32", "layer_input.comp", fit=_fit_head_stage),
    Kernel("latent_stage", "latent_stage", "fp32", "latent_stage.comp", fit=_fit_head_stage),
    Kernel("head_stage", "head_stage", "fp32", "head_stage.comp", fit=_fit_head_stage),
    Kernel("probe_fragments", "probe_fragments", "coopmat1", "probe_fragments.comp", needs=("fp16", "matrix_shapes")),
)

KERNELS = {
    kernel.name: kernel
    for kernel in (
        *MATMULS,
        *TILED_MATMULS,
        *ATTENTIONS,
        *TILED_ATTENTIONS,
        *ROW_KERNELS,
        *SAMPLING_KERNELS,
        *COPY_KERNELS,
    )
}
