"""An open device with its rules: builds, verifies, records, runs and times launches."""

import logging
import os
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.device_facts import DeviceFacts
from pumice.dispatcher.checks import CHECKS, fragment_order_holds
from pumice.dispatcher.launch import Launch, Planner, Variant
from pumice.dispatcher.verdicts import DeviceRecord
from pumice.errors import DeviceLostError, OutOfDeviceMemoryError, PumiceError
from pumice.gpu.adapters import choose_adapter, list_adapters
from pumice.gpu.commands import Commands, Stopwatch
from pumice.gpu.device import Gpu
from pumice.gpu.memory import LARGEST_BUFFER, MIB, Buffer, MemoryPolicy
from pumice.gpu.pipelines import Pipeline
from pumice.gpu.reflection import keeping_subnormals
from pumice.gpu.transfer import Transfer
from pumice.heuristics import Overrides, SwitchSettings, load_overrides, switch_settings, switch_warnings
from pumice.heuristics.report import substitutions
from pumice.kernels.binaries import load_binary
from pumice.kernels.codebooks import codebook
from pumice.kernels.formats import codebook_bytes
from pumice.kernels.ops import Op

log = logging.getLogger(__name__)

LAUNCHES_PER_RECORDING = 100
BYTES_PER_RECORDING = 4 << 30  # of weights: a slow bus reads them well inside a driver's watchdog
Progress = Callable[[float], None]


def _memory_policy(switches: SwitchSettings) -> MemoryPolicy:
    limits = (switches.force_max_allocation_size, switches.force_max_buffer_size, LARGEST_BUFFER)
    return MemoryPolicy(
        max_allocation=min(limit for limit in limits if limit),
        block_size=switches.suballocation_block_size or MemoryPolicy.block_size,
        prefer_host=switches.prefer_host_memory,
        host_fallback=switches.allow_sysmem_fallback,
        log_allocations=switches.memory_logger,
    )


def _pieces(launches: Sequence[Launch], most: int) -> Iterator[Sequence[Launch]]:
    start = read = 0
    for end, launch in enumerate(launches, 1):
        read += launch.bytes
        if end - start == most or read >= BYTES_PER_RECORDING or end == len(launches):
            yield launches[start:end]
            start, read = end, 0


class Dispatcher:
    """`rule_options` are those of `heuristics.load_overrides`: rule files, profile, deterministic."""

    def __init__(self, device: str | None = None, **rule_options: Any) -> None:
        self.switches = switch_settings()
        for warning in switch_warnings():
            log.warning("%s", warning)
        adapter = choose_adapter(list_adapters(self.switches.visible_devices), device)
        self.history = DeviceRecord(adapter.facts)
        self.gpu = Gpu(adapter, _memory_policy(self.switches), self.history.pipeline_cache())
        self.transfer = Transfer(self.gpu, 8 * MIB)
        self._commands = Commands(self.gpu)
        self._pipelines: dict[Any, Pipeline | PumiceError] = {}
        self._codebooks: dict[str, Buffer] = {}
        self._learnt = False
        self._substitutions: set[str] = set()
        self.facts: DeviceFacts = replace(adapter.facts, fragment_order=fragment_order_holds(self.gpu, self.transfer))
        self.overrides = load_overrides(self.facts, **rule_options)

    @property
    def overrides(self) -> Overrides:
        return self.planner.overrides

    @overrides.setter
    def overrides(self, overrides: Overrides) -> None:
        self.planner = Planner(self.facts, overrides)

    @property
    def ops(self) -> list[Op]:
        """Those that have been planned under the present rules."""
        return list(self.planner.plans)

    def close(self) -> None:
        self.gpu.close()

    def codebook(self, type: str) -> Buffer | None:
        """The table that tiles of this type point to, if it has one."""
        if codebook_bytes(type) and type not in self._codebooks:
            self._codebooks[type] = self.gpu.memory.allocate(codebook_bytes(type))
            self.transfer.write(self._codebooks[type], codebook(type))
        return self._codebooks.get(type)

    def build(self, variants: Iterable[Variant], progress: Progress = lambda _: None) -> None:
        """Compiles the pipelines that are still missing, in threads."""
        unique = {variant.key: variant for variant in variants}
        for done, _ in enumerate(self._building(unique.values())):
            progress((done + 1) / len(unique))

    def _building(self, variants: Collection[Variant]) -> Generator[Variant, None, None]:
        """Gives each variant once its pipeline is there, while threads go on with the others."""
        missing = [variant for variant in variants if variant.key not in self._pipelines]
        yield from [variant for variant in variants if variant.key in self._pipelines]
        # A crash marks all that were being built or run. Alone, only the guilty one is marked again.
        suspects = [variant for variant in missing if self.history.was_interrupted(variant)]
        for variant in suspects:
            self._pipelines[variant.key] = self._compile(variant)
            yield variant
        threads = ThreadPoolExecutor(os.cpu_count())
        try:
            jobs = {threads.submit(self._compile, variant): variant for variant in missing if variant not in suspects}
            for job in as_completed(jobs):
                self._pipelines[jobs[job].key] = job.result()
                yield jobs[job]
        finally:
            threads.shutdown(cancel_futures=True)

    def pipeline(self, variant: Variant) -> Pipeline:
        if variant.key not in self._pipelines:
            self.build([variant])
        built = self._pipelines[variant.key]
        if isinstance(built, PumiceError):
            raise built
        return built

    def verify(self, launch: Launch, again: bool = False) -> str:
        """What is wrong with the launch's pipeline, or nothing. The verdict is saved, and reused unless `again`."""
        variant = launch.variant
        verdict = None if again else self.history.verdict(variant)
        if verdict is not None:
            return verdict
        try:
            with self.history.checking(variant):
                error = (launch.check or CHECKS[variant.op.name])(self, launch)
            verdict = "" if error <= 1 else f"is off by {error:.3g} times what is allowed"
        except DeviceLostError:
            self.history.save_verdict(variant, "lost the device")
            raise
        except OutOfDeviceMemoryError:
            raise
        except PumiceError as failure:
            verdict = f"could not be built: {failure}"
        self.history.save_verdict(variant, verdict)
        self._learnt = True
        return verdict

    def prepare(self, trace: Callable[[], Iterable[Launch]], progress: Progress = lambda _: None) -> None:
        """Calls `trace` until all its launches have verified pipelines. Those that fail are rejected in between."""
        while True:
            by_variant = {launch.variant: launch for launch in trace()}
            unique = {variant.key: launch for variant, launch in by_variant.items()}
            faults = {key: verdict for key, each in unique.items() if (verdict := self.history.verdict(each.variant))}
            hopeful = [launch.variant for key, launch in unique.items() if key not in faults]
            with closing(self._building(hopeful)) as built:
                for done, variant in enumerate(built):
                    if verdict := self.verify(unique[variant.key]):
                        faults[variant.key] = verdict
                    progress((done + 1) / len(hopeful))
            if not faults:
                break
            for key, verdict in faults.items():
                variant = unique[key].variant
                log.warning("%s %s for %s; falling to the next rule", variant.kernel.name, verdict, variant.op)
            overrides = self.overrides
            for variant in by_variant:
                if variant.key in faults:
                    overrides = overrides.rejecting(variant.kernel, variant.chosen)
            self.overrides = overrides
        for line in substitutions(self.facts, self.overrides, self.ops):
            if line not in self._substitutions:
                self._substitutions.add(line)
                log.info("Substituted for the profile: %s", line)
        if self._learnt:
            self.save_pipelines()

    def save_pipelines(self) -> None:
        self.history.save_pipeline_cache(self.gpu.pipelines.cache_data())
        self._learnt = False

    def encode(self, commands: Commands, launches: Iterable[Launch]) -> None:
        for launch in launches:
            commands.dispatch(self.pipeline(launch.variant), launch.groups, launch.arguments)
            if not launch.overlaps:
                commands.barrier()

    def record(self, launches: Sequence[Launch]) -> list[Commands]:
        """Recordings to replay in order. There are several so that each can be a short submission of its own."""
        recordings = []
        for piece in _pieces(launches, self.switches.max_nodes_per_submit or LAUNCHES_PER_RECORDING):
            with Commands(self.gpu) as commands:
                self.encode(commands, piece)
            recordings.append(commands)
        return recordings

    def run(self, launches: Iterable[Launch]) -> None:
        with self._commands as commands:
            self.encode(commands, launches)
        self.transfer.run([commands])

    def time(self, groups: Sequence[Sequence[Launch]], runs: int = 5, warm_up: float = 0.0) -> NDArray[np.float64]:
        """The median device seconds of each group of launches, when run one after another."""
        with self._commands as commands:
            self._stopwatch.start(commands)
            for group in groups:
                self.encode(commands, group)
                self._stopwatch.lap(commands)
        warm_until = time.perf_counter() + warm_up
        while time.perf_counter() < warm_until:
            self.transfer.run([commands])
        laps = []
        for _ in range(runs):
            self.transfer.run([commands])
            laps.append(self._stopwatch.laps())
        return np.asarray(np.median(laps, axis=0))

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.gpu)

    def _compile(self, variant: Variant) -> Pipeline | PumiceError:
        wanted = self.switches.pipeline_stats
        stats = bool(wanted) and wanted in variant.kernel.name
        try:
            subgroup_size = variant.constants["subgroup_size"]
            unproven = self.history.verdict(variant) is None
            with self.history.checking(variant, "building") if unproven else nullcontext():
                spirv = load_binary(variant.key[0])
                # Weights are decoded as subnormals, which some drivers flush unless asked. Those with fragments do not.
                if self.gpu.adapter.can_keep_subnormals and not self.facts.fragment_order:
                    spirv = keeping_subnormals(spirv)
                pipeline = self.gpu.pipelines.build(spirv, variant.constants, subgroup_size, stats)
        except PumiceError as error:
            return error
        if stats:
            figures = ", ".join(f"{name}: {value}" for name, value in self.gpu.pipelines.statistics(pipeline).items())
            log.info(
                "%s %s: %s", variant.kernel.name, dict(variant.chosen), figures or "the driver gives no statistics"
            )
        return pipeline
