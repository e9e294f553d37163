"""Chooses what each step computes. Integers only: no device, no model."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pumice.engine.pacing import Budget
from pumice.engine.pages import PagePool
from pumice.engine.protocol import FinishReason, Stats
from pumice.engine.stream import Stream
from pumice.engine.windows import WindowPool
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS
from pumice.kernels.sampling import NOT_FINITE
from pumice.models.prefixes import sharing_order
from pumice.models.span import LAST_SAMPLED, Span

LEAST_COPY = 4  # tokens for which copying a page beats computing them
UNREAD = (LAST_SAMPLED,)

Drafts = Mapping[Stream, Sequence[int]]


@dataclass(slots=True)
class Batch:
    spans: dict[Stream, Span] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)  # source and target pages, before the spans
    twin_copies: list[tuple[int, int]] = field(default_factory=list)  # the same in the pool of windows.py
    drafts: dict[Stream, Sequence[int]] = field(default_factory=dict)
    tokens: int = 0
    prompt_tokens: int = 0
    work: float = 0.0  # in the budget's unit


class Scheduler:
    """`next_batch` may run one step ahead of `commit`, unless the step in flight has drafts."""

    def __init__(self, pages: int, slots: int, logit_rows: int, windows: WindowPool | None = None) -> None:
        self.pool, self.windows = PagePool(pages), windows
        self.logit_rows, self.draft_rows = logit_rows, logit_rows - slots
        self.running: list[Stream] = []  # oldest first, and all older than those that wait
        self.waiting: deque[Stream] = deque()
        self.totals = Stats()
        self.replaying = 0  # streams that are answering, but whose next span reads tokens again: see recurrent.py
        self._free_slots = list(range(slots - 1, -1, -1))
        self._refused: Stream | None = None  # did not fit, and nothing has left since

    def add(self, stream: Stream) -> None:
        self.waiting.append(stream)

    def close(self, stream: Stream, finish: FinishReason | None = None) -> None:
        stream.closed, stream.finish = True, finish
        if stream.slot >= 0:
            self._evict(stream)
        else:
            self.waiting.remove(stream)
        if not stream.request.cache_prompt:
            self._withdraw(stream)

    def next_batch(self, budget: Budget, drafts: Drafts) -> Batch:
        self._admit()
        if self.windows:
            self.windows.begin_step(self.running)
        batch = Batch()
        reading = []
        for stream in self.running.copy():
            if not stream.decoding:
                reading.append(stream)
            elif len(stream.tokens) + stream.unread < stream.limit:
                self._decode(stream, drafts.get(stream, ()), batch)
        # Attention reads the pages of a shared prefix only once if its streams are neighbours.
        batch.spans = dict(sorted(batch.spans.items(), key=lambda entry: sharing_order(entry[1])))
        batch.work = budget.width_cost(batch.tokens)
        if reading:
            self._read_prompts(reading, budget, batch)
        return batch

    def commit(self, batch: Batch, sampled: Sequence[int]) -> list[tuple[Stream, int, list[int]]]:
        """Takes one token per logit row, negative where sampling failed.

        Returns each open stream that had rows, with the first of them and the tokens that it gained.
        """
        results = []
        end = 0
        for stream, span in batch.spans.items():
            if not span.logit_rows:
                continue
            start, end = end, end + span.logit_rows
            rows = sampled[start:end]
            failed = min(rows) < 0
            if not stream.closed:
                gained: list[int] = []
                if failed:
                    self.close(stream, "error")
                elif span.position + len(span.tokens) >= stream.prompt_length:
                    draft = batch.drafts.get(stream, ())
                    gained = self._extend(stream, rows if draft else rows[-1:], draft)
                results.append((stream, start, gained))
            if failed and NOT_FINITE in rows:
                self._withdraw(stream)
        return results

    def reserve(self, stream: Stream, count: int) -> bool:
        """Finds pages for a draft of `count` tokens, if that pauses nobody."""
        missing = ceil_div(stream.computed + 1 + count, PAGE_TOKENS) - len(stream.pages)
        if missing > self.pool.available:
            return False
        self._take(stream, missing)
        return True

    def _take(self, stream: Stream, count: int) -> None:
        stream.pages.extend(self.pool.take() for _ in range(count))
        if self.windows:
            self.windows.add(stream)

    def _extend(self, stream: Stream, sampled: Sequence[int], draft: Sequence[int]) -> list[int]:
        """Keeps sampled tokens for as long as the draft foresaw what came before them."""
        stream.unread -= 1
        tokens = stream.tokens
        gained: list[int] = []
        finish: FinishReason | None = None
        for token in sampled[: stream.limit - len(tokens)]:
            gained.append(token)
            if token in stream.stop_tokens:
                finish = "stop"
            if finish or len(gained) > len(draft) or token != draft[len(gained) - 1]:
                break
        tokens.extend(gained)
        self.totals.generated_tokens += len(gained)
        if draft:
            stream.computed = len(tokens) - 1
            stream.drafted += len(draft)
            stream.accepted += len(gained) - 1
            self.totals.drafted_tokens += len(draft)
            self.totals.accepted_tokens += len(gained) - 1
        if finish or len(tokens) >= stream.limit:
            self.close(stream, finish or "length")
        return gained

    def _admit(self) -> None:
        while self.waiting and self._free_slots:
            stream = self.waiting[0]
            if stream.unread or stream is self._refused:
                return
            if self.running and not self._fit([*self.running, stream]):
                self._refused = stream
                return
            self.running.append(self.waiting.popleft())
            stream.slot = self._free_slots.pop()
            stream.started_at = stream.started_at or time.perf_counter()

    def _fit(self, streams: list[Stream]) -> bool:
        """Whether the pool holds all their tokens so far, with common prefixes counted once."""
        room = self.pool.capacity - len(streams)
        if sum(len(stream.tokens) // PAGE_TOKENS for stream in streams) <= room:
            return True
        return len({prefix for stream in streams for prefix in stream.full_prefixes()}) <= room

    def _decode(self, stream: Stream, draft: Sequence[int], batch: Batch) -> None:
        position = stream.computed
        end = position + 1 + len(draft)
        if end > len(stream.pages) * PAGE_TOKENS and not self._grow(stream, end, batch):
            return
        if position // PAGE_TOKENS > stream.published:
            self._publish(stream, position)
        tokens = UNREAD if stream.unread else (stream.tokens[position], *draft)
        batch.spans[stream] = Span(
            stream.slot, tokens, position, stream.pages_to(end), len(tokens), stream.twins.copy()
        )
        batch.tokens += len(tokens)
        if draft:
            batch.drafts[stream] = draft
        stream.computed = end
        stream.unread += 1

    def _read_prompts(self, streams: list[Stream], budget: Budget, batch: Batch) -> None:
        """Shortest first, so that a short request gets through at once; the oldest keeps a share, so none starves."""
        claims: set[tuple[bytes, bytes]] = set()
        ready = [stream for stream in streams if stream.slot >= 0 and self._reuse(stream, claims, batch)]
        if not ready:
            return
        oldest = ready[0]
        room = budget.slice(oldest.computed, budget.tokens, batch.tokens, batch.work)
        kept = min(len(oldest.tokens) - oldest.computed, ceil_div(room, 4))
        spare_rows = self.logit_rows - len(self.running) - sum(map(len, batch.drafts.values()))
        sliced = []
        ready.sort(key=lambda stream: len(stream.tokens) - stream.computed)
        for stream in ready:
            if stream is oldest:
                kept = 0
            start = stream.computed
            work = batch.work + budget.cost(oldest.computed, kept, batch.tokens)
            count = budget.slice(start, len(stream.tokens) - start, batch.tokens + kept, work)
            if stream is ready[-1]:
                count = budget.without_waste(count, batch.tokens)
            if stream is oldest and budget.tokens > batch.tokens:
                count = max(count, 1)
            scoring = stream.scored < stream.prompt_length - 1
            end = min(start + count, stream.scored + spare_rows + 1) if scoring else start + count
            if stream.slot < 0 or end <= start or not self._grow(stream, end, batch):
                continue
            stream.decoding = end == len(stream.tokens)
            rows = max(end - stream.scored, 0) if scoring else int(stream.decoding)
            if scoring:
                stream.scored += rows
                spare_rows -= max(rows - 1, 0)
            batch.spans[stream] = Span(
                stream.slot, stream.tokens[start:end], start, stream.pages_to(end), rows, stream.twins.copy()
            )
            batch.work += budget.cost(start, end - start, batch.tokens)
            batch.tokens += end - start
            batch.prompt_tokens += end - start
            stream.computed = end
            stream.unread += stream.decoding
            sliced.append(stream)
        for stream in sliced:
            self._publish(stream, stream.computed)
        self.totals.prompt_tokens += batch.prompt_tokens

    def _reuse(self, stream: Stream, claims: set[tuple[bytes, bytes]], batch: Batch) -> bool:
        """Skips what is cached. False if an older stream is about to compute its next page, which it waits for."""
        start = stream.computed
        end = stream.reusable_end
        found, source, length = self._find(stream, end)
        for page in found:
            self.pool.hold(page)
        stream.pages += found
        stream.computed += len(found) * PAGE_TOKENS
        stream.published += len(found)
        if self.windows:
            self.windows.follow(stream)
        index = stream.computed // PAGE_TOKENS
        claim = (stream.prefix(index), stream.content(index, len(stream.tokens)))
        # Even for a page's last token, since a stream that went on in a copy would compute all later pages too.
        waits = claim in claims and index == len(stream.pages) and end - stream.computed - length >= LEAST_COPY
        claims.add(claim)
        if not waits and length >= LEAST_COPY:
            self._copy(stream, source, length, batch)
        self._count_cached(stream, stream.computed - start)
        return not waits

    def _count_cached(self, stream: Stream, tokens: int) -> None:
        if not stream.paused:
            stream.cached += tokens
            self.totals.cached_tokens += tokens

    def _find(self, stream: Stream, end: int) -> tuple[list[int], int, int]:
        """The cached pages that the stream goes on with, then one that agrees in part, and for how many tokens."""
        found: list[int] = []
        source = length = 0
        while stream.computed == len(stream.pages) * PAGE_TOKENS:
            index = len(stream.pages) + len(found)
            source, length = self.pool.find(stream.prefix(index), stream.content(index, end))
            if length < PAGE_TOKENS:
                break
            found.append(source)
        if not self.windows or not (found or length):
            return found, source, length
        own = len(stream.pages)
        usable = self.windows.reusable(stream.pages + found, own) - own
        stream.branch_page = max(stream.branch_page, own + len(found))
        for page in found[usable:]:
            if page not in self.windows.twins:
                self.pool.forget(page)  # the stream will compute it again, and that one is to be found instead
        return found[:usable], source, length if usable == len(found) and source in self.windows.twins else 0

    def _copy(self, stream: Stream, source: int, length: int, batch: Batch) -> None:
        self.pool.hold(source)
        # A step's copies run in any order, so one must not overwrite what another reads.
        if self.pool.available and all(self.pool.next_taken != read for read, _ in batch.copies):
            twin = self.windows.lend(source) if self.windows else 0
            self._take(stream, 1)
            batch.twin_copies += [(twin, stream.twins[-1])] if twin else []
            stream.computed += length
            batch.copies.append((source, stream.pages[-1]))
        self.pool.release(source)

    def _grow(self, stream: Stream, end: int, batch: Batch) -> bool:
        """Finds pages up to position `end`, pausing younger streams if it must. False if it has to wait."""
        missing = ceil_div(end, PAGE_TOKENS) - len(stream.pages)
        while missing > self.pool.available:
            youngest = self.running[-1]
            if youngest is stream or youngest in batch.spans:
                return False
            self._evict(youngest)
            youngest.paused = True
            self.waiting.appendleft(youngest)
            self.totals.pauses += 1
        self._take(stream, missing)
        return True

    def _publish(self, stream: Stream, end: int) -> None:
        for index in range(stream.published, ceil_div(end, PAGE_TOKENS)):
            self.pool.publish(stream.pages[index], stream.prefix(index), stream.content(index, end))
        stream.published = end // PAGE_TOKENS

    def _withdraw(self, stream: Stream) -> None:
        for index in range(ceil_div(len(stream.tokens), PAGE_TOKENS)):
            self.pool.withdraw(stream.prefix(index), stream.content(index, len(stream.tokens)))

    def _evict(self, stream: Stream) -> None:
        """Takes its slot and leaves its pages in the cache, the last to be dropped first."""
        self._publish(stream, min(stream.computed, len(stream.tokens)))
        if self.windows:
            self.windows.release(stream)
        for page in reversed(stream.pages):
            self.pool.release(page)
        self.running.remove(stream)
        self._free_slots.append(stream.slot)
        stream.slot, stream.pages, stream.decoding = -1, [], False
        stream.computed = stream.published = 0
        self._refused = None
