"""What other drivers do, and the software one does not."""

import shutil
import struct
import subprocess
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pumice.device_facts import Heap
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.errors import OutOfDeviceMemoryError
from pumice.gpu.api import vk
from pumice.gpu.memory import MIB
from pumice.gpu.reflection import keeping_subnormals
from pumice.kernels.binaries import load_binary


@pytest.fixture
def dispatcher():
    with closing(Dispatcher()) as opened:
        yield opened


def test_a_lap_across_the_wrap_of_a_36_bit_clock_is_short(dispatcher, monkeypatch):
    dispatcher.time([[]], runs=1)

    def read_clock(device, pool, first, count, size, target, stride, flags):
        vk.ffi.memmove(target, struct.pack("<2Q", 2**36 - 400, 600), size)
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(dispatcher.gpu, "timestamp_bits", 36)
        patch.setattr(vk, "lib", SimpleNamespace(vkGetQueryPoolResults=read_clock))
        laps = dispatcher._stopwatch.laps()
    np.testing.assert_allclose(laps, [1000e-9 * dispatcher.gpu.adapter.limits.timestampPeriod])


def test_no_heap_is_asked_for_more_than_its_size(dispatcher):
    adapter = dispatcher.gpu.adapter
    small = tuple(Heap(16 * MIB, heap.device_local) for heap in adapter.facts.heaps)
    adapter.facts = replace(adapter.facts, heaps=small)
    with dispatcher.gpu.arena() as arena:
        assert arena.allocate(8 * MIB).size == 8 * MIB
        with pytest.raises(OutOfDeviceMemoryError):
            arena.allocate(17 * MIB)


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs SPIRV-Tools")
@pytest.mark.parametrize("name", ["norm", "matmul_fp16", "attention_coopmat1", "matmul_coopmat2"])
def test_a_module_that_asks_for_subnormals_is_valid(name):
    asking = keeping_subnormals(load_binary(name))
    subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "-"], input=asking, check=True)
    text = subprocess.run(["spirv-dis", "-"], input=asking, check=True, capture_output=True).stdout
    assert b"%main DenormPreserve 16" in text


@pytest.mark.parametrize(
    ("offered", "fragments", "asks"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_subnormals_are_asked_for_where_offered_and_needed(dispatcher, monkeypatch, offered, fragments, asks):
    dispatcher.gpu.adapter.can_keep_subnormals, built = offered, []
    dispatcher.facts = replace(dispatcher.facts, fragment_order=fragments)
    monkeypatch.setattr(dispatcher.gpu.pipelines, "build", lambda spirv, *_: built.append(spirv))
    dispatcher.build([dispatcher.planner.row_variant("norm", 1, 64, width=64)])
    assert built == [keeping_subnormals(load_binary("norm")) if asks else load_binary("norm")]
