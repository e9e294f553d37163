"""The suite is only as good as what it runs on."""

import os
import subprocess
import sys

import pytest

from pumice.gpu.adapters import list_adapters

MISUSE = """
from pumice.gpu.adapters import list_adapters
from pumice.gpu.api import vk
queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=0, pQueuePriorities=[2.0])  # a priority is at most 1
vk.vkCreateDevice(list_adapters()[0].handle, vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue]), None)
"""


def test_there_is_a_usable_vulkan_device():
    assert any(not adapter.obstacle for adapter in list_adapters())


@pytest.mark.skipif(not os.environ.get("VK_INSTANCE_LAYERS"), reason="`make test` turns validation on")
def test_the_validation_layer_is_loaded_and_prints_what_conftest_looks_for():
    assert "Validation Error" in subprocess.run([sys.executable, "-c", MISUSE], capture_output=True, text=True).stdout
