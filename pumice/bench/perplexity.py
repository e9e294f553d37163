"""How well a model predicts a text, scored as llama-perplexity does: the second half of each chunk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pumice.engine.engine import NOT_FINITE_ERROR, Engine
from pumice.engine.sampler import Rows
from pumice.errors import PumiceError
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.span import Span

Logprobs = NDArray[np.float32]  # a row for each position, over the whole vocabulary
ROWS_AT_ONCE = 16  # of logits, at least as many as every engine holds


@dataclass
class Scores:
    """One value for each scored token. All but the first need a reference model."""

    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    same_top: list[bool] = field(default_factory=list)

    def add_chunk(self, tokens: Sequence[int], engine: Engine, reference: Engine | None) -> None:
        targets = np.array(tokens[len(tokens) // 2 + 1 :])
        expected = None if reference is None else _predictions(reference, tokens)
        for ours in _predictions(engine, tokens):
            picked, targets = (np.arange(len(ours)), targets[: len(ours)]), targets[len(ours) :]
            self.losses += (-ours[picked]).tolist()
            if expected is not None:
                theirs = next(expected)
                self.reference_losses += (-theirs[picked]).tolist()
                self.divergences += (np.exp(theirs) * (theirs - ours)).sum(axis=1).tolist()
                self.same_top += (ours.argmax(axis=1) == theirs.argmax(axis=1)).tolist()

    def summary(self) -> dict[str, float]:
        perplexity = math.exp(np.mean(self.losses))
        error = perplexity * float(np.std(self.losses)) / math.sqrt(max(len(self.losses) - 1, 1))
        summary = {"tokens": len(self.losses), "perplexity": perplexity, "standard error": error}
        if self.divergences:
            summary["reference perplexity"] = math.exp(np.mean(self.reference_losses))
            summary["mean KL"] = float(np.mean(self.divergences))
            summary["99th percentile KL"] = float(np.percentile(self.divergences, 99))
            summary["same top token"] = float(np.mean(self.same_top))
        return summary


def _predictions(engine: Engine, tokens: Sequence[int]) -> Iterator[Logprobs]:
    """For each token after the middle one. The engine is idle, so its first slot and pages are free to use."""
    runner, half, position = engine.runner, len(tokens) // 2, 0
    while position < len(tokens) - 1:
        rows = 0 if position < half else min(ROWS_AT_ONCE, len(tokens) - 1 - position)
        end = position + (rows or max(1, engine.pace.budget(0).slice(position, half - position, 0, 0)))
        pages = range(1, (end - 1) // PAGE_TOKENS + 2)
        runner.start([Span(0, tokens[position:end], position, pages, rows)], (), Rows(), long=True).wait()
        position = end
        if rows:
            stored = runner.forward.logits.part(0, rows * runner.forward.logit_stride * 4)
            logits = engine.dispatcher.transfer.read(stored, np.float32).reshape(rows, -1)[:, : engine.info.vocabulary]
            if not np.isfinite(logits).all():
                raise PumiceError(NOT_FINITE_ERROR)
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
