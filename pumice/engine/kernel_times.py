"""Where a step's time goes, for the live page and GGML_VK_PERF_LOGGER."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pumice.engine.sampler import Sampler
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.forward import Forward
from pumice.models.span import Span, StateUse

log = logging.getLogger(__name__)


def profile_step(forward: Forward, sampler: Sampler, spans: Sequence[Span]) -> dict[str, Any]:
    kernels = _time_kernels(forward, spans, runs=3)
    rates = (each["bytes"] / each["microseconds"] * 1e6 for each in kernels if each["microseconds"])
    bandwidth = max(_read_bandwidth(forward, sampler), *rates)
    return {"bandwidth": bandwidth, "flops": None, "width": len(spans), "kernels": kernels}


def log_step(forward: Forward, spans: Sequence[Span]) -> None:
    kernels = sorted(_time_kernels(forward, spans, runs=1), key=lambda each: -each["microseconds"])
    lines = ["{label:<24}{kernel:<26}{calls:>5} calls{microseconds:>11.1f} us".format_map(each) for each in kernels]
    tokens, total = sum(len(span.tokens) for span in spans), sum(each["microseconds"] for each in kernels)
    log.warning("A step of %d tokens took %.1f us:\n%s", tokens, total, "\n".join(lines))


def _time_kernels(forward: Forward, spans: Sequence[Span], runs: int) -> list[dict[str, Any]]:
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
    kernels: dict[tuple[str, ...], dict[str, Any]] = {}
    for launch, seconds in zip(launches, dispatcher.time([[each] for each in launches], runs).tolist(), strict=True):
        name, rules = launch.variant.kernel.name, launch.variant.plan.rules
        names = {"label": launch.label or name, "kernel": name, "rules": rules}
        totals = kernels.setdefault((launch.label, name, *rules), names)
        figures = {"calls": 1, "microseconds": seconds * 1e6, "bytes": launch.bytes, "flops": launch.flops}
        totals |= {key: totals.get(key, 0) + value for key, value in figures.items()}
    return list(kernels.values())


def _read_bandwidth(forward: Forward, sampler: Sampler) -> float:
    """Bytes per second at which the sampler's scan, a plain reader, gets through the head's weights."""
    weights, rows = forward.model.head.segments[0].buffer, forward.limits.logit_rows
    floats = weights.size // (16 * rows) * 4
    scan = sampler.launches(rows)[0]
    arguments = {**scan.arguments, "logits": weights, "vocabulary": floats, "stride": floats}
    seconds = float(forward.dispatcher.time([[replace(scan, arguments=arguments)]], 3)[0])
    return 4 * floats * rows / seconds if seconds else 0.0
