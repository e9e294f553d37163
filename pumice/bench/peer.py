"""llama.cpp, driven through its own tools. Each call loads the model once and times many rows."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pumice.bench.http_load import Endpoint
from pumice.bench.servers import failure
from pumice.bench.timing import Timing, Workload
from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint

_CONTEXT_STEP = 256  # llama.cpp rounds each slot's share of the context to this


class Peer:
    def __init__(self, folder: Path, model: Path, flags: Sequence[str] = ()) -> None:
        """`flags` go to every tool."""
        self._folder, self._flags = folder, ["-ngl", "999", "-fa", "1", "-m", str(model), *flags]
        # With a cache for each slot, llama.cpp computes a part of latent attention on the CPU.
        latent = open_checkpoint(model).metadata["general.architecture"] == "deepseek2"
        self._slot_flags = [*self._flags, *["-kvu"] * latent]
        version = re.search(r"version: (\S+) \((\w+)\)", "\n".join(self._ask("--version")))
        build, commit = version.groups() if version else ("1", "of unknown version")
        self.version = commit if build in ("0", "1") else f"{build} ({commit})"  # a build without git history says 1
        if not any(line.startswith("Vulkan") for line in self._ask("--list-devices")):
            raise PumiceError("llama.cpp sees no Vulkan device; for a software one, set GGML_VK_VISIBLE_DEVICES=0")

    def time_streams(self, workloads: Sequence[Workload], repeats: int) -> dict[Workload, list[float]]:
        """Rates of workloads that have one slot and one depth, and either a prompt or generation.

        Prompts come first and are over before the clocks have risen, so they run twice and the later run counts.
        """
        prompts, counts = (_listed([w.prompt for w in workloads] * 2), _listed([w.generate for w in workloads]))
        sizes = ["-p", prompts, "-n", counts, "-d", str(workloads[0].depth), "-r", str(repeats)]
        records = json.loads(self._run("bench", *sizes, "-o", "json").stdout)
        return {Workload(r["n_prompt"], r["n_gen"], r["n_depth"]): r["samples_ts"] for r in records}

    def time_slots(self, workloads: Sequence[Workload], repeats: int) -> dict[Workload, list[float]]:
        """Decode rates of workloads that differ only in slots. A short first pass compiles the pipelines."""
        done = _finished(self.slots_command(workloads, [2, *[workloads[0].generate] * repeats]))
        rates: dict[Workload, list[float]] = {}
        for timing in slot_timings((done.stdout + done.stderr).splitlines()):
            rates.setdefault(timing.workload, []).append(timing.generate_rate)
        return rates

    def slots_command(self, workloads: Sequence[Workload], lengths: Sequence[int]) -> list[str]:
        """It runs the workloads, which differ only in slots, once for each length of answer."""
        first, slots = workloads[0], [workload.slots for workload in workloads]
        sizes = ["-npp", str(first.prompt), "-ntg", _listed(lengths), "-npl", _listed(slots)]
        room = _context(max(slots), first.length)
        return [self._tool("batched-bench"), *self._slot_flags, *sizes, "-c", room, "--output-format", "jsonl"]

    def server(self, slots: int, length: int, *flags: str) -> list[str]:
        """The command for a server whose slots each hold `length` tokens."""
        sizes = ["-np", str(slots), "-c", _context(slots, length)]
        return [self._tool("server"), *self._slot_flags, *sizes, "--cache-ram", "0", *flags]

    def _tool(self, name: str) -> str:
        for folder in (self._folder / "bin", self._folder):
            if path := shutil.which(f"llama-{name}", path=folder):
                return path
        raise PumiceError(f"there is no llama-{name} in {self._folder} or in its bin folder")

    def _ask(self, flag: str) -> list[str]:
        done = self._run("server", flag)
        return [line.strip() for line in (done.stdout + done.stderr).decode(errors="replace").splitlines()]

    def _run(self, name: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return _finished([self._tool(name), *self._flags, *arguments])


def _finished(command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise failure(command, done.stderr)
    return done


def slot_timings(lines: Iterable[bytes]) -> Iterator[Timing]:
    """From what llama-batched-bench prints."""
    for record in (json.loads(line) for line in lines if line.startswith(b'{"n_kv_max"')):
        yield Timing(Workload(record["pp"], record["tg"], 0, record["pl"]), record["t_pp"], record["t_tg"])


def next_token_logprobs(server: Endpoint, prompt: list[int], count: int) -> dict[int, float]:
    # The server reports nothing for a token that is half a character, so it is made to sample a letter.
    body = {"prompt": prompt, "n_predict": 1, "n_probs": count, "logit_bias": [["a", 1000]], "temperature": 0}
    likeliest = server.json("/completion", body)["completion_probabilities"][0]["top_logprobs"]
    return {entry["id"]: entry["logprob"] for entry in likeliest}


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(str(number) for number in numbers if number) or "0"


def _context(slots: int, length: int) -> str:
    return str(slots * (length // _CONTEXT_STEP + 1) * _CONTEXT_STEP)
