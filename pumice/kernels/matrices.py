"""What glsl/matrices.glsl asks of its constants."""

from pumice.device_facts import DeviceFacts
from pumice.kernels.kernel import Constants, require

CHUNK_BYTES = 16
SHAPE_CONSTANTS = ("matrix_m", "matrix_n", "matrix_k")
COOPMAT1_DEFAULTS = dict.fromkeys(SHAPE_CONSTANTS, 0)  # 0: the largest that the device lists

# Drivers report these, and all that offer workgroup scope so far agree.
COOPMAT2_UNIT = 32
COOPMAT2_WORKGROUPS = (128, 256)
COOPMAT2_RESERVED_BYTES = 8192


def fit_subgroup_matrices(device: DeviceFacts, constants: Constants) -> int:
    """Settles the matrix shape and the subgroup size. Returns the number of subgroups."""
    asked = [constants[name] for name in SHAPE_CONSTANTS]
    usable = [
        shape
        for shape in device.matrix_shapes
        if all(size in (8, 16) and wanted in (0, size) for size, wanted in zip(shape, asked, strict=True))
    ]
    require(usable, "the device lists no such matrix shape")
    constants.update(zip(SHAPE_CONSTANTS, max(usable), strict=True))
    size = constants["subgroup_size"] or max(device.min_subgroup_size, min(32, device.max_subgroup_size))
    constants["subgroup_size"], constants["on_cpu"] = size, int(device.device_type == "software")
    require(0 < size <= constants["workgroup"], "the workgroup is smaller than a subgroup")
    return int(constants["workgroup"] // size)


def fit_workgroup_matrices(constants: Constants, m: int, n: int, k: int) -> None:
    require(constants["workgroup"] in COOPMAT2_WORKGROUPS, "the workgroup is neither 128 nor 256")
    whole = min(m, n, k) > 0 and m % COOPMAT2_UNIT == n % COOPMAT2_UNIT == k % 16 == 0
    require(whole, f"{m}x{n}x{k} is not a multiple of {COOPMAT2_UNIT}x{COOPMAT2_UNIT}x16")
    constants.update(zip(SHAPE_CONSTANTS, (m, n, k), strict=True))
