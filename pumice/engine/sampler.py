"""Turns rows of logits into tokens on the device."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.dispatcher import Dispatcher
from pumice.dispatcher.launch import Launch
from pumice.engine.protocol import Sampling, TokenLogprobs
from pumice.gpu.commands import Argument, Commands
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import ceil_div
from pumice.kernels.sampling import CHUNKS, EDIT, PLACE, REPORT, SETTINGS

LARGEST = 1e30  # what the kernels take as a setting
COLDEST = 1e-6  # a lower temperature is greedy
MOST_PENALISED = 16_384  # different tokens in a penalty window; a novel has fewer
ROW_EDIT_BYTES = (MOST_PENALISED + 4096) * EDIT.itemsize  # the rest is for biases and DRY

Edits = Mapping[int, float]  # by token


def pack_settings(sampling: Sampling, vocabulary: int, top_logprobs: int | None = None) -> bytes:
    """The part of a row that is the same throughout a request."""
    greedy = sampling.temperature < COLDEST or sampling.top_k == 1
    floats = (sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    return SETTINGS.pack(
        0.0 if greedy else min(sampling.temperature, LARGEST),
        sampling.top_k if 0 < sampling.top_k < vocabulary else 0,
        min(max(sampling.top_p, 0.0), 1.0),
        min(max(sampling.min_p, 0.0), 1.0),
        secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64,
        *(min(max(value, -LARGEST), LARGEST) for value in floats),
        -1 if top_logprobs is None else top_logprobs,
    )


@dataclass(slots=True)
class Rows:
    """What to do with each row of one step's logits, in order."""

    packed: list[bytes] = field(default_factory=list)
    reported: bool = False  # some row wants log probabilities
    masks: dict[int, NDArray[np.uint32]] = field(default_factory=dict)  # by row
    edit_tokens: list[int] = field(default_factory=list)
    edit_values: list[float] = field(default_factory=list)

    def add(self, settings: bytes, position: int, slot: int = -1, given: int = -1) -> None:
        self.packed.append(settings + PLACE.pack(position, slot, given, 0, 0, 0, 0, 0))

    def add_steered(
        self,
        settings: bytes,
        position: int,
        slot: int,
        edits: tuple[Edits, Edits, Edits],
        mask: NDArray[np.uint32] | None = None,
    ) -> None:
        """`edits` are the biases, the counts of recent tokens and the DRY penalties."""
        bounds = [len(self.edit_tokens)]
        for phase in edits:
            self.edit_tokens += phase
            self.edit_values += phase.values()
            bounds.append(len(self.edit_tokens))
        if mask is not None:
            self.masks[len(self.packed)] = mask
        self.packed.append(settings + PLACE.pack(position, slot, -1, mask is not None, *bounds))


@dataclass(frozen=True)
class Logits:
    buffer: Buffer
    rows: int
    stride: int  # a multiple of 4
    vocabulary: int
    last_sampled: Buffer


class Sampler:
    """Serves one step at a time. Its inputs and results are in host memory, so a step copies nothing."""

    def __init__(self, dispatcher: Dispatcher, logits: Logits) -> None:
        self._dispatcher, self._logits = dispatcher, logits
        gpu = dispatcher.gpu
        self._mask_words = ceil_div(logits.vocabulary, 32)
        self._summaries = gpu.memory.allocate(logits.rows * CHUNKS * 8)
        self._rows = gpu.memory.allocate(logits.rows * (SETTINGS.size + PLACE.size), "host")
        self._masks = gpu.memory.allocate(logits.rows * self._mask_words * 4, "host")
        self._edits = gpu.memory.allocate(logits.rows * ROW_EDIT_BYTES, "host")
        self._sampled = gpu.memory.allocate(logits.rows * 4, "host")
        self._reports = gpu.memory.allocate(logits.rows * REPORT.itemsize, "host")
        self._row_bytes, self._tokens = self._rows.bytes.data, self._sampled.bytes.view(np.int32)
        self._recorded: dict[tuple[int, bool, bool, bool], list[Commands]] = {}
        self._step = Rows()
        dispatcher.prepare(lambda: self.launches(1, True, True, True))

    def prepare(self, rows: Rows) -> list[Commands]:
        """The commands to submit after those that make the logits."""
        self._step = rows
        if not rows.packed:
            return []
        packed = b"".join(rows.packed)
        self._row_bytes[: len(packed)] = packed
        for row, mask in rows.masks.items():
            self._masks.bytes.view(np.uint32).reshape(-1, self._mask_words)[row] = mask[: self._mask_words]
        if count := len(rows.edit_tokens):
            edits = self._edits.bytes.view(EDIT)[:count]
            edits["token"], edits["value"] = rows.edit_tokens, rows.edit_values
        key = (len(rows.packed), rows.reported, count > 0, bool(rows.masks))
        if key not in self._recorded:
            self._recorded[key] = self._dispatcher.record(self.launches(*key))
        return self._recorded[key]

    def tokens(self) -> list[int]:
        """One per row, once the commands have run."""
        tokens: list[int] = self._tokens[: len(self._step.packed)].tolist()
        return tokens

    def logprobs(self, row: int, top: int) -> TokenLogprobs:
        report = self._reports.bytes.view(REPORT)[row]
        log_sum, logit = float(report["log_sum"]), float(report["logit"])
        *_, start, _, _, end = PLACE.unpack_from(self._step.packed[row], SETTINGS.size)
        edits = self._edits.bytes.view(EDIT)[start:end]
        if end > start and len(before := edits["value"][edits["token"] == self._tokens[row]]):
            logit = float(before[0])
        alternatives = zip(report["tokens"][:top].tolist(), (report["logits"][:top] - log_sum).tolist(), strict=True)
        return TokenLogprobs(min(logit - log_sum, 0.0), list(alternatives))

    def launches(self, count: int, reported: bool = False, edits: bool = False, masked: bool = False) -> list[Launch]:
        logits = self._logits
        shared: dict[str, Argument] = {"logits": logits.buffer, "rows": self._rows, "stride": logits.stride}
        scan: dict[str, Argument] = shared | {"summaries": self._summaries, "vocabulary": logits.vocabulary}
        pick: dict[str, Argument] = scan | {
            "sampled": self._sampled,
            "last_sampled": logits.last_sampled,
            "reports": self._reports,
        }
        steps: list[tuple[str, Mapping[str, Argument]]] = []
        if reported:
            steps += [("sample_scan", scan), ("sample_pick", pick | {"reporting": 1})]
        if edits:
            steps.append(("sample_edit", shared | {"edits": self._edits, "last_sampled": logits.last_sampled}))
        if edits or masked or not reported:
            steps.append(("sample_scan", scan | {"masks": self._masks, "mask_words": self._mask_words * masked}))
        launches = []
        for name, arguments in [*steps, ("sample_pick", pick)]:
            variant = self._dispatcher.planner.row_variant(name, logits.rows, logits.vocabulary)
            groups = (CHUNKS // variant.constants["workgroup"], count) if name == "sample_scan" else (count,)
            launches.append(Launch(variant, groups, arguments, "sampling"))
        return launches
