"""The one block of words that tells a recorded step what to compute, and how spans fill it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.attention import Heads, WorkList
from pumice.dispatcher.attention_work import ITEM_WORDS, Queries, WorkPlan
from pumice.dispatcher.recurrence import SPAN_WORDS
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.span import LAST_SAMPLED, Span


class _Located(NamedTuple):
    places: list[int]
    lone: list[Queries]
    longer: list[Queries]


def _locate(spans: Sequence[Span], page_lists: Sequence[Sequence[int]], listed: list[int]) -> _Located:
    """Where the spans write and read in one pool. Their page lists are added to `listed`."""
    places, lone, longer = located = _Located([], [], [])
    for span, pages in zip(spans, page_lists, strict=True):
        count = len(span.tokens)
        (lone if count == 1 else longer).append(Queries(len(places), count, span.position, pages, len(listed)))
        positions = range(span.position, span.position + count)
        places += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
        listed += pages
    return located


def _state_words(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """The spans, longest first, and each column's cell, as glsl/delta_rule.comp reads them."""
    listed, saves = [], list[int]()
    for span in spans:
        first, (source, cells) = len(saves), span.state_use()
        saves += [0] * len(span.tokens)
        for position, cell in cells.items():
            saves[first + position - span.position - 1] = cell
        listed.append((first, len(saves), source, 0))
    return [word for each in sorted(listed, key=lambda each: each[0] - each[1]) for word in each], saves


class StepInputs:
    """The block holds the columns that need logits, tokens, positions, cache places, work lists, then page lists.

    `plans` has for each shape of attention the work plans by the tokens that their kernel was chosen for.
    If sliding-window layers have a pool of `twins` pages, they get places and page lists of their own.
    """

    def __init__(
        self,
        block: Buffer,
        width: int,
        slots: int,
        logit_rows: int,
        plans: Mapping[Heads, Mapping[int, WorkPlan]],
        twins: int,
        recurrent: bool = False,
    ) -> None:
        self._block, self.width, self._used = block, width, 0
        self.picks, self.tokens, self.positions, self.places = map(self._take, (logit_rows, width, width, width))
        self._twins, self.window_places = twins, self._take(width) if twins else self.places
        self.state_spans = self._take(min(width, slots) * SPAN_WORDS * recurrent)
        self.state_saves, self._recurrent = self._take(width * recurrent), recurrent
        self.work: dict[Heads, list[WorkList]] = {heads: [] for heads in plans}
        for heads, by_tokens in plans.items():
            for tokens, plan in by_tokens.items():
                lone, longer = min(width, slots), min(width // 2, slots)
                items = plan.capacity(lone, lone) if tokens == 1 else plan.capacity(width, longer)
                self.work[heads].append(WorkList(tokens, plan, self._take(items * ITEM_WORDS)))
        self.pages = block.part(4 * self._used)

    def words(self, spans: Sequence[Span]) -> NDArray[np.uint32]:
        """Padding columns compute token 0 at place 0, which is in the scratch page."""
        picks: list[int] = []
        tokens: list[int] = []
        positions: list[int] = []
        for span in spans:
            column, count = len(tokens), len(span.tokens)
            tokens += span.tokens
            if tokens[column] == LAST_SAMPLED:
                tokens[column] = ~span.slot & 0xFFFFFFFF
            positions += range(span.position, span.position + count)
            picks += range(column + count - span.logit_rows, column + count)
        pages: list[int] = []
        main = windowed = _locate(spans, [span.pages for span in spans], pages)
        parts = [(self.picks, picks), (self.tokens, tokens), (self.positions, positions), (self.places, main.places)]
        if self._twins:
            windowed = _locate(spans, [self._twins_of(span) for span in spans], pages)
            parts.append((self.window_places, windowed.places))
        if self._recurrent:
            parts += zip((self.state_spans, self.state_saves), _state_words(spans), strict=True)
        for heads, lists in self.work.items():
            _, lone, longer = windowed if heads.window else main
            parts += [(work.buffer, work.plan.items(lone if work.tokens == 1 else longer)) for work in lists]
        words = np.zeros(self._used + len(pages), np.uint32)
        for buffer, values in (*parts, (self.pages, pages)):
            assert 4 * len(values) <= buffer.size, "a step's inputs must fit the room that was recorded for them"
            start = (buffer.offset - self._block.offset) // 4
            words[start : start + len(values)] = values
        return words

    def _twins_of(self, span: Span) -> Sequence[int]:
        """Without a list of them, the pool is used as a ring."""
        return span.twins or [page and 1 + index % (self._twins - 1) for index, page in enumerate(span.pages)]

    def _take(self, words: int) -> Buffer:
        taken = self._block.part(4 * self._used, 4 * words)
        self._used += round_up(words, 4)
        return taken
