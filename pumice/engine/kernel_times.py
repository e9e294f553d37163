"""Where a step's time goes, for the live page and GGML_VK_PERF_LOGGER."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from pumice.dispatcher.attention_work import Prefix
from pumice.dispatcher.launch import Launch
from pumice.engine.sampler import Sampler
from pumice.kernels.ops import PAGE_TOKENS, Attention, ExpertMatMul, MatMul
from pumice.models.forward import Forward
from pumice.models.prefixes import shared_prefixes
from pumice.models.span import Span, StateUse


def profile_step(forwards: Sequence[Forward], sampler: Sampler, spans: Sequence[Span]) -> dict[str, Any]:
    kernels: dict[tuple[str, ...], dict[str, Any]] = {}
    prefixes = shared_prefixes(spans)
    for launch, seconds in (entry for forward in forwards for entry in _time_launches(forward, spans, runs=3)):
        name, rules = launch.variant.kernel.name, launch.variant.plan.rules
        names = {"label": launch.label or name, "kernel": name, "rules": rules}
        totals = kernels.setdefault((launch.label, name, *rules), names)
        read = launch.bytes or _cache_bytes(launch, spans, prefixes)
        figures = {"calls": 1, "microseconds": seconds * 1e6, "bytes": read, "flops": launch.flops}
        totals |= {key: totals.get(key, 0) + value for key, value in figures.items()}
    rates = (each["bytes"] / each["microseconds"] * 1e6 for each in kernels.values() if each["microseconds"])
    bandwidth = max(_read_bandwidth(forwards[-1], sampler), *rates)
    return {"bandwidth": bandwidth, "flops": None, "width": len(spans), "kernels": list(kernels.values())}


def log_step(forwards: Sequence[Forward], spans: Sequence[Span]) -> None:
    """In llama.cpp's format, and like it straight to stderr, since scripts parse these lines."""
    timed = [entry for forward in forwards for entry in _time_launches(forward, spans, runs=1)]
    timed.sort(key=lambda entry: _upstream_label(entry[0]))
    lines = ["-" * 16, "Vulkan Timings:"]
    for label, entries in groupby(timed, key=lambda entry: _upstream_label(entry[0])):
        launches, seconds = zip(*entries, strict=True)
        total, flops = sum(seconds) * 1e6, sum(launch.flops for launch in launches)
        rate = f" ({flops / total / 1e3:g} GFLOPS/s)" if flops and total else ""
        lines.append(f"{label}: {len(launches)} x {total / len(launches):g} us = {total:g} us{rate}")
    print(*lines, f"Total time: {sum(seconds for _, seconds in timed) * 1e6:g} us.", sep="\n", file=sys.stderr)


def _upstream_label(launch: Launch) -> str:
    op = launch.variant.op
    if not isinstance(op, MatMul):
        return {"flash_attn": "FLASH_ATTN_EXT", "norm": "RMS_NORM", "embed": "GET_ROWS"}.get(op.name, op.name.upper())
    type = op.type.replace("_k", "_K")
    kind = "MUL_MAT" + "_ID" * isinstance(op, ExpertMatMul) + "_VEC" * (op.n <= 8)
    return f"{kind} {type} m={launch.arguments['rows']} n={op.n} k={op.k}"


def _cache_bytes(launch: Launch, spans: Sequence[Span], prefixes: Sequence[Prefix]) -> int:
    if not isinstance(launch.variant.op, Attention):
        return 0
    constants = launch.variant.constants
    keys = sum(min(span.position + 1, constants["window"] or span.position + 1) for span in spans)
    if launch.arguments["leaves_results"]:
        keys = sum(prefix.keys for prefix in prefixes)
    elif "prefix_results" in launch.arguments:
        keys -= sum(prefix.keys * len(prefix.sequences) for prefix in prefixes)
    bits = constants["kv_heads"] * constants["head_size"] * (constants["key_bits"] + constants["value_bits"])
    return int(keys * bits // 8)


def _time_launches(forward: Forward, spans: Sequence[Span], runs: int) -> list[tuple[Launch, float]]:
    """Reruns a step of this shape, with its writes sent to the scratch page and no recurrent state saved."""
    harmless = []
    for span in spans:
        read = span.pages[: span.position // PAGE_TOKENS]
        pages, states = [*read, *[0] * (len(span.pages) - len(read))], StateUse(span.state_use().source, {})
        harmless.append(replace(span, pages=pages, twins=(), states=states))
    dispatcher = forward.dispatcher
    forward.prepare(harmless, dispatcher.transfer)
    dispatcher.transfer.run()
    launches = [launch for trace in forward.traces_for(harmless) for launch in trace.launches]
    return list(zip(launches, dispatcher.time([[each] for each in launches], runs).tolist(), strict=True))


def _read_bandwidth(forward: Forward, sampler: Sampler) -> float:
    """Bytes per second at which the sampler's scan, a plain reader, gets through the head's weights."""
    weights, rows = forward.model.head.segments[0].buffer, forward.limits.logit_rows
    floats = weights.size // (16 * rows) * 4
    scan = sampler.launches(rows)[0]
    arguments = {**scan.arguments, "logits": weights, "vocabulary": floats, "stride": floats}
    seconds = float(forward.dispatcher.time([[replace(scan, arguments=arguments)]], 3)[0])
    return 4 * floats * rows / seconds if seconds else 0.0
