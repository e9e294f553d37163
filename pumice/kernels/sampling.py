"""The kernels that turn logits into tokens."""

import struct

import numpy as np

from pumice.device_facts import DeviceFacts
from pumice.kernels.kernel import Constants, Kernel, require
from pumice.kernels.ops import RowOp

CHUNKS = 4096  # that the scan cuts a row into
NOT_FINITE, ALL_BANNED = -1, -2  # in place of a sampled token
LISTED_BYTES = 4 * (4 * 1024 + 256) + 128
MAX_TOP = 20

# The records of glsl/sample.glsl. A Row is its settings, which last for a request, and then its place.
SETTINGS = struct.Struct("<fIffQfffi")
PLACE = struct.Struct("<IiiI4I")
EDIT = np.dtype([("token", "<i4"), ("value", "<f4")])
REPORT = np.dtype([("log_sum", "<f4"), ("logit", "<f4"), ("tokens", "<i4", MAX_TOP), ("logits", "<f4", MAX_TOP)])


def _fit_scan(device: DeviceFacts, op: RowOp, constants: Constants) -> int:
    require(constants["workgroup"].bit_count() == 1, "the workgroup must be a power of two")
    return 0


def _fit_pick(device: DeviceFacts, op: RowOp, constants: Constants) -> int:
    _fit_scan(device, op, constants)
    constants["workgroup"] = min(constants["workgroup"], device.max_workgroup)
    require(constants["workgroup"] >= CHUNKS // 32, "a thread can own at most 32 chunks")
    return LISTED_BYTES + 4 * int(constants["workgroup"])


KERNELS = (
    Kernel("sample_scan", "sample_scan", "fp32", "sample_scan.comp", fit=_fit_scan),
    Kernel("sample_edit", "sample_edit", "fp32", "sample_edit.comp"),
    Kernel("sample_pick", "sample_pick", "fp32", "sample_pick.comp", defaults={"workgroup": 256}, fit=_fit_pick),
)
