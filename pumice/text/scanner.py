"""Reading text that is still arriving. A reader is a generator that yields whenever it needs more, so it reads the
same however the text is cut up."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

from pumice.text.markers import Markers

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

BLANKS = re.compile(r"\s*")


@cache
def _markers(words: tuple[str, ...]) -> Markers:
    return Markers(words)


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.starved = False  # since the last `pin`, a reader wanted more than the whole text had
        self._pin: int | None = None
        self._trail: list[str] = []  # read since the pin, and no longer in `text`

    def feed(self, more: str) -> None:
        if self._pin is not None:
            self._trail.append(self.text[self._pin : self.at])
            self._pin = 0
        self.text, self.at = self.text[self.at :] + more, 0

    def pin(self) -> None:
        """Marks the place that `rewind` goes back to."""
        self._pin, self._trail, self.starved = self.at, [], False

    def unpin(self) -> None:
        self._pin, self._trail = None, []

    def rewind(self) -> None:
        assert self._pin is not None
        if self._trail:
            self.text = "".join(self._trail) + self.text
        self.at = self._pin
        self.unpin()

    def advance(self, length: int) -> str:
        text = self.text[self.at : self.at + length]
        self.at += len(text)
        return text

    def until(self, words: tuple[str, ...], sink: Sink, *, consume: bool = True) -> Reader[str | None]:
        """Passes text to the sink up to the first of the words, and returns that word; None at the end."""
        markers = _markers(words)
        while True:
            safe = len(self.text) if self.ended else markers.unfinished(self.text, self.at)
            found = markers.pattern.search(self.text, self.at)
            if found and found.start() < safe:
                sink(self.advance(found.start() - self.at))
                self.at += len(found[0]) if consume else 0
                return found[0]
            sink(self.advance(safe - self.at))
            if not (yield from self._wait()):
                return None

    def take(self, run: re.Pattern[str]) -> Reader[str]:
        """Reads a run of characters of one class."""
        return self.advance((yield from self._look_past(run, 0)))

    def peek(self) -> Reader[str]:
        """Skips whitespace and shows the next character."""
        yield from self.take(BLANKS)
        return self.text[self.at : self.at + 1]

    def accept(self, parts: Iterable[str], *, exact: bool = False) -> Reader[bool]:
        """Reads the parts if they all come next, and otherwise nothing. Unless exact, whitespace may precede each."""
        ahead = 0
        for part in parts if exact else filter(str.strip, parts):
            if not exact:
                ahead = yield from self._look_past(BLANKS, ahead)
            while not self.text.startswith(part, self.at + ahead):
                so_far = self.text[self.at + ahead : self.at + ahead + len(part)]
                if not part.startswith(so_far) or not (yield from self._wait()):
                    return False
            ahead += len(part)
        self.at += ahead
        return True

    def _look_past(self, run: re.Pattern[str], ahead: int) -> Reader[int]:
        while True:
            found = run.match(self.text, self.at + ahead)
            ahead += len(found[0]) if found else 0
            if self.at + ahead < len(self.text) or not (yield from self._wait()):
                return ahead

    def _wait(self) -> Reader[bool]:
        if self.ended:
            self.starved = True
            return False
        yield
        return True
