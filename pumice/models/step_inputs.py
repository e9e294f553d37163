"""The one block of words that tells a recorded step what to compute, and how spans fill it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.attention import Heads, WorkList
from pumice.dispatcher.attention_work import ITEM_WORDS, Queries, WorkPlan
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.span import LAST_SAMPLED, Span


class StepInputs:
    """The block holds the columns that need logits, tokens, positions, cache places, work lists, then page lists.

    `plans` has for each shape of attention the work plans by the tokens that their kernel was chosen for.
    """

    def __init__(
        self, block: Buffer, width: int, slots: int, logit_rows: int, plans: Mapping[Heads, Mapping[int, WorkPlan]]
    ) -> None:
        self._block, self.width, self._used = block, width, 0
        self.picks, self.tokens, self.positions, self.places = map(self._take, (logit_rows, width, width, width))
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
        places: list[int] = []
        pages: list[int] = []
        lone: list[Queries] = []
        longer: list[Queries] = []
        for span in spans:
            column, count, own_pages = len(tokens), len(span.tokens), span.pages
            own_positions = range(span.position, span.position + count)
            tokens += span.tokens
            if tokens[column] == LAST_SAMPLED:
                tokens[column] = ~span.slot & 0xFFFFFFFF
            positions += own_positions
            places += [own_pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in own_positions]
            picks += range(column + count - span.logit_rows, column + count)
            (lone if count == 1 else longer).append(Queries(column, count, span.position, own_pages, len(pages)))
            pages += own_pages
        parts = [(self.picks, picks), (self.tokens, tokens), (self.positions, positions), (self.places, places)]
        for lists in self.work.values():
            parts += [(work.buffer, work.plan.items(lone if work.tokens == 1 else longer)) for work in lists]
        words = np.zeros(self._used + len(pages), np.uint32)
        for buffer, values in (*parts, (self.pages, pages)):
            assert 4 * len(values) <= buffer.size, "a step's inputs must fit the room that was recorded for them"
            start = (buffer.offset - self._block.offset) // 4
            words[start : start + len(values)] = values
        return words

    def _take(self, words: int) -> Buffer:
        taken = self._block.part(4 * self._used, 4 * words)
        self._used += round_up(words, 4)
        return taken
