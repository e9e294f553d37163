"""What all tests share: a private cache, fatal validation errors, and model files that are made once per run."""

import os
import shutil
import tempfile
from dataclasses import replace
from functools import cache

import pytest

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.models.gguf_writer import write_gguf
from pumice.models.hub import download
from pumice.models.sources import open_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    """Keeps the tests away from the user's caches. Workers and child processes inherit the folder."""
    if "PUMICE_CACHE_DIR" not in os.environ:
        folder = os.environ["PUMICE_CACHE_DIR"] = tempfile.mkdtemp(prefix="pumice-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    for item in items:
        if "smol_folder" in item.fixturenames:
            item.add_marker(pytest.mark.hub)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Vulkan's validation layer only prints, from this process or a child. Its errors fail the test."""
    report = yield
    if report.passed and any("Validation Error" in text for name, text in report.sections if report.when in name):
        report.outcome, report.longrepr = "failed", "Vulkan's validation layer reported an error"
    return report


@pytest.fixture(scope="session")
def repeat_device():
    """repeat_device(monkeypatch, 2) lists the best device as both Vulkan0 and Vulkan1."""

    def repeat(patch, times):
        from pumice.gpu.adapters import choose_adapter, list_adapters

        positions = [choose_adapter(list_adapters()).index] * times
        for module in ("pumice.dispatcher.dispatcher", "pumice.engine.devices"):
            patch.setattr(f"{module}.list_adapters", lambda _: list_adapters(positions))

    return repeat


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """make_model("tiny-qwen3", "Q4_K_M", layers=1) is the path of a GGUF file with random weights."""

    @cache
    def make(shape="tiny", mix="F16", seed=0, **changes):
        path = tmp_path_factory.mktemp("model") / f"{shape}.gguf"
        write_gguf(synthetic_checkpoint(replace(SHAPES[shape], **changes), mix, shape, seed), path)
        return path

    return make


@pytest.fixture(scope="session")
def tiny_model(make_model):
    """A two-layer llama with a ChatML template. Its 512 tokens are the bytes, two-letter words and three controls."""
    return make_model()


@pytest.fixture(scope="session")
def smol_folder():
    return download(SMOL).path


@pytest.fixture(scope="session")
def smol_gguf(smol_folder, tmp_path_factory):
    """smol_gguf("Q8_0") is the path of SmolLM2 as a GGUF file."""

    @cache
    def make(quantise="F16"):
        path = tmp_path_factory.mktemp("smol") / f"smol-{quantise}.gguf"
        write_gguf(open_checkpoint(smol_folder, quantise), path)
        return path

    return make
