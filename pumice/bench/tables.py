"""Results as Markdown tables, with the columns that llama.cpp's tools print."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pumice.bench.timing import Timing
from pumice.engine.protocol import EngineInfo


def markdown(rows: Sequence[Mapping[str, object]], left: Sequence[str] = ()) -> str:
    """Columns are aligned right, except those named in `left`."""
    widths = {key: max(2, len(key), *(len(str(row[key])) for row in rows)) for key in rows[0]}
    rule = {key: "-" * width if key in left else "-" * (width - 1) + ":" for key, width in widths.items()}
    lines = [
        " | ".join(f"{row[key]!s:{'<' if key in left else '>'}{width}}" for key, width in widths.items())
        for row in [{key: key for key in widths}, rule, *rows]
    ]
    return "\n".join(f"| {line} |" for line in lines)


def bench_record(info: EngineInfo, timings: Sequence[Timing]) -> dict[str, Any]:
    """With the keys of `llama-bench -o json`."""
    workload, rates = timings[0].workload, [timing.rate for timing in timings]
    return {
        "gpu_info": info.device_name,
        "backends": "Vulkan",
        "model_type": info.model_name,
        "model_size": info.weight_bytes,
        "model_n_params": info.parameters,
        "n_gpu_layers": 99,  # llama.cpp's way to say all: even layers in host memory are computed on the GPU
        "test": workload.name,
        "n_prompt": workload.prompt,
        "n_gen": workload.generate,
        "n_depth": workload.depth,
        "avg_ts": statistics.mean(rates),
        "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
        "samples_ts": rates,
    }


def bench_table(records: Sequence[Mapping[str, Any]]) -> str:
    def scaled(amount: int, unit: int, names: tuple[str, str]) -> str:
        return f"{amount / unit**2:.2f} {names[0]}" if amount < unit**3 else f"{amount / unit**3:.2f} {names[1]}"

    rows = [
        {
            "model": record["model_type"],
            "size": scaled(record["model_size"], 1024, ("MiB", "GiB")),
            "params": scaled(record["model_n_params"], 1000, ("M", "B")),
            "backend": record["backends"],
            "ngl": record["n_gpu_layers"],
            "test": record["test"],
            "t/s": f"{record['avg_ts']:.2f} ± {record['stddev_ts']:.2f}",
        }
        for record in records
    ]
    return markdown(rows, left=("model", "backend"))


def median_timing(timings: Sequence[Timing]) -> Timing:
    prompt = statistics.median(timing.prompt_seconds for timing in timings)
    return Timing(timings[0].workload, prompt, statistics.median(timing.generate_seconds for timing in timings))


def sweep_record(timing: Timing) -> dict[str, float]:
    workload = timing.workload
    return {"PP": workload.prompt, "TG": workload.generate, "N_KV": workload.depth, **_phases(timing)}


def batched_record(timing: Timing) -> dict[str, float]:
    workload, seconds = timing.workload, timing.prompt_seconds + timing.generate_seconds
    tokens = workload.slots * workload.length
    sizes = {"PP": workload.prompt, "TG": workload.generate, "B": workload.slots, "N_KV": tokens}
    return {**sizes, **_phases(timing), "T s": round(seconds, 4), "S t/s": round(tokens / seconds, 2)}


def _phases(timing: Timing) -> dict[str, float]:
    return {
        "T_PP s": round(timing.prompt_seconds, 4),
        "S_PP t/s": round(timing.prompt_rate, 2),
        "T_TG s": round(timing.generate_seconds, 4),
        "S_TG t/s": round(timing.generate_rate, 2),
    }
