"""Where an editor's code completion ends: at a line that is indented too little, or at a line's end once time is up."""

import time


class LineLimit:
    def __init__(self, least_indent: int, seconds: float) -> None:
        """Either may be 0 for no limit. The time counts from the first text."""
        self._least_indent, self._seconds = least_indent, seconds
        self._started: float | None = None
        self._indent: int | None = None  # of the new line, until it has more than blanks
        self.reached = False

    def push(self, text: str) -> str:
        """The part of the text that comes before the limit."""
        if self.reached:
            return ""
        self._started = self._started or time.monotonic()
        late = 0 < self._seconds < time.monotonic() - self._started
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._least_indent:
                self.reached = True
                return text[:index]
            self._indent = 0 if character == "\n" else None
            if late and character == "\n":
                self.reached = True
                return text[: index + 1]
        return text
