"""`pumice bench ops`"""

import json
import statistics
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Annotated, Any

from typer import Option

from pumice.bench.tables import markdown
from pumice.cli.kernel_options import Profile, progress_bar, step_launches, unloaded_model
from pumice.cli.model_options import LIST_HELP, AsJson, Device, Model, Repo, Rules, numbers
from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.workloads import Bench, CopyWork, ProductWork, Workload, workloads_of
from pumice.errors import PumiceError
from pumice.kernels.copies import ELEMENT_BYTES, permuted_copy

SAMPLES = 5
CLIFF = 1.15
KEY_COUNTS = (1024, 1280, 2048, 2304)
CACHE_RESIDENT_ROWS, STREAMED_ROWS = 64, 512

Row = dict[str, Any]


def bench_ops(
    model: Model = None,
    repo: Repo = None,
    widths: Annotated[str, Option("-n", "--widths", help=LIST_HELP)] = "1-32",
    copies: Annotated[bool, Option("--copy", help="Time permuted copies against plain ones.")] = False,
    profile: Profile = None,
    rules: Rules = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Time, GB/s and TFLOP/s of a model's matmuls and attention at each width, with cliffs flagged."""
    if copies == bool(model or repo):
        raise PumiceError("name either a model, with -m FILE, or --copy")
    counts = sorted(set(numbers(widths, 1)))
    shapes = None if copies else unloaded_model(model, repo)
    with closing(Dispatcher(device, rule_files=rules or (), profile=profile)) as dispatcher, Bench(dispatcher) as bench:
        if shapes:
            works = workloads_of(step_launches(shapes, dispatcher.planner, 1))
            rows = list(_model_rows(bench, [[work.at(width) for width in counts] for work in works]))
        else:
            rows = list(_copy_rows(bench))
    print(json.dumps(rows, indent=2) if as_json else markdown(rows, left=("op", "type", "shape", "kernel", "note")))


def cliffs(seconds: Mapping[int, float]) -> dict[int, str]:
    """The widths at which a batch is dearer than its neighbours give reason for."""
    notes = {}
    for width, taken in seconds.items():
        narrower = max((other for other in seconds if other < width), default=0)
        if wider := [other for other in seconds if other > width and taken > CLIFF * seconds[other]]:
            notes[width] = f"cliff: slower than n={min(wider)}"
        elif narrower and taken / width > CLIFF * seconds[narrower] / narrower:
            notes[width] = f"cliff: a token costs more than at n={narrower}"
    return notes


def _time_all(bench: Bench, works: list[Workload]) -> dict[Workload, float]:
    dispatcher = bench.dispatcher
    with progress_bar("Timing ops") as progress:
        dispatcher.prepare(lambda: [each for work in works for each in work.trace(bench, dispatcher.planner)], progress)
        bench.warm_up(works[0])
        rounds = [[bench.measure(work, dispatcher.planner) for work in works] for _ in range(SAMPLES)]
    return dict(zip(works, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _figures(bench: Bench, work: Workload, seconds: float) -> Row:
    launches = [launch for launch in work.trace(bench, bench.dispatcher.planner) if launch.bytes]
    read = sum(launch.bytes for launch in launches if not launch.arguments.get("first_column"))  # weights count once
    return {
        "kernel": "+".join(dict.fromkeys(launch.variant.kernel.name for launch in launches)),
        "us": round(seconds * 1e6, 1),
        "GB/s": round(read / seconds / 1e9, 1),
        "TFLOP/s": round(sum(launch.flops for launch in launches) / seconds / 1e12, 3),
    }


def _model_rows(bench: Bench, series: list[list[Any]]) -> Iterator[Row]:
    seconds = _time_all(bench, [work for works in series for work in works])
    for works in series:
        first = works[0].ops[0]
        product = isinstance(works[0], ProductWork)
        shape = f"{first.m}x{first.k}" if first.name == "mul_mat" else f"head {first.head_size}"
        # Attention and experts are timed on other work at width 1, so it stands apart.
        notes = cliffs({work.ops[0].n: seconds[work] for work in works if product or work.ops[0].n > 1})
        for work in works:
            named = {"op": work.label, "type": "+".join(dict.fromkeys(op.type for op in work.ops)), "shape": shape}
            width = work.ops[0].n
            yield named | {"n": width} | _figures(bench, work, seconds[work]) | {"note": notes.get(width, "")}


def _copy_rows(bench: Bench) -> Iterator[Row]:
    pairs = {
        (type, shape): [CopyWork(permuted_copy(type, shape, order)) for order in ((0, 1, 2, 3), (2, 1, 0, 3))]
        for rows in (STREAMED_ROWS, CACHE_RESIDENT_ROWS)
        for type in ELEMENT_BYTES
        for shape in ((keys, rows, 64, 1) for keys in reversed(KEY_COUNTS))  # largest first, so buffers are made once
    }
    seconds = _time_all(bench, [work for works in pairs.values() for work in works])
    for (type, shape), (plain, permuted) in pairs.items():
        figures = _figures(bench, permuted, seconds[permuted])
        del figures["TFLOP/s"]
        yield (
            {"op": "copy (2,1,0,3)", "type": type, "shape": ",".join(map(str, shape))}
            | figures
            | {
                "plain GB/s": _figures(bench, plain, seconds[plain])["GB/s"],
                "% of plain": round(100 * seconds[plain] / seconds[permuted]),
                "note": "cache-resident" if shape[1] == CACHE_RESIDENT_ROWS else "",
            }
        )
