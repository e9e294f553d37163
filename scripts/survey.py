"""Times many synthetic models beside llama.cpp: a prompt of 512 tokens, then 64 more in one stream and in eight.

    python scripts/survey.py --peer LLAMA_CPP_FOLDER --gigabytes 72 qwen3moe-30b:Q4_K_M llama-3b:IQ2_XS ...

Most of a comparison is loading and compiling. So as many models as the GPU holds get ready at once, in both engines,
and are then timed one at a time while the others stand still. Each one's output is first checked against llama.cpp's.
"""

import argparse
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from pumice.bench.peer import Peer, slot_timings
from pumice.bench.servers import running_server
from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.bench.timing import Timer, Timing, Workload
from pumice.bench.verification import MAX_DIVERGENCE, divergence_from_peer
from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError
from pumice.models.checkpoint import Checkpoint
from pumice.models.gguf_writer import write_gguf

ONE, EIGHT = Workload(512, 64), Workload(512, 64, slots=8)
PEER_ROUNDS = [ONE, EIGHT] * 3 + [ONE]  # the first two compile, and the third is the one that stands still
GIGABYTES_BESIDE_WEIGHTS = 3.5  # of both engines together
COLUMNS = ("Model", "Mix", "1 slot", "8 slots", "pp512", "KL", "Size on the device")


def checkpoint(model: str) -> Checkpoint:
    shape, _, mix = model.partition(":")
    return synthetic_checkpoint(SHAPES[shape], mix, f"synthetic {shape}")


def waves(models: list[str], gigabytes: float) -> list[list[str]]:
    sizes = {model: 2e-9 * sum(each.size for each in checkpoint(model).tensors.values()) for model in models}
    found: list[list[str]] = []
    for model in sorted(models, key=lambda model: -sizes[model]):
        fitting = (w for w in found if sum(sizes[each] + GIGABYTES_BESIDE_WEIGHTS for each in (*w, model)) <= gigabytes)
        if (wave := next(fitting, None)) is None:
            found.append(wave := [])
        wave.append(model)
    return found


def best_rates(timings: list[Timing]) -> list[float]:
    """Prompts count whether one is read or eight: both engines take 512 tokens a step."""
    decoding = [max(each.generate_rate for each in timings if each.workload == wanted) for wanted in (ONE, EIGHT)]
    return [*decoding, max(each.prompt_rate for each in timings)]


def compare(model: str, peer_folder: Path, wait_for_turn: Callable[[], None], stack: ExitStack) -> str:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / f"{model.replace(':', '-')}.gguf"
    write_gguf(checkpoint(model), path)
    peer = Peer(peer_folder, path)
    settings = EngineSettings(str(path), batch=ONE.prompt, build_ahead=False)
    timer = stack.enter_context(closing(Timer(settings, [ONE, EIGHT])))
    with running_server(peer.server(1, ONE.length)) as (server, _):
        divergence = max(divergence_from_peer(timer, server, workload) for workload in (ONE, EIGHT))
    if not divergence <= MAX_DIVERGENCE:
        raise PumiceError(f"the output is {divergence:.3f} from llama.cpp's")
    command = peer.slots_command(PEER_ROUNDS, [ONE.generate])
    running = stack.enter_context(psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
    stack.callback(lambda: running.poll() is None and running.kill())
    theirs = slot_timings(running.stdout)
    if len(list(islice(theirs, 2))) < 2:
        raise PumiceError("llama-batched-bench failed")
    running.suspend()

    wait_for_turn()
    running.resume()
    peer_rates = best_rates(list(theirs))
    running.wait()
    timer.warm_up(ONE)
    rates = best_rates([*timer.repeat(ONE, 2), timer.time(EIGHT), timer.time(EIGHT)])
    cells = [f"{ours:,.0f} / {other:,.0f} = {ours / other:.2f}x" for ours, other in zip(rates, peer_rates, strict=True)]
    return " | ".join([*cells, f"{divergence:.4f}", f"{timer.engine.info.weight_bytes / path.stat().st_size:.2f}x"])


def serve_one(model: str, peer_folder: Path, parent: Connection) -> None:
    """Says None when it is ready and its row when it is done, and each time waits for the parent's word."""

    def tell(row: str | None = None) -> None:
        parent.send(row)
        parent.recv()

    with ExitStack() as stack:  # freeing memory would disturb whoever is being timed
        try:
            tell(compare(model, peer_folder, tell, stack))
        except Exception as error:  # the others of its wave go on
            tell(f"failed: {error!r}")


def time_wave(models: list[str], peer_folder: Path) -> Iterator[str]:
    context, workers = multiprocessing.get_context("spawn"), []
    for model in models:
        ours, theirs = context.Pipe()
        workers.append((ours, context.Process(target=serve_one, args=(model, peer_folder, theirs), daemon=True)))
        workers[-1][1].start()
        theirs.close()
    for model, (link, _), row in zip(models, workers, [link.recv() for link, _ in workers], strict=True):
        if row is None:
            link.send(None)
        yield f"| {model.replace(':', ' | ')} | {row or link.recv()} |"
    for link, _ in workers:
        link.send(None)
    for _, process in workers:
        process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=Path, required=True, help="the folder of a Vulkan build of llama.cpp")
    parser.add_argument("--gigabytes", type=float, default=0, help="of GPU memory; by default, one model at a time")
    parser.add_argument("models", nargs="+", metavar="SHAPE:MIX", help="as `pumice bench synth` names them")
    options = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * (len(COLUMNS) - 2)}")
    for wave in waves(options.models, options.gigabytes):
        for line in time_wave(wave, options.peer):
            print(line, flush=True)
