"""The attention kernels. A workgroup takes `block_rows` query rows through the keys, `block_keys` at a time.

Contexts longer than `split_keys` are cut into splits of at least a quarter of that, until there are
`groups_per_core` workgroups for each core; 0 never splits. If cores are still idle, a kernel that has `least_rows`
may give each workgroup as few of a lone token's rows as that.
"""

from pumice.device_facts import DeviceFacts
from pumice.kernels.kernel import Constants, Kernel, ceil_div, require, round_up
from pumice.kernels.matmuls import FRAGMENT_NEEDS
from pumice.kernels.ops import PAGE_TOKENS, Attention

CACHE_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
SPLITTING = {"split_keys": 256, "groups_per_core": 2}


def cache_bytes(values: int, bits: int) -> int:
    """Quantised values also have an fp16 scale for every 32."""
    return values * (2 * bits + (bits < 16)) // 16


def _fit_rows(op: Attention, constants: Constants, unit: int) -> None:
    """A lone token needs no more rows than its group has heads."""
    require(
        constants["block_rows"] > 0 and constants["block_rows"] % unit == 0, f"block_rows is not a multiple of {unit}"
    )
    if op.n == 1:
        constants["block_rows"] = min(constants["block_rows"], round_up(op.group, unit))


def _parts_bytes(op: Attention, constants: Constants, parts: int) -> int:
    row_floats = round_up(op.head_size, 64) + 10
    return int(parts * constants["block_rows"] * row_floats * 4 + 8 * constants["workgroup"] + 32)


def _fit_scalar(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    require(op.head_size % 32 == 0, "the head size is not a multiple of 32")
    require(constants["workgroup"] % 8 == 0, "the workgroup is not a multiple of 8")
    require(constants["ahead"] in (1, 2, 4, 8), "ahead is not 1, 2, 4 or 8")
    require(constants["block_keys"] > 0 and constants["block_keys"] % 8 == 0, "block_keys is not a multiple of 8")
    _fit_rows(op, constants, 4)
    threads_per_quad = op.head_size // 8
    require(constants["workgroup"] >= threads_per_quad, "the workgroup is too small for this head size")
    # Wide heads leave threads and shared memory for fewer rows.
    rows = constants["block_rows"] = min(constants["block_rows"], constants["workgroup"] // threads_per_quad * 4)
    parts = constants["workgroup"] // (threads_per_quad * rows // 4)
    needed = _parts_bytes(op, constants, parts) + int(rows * (op.head_size + constants["block_keys"]) * 4)
    if needed > device.shared_memory and constants["workgroup"] >= max(2 * threads_per_quad, 64):
        constants["workgroup"] //= 2
        return _fit_scalar(device, op, constants)
    return needed


def _subgroups(op: Attention, constants: Constants) -> int:
    require(op.head_size % 32 == 0 and op.head_size <= 256, "the head size is not a multiple of 32 up to 256")
    require(constants["workgroup"] >= 32, "the workgroup is smaller than a subgroup")
    return int(constants["workgroup"] // 32)


def _fit_fragments(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    subgroups = _subgroups(op, constants)
    require(constants["block_keys"] / subgroups in (16, 32, 64), "block_keys is not 16, 32 or 64 for each subgroup")
    require(constants["block_rows"] <= 16, "block_rows is past 16")
    _fit_rows(op, constants, 1)
    return _parts_bytes(op, constants, subgroups)


def _fit_fragments_tiled(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    require(
        constants["block_rows"] / _subgroups(op, constants) in (16, 32), "block_rows is not 16 or 32 for each subgroup"
    )
    require(constants["block_keys"] in (16, 32, PAGE_TOKENS), "block_keys is not 16, 32 or 64")
    constants["block_keys"] = min(constants["block_keys"], 32 if op.head_size > 128 else PAGE_TOKENS)
    return int(constants["block_keys"] * round_up(op.head_size, 64) * 4 + 32)


def _fit_fragments_wide(device: DeviceFacts, op: Attention, constants: Constants) -> int:
    require(op.head_size % 64 == 0 and op.head_size >= 256, "the head size is not a multiple of 64 from 256 on")
    require(constants["block_rows"] <= 32, "block_rows is past 32")
    _fit_rows(op, constants, 1)
    products = ceil_div(constants["block_rows"], 16) * constants["block_keys"] // 8
    require(constants["block_keys"] in (16, 32) and products <= 4, "block_keys is not 16, or 32 with up to 16 rows")
    constants["workgroup"] = op.head_size // 2
    return int(16 * products * (constants["workgroup"] + 32) + 32)


ATTENTIONS = (
    Kernel(
        "attention_scalar",
        "flash_attn",
        "fp32",
        "attention_scalar.comp",
        defaults={"workgroup": 128, "block_rows": 16, "block_keys": 64, "ahead": 8, **SPLITTING},
        quantises_output=True,
        fit=_fit_scalar,
    ),
    Kernel(
        "attention_fragments",
        "flash_attn",
        "coopmat1",
        "attention_fragments.comp",
        needs=FRAGMENT_NEEDS,
        defaults={
            "workgroup": 256,
            "subgroup_size": 32,
            "block_rows": 8,
            "least_rows": 1,
            "block_keys": 128,
            "split_keys": 512,
            "groups_per_core": 1,
        },
        quantises_output=True,
        fit=_fit_fragments,
    ),
    Kernel(
        "attention_fragments_tiled",
        "flash_attn",
        "coopmat1",
        "attention_fragments_tiled.comp",
        needs=FRAGMENT_NEEDS,
        defaults={
            "workgroup": 256,
            "subgroup_size": 32,
            "block_rows": 128,
            "block_keys": 64,
            "split_keys": 1024,
            "groups_per_core": 1,
        },
        fit=_fit_fragments_tiled,
    ),
    Kernel(
        "attention_fragments_wide",
        "flash_attn",
        "coopmat1",
        "attention_fragments_wide.comp",
        needs=FRAGMENT_NEEDS,
        defaults={
            "subgroup_size": 32,
            "block_rows": 32,
            "least_rows": 1,
            "block_keys": 16,
            "split_keys": 256,
            "groups_per_core": 1,
        },
        fit=_fit_fragments_wide,
    ),
)
