"""The books of a second, smaller pool, for sliding-window layers. Integers only.

A page of the main pool may have a twin here, with the same tokens. A stream pins the twins of its last pages, and
lets the others go. A prefix can be reused only if the twins of the window before its end are still there.
"""

from collections import Counter, OrderedDict

from pumice.engine.stream import Stream
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS

# Besides its window, a stream pins a page to rewind into, the one being written, the ends of a slice and of a
# draft, and the source of a copy.
OTHER_PINS = 5
SPARE_WINDOWS = 2  # kept for reuse even when every slot is busy


def pages_behind(window: int) -> int:
    """How many pages before its own a token may read."""
    return ceil_div(window - 1, PAGE_TOKENS)


def window_pages(window: int, slots: int, step_tokens: int) -> int:
    """So many that no stream ever waits for one."""
    behind = pages_behind(window)
    return slots * (behind + OTHER_PINS) + ceil_div(step_tokens, PAGE_TOKENS) + SPARE_WINDOWS * (behind + 2)


class WindowPool:
    """Twins 1 to `capacity`; 0 is the model's scratch."""

    def __init__(self, capacity: int, window: int) -> None:
        self.behind = pages_behind(window)
        self.twins: dict[int, int] = {}
        self.pins: Counter[int] = Counter()
        self._free = list(range(capacity, 0, -1))
        # Unpinned pages, oldest first. Those that a stream merely passed go before those where another may start.
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._copied: list[int] = []

    def reusable(self, pages: list[int], least: int) -> int:
        """The most of `pages` that a stream can go on from. The first `least` are known to do."""
        best = run = 0
        for count, page in enumerate(pages, 1):
            run = run + 1 if page in self.twins else 0
            if run >= min(count, self.behind):
                best = count
        return max(best, least)

    def follow(self, stream: Stream) -> None:
        """Pins the twins of pages that the stream has just reused, where it can still read them."""
        self.slide(stream)
        for index in range(len(stream.twins), len(stream.pages)):
            page = stream.pages[index]
            wanted = index >= stream.first_twin and page in self.twins
            stream.twins.append(self._pin(page) if wanted else 0)

    def add(self, stream: Stream) -> None:
        """Gives twins to the pages that the stream has just taken."""
        stream.twins += map(self._pin, stream.pages[len(stream.twins) :])

    def lend(self, page: int) -> int:
        """The twin of a page that this step copies."""
        self._copied.append(page)
        return self._pin(page)

    def begin_step(self, streams: list[Stream]) -> None:
        while self._copied:
            self._unpin(self._copied.pop(), self._kept)
        for stream in streams:
            self.slide(stream)

    def slide(self, stream: Stream) -> None:
        self._let_go(stream, stream.computed // PAGE_TOKENS - self.behind - 1, everything=False)

    def release(self, stream: Stream) -> None:
        self._let_go(stream, len(stream.twins), everything=True)
        stream.twins, stream.first_twin = [], 0

    def _let_go(self, stream: Stream, end: int, everything: bool) -> None:
        # The next turn may differ from the answer on, and the next request may branch where this one did.
        starts = (stream.prompt_length // PAGE_TOKENS, stream.branch_page)
        for index in range(stream.first_twin, min(end, len(stream.twins))):
            if stream.twins[index]:
                useful = everything or any(0 <= start - index <= self.behind + 1 for start in starts)
                self._unpin(stream.pages[index], self._kept if useful else self._passed)
                stream.twins[index] = 0
        stream.first_twin = max(stream.first_twin, end)

    def _pin(self, page: int) -> int:
        if page not in self.twins:
            if not self._free:
                self._free.append(self.twins.pop((self._passed or self._kept).popitem(last=False)[0]))
            self.twins[page] = self._free.pop()
        self._passed.pop(page, None)
        self._kept.pop(page, None)
        self.pins[page] += 1
        return self.twins[page]

    def _unpin(self, page: int, queue: OrderedDict[int, None]) -> None:
        self.pins[page] -= 1
        if not self.pins[page]:
            del self.pins[page]
            queue[page] = None
