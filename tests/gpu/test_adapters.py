"""Which device is used, and what the log says about it."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from pumice.errors import PumiceError
from pumice.gpu.adapters import choose_adapter, list_adapters


def adapters(*types, obstacle=None):
    return [
        SimpleNamespace(
            index=index,
            facts=SimpleNamespace(name=f"{type} card", device_type=type),
            obstacle="it lacks 16-bit storage" if type == obstacle else "",
        )
        for index, type in enumerate(types)
    ]


@pytest.mark.parametrize("order", list(permutations(["discrete", "integrated", "software"])))
def test_discrete_beats_integrated_beats_software_in_any_order(order):
    assert choose_adapter(adapters(*order)).facts.device_type == "discrete"
    assert choose_adapter(adapters(*order, obstacle="discrete")).facts.device_type == "integrated"


def test_the_log_says_that_it_is_a_cpu_and_why_the_gpu_was_passed_over(caplog):
    assert choose_adapter(adapters("discrete", "software", obstacle="discrete")).index == 1
    assert "discrete card cannot be used: it lacks 16-bit storage" in caplog.text
    assert "Running on the CPU" in caplog.text


@pytest.mark.parametrize("name", ["Vulkan1", "vulkan1", "1"])
def test_a_named_device_is_used_even_if_it_is_the_worst(name):
    assert choose_adapter(adapters("discrete", "software"), name).index == 1


def test_an_unknown_or_unusable_device_is_an_error():
    with pytest.raises(PumiceError, match=r"unknown device 'CUDA0'; the devices are Vulkan0 \(discrete card\)"):
        choose_adapter(adapters("discrete"), "CUDA0")
    with pytest.raises(PumiceError, match="lacks 16-bit storage"):
        choose_adapter(adapters("discrete", "software", obstacle="discrete"), "Vulkan0")
    with pytest.raises(PumiceError, match="GGML_VK_VISIBLE_DEVICES names device 99"):
        list_adapters([99])
