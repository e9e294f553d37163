"""`pumice bench` and its subcommands."""

import json
import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pumice.bench import rows as comparison_rows
from pumice.bench import tables
from pumice.bench.comparison import Comparison
from pumice.bench.http_load import Endpoint, run_load
from pumice.bench.limits import Limits
from pumice.bench.peer import Peer
from pumice.bench.shapes import MIXES, SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.bench.timing import Timer, Timing, Workload
from pumice.cli.bench_ops import bench_ops
from pumice.cli.model_options import (
    LIST_HELP,
    AsJson,
    Device,
    HostExperts,
    KeyType,
    Model,
    Repo,
    Rules,
    ValueType,
    engine_settings,
    numbers,
)
from pumice.engine.protocol import GREEDY, EngineInfo, EngineSettings, Sampling
from pumice.errors import PumiceError
from pumice.models.gguf_writer import write_gguf

log = logging.getLogger(__name__)
bench = typer.Typer(help="Measure speed, as llama-bench does.")
bench.command("ops")(bench_ops)

Repeats = Annotated[int, Option("-r", "--repetitions", min=1)]
Sampled = Annotated[bool, Option("--sample", help="Sample with the usual settings and a penalty; else greedily.")]
Ignored = Annotated[str | None, Option("-fa", "-ngl", hidden=True)]  # habits from llama-bench


@bench.callback(invoke_without_command=True)
def streams(
    context: typer.Context,
    model: Model = None,
    repo: Repo = None,
    prompts: Annotated[str, Option("-p", "--n-prompt", help=f"Prompt lengths. {LIST_HELP}")] = "512",
    counts: Annotated[str, Option("-n", "--n-gen", help="Tokens to generate.")] = "128",
    depths: Annotated[str, Option("-d", "--n-depth", help="Tokens already in the context.")] = "0",
    repeats: Repeats = 5,
    sampled: Sampled = False,
    device: Device = None,
    rules: Rules = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    host_experts: HostExperts = 0,
    as_json: AsJson = False,
    _: Ignored = None,
) -> None:
    if context.invoked_subcommand:
        return
    sizes = [(prompt, 0) for prompt in numbers(prompts) if prompt] + [(0, count) for count in numbers(counts) if count]
    workloads = [Workload(prompt, count, depth) for depth in numbers(depths) for prompt, count in sizes]
    info, timings = measure(
        engine_settings(model, repo, device, rules, key_type, value_type, host_experts), workloads, repeats, sampled
    )
    show([tables.bench_record(info, each) for each in timings], as_json, tables.bench_table)


@bench.command()
def batched(
    model: Model = None,
    repo: Repo = None,
    prompts: Annotated[str, Option("-npp", help=f"Prompt lengths. {LIST_HELP}")] = "128",
    counts: Annotated[str, Option("-ntg", help="Tokens that each slot generates.")] = "64",
    slots: Annotated[str, Option("-npl", help="Slot counts.")] = "1,2,4,8,16,32,64",
    repeats: Repeats = 1,
    sampled: Sampled = False,
    device: Device = None,
    rules: Rules = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    as_json: AsJson = False,
    _: Ignored = None,
) -> None:
    """The rate for each number of slots, as llama-batched-bench gives it."""
    workloads = [
        Workload(p, n, slots=s) for p in numbers(prompts) for n in numbers(counts, 1) for s in numbers(slots, 1)
    ]
    timings = measure(engine_settings(model, repo, device, rules, key_type, value_type), workloads, repeats, sampled)[1]
    show([tables.batched_record(tables.median_timing(each)) for each in timings], as_json)


@bench.command()
def sweep(
    model: Model = None,
    repo: Repo = None,
    prompt: Annotated[int, Option("-p", min=1, help="Prompt tokens in each row, and the step in depth.")] = 1024,
    count: Annotated[int, Option("-n", min=1, help="Tokens to generate in each row.")] = 256,
    depth: Annotated[int, Option("-d", min=0, help="The greatest depth.")] = 15360,
    repeats: Repeats = 1,
    device: Device = None,
    rules: Rules = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    as_json: AsJson = False,
) -> None:
    """Prompt and decode rates as the context fills."""
    workloads = [Workload(prompt, count, each) for each in range(0, depth + 1, prompt)]
    timings = measure(engine_settings(model, repo, device, rules, key_type, value_type), workloads, repeats, False)[1]
    show([tables.sweep_record(tables.median_timing(each)) for each in timings], as_json)


@bench.command()
def serve(
    url: Annotated[str, Option(help="Where the server is, such as http://127.0.0.1:8080.")],
    clients: Annotated[str, Option(help=f"Requests at once. {LIST_HELP}")] = "1,4,16,32",
    prompt: Annotated[int, Option("-p", min=1, help="Tokens in each prompt.")] = 128,
    count: Annotated[int, Option("-n", min=1, help="Tokens in each answer.")] = 256,
    repeats: Annotated[int, Option("-r", min=1, help="Requests from each client.")] = 2,
    model: Annotated[str | None, Option("-m", "--model", help="Default: the first one that it lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="LLAMA_API_KEY")] = None,
    as_json: AsJson = False,
) -> None:
    """Throughput and latency of any OpenAI-compatible server."""
    server, records = Endpoint(url, api_key), []
    for at_once in numbers(clients, 1):
        run_load(server, at_once, at_once, prompt, min(count, 16), model)
        result = run_load(server, at_once, at_once * repeats, prompt, count, model)
        figures = {"t/s": result.tokens_per_second}
        figures |= {f"first {rank} ms": value for rank, value in result.first_token_ms.items()}
        figures |= {f"between {rank} ms": value for rank, value in result.between_tokens_ms.items()}
        records.append({"clients": at_once, "tokens": result.tokens} | {k: round(v, 1) for k, v in figures.items()})
    show(records, as_json)


@bench.command()
def compare(
    peer: Annotated[Path, Option(help="The folder of a Vulkan build of llama.cpp.")],
    model: Model = None,
    repo: Repo = None,
    rows: Annotated[str, Option(help="Such as tg128,pp512@d4096,slots8,http32,launch; or a group.")] = "all",
    repeats: Repeats = 3,
    out: Annotated[Path, Option(help="Write OUT.json and OUT.png.")] = Path("comparison"),
    verify: Annotated[bool, Option(help="Compare outputs first, and time only the rows that agree.")] = True,
    bandwidth: Annotated[float, Option(min=0, help="The device's limit in GB/s; 0 measures it.")] = 0,
    tflops: Annotated[float, Option(min=0, help="The device's limit in TFLOP/s.")] = 0,
    peer_flags: Annotated[str, Option(help="More flags for llama.cpp's tools.")] = "",
    device: Device = None,
    rules: Rules = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    host_experts: HostExperts = 0,
) -> None:
    """pumice beside llama.cpp, on the same GGUF file."""
    chosen = comparison_rows.parse_rows(rows)
    settings = engine_settings(model, repo, device, rules, key_type, value_type, host_experts)
    if not Path(settings.model).is_file():
        raise PumiceError(f"{settings.model} is not a GGUF file, which llama.cpp needs")
    if not out.parent.is_dir():
        raise PumiceError(f"cannot write {out}.json: there is no folder {out.parent}")
    flags = ["-ctk", key_type, "-ctv", value_type, *(["-dev", device] if device else [])]
    flags += ["-ncmoe", str(host_experts)] if host_experts else []
    other = Peer(peer, Path(settings.model), flags + shlex.split(peer_flags))
    comparison = Comparison(settings, other, chosen, repeats, Limits(bandwidth * 1e9 or None, tflops * 1e12 or None))
    try:
        comparison.run(verify)
    finally:
        report(comparison, out)
    if comparison.mismatched:
        raise PumiceError(f"outputs differ from llama.cpp's in {', '.join(row.name for row in comparison.mismatched)}")


@bench.command()
def synth(
    shape: Annotated[str, Argument(help=", ".join(SHAPES))],
    mix: Annotated[str, Argument(help=", ".join(MIXES))],
    path: Path,
    layers: Annotated[int | None, Option(min=1, help="Fewer make a smaller file.")] = None,
    seed: int = 0,
) -> None:
    """Write a GGUF file with a real model's shapes and random weights."""
    if shape not in SHAPES:
        raise PumiceError(f"unknown shape {shape}; choose from {', '.join(SHAPES)}")
    if path.exists():
        raise PumiceError(f"{path} exists already")
    sizes = replace(SHAPES[shape], layers=layers or SHAPES[shape].layers)
    try:
        write_gguf(synthetic_checkpoint(sizes, mix.upper(), f"synthetic {shape}", seed), path)
    except OSError as error:
        raise PumiceError(f"cannot write {path}: {error.strerror}") from None


def measure(
    settings: EngineSettings, workloads: Sequence[Workload], repeats: int, sampled: bool
) -> tuple[EngineInfo, list[list[Timing]]]:
    if not workloads:
        raise PumiceError("there is nothing to measure: -p and -n are both 0")
    with closing(Timer(settings, workloads, Sampling(repeat_penalty=1.1) if sampled else GREEDY)) as timer:
        log.info("Measuring on %s", timer.engine.info.device_name)
        timer.warm_up(workloads[0])
        return timer.engine.info, [timer.repeat(workload, repeats) for workload in workloads]


def show(records: list[dict[str, Any]], as_json: bool, table: Callable[[Any], str] = tables.markdown) -> None:
    print(json.dumps(records, indent=2) if as_json else table(records))


def report(comparison: Comparison, out: Path) -> None:
    results = list(comparison.results.values())
    if not any(result.pumice or result.divergence is not None for result in results):
        return
    model, version = Path(comparison.settings.model).name, comparison.peer.version
    title = f"{model} on {comparison.device}, against llama.cpp {version}"
    print(f"{title}\n\n{comparison_rows.table(results)}")
    record = {"model": model, "device": comparison.device, "llama.cpp": version, "limits": asdict(comparison.limits)}
    Path(f"{out}.json").write_text(json.dumps(record | {"rows": [result.record() for result in results]}, indent=1))
    if find_spec("matplotlib"):
        comparison_rows.plot(results, title, Path(f"{out}.png"))
    else:
        log.info("No plot was drawn, because matplotlib is not installed")
