"""Generated tokens to text, in whole characters, ending before the first stop string."""

import codecs
from collections.abc import Iterable

from pumice.text.markers import Markers
from pumice.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, stops: Iterable[str] = (), shown: frozenset[int] = frozenset()) -> None:
        """Control tokens print nothing, unless they are in `shown` or spell a stop string."""
        stops = tuple(stops)
        self._vocabulary = vocabulary
        self._shown = shown | {vocabulary.ids[stop] for stop in stops if stop in vocabulary.ids}
        self._stops = Markers(stops) if stops else None
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self.stop_word: str | None = None

    def push(self, tokens: Iterable[int]) -> str:
        vocabulary, text = self._vocabulary, ""
        for token in tokens:
            if self.stop_word is not None:
                break
            if token < vocabulary.size and (not vocabulary.is_control(token) or token in self._shown):
                text += self._release(self._decode(vocabulary.token_bytes(token)))
        return text

    def finish(self) -> str:
        """What was held back for a stop string that never came, or for the rest of a character."""
        if self.stop_word is not None:
            return ""
        text = self._release(self._decode(b"", True)) + self._held
        self._held = ""
        return text

    def _release(self, text: str) -> str:
        if self._stops is None:
            return text
        text = self._held + text
        # No pattern here: compiling one for many long stops would hold up every other stream.
        if found := [stop for stop in self._stops.words if stop in text]:
            self.stop_word, self._held = min(found, key=text.find), ""
            return text[: text.find(self.stop_word)]
        safe = self._stops.unfinished(text)
        self._held = text[safe:]
        return text[:safe]
