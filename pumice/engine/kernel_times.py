"""Where a step's time goes, for the live page and GGML_VK_PERF_LOGGER."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.forward import Forward
from pumice.models.span import Span

log = logging.getLogger(__name__)


def time_kernels(forward: Forward, spans: Sequence[Span], runs: int = 3) -> dict[str, Any]:
    """Reruns a step of this shape, with its writes sent to the scratch page."""
    harmless = []
    for span in spans:
        read = span.pages[: span.position // PAGE_TOKENS]
        harmless.append(replace(span, pages=[*read, *[0] * (len(span.pages) - len(read))]))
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
    return {"width": sum(len(span.tokens) for span in spans), "kernels": list(kernels.values())}


def log_kernel_times(times: dict[str, Any]) -> None:
    kernels = sorted(times["kernels"], key=lambda each: -each["microseconds"])
    lines = ["{label:<24}{kernel:<26}{calls:>5} calls{microseconds:>11.1f} us".format_map(each) for each in kernels]
    total = sum(each["microseconds"] for each in kernels)
    log.warning("A step of %d tokens took %.1f us:\n%s", times["width"], total, "\n".join(lines))
