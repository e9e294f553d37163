"""A device on which a test chooses the kernels."""

from dataclasses import replace

import pytest
import yaml

from pumice.dispatcher import dispatcher as dispatcher_module
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.heuristics import load_overrides
from pumice.kernels.binaries import load_binary
from pumice.kernels.catalogue import KERNELS


@pytest.fixture(scope="session")
def kernel_device():
    dispatcher = Dispatcher()
    yield dispatcher
    dispatcher.close()


@pytest.fixture
def using(kernel_device, tmp_path, monkeypatch):
    """using("matvec_float", workgroup=64) is the dispatcher, with that kernel ahead of all others for its op.

    Where the device has no fragments in the order that a kernel assumes, its emulated build stands in.
    """

    def use(kernel, **constants):
        facts = kernel_device.facts
        if "fragment_order" in KERNELS[kernel].needs and not facts.fragment_order:
            lanes = {"min_subgroup_size": 32, "max_subgroup_size": 32, "subgroup_size_control": False}
            facts = replace(facts, fragment_order=True, **lanes)
            monkeypatch.setattr(kernel_device, "facts", facts)
            monkeypatch.setattr(kernel_device.gpu.adapter, "facts", facts)
            emulated = {kernel: f"{kernel}.emulated"}
            monkeypatch.setattr(dispatcher_module, "load_binary", lambda name: load_binary(emulated.get(name, name)))
        rule = {"id": "test", "use": kernel, "evidence": {"reasoned": "under test"}}
        path = tmp_path / "rules.yaml"
        path.write_text(yaml.safe_dump({"version": 1, "rules": [rule | ({"set": constants} if constants else {})]}))
        kernel_device.overrides = load_overrides(facts, rule_files=[path])
        return kernel_device

    return use
