"""The switches that choose no kernel, by what they do to a device."""

import logging
import re
from contextlib import closing

import numpy as np
import pytest

import pumice
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.workloads import copy_launch
from pumice.kernels.copies import permuted_copy

MIB = 1 << 20


@pytest.fixture
def switch(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pumice")
    return lambda **values: [monkeypatch.setenv(f"GGML_VK_{name}", str(value)) for name, value in values.items()]


def allocations(caplog):
    return [float(size) for size in re.findall(r"Allocated (\S+) MiB", caplog.text)]


@pytest.mark.parametrize("name", ["FORCE_MAX_ALLOCATION_SIZE", "FORCE_MAX_BUFFER_SIZE"])
def test_a_matrix_past_the_limit_is_cut_and_gives_the_same_result(switch, caplog, name):
    switch(MEMORY_LOGGER=1, PREFER_HOST_MEMORY=1, ALLOW_SYSMEM_FALLBACK=1, **{name: MIB})
    weights = np.random.default_rng(0).standard_normal((3000, 256), np.float32)
    with pumice.Device() as device:
        np.testing.assert_allclose(device.matmul(weights, weights[0]), weights @ weights[0], atol=0.1)
    assert max(allocations(caplog)) <= 1 < weights.nbytes / MIB


def test_the_block_size(switch, caplog):
    switch(MEMORY_LOGGER=1, SUBALLOCATION_BLOCK_SIZE=MIB // 2)
    with closing(Dispatcher()) as dispatcher, dispatcher.gpu.arena() as arena:
        caplog.clear()
        for _ in range(5):
            arena.allocate(MIB // 8)
    assert allocations(caplog) == [0.5, 0.5]


def test_nodes_per_submit_and_pipeline_statistics(switch, caplog):
    switch(MAX_NODES_PER_SUBMIT=2, PIPELINE_STATS="plain")
    with closing(Dispatcher()) as dispatcher:
        buffers = [dispatcher.gpu.memory.allocate(2048) for _ in range(2)]
        copies = (permuted_copy("f32", (8, 8, 8, 1), order) for order in ((0, 1, 2, 3), (2, 1, 0, 3)))
        plain, tiled = (copy_launch(dispatcher.planner, copy, *buffers) for copy in copies)
        assert len(dispatcher.record([plain] * 4 + [tiled])) == 3
    assert re.search(r"copy_plain \{.*\}: \w", caplog.text) and "copy_tiled" not in caplog.text
