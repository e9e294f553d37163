"""The one block of words that tells a recorded step what to compute, and how spans fill it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.attention import Heads, WorkList
from pumice.dispatcher.attention_work import ITEM_WORDS, Item, Prefix, Queries, WorkPlan
from pumice.dispatcher.recurrence import SPAN_WORDS
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.prefixes import LEAST_STREAMS, shared_prefixes
from pumice.models.span import LAST_SAMPLED, Span


def _locate(
    spans: Sequence[Span], page_lists: Sequence[Sequence[int]], listed: list[int]
) -> tuple[list[int], list[Queries]]:
    """Where the spans write and read in one pool. Their page lists are added to `listed`."""
    places: list[int] = []
    sequences = []
    for span, pages in zip(spans, page_lists, strict=True):
        sequences.append(Queries(len(places), len(span.tokens), span.position, pages, len(listed)))
        positions = range(span.position, span.position + len(span.tokens))
        places += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
        listed += pages
    return places, sequences


def _items(lists: Sequence[WorkList], sequences: list[Queries], prefixes: list[Prefix]) -> Iterator[list[Item]]:
    for work in lists:
        if work.of_prefixes:
            items, sequences = work.plan.prefix_items(sequences, prefixes)
            yield items
        else:
            yield work.plan.items([each for each in sequences if (each.tokens == 1) == (work.tokens == 1)])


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

    `plan_for` gives the work plan of a shape of attention's kernel for so many tokens. Unless the step has `prompts`,
    each span is one token. With `sharing` there is a list for the streams' shared prefixes too.
    If sliding-window layers have a pool of `twins` pages, they get places and page lists of their own.
    """

    def __init__(
        self,
        block: Buffer,
        width: int,
        slots: int,
        logit_rows: int,
        plan_for: Mapping[Heads, Callable[[int], WorkPlan]],
        twins: int,
        recurrent: bool,
        prompts: bool,
        sharing: bool,
    ) -> None:
        self._block, self.width, self._used = block, width, 0
        self.picks, self.tokens, self.positions, self.places = map(self._take, (logit_rows, width, width, width))
        self._twins, self.window_places = twins, self._take(width) if twins else self.places
        self.state_spans = self._take(min(width, slots) * SPAN_WORDS * recurrent)
        self.state_saves, self._recurrent = self._take(width * recurrent), recurrent
        self.work: dict[Heads, list[WorkList]] = {}
        self._sharing, lone = sharing, min(width, slots)
        for heads, plan in plan_for.items():
            lists = self.work[heads] = [self._list(1, plan(1), lone, lone)]
            if prompts and width > 1:
                lists.append(self._list(width, plan(width), width, min(width // 2, slots)))
            # A prefix is one more way to split the keys, so rules that forbid splits forbid it too.
            if sharing and lone >= LEAST_STREAMS and not heads.window and plan(1).wanted_items:
                lists.insert(0, self._list(width, plan(width), lone, lone // LEAST_STREAMS, of_prefixes=True))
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
        places, main = _locate(spans, [span.pages for span in spans], pages)
        parts = [(self.picks, picks), (self.tokens, tokens), (self.positions, positions), (self.places, places)]
        windowed, prefixes = main, shared_prefixes(spans) if self._sharing else []
        if self._twins:
            places, windowed = _locate(spans, [self._twins_of(span) for span in spans], pages)
            parts.append((self.window_places, places))
        if self._recurrent:
            parts += zip((self.state_spans, self.state_saves), _state_words(spans), strict=True)
        for heads, lists in self.work.items():
            listed = _items(lists, windowed if heads.window else main, prefixes)
            parts += [(work.buffer, list(chain(*items))) for work, items in zip(lists, listed, strict=True)]
        words = np.zeros(self._used + len(pages), np.uint32)
        for buffer, values in (*parts, (self.pages, pages)):
            assert 4 * len(values) <= buffer.size, "a step's inputs must fit the room that was recorded for them"
            start = (buffer.offset - self._block.offset) // 4
            words[start : start + len(values)] = values
        return words

    def _twins_of(self, span: Span) -> Sequence[int]:
        """Without a list of them, the pool is used as a ring."""
        return span.twins or [page and 1 + index % (self._twins - 1) for index, page in enumerate(span.pages)]

    def _list(self, tokens: int, plan: WorkPlan, columns: int, sequences: int, of_prefixes: bool = False) -> WorkList:
        return WorkList(tokens, plan, self._take(plan.capacity(columns, sequences) * ITEM_WORDS), of_prefixes)

    def _take(self, words: int) -> Buffer:
        taken = self._block.part(4 * self._used, 4 * words)
        self._used += round_up(words, 4)
        return taken
