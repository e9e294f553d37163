"""The matmul kernels. A workgroup computes `tile_rows` by `tile_columns` results."""

from pumice.device_facts import DeviceFacts
from pumice.kernels.formats import FORMATS, STEP_COLUMNS, TILE_ROWS, codebook_bytes
from pumice.kernels.kernel import SPARE_BYTES, Constants, Kernel, ceil_div, require, round_up
from pumice.kernels.ops import ExpertMatMul, MatMul

MAX_SPLITS = 16
MAX_TILE_COLUMNS = 256
LEAST_COLUMNS = 64  # a wide matmul's tiles are narrowed to about so many
MIN_STEPS_PER_SPLIT = 4
# What a workgroup of matmul_fragments spends besides multiplying: on decoding its weights, on starting and
# stopping, and after a split on its share's way through memory and on the dispatch that adds the shares up.
DECODE_COLUMNS, START_STEPS, SHARE_STEPS, FINISH_COST = 20, 4, 10, 200
ROOMY_COLUMNS = 128  # those past so many cost half as much again, since their sums crowd out the other registers


def _whole_tiles(op: MatMul, constants: Constants, name: str) -> None:
    """A gated matmul needs each gate tile together with the up tile that follows it."""
    require(constants[name] > 0 and constants[name] % TILE_ROWS == 0, f"{name} is not a multiple of {TILE_ROWS}")
    if op.epilogue == "gated":
        constants[name] = round_up(constants[name], 2 * TILE_ROWS)


def even_columns(op: MatMul, constants: Constants, unit: int) -> None:
    """Narrows the tile so that the batch fills its last one about as well as the others."""
    require(0 < constants["tile_columns"] <= MAX_TILE_COLUMNS, f"tile_columns is not in 1..{MAX_TILE_COLUMNS}")
    tiles = ceil_div(op.n, constants["tile_columns"])
    constants["tile_columns"] = round_up(ceil_div(op.n, tiles), unit)


def choose_splits(device: DeviceFacts, op: MatMul, constants: Constants) -> None:
    """With `split_k` 0, splits K as far as keeps the workgroups within `groups_per_core` for each core."""
    require(0 <= constants["split_k"] <= MAX_SPLITS, f"split_k is not in 0..{MAX_SPLITS}")
    if constants["split_k"] == 0:
        groups = ceil_div(op.m, constants["tile_rows"]) * ceil_div(op.n, constants["tile_columns"])
        most = min(MAX_SPLITS, op.k // STEP_COLUMNS // MIN_STEPS_PER_SPLIT)
        constants["split_k"] = max(1, min(most, device.cores * constants["groups_per_core"] // groups))


def _fill_waves(running: int, op: MatMul, constants: Constants, unit: int) -> None:
    """Picks the tile width and the splits that waste least, when `running` workgroups run at a time.

    Costs are in columns times steps. The last wave takes as long as a full one, however few workgroups it has. So if
    it is less than half full, its rows become a tail, which takes tiles of half the width.
    """
    steps, widest = ceil_div(op.k, STEP_COLUMNS), constants["tile_columns"]
    row_tiles = ceil_div(op.m, constants["tile_rows"])

    def cost(row_tiles: int, columns: int, splits: int = 1) -> int:
        waves = ceil_div(row_tiles * ceil_div(op.n, columns) * splits, running)
        shares = SHARE_STEPS * columns + FINISH_COST if splits > 1 else 0
        work = columns + max(0, columns - ROOMY_COLUMNS) // 2
        return waves * ((ceil_div(steps, splits) + START_STEPS) * (work + DECODE_COLUMNS) + shares)

    choices = []
    counts = range(ceil_div(op.n, widest), ceil_div(op.n, min(widest, LEAST_COLUMNS)) + 1)
    for columns in sorted({round_up(ceil_div(op.n, count), unit) for count in counts}, reverse=True):
        across = ceil_div(op.n, columns)
        for splits in range(1, max(1, min(MAX_SPLITS, steps // MIN_STEPS_PER_SPLIT)) + 1):
            if splits == 1 or row_tiles * across * splits <= 3 * running:
                choices.append((cost(row_tiles, columns, splits), columns, splits, 0))
        whole = row_tiles * across // running * running // across  # row tiles, in full waves
        if whole and columns % (2 * unit) == 0 and not isinstance(op, ExpertMatMul):
            total = cost(whole, columns) + cost(row_tiles - whole, columns // 2)
            choices.append((total, columns, 1, op.m - whole * constants["tile_rows"]))
    _, constants["tile_columns"], constants["split_k"], tail_rows = min(choices, key=lambda choice: choice[0])
    if tail_rows > 0:
        constants["tail_rows"] = tail_rows


def _fit_teams(op: MatMul, constants: Constants, column_unit: int, parts_per_team: int) -> int:
    """What glsl/matvec.glsl asks of its constants."""
    workgroup = constants["workgroup"]
    require(workgroup > 0 and workgroup % 32 == 0, f"workgroup {workgroup} is not a multiple of 32")
    require(constants["ahead"] > 0, "ahead is not at least 1")
    _whole_tiles(op, constants, "tile_rows")
    even_columns(op, constants, column_unit)
    picks = op.merged if isinstance(op, ExpertMatMul) else 1  # each has teams of its own
    constants["workgroup"] = workgroup = round_up(workgroup, 32 * picks)
    constants["ahead"] = min(constants["ahead"], ceil_div(ceil_div(op.k, STEP_COLUMNS), workgroup // 32 // picks))
    sums = workgroup // 32 * parts_per_team * constants["tile_rows"] * constants["tile_columns"]
    sums += (picks - 1) * constants["tile_rows"]  # their biases
    return int(4 * sums + 32 * constants["tile_columns"] + 12 * workgroup + codebook_bytes(op.type))


def _fit_matvec(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    require(constants["reduction"] in ("subgroup", "shared"), "reduction is neither subgroup nor shared")
    by_subgroup = constants["reduction"] == "subgroup"
    require(not by_subgroup or device.subgroup_arithmetic, "the device lacks subgroup_arithmetic")
    return _fit_teams(op, constants, 1, 1 if by_subgroup else 4)


def _fit_int_dot_matvec(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    require(FORMATS[op.type].quantised, "integer dot products need quantised weights")
    return _fit_matvec(device, op, constants)


def _fit_fragments_matvec(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    return _fit_teams(op, constants, 1 if op.n == 1 else 8, 1)


def _fit_fragments_matmul(device: DeviceFacts, op: MatMul, constants: Constants) -> int:
    asked = constants["subgroup_rows"]
    _whole_tiles(op, constants, "subgroup_rows")
    require(asked <= 128, "subgroup_rows is past 128")
    constants["tile_rows"] = constants["tile_rows"] * constants["subgroup_rows"] // asked
    row_subgroups, spare_rows = divmod(constants["tile_rows"], constants["subgroup_rows"])
    require(row_subgroups > 0 and not spare_rows, "tile_rows is not a multiple of subgroup_rows")
    column_subgroups, spare_threads = divmod(constants["workgroup"], 32 * row_subgroups)
    require(column_subgroups > 0 and not spare_threads, "the workgroup does not divide among the tile's rows")
    require(constants["ahead"] > 0, "ahead is not at least 1")
    even_columns(op, constants, 8 * column_subgroups)
    if constants["split_k"] == 0 and device.cores * constants["groups_per_core"]:
        _fill_waves(device.cores * constants["groups_per_core"], op, constants, 8 * column_subgroups)
    choose_splits(device, op, constants)
    step_bytes, other_bytes = 2 * constants["tile_columns"] * STEP_COLUMNS * 2, codebook_bytes(op.type) + SPARE_BYTES
    steps = ceil_div(op.k, STEP_COLUMNS)
    most = min(constants["ahead"], (device.shared_memory - other_bytes) // step_bytes)
    constants["ahead"] = max(ahead for ahead in range(1, max(1, most) + 1) if steps % ahead == 0)
    return int(constants["ahead"] * step_bytes + other_bytes)


_MATVEC: Constants = {"workgroup": 128, "tile_rows": 16, "tile_columns": 8, "ahead": 2, "reduction": "subgroup"}
FRAGMENT_NEEDS = ("fp16", "matrix_shapes", "fragment_order")

MATMULS = (
    Kernel("matvec_float", "mul_mat", "fp32", "matvec.comp", input="f32", defaults=_MATVEC, fit=_fit_matvec),
    Kernel(
        "matvec_int_dot",
        "mul_mat",
        "int_dot",
        "matvec.comp",
        defines=("INT_DOT",),
        needs=("int_dot_supported",),
        input="q8",
        defaults=_MATVEC,
        fit=_fit_int_dot_matvec,
    ),
    Kernel(
        "matvec_fragments",
        "mul_mat",
        "coopmat1",
        "matvec_fragments.comp",
        needs=FRAGMENT_NEEDS,
        input="f16",
        defaults={"workgroup": 128, "subgroup_size": 32, "tile_rows": 16, "tile_columns": 32, "ahead": 2},
        fit=_fit_fragments_matvec,
    ),
    Kernel(
        "matmul_fragments",
        "mul_mat",
        "coopmat1",
        "matmul_fragments.comp",
        needs=FRAGMENT_NEEDS,
        input="f16",
        defaults={
            "workgroup": 256,
            "subgroup_size": 32,
            "tile_rows": 256,
            "tile_columns": 152,
            "subgroup_rows": 32,
            "ahead": 2,
            "split_k": 0,
            "groups_per_core": 1,
        },
        fit=_fit_fragments_matmul,
    ),
)
