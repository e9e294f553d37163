"""Scheduling for models with recurrent layers, whose state can go forward but never back. Integers only.

A stream keeps its state in a cell. A snapshot is a cell that holds the state after some prefix, and a stream can
reuse a prefix only as far as its longest snapshot. Idle slots' cells serve as snapshots too.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.engine.pacing import Budget
from pumice.engine.pages import TOKEN_BYTES, PagePool, common_tokens
from pumice.engine.scheduler import Batch, Drafts, Scheduler
from pumice.engine.stream import Stream
from pumice.kernels.ops import PAGE_TOKENS
from pumice.models.span import Span, StateUse

LEAST_GAIN = 32  # tokens that a snapshot must save over the one before it


class CellPool(PagePool):
    """Snapshots are named as pages are: by the full pages before their end, and the tokens after those."""

    def latest(self, stream: Stream, end: int) -> tuple[int, int]:
        """The position and cell of the stream's longest snapshot up to `end`, or zeros."""
        for index in range(end // PAGE_TOKENS, -1, -1):
            own = stream.content(index, end)
            for content, cell in reversed(self._followers.get(stream.prefix(index), [])):
                if own.startswith(content):
                    return index * PAGE_TOKENS + len(content) // TOKEN_BYTES, cell
        return 0, 0

    def offer(self, cell: int, stream: Stream, position: int) -> None:
        index = position // PAGE_TOKENS
        name = stream.prefix(index), stream.content(index, position)
        for content, twin in self._followers.get(name[0], []).copy():
            if content == name[1]:
                self.forget(twin)
        self.publish(cell, *name)


@dataclass(slots=True)
class _State:
    cell: int  # the stream's own
    source: int  # where its state is now: its own cell, a snapshot that it holds, or 0 at the start
    position: int  # of that state
    marks: list[int]  # where it will leave snapshots
    drafted: int = 0  # while a draft is in flight: the cell with the state after all of it, and that position
    draft_end: int = 0


class RecurrentScheduler(Scheduler):
    def __init__(self, pages: int, slots: int, logit_rows: int, cells: int) -> None:
        assert cells > slots, "a stream that starts from a snapshot needs two cells"
        super().__init__(pages, slots, logit_rows)
        self.cells = CellPool(cells)
        self._states: dict[Stream, _State] = {}

    def next_batch(self, budget: Budget, drafts: Drafts) -> Batch:
        self.replaying = 0
        batch = super().next_batch(budget, drafts)
        used: list[int] = []  # spans run in any order, so these stay held until all have their cells
        for stream, span in batch.spans.items():
            states = self._plan(stream, span, len(batch.drafts.get(stream, ())), used)
            batch.spans[stream] = replace(span, states=states)
        for cell in used:
            self.cells.release(cell)
        return batch

    def _plan(self, stream: Stream, span: Span, drafted: int, used: list[int]) -> StateUse:
        """Saves the state after the last token that is certain, at the marks before it, and after a draft."""
        state, cells = self._states[stream], self.cells
        source, saves = state.source, {}
        if source and source != state.cell:
            used.append(source)
        state.position = span.position + len(span.tokens) - drafted
        while state.marks and state.marks[0] <= state.position:
            mark = state.marks.pop(0)
            if cells.available:
                cell = saves[mark] = cells.take()
                cells.offer(cell, stream, mark)
                used.append(cell)
        state.source = saves.setdefault(state.position, state.cell)
        if state.source != state.cell:
            cells.hold(state.source)
        if drafted and cells.available:
            state.draft_end = state.position + drafted
            state.drafted = saves[state.draft_end] = cells.take()
        return StateUse(source, saves)

    def _extend(self, stream: Stream, sampled: Sequence[int], draft: Sequence[int]) -> list[int]:
        """If only part of a draft is kept, the next step reads that part again, like a prompt."""
        gained = super()._extend(stream, sampled, draft)
        if draft and not stream.closed and (position := self._settle(stream).position) < stream.computed:
            stream.computed, stream.decoding = position, False
            self.replaying += 1
        return gained

    def _settle(self, stream: Stream) -> _State:
        """Moves on to the state after a draft, if all of it was kept."""
        state = self._states[stream]
        if state.drafted:
            if len(stream.tokens) > state.draft_end:
                state.cell, state.drafted = state.drafted, state.cell
                state.source, state.position = state.cell, state.draft_end
            self.cells.release(state.drafted)
            state.drafted = 0
        return state

    def _reuse(self, stream: Stream, claims: set[tuple[bytes, bytes]], batch: Batch) -> bool:
        """Starts a stream from its longest snapshot whose keys and values are cached too. False if it has to wait."""
        if stream in self._states:
            return True
        end = stream.reusable_end
        found, last, length = self._find(stream, end)
        matched = len(found) * PAGE_TOKENS + length
        position, snapshot = self.cells.latest(stream, matched)
        if self._awaits(stream, position, end):
            return False
        if snapshot:
            self.cells.hold(snapshot)
        if not (self.cells.available and self._adopt(stream, [*found, last], position, batch)):
            if snapshot:
                self.cells.release(snapshot)
            return False
        self._states[stream] = _State(self.cells.take(), snapshot, position, _marks(stream, position, matched))
        self._count_cached(stream, position)
        return True

    def _awaits(self, stream: Stream, position: int, end: int) -> bool:
        """Whether another stream is about to pass a much longer prefix of this one. It is told to leave a snapshot."""
        for other, state in self._states.items():
            if other.decoding:
                continue
            common = min(_common_length(stream, other), end, len(other.tokens) - 1)
            earlier = [state.position, *(mark for mark in state.marks if mark <= common)]
            if common >= max(earlier[-1], position) + LEAST_GAIN:
                insort(state.marks, common)
            if any(position + LEAST_GAIN <= mark <= common for mark in state.marks):
                return True
        return False

    def _adopt(self, stream: Stream, pages: list[int], position: int, batch: Batch) -> bool:
        """Takes the cached pages up to exactly `position`, or none."""
        pool, (full, rest) = self.pool, divmod(position, PAGE_TOKENS)
        stream.pages, stream.computed, stream.published = pages[:full], full * PAGE_TOKENS, full
        for page in stream.pages:
            pool.hold(page)
        if rest:
            self._copy(stream, pages[full], rest, batch)
        if stream.computed < position and not pool.holders[pages[full]]:  # no room for a copy: take the page itself
            pool.hold(pages[full])
            pool.forget(pages[full])
            stream.pages, stream.computed = pages[: full + 1], position
        if stream.computed == position:
            return True
        for page in reversed(stream.pages):
            pool.release(page)
        stream.pages, stream.computed, stream.published = [], 0, 0
        return False

    def _withdraw(self, stream: Stream) -> None:
        super()._withdraw(stream)
        for index in range(len(stream.tokens) // PAGE_TOKENS + 1):
            self.cells.withdraw(stream.prefix(index), stream.content(index, len(stream.tokens)))

    def _evict(self, stream: Stream) -> None:
        """Its cell becomes a snapshot, unless a step submitted ahead has fed it a token that was never read."""
        if stream in self._states:
            state = self._settle(stream)
            if state.source == state.cell and state.position <= len(stream.tokens):
                self.cells.offer(state.cell, stream, state.position)
            for cell in {state.cell, state.source} - {0}:
                self.cells.release(cell)
            del self._states[stream]
        super()._evict(stream)


def _marks(stream: Stream, start: int, matched: int) -> list[int]:
    """Where later prompts are likely to part from this one.

    The next turn does so after the last message, if the template drops the answer's thinking. Another chat does so
    after the first, and a repeat before the last token. Others may do so where this one left the cache.
    """
    if not stream.request.cache_prompt:
        return []
    last = stream.prompt_length - 1
    ends = sorted(end for end in stream.request.boundaries if end <= last)
    shared = [end for end in ends if end <= matched]
    marks = [start]
    for mark in sorted({*ends[:1], *shared[-1:], matched, *ends[-1:], last}):
        if mark >= marks[-1] + LEAST_GAIN:
            marks.append(mark)
    return marks[1:]


def _common_length(one: Stream, other: Stream) -> int:
    """Of the tokens that they may share."""
    end = min(len(one.tokens), len(other.tokens))
    indices = range(end // PAGE_TOKENS + 1)
    page = bisect_left(indices, True, key=lambda index: one.prefix(index) != other.prefix(index)) - 1
    return 0 if page < 0 else page * PAGE_TOKENS + common_tokens(one.content(page, end), other.content(page, end))
