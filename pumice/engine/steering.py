"""What a request's settings and history do to each row of its logits: biases, penalties, DRY and grammar."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pumice.engine.protocol import Output, Sampling, TokenLogprobs
from pumice.engine.sampler import LARGEST, MOST_PENALISED, Rows, Sampler, pack_settings
from pumice.engine.stream import Stream
from pumice.errors import PumiceError
from pumice.kernels.kernel import ceil_div
from pumice.models.span import LAST_SAMPLED, Span

if TYPE_CHECKING:
    from pumice.text.matcher import Matcher

# These bound DRY's cost on text that is all repeats.
LONGEST_REPEAT = 64  # the penalty stops growing this far past the allowed length
MOST_REPEATS = 2048  # the latest are followed


class Window:
    """Counts of the last `size` tokens before a position that only moves forward, or of as many as fit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.counts: dict[int, int] = {}
        self._start = self._end = 0

    def move(self, tokens: Sequence[int], position: int) -> None:
        start, counts = max(position - self.size, 0), self.counts
        if start >= self._end:
            counts.clear()
            self._start = self._end = start
        for token in tokens[self._end : position]:
            counts[token] = counts.get(token, 0) + 1
        self._end = min(position, len(tokens))
        while self._start < start or len(counts) > MOST_PENALISED:
            token = tokens[self._start]
            counts[token] -= 1
            if not counts[token]:
                del counts[token]
            self._start += 1

    def copy(self) -> "Window":
        twin = Window(self.size)
        twin.counts, twin._start, twin._end = self.counts.copy(), self._start, self._end
        return twin


def dry_penalties(tokens: "array[int]", sampling: Sampling, spell: Callable[[int], bytes]) -> dict[int, float]:
    """Penalises each token that would lengthen a repeat of earlier text, exponentially in the repeat's length."""
    recent = np.array(tokens[-sampling.dry_penalty_last_n :] if sampling.dry_penalty_last_n > 0 else tokens)
    breakers = [breaker.encode(errors="replace") for breaker in sampling.dry_sequence_breakers if breaker]
    longest = np.zeros(len(recent), np.int32)
    following = np.arange(1, len(recent))  # the positions that come after a repeat of the last `length` tokens
    tail = b""
    for length in range(1, min(len(recent), sampling.dry_allowed_length + LONGEST_REPEAT)):
        tail = spell(int(recent[-length])) + tail
        following = following[following >= length]
        following = following[recent[following - length] == recent[-length]]
        if not len(following) or any(breaker in tail for breaker in breakers):
            break
        if length >= sampling.dry_allowed_length:
            longest[following] = length
        if length > 1:
            following = following[-MOST_REPEATS:]
    found = np.flatnonzero(longest)
    found = found[np.argsort(longest[found], kind="stable")][-MOST_REPEATS:]
    lengths = dict(zip(recent[found].tolist(), longest[found].tolist(), strict=True))
    scale, growth, most = math.log(sampling.dry_multiplier), math.log(sampling.dry_base), math.log(LARGEST / 2)
    return {
        token: -math.exp(min(scale + growth * (length - sampling.dry_allowed_length), most))
        for token, length in lengths.items()
        if not any(breaker in spell(token) for breaker in breakers)
    }


class Steering:
    def __init__(self, stream: Stream, vocabulary: int, spell: Callable[[int], bytes]) -> None:
        request, sampling = stream.request, stream.request.sampling
        self.stream, self._vocabulary, self._spell = stream, vocabulary, spell
        self._top = request.logprobs or 0
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._reported = request.logprobs is not None or request.prompt_logprobs
        self.settings = pack_settings(sampling, vocabulary, self._top if self._reported else None)

        self._biases: dict[int, float] = {}
        # A grammar that is complete allows nothing but the end.
        banned = request.stop_tokens if sampling.ignore_eos and request.grammar is None else ()
        for token, bias in (*sampling.logit_bias, *((token, -math.inf) for token in banned)):
            self._biases[token] = self._biases.get(token, 0.0) + min(bias, LARGEST)
        self._biases = {token: max(bias, -2 * LARGEST) for token, bias in self._biases.items()}
        penalised = sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        size = stream.limit if sampling.repeat_last_n < 0 else sampling.repeat_last_n
        self._window = Window(size) if penalised and size else None
        self._dry = sampling.dry_multiplier > 0 and sampling.dry_base >= 1 and sampling.dry_penalty_last_n != 0

        self.matcher: Matcher | None = None  # set before the first row, if the request has a grammar
        self._matched = stream.prompt_length
        self.error: str | None = None
        # Such rows cannot be written until the previous step has been read.
        self.needs_last_token = self._dry or request.grammar is not None
        self._plain = not (self.needs_last_token or self._biases or self._window)

    def add_rows(self, rows: Rows, span: Span, draft: Sequence[int]) -> None:
        stream = self.stream
        end = span.position + len(span.tokens)
        rows.reported |= self._reported
        for position in range(end - span.logit_rows + 1, end + 1):
            if position < stream.prompt_length:
                rows.add(self.settings, position, given=stream.tokens[position])
            elif self._plain or stream.closed:
                rows.add(self.settings, position, span.slot if position == end else -1)
            else:
                self._add_steered(rows, position, span.slot, draft)
                return

    def report(self, output: Output, sampler: Sampler, row: int, span: Span) -> None:
        """Adds the log probabilities that the request asked for. Those of the prompt wait for the first output."""
        request = self.stream.request
        first_position = span.position + len(span.tokens) - span.logit_rows + 1
        scored = min(max(self.stream.prompt_length - first_position, 0), span.logit_rows)
        found = [sampler.logprobs(row + index, self._top) for index in range(scored + len(output.tokens))]
        self._prompt_logprobs += found[:scored]
        if request.logprobs is not None:
            output.logprobs = found[scored:]
        if request.prompt_logprobs and not self.stream.first_token_at:
            output.prompt_logprobs = self._prompt_logprobs

    def allowed(self, draft: Sequence[int]) -> Sequence[int]:
        """The start of the draft that the grammar accepts."""
        try:
            return draft[: self._caught_up().count_allowed(list(draft))] if self.matcher and draft else draft
        except PumiceError as error:
            self.error = str(error)
            return ()

    def _add_steered(self, rows: Rows, first: int, slot: int, draft: Sequence[int]) -> None:
        tokens, window = self.stream.tokens, self._window
        for index in range(len(draft) + 1):
            if index == 1:
                tokens, window = tokens + array("i", draft), window and window.copy()
            position = first + index
            counts: dict[int, int] = {}
            if window:
                window.move(tokens, position)
                counts = window.counts if position <= len(tokens) else window.counts | {LAST_SAMPLED: 0}
            dry = dry_penalties(tokens[:position], self.stream.request.sampling, self._spell) if self._dry else {}
            mask = self._mask(draft[:index]) if self.matcher else None
            owner = slot if index == len(draft) else -1
            rows.add_steered(self.settings, position, owner, (self._biases, counts, dry), mask)

    def _caught_up(self) -> "Matcher":
        assert self.matcher
        for token in self.stream.tokens[self._matched :]:
            self.matcher.accept(token)
            self._matched += 1
        return self.matcher

    def _mask(self, drafted: Sequence[int]) -> NDArray[np.uint32]:
        """A grammar that fails bans every token, which ends the request."""
        mask = np.zeros(ceil_div(self._vocabulary, 32), np.uint32)
        try:
            matcher = self._caught_up()
            for token in drafted:
                matcher.accept(token)
            matcher.fill_mask(mask)
            if drafted:
                matcher.rollback(len(drafted))
        except PumiceError as error:
            self.error = self.error or str(error)
        return mask * (self.error is None)
