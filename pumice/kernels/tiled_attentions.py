"""The attention kernels that stage keys and values in shared memory. None assumes an order of matrix elements."""

from pumice.device_facts import DeviceFacts
from pumice.kernels.attentions import SPLITTING
from pumice.kernels.kernel import SPARE_BYTES, Constants, Kernel, require
from pumice.kernels.matrices import (
    CHUNK_BYTES,
    COOPMAT1_DEFAULTS,
    COOPMAT2_RESERVED_BYTES,
    fit_subgroup_matrices,
    fit_workgroup_matrices,
)
from pumice.kernels.ops import PAGE_TOKENS, Attention


def _block_bytes(op: Attention, keys: int) -> int:
    """Of glsl/attention_staging.glsl."""
    require(op.head_size % 32 == 0 and op.head_size <= 256, "the head size is not a multiple of 32 up to 256")
    require(keys in (16, 32, PAGE_TOKENS), "block_keys is not 16, 32 or 64")
    return 4 * keys * op.head_size + (keys + op.head_size) * CHUNK_BYTES


def _score_bytes(constants: Constants) -> int:
    return int(constants["block_rows"] * (4 * constants["block_keys"] + CHUNK_BYTES))


def _fit_scalar_tiled(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    def shared_bytes() -> int:
        rows, keys = constants["block_rows"], constants["block_keys"]
        return int(_block_bytes(op, keys) + rows * (2 * op.head_size + 4 * keys) + SPARE_BYTES)

    require(constants["block_rows"] > 0 and constants["block_rows"] % 4 == 0, "block_rows is not a multiple of 4")
    lanes, spare = divmod(constants["workgroup"], constants["block_rows"] // 4)
    require(lanes in (4, 8, 16) and not spare, "the workgroup is not 4, 8 or 16 threads for every four rows")
    while constants["block_keys"] > 16 and shared_bytes() > device.shared_memory:
        constants["block_keys"] //= 2
    require(op.head_size <= 16 * lanes, "the sums do not fit the workgroup's registers")
    return shared_bytes()


def _fit_coopmat1(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    def shared_bytes() -> int:
        parked_bytes = constants["block_rows"] * (2 * parked + CHUNK_BYTES) if parked else 0
        return int(_block_bytes(op, constants["block_keys"]) + _score_bytes(constants) + parked_bytes + SPARE_BYTES)

    require(constants["held_size"] > 0 and constants["held_size"] % 32 == 0, "held_size is not a multiple of 32")
    constants["held_size"] = min(constants["held_size"], op.head_size)
    parked = op.head_size - constants["held_size"]
    # Each subgroup takes at least one matrix of rows.
    subgroups = min(fit_subgroup_matrices(device, constants), max(1, constants["block_rows"] // constants["matrix_m"]))
    lanes, (rows, spare) = constants["subgroup_size"], divmod(constants["block_rows"], subgroups)
    constants["workgroup"] = subgroups * lanes
    require(
        rows > 0 and not spare and rows % constants["matrix_m"] == 0,
        "block_rows is not whole matrices for each subgroup",
    )
    require(lanes % rows == 0, "a subgroup's rows do not divide its lanes")
    while constants["block_keys"] > 16 and shared_bytes() > device.shared_memory:
        constants["block_keys"] //= 2
    require(constants["block_keys"] * rows >= 8 * lanes, "a lane has fewer than eight scores")
    return shared_bytes()


def _fit_coopmat2(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    rows, keys = constants["block_rows"], constants["block_keys"]
    fit_workgroup_matrices(constants, rows, keys, keys)
    require(op.head_size % keys == 0, "the head size is not a multiple of block_keys")
    require(_score_bytes(constants) <= _block_bytes(op, keys), "the results do not fit where the keys were staged")
    return int(_block_bytes(op, keys) + 8 * rows + SPARE_BYTES + COOPMAT2_RESERVED_BYTES)


_BLOCK = {"workgroup": 128, "block_rows": 64, "block_keys": 32, **SPLITTING}

TILED_ATTENTIONS = (
    Kernel(
        "attention_scalar_tiled",
        "flash_attn",
        "fp16",
        "attention_scalar_tiled.comp",
        needs=("fp16",),
        defaults={**_BLOCK, "block_rows": 32},
        fit=_fit_scalar_tiled,
    ),
    Kernel(
        "attention_coopmat1",
        "flash_attn",
        "coopmat1",
        "attention_coopmat1.comp",
        needs=("fp16", "matrix_shapes", "subgroup_arithmetic"),
        defaults={**_BLOCK, **COOPMAT1_DEFAULTS, "held_size": 256},
        fit=_fit_coopmat1,
    ),
    Kernel(
        "attention_coopmat2",
        "flash_attn",
        "coopmat2",
        "attention_coopmat2.comp",
        defines=("WORKGROUP_SCOPE",),
        needs=("fp16", "coopmat2"),
        defaults=_BLOCK,
        fit=_fit_coopmat2,
    ),
)
