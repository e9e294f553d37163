"""No pipeline serves until it has passed, and what was learnt about it outlasts the process."""

import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pumice.dispatcher.checks import CHECKS
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.verdicts import CRASHED, DeviceRecord
from pumice.gpu.api import vk
from pumice.gpu.pipelines import Pipelines
from pumice.kernels.formats import tile_layout
from pumice.kernels.ops import MatMul

OP = MatMul("q8_0", 64, 1, 64)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))


def launch_on(dispatcher):
    variant = dispatcher.planner.variant(OP, **tile_layout(OP.type, OP.k), epilogue=0, biased=False, ends_norm=False)
    return Launch(variant, (), {})


def served():
    with closing(Dispatcher()) as dispatcher:
        dispatcher.prepare(lambda: [launch_on(dispatcher)])
        return launch_on(dispatcher).variant, dispatcher.facts


def test_a_kernel_that_gives_wrong_answers_is_replaced_and_stays_so(own_cache, monkeypatch, caplog):
    with closing(Dispatcher()) as dispatcher:
        first_choice = launch_on(dispatcher).variant
    real_run = Dispatcher.run

    def faulty_run(self, launches):
        """Like a driver that drops this kernel's last workgroup."""
        (launch,) = launches
        short = (launch.groups[0] - (launch.variant.kernel is first_choice.kernel), *launch.groups[1:])
        real_run(self, [replace(launch, groups=short)])

    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "run", faulty_run)
        replacement, _ = served()
    assert replacement.key[0] != first_choice.key[0]
    assert f"{first_choice.kernel.name} is off by" in caplog.text

    monkeypatch.setitem(CHECKS, "mul_mat", lambda *_: pytest.fail("the verdicts were saved"))
    assert served()[0].key == replacement.key


def test_a_damaged_cache_is_rebuilt(own_cache, tmp_path):
    variant, facts = served()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name for path in files} >= {"verdicts.json", "pipelines.bin"}
    for path in files:
        path.write_bytes(np.random.default_rng(0).bytes(999))
    assert DeviceRecord(facts).verdict(variant) is None
    assert served()[0].key == variant.key
    assert DeviceRecord(facts).verdict(variant) == ""


def test_a_cache_that_cannot_be_written_does_not_stop_the_checks(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    variant, facts = served()
    assert DeviceRecord(facts).verdict(variant) is None


def test_dying_twice_during_a_check_counts_as_failing_it(own_cache):
    with closing(Dispatcher()) as dispatcher:
        variant, facts = launch_on(dispatcher).variant, dispatcher.facts
    dying = (
        f"import os, runpy; test = runpy.run_path({__file__!r});"
        "test['CHECKS']['mul_mat'] = lambda *_: os._exit(9); test['served']()"
    )
    for verdict in (None, CRASHED):
        assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
        assert DeviceRecord(facts).verdict(variant) == verdict


def test_bystanders_of_a_compilers_crash_are_not_blamed_for_the_next(own_cache):
    dying = f"import runpy; runpy.run_path({__file__!r})['build_with_a_crashing_compiler']()"
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
    with closing(Dispatcher()) as dispatcher:
        assert [DeviceRecord(dispatcher.facts).verdict(each) for each in two_norms(dispatcher)] == [None, CRASHED]


def test_a_suspect_is_checked_before_any_other_compile_starts(own_cache, monkeypatch):
    """A crash of that compile would otherwise be the suspect's second, and condemn it."""
    events = []
    with closing(Dispatcher()) as dispatcher:
        other, suspect = two_norms(dispatcher)
        monkeypatch.setattr(DeviceRecord, "was_interrupted", lambda _, variant: variant is suspect)
        monkeypatch.setattr(dispatcher, "_compile", lambda variant: events.append(("build", variant)))
        monkeypatch.setattr(dispatcher, "verify", lambda launch: events.append(("check", launch.variant)))
        dispatcher.prepare(lambda: [Launch(variant, (), {}) for variant in (other, suspect)])
    assert events == [("build", suspect), ("check", suspect), ("build", other), ("check", other)]


def two_norms(dispatcher):
    return [dispatcher.planner.row_variant("norm", 1, width, width=width) for width in (64, 128)]


def build_with_a_crashing_compiler():
    both = threading.Barrier(2)

    def build(self, spirv, constants, *_):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
            os._exit(9)
        if constants["width"] == 128:
            os._exit(9)

    dispatcher = Dispatcher()
    Pipelines.build, os.cpu_count = build, lambda: 2
    dispatcher.build(two_norms(dispatcher))


def test_a_failure_to_compile_that_is_reported_as_no_memory_falls_to_the_next_rule(own_cache, monkeypatch):
    real, failures = vk.lib, [vk.VK_ERROR_OUT_OF_HOST_MEMORY]

    class Failing:
        def __getattr__(self, name):
            fails = name == "vkCreateComputePipelines" and failures
            return (lambda *_: failures.pop()) if fails else getattr(real, name)

    with closing(Dispatcher()) as dispatcher:
        first_choice = launch_on(dispatcher).variant
        monkeypatch.setattr(vk, "lib", Failing())
        dispatcher.prepare(lambda: [launch_on(dispatcher)])
        assert launch_on(dispatcher).variant.key != first_choice.key


def test_a_driver_that_lies_about_its_subgroups_gives_right_answers_or_a_refusal(tiny_model):
    ask = (
        "import pumice, sys; llm = pumice.LLM(sys.argv[1], context=256, slots=1, batch=8);"
        "print(llm.generate('abc', temperature=0, max_tokens=8).text.encode())"
    )
    honest, lying = (
        subprocess.run([sys.executable, "-c", ask, tiny_model], env=os.environ | width, capture_output=True, text=True)
        for width in ({}, {"LP_NATIVE_VECTOR_WIDTH": "1024"})
    )
    assert honest.returncode == 0, honest.stderr
    assert lying.stdout == honest.stdout or (not lying.stdout and "PumiceError" in lying.stderr)


def test_a_step_that_reads_many_weights_is_recorded_in_more_pieces():
    with closing(Dispatcher()) as dispatcher:
        light = replace(launch_on(dispatcher), groups=(1,))
        heavy = replace(light, bytes=1 << 30)
        assert [len(dispatcher.record([each] * 10)) for each in (light, heavy)] == [1, 3]
