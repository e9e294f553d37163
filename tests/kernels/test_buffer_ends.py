"""A read past the end of a buffer goes unnoticed until the page after it is unmapped. Here it always is."""

import ctypes
import mmap
import subprocess
import sys

import pytest

from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch
from pumice.gpu.memory import ALIGNMENT, Arena
from pumice.kernels.formats import tile_layout
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import MatMul


def verify_between_guards():
    """On a CPU, device addresses are the host's."""
    allocate, protect = Arena.allocate, ctypes.CDLL(None).mprotect

    def guarded(self, size, place="device"):
        padded = round_up(size, ALIGNMENT)
        room = allocate(self, padded + 2 * mmap.PAGESIZE, place)
        guard = round_up(room.address + padded, mmap.PAGESIZE)
        assert protect(ctypes.c_size_t(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return room.part(guard - padded - room.address, size)

    dispatcher = Dispatcher()
    Arena.allocate, Arena.free = guarded, lambda _: None
    for op in (MatMul("f16", 64, 1, 256), MatMul("q8_0", 64, 8, 256)):
        implied = {**tile_layout(op.type, op.k), "epilogue": 0, "biased": False, "ends_norm": False}
        assert dispatcher.verify(Launch(dispatcher.planner.variant(op, **implied), (), {}), again=True) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_a_matmul_reads_nothing_past_its_buffers(kernel_device):
    if kernel_device.facts.device_type != "software":
        pytest.skip("needs device addresses that are the host's")
    run = f"import runpy; runpy.run_path({__file__!r})['verify_between_guards']()"
    assert subprocess.run([sys.executable, "-c", run]).returncode == 0
