"""Checks of the sampling kernels, and the NumPy sampler that they must agree with."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.trial import FP32, Trial, excess
from pumice.dispatcher.launch import Launch
from pumice.gpu.memory import Buffer
from pumice.kernels.reference import Array
from pumice.kernels.sampling import CHUNKS, EDIT, NOT_FINITE, PLACE, REPORT, SETTINGS

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher

VOCABULARY, STRIDE = 4 * CHUNKS + 999, 8 * CHUNKS
SHAPE = {"vocabulary": VOCABULARY, "stride": STRIDE}
Settings = tuple[float, int, float, float]  # temperature, top-k, top-p, min-p


def kept(logits: Array, top_k: int, top_p: float, min_p: float) -> Array:
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    odds = np.exp(logits[order].astype(np.float64) - logits.max())
    count = np.searchsorted(np.cumsum(odds), top_p * odds.sum()) + 1 if top_p < 1 else None
    return np.asarray(order[:count][odds[:count] >= min_p])


def reference_draw(logits: Array, settings: Settings, seed: int, position: int) -> int:
    def scramble(value: Array | int) -> Array:
        bits = np.atleast_1d(value).astype(np.uint32)
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            bits = (bits ^ bits >> shift) * np.uint32(factor)
        return bits

    def hashed(value: Array) -> Array:
        moment = scramble(position + 0x9E3779B9)
        return scramble(scramble(value ^ scramble(scramble(seed) + moment)) + scramble(moment))

    def exponential(value: Array) -> Array:
        return np.asarray(-np.log1p(-(hashed(value) + 0.5) / 2**32))

    if not settings[0]:
        return int(logits.argmax())
    tokens, members = kept(logits, *settings[1:]), 4 * math.ceil(len(logits) / (4 * CHUNKS))
    chunks = tokens // 4 % CHUNKS
    has_least = tokens // (4 * CHUNKS) * 4 + tokens % 4 == hashed(chunks | 1 << 30) % members
    draws = exponential(chunks | 1 << 31) / members + np.where(has_least, 0, exponential(tokens))
    return int(tokens[np.argmax(logits[tokens] / settings[0] - np.log(draws))])


def _logits(trial: Trial, rows: int) -> Array:
    logits = np.full((rows, STRIDE), np.nan, np.float32)
    logits[:, :VOCABULARY] = 2 * trial.rng.standard_normal((rows, VOCABULARY))
    return logits


def _summaries(logits: Array) -> Array:
    chunks = np.nan_to_num(logits, nan=-1e35).reshape(len(logits), -1, CHUNKS, 4)
    highest = chunks.max(axis=(1, 3), keepdims=True)
    return np.stack([highest[:, 0, :, 0], np.exp(chunks - highest).sum(axis=(1, 3))], axis=-1)


def _rows(trial: Trial, rows: list[bytes]) -> Buffer:
    return trial.put(np.frombuffer(b"".join(rows), np.uint8), np.uint8)


def check_scan(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        logits, summaries = _logits(trial, 2), trial.poisoned(2 * CHUNKS * 8)
        logits[0, 9] = np.nan
        rows = _rows(trial, [bytes(SETTINGS.size) + PLACE.pack(0, -1, -1, masked, 0, 0, 0, 0) for masked in (0, 1)])
        masks = trial.put(np.full((2, STRIDE // 32), 0x55555555), np.uint32)
        buffers = {"logits": trial.put(logits), "summaries": summaries, "rows": rows, "masks": masks}
        trial.run((CHUNKS // trial.constants["workgroup"], 2), buffers | SHAPE | {"mask_words": STRIDE // 32})
        logits[1, 1::2] = np.nan
        found, expected = trial.get(summaries).reshape(2, CHUNKS, 2), _summaries(logits)
    return excess(found[:, 3:], expected[:, 3:], FP32) if found[0, 2, 1] < 0 else math.inf


def check_edit(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        expected = _logits(trial, 1)[:, :400]
        edits = np.array([(5, 9.0), *((token, 2.0) for token in range(300)), (-1, 0.0), (5, -1.0)], EDIT)
        row = SETTINGS.pack(0, 0, 1, 0, 0, 2.0, 0.5, 0.25, -1) + PLACE.pack(0, 0, -1, 0, 0, 1, 302, 303)
        buffers = {"logits": trial.put(expected.copy()), "rows": _rows(trial, [row]), "edits": trial.put(edits, EDIT)}
        trial.run((1,), buffers | {"last_sampled": trial.put(np.array([333]), np.int32), "stride": 400})
        counts = np.bincount([*range(300), *range(300), 333], minlength=400)
        expected[0, 5] += 9
        expected = np.where(counts, np.minimum(expected * 2, expected / 2) - 0.5 - 0.25 * counts, expected)
        expected[0, 5] -= 1
        return excess(trial.get(buffers["logits"]), expected, FP32)


def check_pick(dispatcher: "Dispatcher", launch: Launch) -> float:
    cases: list[Settings] = [(0, 0, 1, 0), (2, 40, 0.9, 0.05), (2, 0, 0.2, 0), (9, 0, 0.9, 0), (9, 2000, 1, 0)]
    count = len(cases) + 1
    with Trial(dispatcher, launch) as trial:
        logits = _logits(trial, count)
        summaries = _summaries(logits)
        summaries[-1, 7, 1] = -1
        rows = [SETTINGS.pack(*each, 3, 1, 0, 0, 5) + PLACE.pack(4, 0, -1, 0, 0, 0, 0, 0) for each in cases + cases[:1]]
        sampled, reports = trial.poisoned(4 * count), trial.poisoned(count * REPORT.itemsize)
        buffers = {"logits": trial.put(logits), "summaries": trial.put(summaries), "rows": _rows(trial, rows)}
        buffers |= {"sampled": sampled, "last_sampled": trial.poisoned(4), "reports": reports}
        for reporting in (1, 0):
            trial.run((count,), buffers | SHAPE | {"reporting": reporting})
        found, report = trial.get(sampled, np.int32).tolist(), trial.get(reports, REPORT)[:-1]
    logits = logits[:-1, :VOCABULARY]
    expected = [reference_draw(row, settings, 3, 4) for row, settings in zip(logits, cases, strict=True)]
    if found != [*expected, NOT_FINITE] or (report["tokens"][:, :5] != np.argsort(-logits)[:, :5]).any():
        return math.inf
    return excess(report["log_sum"], np.log(np.exp(logits.astype(np.float64)).sum(axis=1)), FP32)
