"""Runs pumice and llama.cpp on one model, taking turns, so that both see the same machine."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import groupby

from pumice.bench.http_load import Endpoint, run_load
from pumice.bench.limits import Limits, fastest_rate
from pumice.bench.peer import Peer
from pumice.bench.rows import Result, Row
from pumice.bench.servers import running_server
from pumice.bench.timing import Timer, Workload
from pumice.bench.verification import MAX_DIVERGENCE, divergence_from_peer
from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint

log = logging.getLogger(__name__)


class Comparison:
    """`results` fills as the run goes on, so a run that fails or is interrupted keeps what it has measured."""

    def __init__(self, settings: EngineSettings, peer: Peer, rows: Sequence[Row], repeats: int, limits: Limits) -> None:
        self.settings, self.peer, self.rows, self.repeats, self.limits = settings, peer, rows, repeats, limits
        self.results = {result.name: result for row in rows for result in _results_of(row)}
        self.device = ""
        self.mismatched: list[Row] = []  # these are not timed

    def run(self, verify: bool) -> None:
        if self._rows("stream", "slots") or (verify and self._rows("http")):
            settings = replace(self.settings, build_ahead=False)  # each row runs before it is timed
            with closing(Timer(settings, [row.workload for row in self.rows])) as timer:
                self.device = timer.engine.info.device_name
                if verify:
                    self._verify(timer)
                self._time_engines(timer)
        if rows := self._rows("http", "launch"):
            self._compare_servers(rows)

    def _rows(self, *kinds: str) -> list[Row]:
        return [row for row in self.rows if row.kind in kinds and row not in self.mismatched]

    def _verify(self, timer: Timer) -> None:
        with running_server(self.peer.server(1, max(row.workload.length for row in self.rows))) as (server, _):
            for row in self._rows("stream", "slots", "http"):
                divergence = self.results[row.name].divergence = divergence_from_peer(timer, server, row.workload)
                if not divergence <= MAX_DIVERGENCE:
                    log.warning("%s is not timed: its output is %.3f from llama.cpp's", row.name, divergence)
                    self.mismatched.append(row)

    def _time_engines(self, timer: Timer) -> None:
        model, info = open_checkpoint(self.settings.model), timer.engine.info
        for (_, kind), group in groupby(sorted(self._rows("stream", "slots"), key=_turn), key=_turn):
            rows = list(group)
            time_peer = self.peer.time_streams if kind == "stream" else self.peer.time_slots
            peer_rates = time_peer([row.workload for row in rows], self.repeats)
            timer.warm_up(rows[0].workload)
            if not self.limits.bandwidth:
                self.limits = replace(self.limits, bandwidth=timer.engine.kernel_times()["bandwidth"])
            for row in rows:
                result = self.results[row.name]
                result.peer = peer_rates[row.workload]
                result.pumice = [timing.rate for timing in timer.repeat(row.workload, self.repeats)]
                result.fastest = fastest_rate(model, info.kv_bytes / info.pool_tokens, row.workload, self.limits)
                _log(result)

    def _compare_servers(self, rows: Sequence[Row]) -> None:
        """llama.cpp samples on the CPU or, with -bs, on the GPU. Which is faster depends on the row."""
        slots, length = max(row.workload.slots for row in rows), rows[0].workload.length
        ours, theirs = self._server(slots, length), self.peer.server(slots, length)
        if self._rows("launch"):
            for command in (theirs, ours):
                with running_server(command):
                    pass  # fills the caches
        with running_server(theirs) as peer:
            self._time_servers(rows, ours, *peer)
        # With -bs it cannot start with many slots, so that serves the most for which it can.
        for most in sorted({row.workload.slots for row in rows}, reverse=True):
            with ExitStack() as servers:
                try:
                    peer = servers.enter_context(running_server(self.peer.server(most, length, "-bs")))
                except PumiceError:
                    log.warning("llama-server does not start with -bs and %d slots; that variant is left out", most)
                    continue
                fitting = [row for row in rows if row.workload.slots <= most and (row.kind == "http" or most == slots)]
                return self._time_servers(fitting, ours, *peer)

    def _time_servers(self, rows: Sequence[Row], command: Sequence[str], peer: Endpoint, peer_launch: float) -> None:
        with running_server(command) as (pumice, pumice_launch):
            for row in rows:
                results = [self.results[result.name] for result in _results_of(row)]
                theirs = [peer_launch] if row.kind == "launch" else _load(peer, row.workload)
                ours = [pumice_launch] if row.kind == "launch" else _load(pumice, row.workload)
                for result, our_sample, their_sample in zip(results, ours, theirs, strict=True):
                    result.pumice.append(our_sample)
                    result.peer.append(their_sample)
                    _log(result)

    def _server(self, slots: int, length: int) -> list[str]:
        settings = self.settings
        flags = ["-m", settings.model, "-np", str(slots), "-c", str(2 * slots * length), "--spec-type", "none"]
        flags += ["-ctk", settings.key_type, "-ctv", settings.value_type, "-b", str(settings.batch)]
        options = [("-dev", settings.device), ("--profile", settings.profile), ("-ncmoe", settings.host_expert_layers)]
        for flag, value in [*options, *(("--rules", file) for file in settings.rule_files)]:
            flags += [flag, str(value)] if value else []
        return [sys.executable, "-m", "pumice", "serve", *flags]


def _results_of(row: Row) -> list[Result]:
    if row.kind == "http":
        return [Result(row.name), Result(f"{row.name} first token", "ms")]
    return [Result(row.name, "s" if row.kind == "launch" else "t/s")]


def _turn(row: Row) -> tuple[int, str]:
    """Rows with the same key are timed by one launch of one of llama.cpp's tools."""
    return row.workload.depth, row.kind


def _load(server: Endpoint, workload: Workload) -> list[float]:
    """Tokens per second, and the median wait for the first token."""
    run_load(server, workload.slots, workload.slots, workload.prompt, generate=16)
    result = run_load(server, workload.slots, max(workload.slots, 3), workload.prompt, workload.generate)
    return [result.tokens_per_second, result.first_token_ms["p50"]]


def _log(result: Result) -> None:
    cells = result.cells()
    log.info("%s: %s against %s %s, %s", *(cells[key] for key in ("row", "pumice", "llama.cpp", "unit", "ratio")))
