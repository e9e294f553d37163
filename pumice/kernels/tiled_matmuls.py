"""The matmul kernels that stage weights and inputs in shared memory, one for each family.

Without matrix cores a thread takes `thread_rows` rows of the tile. With them a subgroup takes `subgroup_rows`.
"""

from collections.abc import Callable

from pumice.device_facts import DeviceFacts
from pumice.kernels.formats import FORMATS, TILE_ROWS, codebook_bytes
from pumice.kernels.kernel import Constants, Family, Kernel, require, round_up
from pumice.kernels.matmuls import choose_splits, even_columns
from pumice.kernels.matrices import (
    CHUNK_BYTES,
    COOPMAT1_DEFAULTS,
    COOPMAT2_RESERVED_BYTES,
    COOPMAT2_UNIT,
    fit_subgroup_matrices,
    fit_workgroup_matrices,
)
from pumice.kernels.ops import MatMul

LINE_CHUNKS = 5
MOST_SUMS = 128  # in a thread's registers


def _share_rows(op: MatMul, constants: Constants, name: str, unit: int) -> int:
    """How many sharers the tile's rows have. Under a gated epilogue each needs a gate tile and its up tile."""
    require(constants[name] > 0 and constants[name] % unit == 0, f"{name} is not a multiple of {unit}")
    if op.epilogue == "gated":
        constants[name] = round_up(constants[name], 2 * unit)
    rows = constants[name] * TILE_ROWS // unit
    require(constants["tile_rows"] > 0 and constants["tile_rows"] % rows == 0, f"tile_rows is not a multiple of {rows}")
    require(constants["workgroup"] > 0 and constants["workgroup"] % 32 == 0, "the workgroup is not a multiple of 32")
    return int(constants["tile_rows"] // constants[name])


def _finish_tile(device: DeviceFacts, op: MatMul, constants: Constants, column_unit: int) -> None:
    even_columns(op, constants, column_unit)
    sums = constants["tile_rows"] * constants["tile_columns"]
    require(sums <= MOST_SUMS * constants["workgroup"], "the tile's sums do not fit the workgroup's registers")
    choose_splits(device, op, constants)


def _fit_threads(line_bytes: int) -> Callable[[DeviceFacts, MatMul, Constants], int]:
    def fit(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
        require(constants["unrolled"] in (1, 2, 4), "unrolled is not 1, 2 or 4")
        column_threads, spare = divmod(constants["workgroup"], _share_rows(op, constants, "thread_rows", 2))
        require(not spare, "the workgroup does not divide among the tile's rows")
        _finish_tile(device, op, constants, column_threads)
        return int((constants["tile_rows"] + 2 + constants["tile_columns"]) * line_bytes + codebook_bytes(op.type))

    return fit


def _fit_int_dot(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    require(FORMATS[op.type].quantised, "integer dot products need quantised weights")
    return _fit_threads(96)(device, op, constants)


def _fit_direct(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    """The tile is not narrowed to the batch: each width would cost a pipeline."""
    require(constants["workgroup"] % 8 == 0, "the workgroup is not a multiple of 8")
    require(0 < constants["tile_columns"] <= 16, "tile_columns is not in 1..16")
    constants["tile_rows"] = constants["workgroup"] * (4 if op.epilogue == "gated" else 2)
    return codebook_bytes(op.type)


def _piece_bytes(constants: Constants, rows: int) -> int:
    return int(constants["matrix_n"] * (rows * 4 + CHUNK_BYTES))


def _fit_buffers(device: DeviceFacts, constants: Constants, teams: int, reserved: int) -> int:
    require(constants["buffers"] in (1, 2), "buffers is neither 1 nor 2")
    buffer_bytes = (constants["tile_rows"] + constants["tile_columns"]) * LINE_CHUNKS * CHUNK_BYTES
    if 2 * buffer_bytes + reserved > device.shared_memory:
        constants["buffers"] = 1
    piece_rows = max(constants["matrix_m"], 16 if constants["team_rows"] % 32 else 32)
    return int(max(constants["buffers"] * buffer_bytes, teams * _piece_bytes(constants, piece_rows)) + reserved)


def _fit_coopmat1(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    subgroups = fit_subgroup_matrices(device, constants)
    # Each subgroup's sums need their own room on the way out, so very many small subgroups get a narrower tile.
    while subgroups > 1 and subgroups * _piece_bytes(constants, 32) + codebook_bytes(op.type) > device.shared_memory:
        subgroups //= 2
        constants["workgroup"] //= 2
        constants["tile_columns"] //= 2
    across, spare = divmod(subgroups, _share_rows(op, constants, "subgroup_rows", TILE_ROWS))
    require(across > 0 and not spare, "the workgroup does not divide among the tile's rows")
    # A narrow batch has no columns for so many subgroups, so more of them share the rows.
    least_rows = TILE_ROWS * (2 if op.epilogue == "gated" else 1)
    while (
        across % 2 == 0 and across * constants["matrix_n"] > op.n and constants["subgroup_rows"] % (2 * least_rows) == 0
    ):
        across, constants["subgroup_rows"] = across // 2, constants["subgroup_rows"] // 2
    constants["team_rows"] = constants["subgroup_rows"]
    _finish_tile(device, op, constants, across * constants["matrix_n"])
    return _fit_buffers(device, constants, subgroups, codebook_bytes(op.type))


def _fit_coopmat2(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    fit_workgroup_matrices(constants, constants["tile_rows"], constants["matrix_n"], constants["matrix_k"])
    require(constants["matrix_k"] <= 32, "matrix_k is past 32")
    constants["matrix_n"] = min(constants["matrix_n"], round_up(op.n, COOPMAT2_UNIT))
    constants["team_rows"] = constants["tile_rows"]
    _finish_tile(device, op, constants, constants["matrix_n"])
    return _fit_buffers(device, constants, 1, COOPMAT2_RESERVED_BYTES + codebook_bytes(op.type))


_TILE = {"workgroup": 256, "tile_rows": 128, "tile_columns": 128, "split_k": 0, "groups_per_core": 2}


def _tiled(
    family: Family, input: str, needs: tuple[str, ...], fit: Callable[[DeviceFacts, MatMul, Constants], int]
) -> Kernel:
    defaults = {**_TILE, "tile_columns": 64, "thread_rows": 4, "unrolled": 1}
    return Kernel(
        f"matmul_{family}",
        "mul_mat",
        family,
        "matmul_tiled.comp",
        (family.upper(),),
        needs,
        input,
        defaults=defaults,
        fit=fit,
    )


TILED_MATMULS = (
    Kernel(
        "matmul_direct",
        "mul_mat",
        "fp32",
        "matmul_direct.comp",
        input="f32",
        defaults={"workgroup": 16, "tile_columns": 8},
        fit=_fit_direct,
    ),
    _tiled("fp32", "f32", (), _fit_threads(64)),
    _tiled("fp16", "f16", ("fp16",), _fit_threads(68)),
    _tiled("int_dot", "q8_32", ("int_dot_supported",), _fit_int_dot),
    Kernel(
        "matmul_coopmat1",
        "mul_mat",
        "coopmat1",
        "matmul_coopmat.comp",
        needs=("fp16", "matrix_shapes"),
        input="f16",
        defaults={**_TILE, **COOPMAT1_DEFAULTS, "subgroup_rows": 64, "buffers": 2},
        fit=_fit_coopmat1,
    ),
    Kernel(
        "matmul_coopmat2",
        "mul_mat",
        "coopmat2",
        "matmul_coopmat.comp",
        defines=("WORKGROUP_SCOPE",),
        needs=("fp16", "coopmat2"),
        input="f16",
        defaults={**_TILE, "workgroup": 128, "matrix_n": 32, "matrix_k": 16, "buffers": 1},
        fit=_fit_coopmat2,
    ),
)
