"""Finding fixed strings in text: in a whole prompt, or in a stream where one may be only half there."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

_NOTHING = "(?!)"
_MAX_TREE_DEPTH = 48


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Captures the longest of the words. Shaped as a tree, so that thousands of them cost no more than a few."""
    return re.compile(f"({_tree(set(words) - {''}, 0) or _NOTHING})")


def _tree(words: set[str], depth: int) -> str:
    if len(words) == 1 or depth > _MAX_TREE_DEPTH:
        return f"(?:{'|'.join(map(re.escape, sorted(words, reverse=True)))})"
    tails = defaultdict(set)
    for word in words - {""}:
        tails[word[0]].add(word[1:])
    heads = defaultdict(list)
    for head, tail in tails.items():
        # `re` skips quickly to a first character only if each branch opens with a single one.
        heads[_tree(tail, depth + 1), "" if depth else head].append(re.escape(head))
    branches = "|".join(f"[{''.join(letters)}]{rest}" for (rest, _), letters in heads.items())
    return f"(?:{branches})?" if "" in words else branches and f"(?:{branches})"


class Markers:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted(set(words) - {""})
        self._longest = max(map(len, self.words), default=0)
        letters = "".join(sorted({word[0] for word in self.words}))
        self._first_letters = re.compile(f"[{re.escape(letters)}]" if letters else _NOTHING)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return any_of(self.words)

    def unfinished(self, text: str, start: int = 0) -> int:
        """Where the end of the text could still grow into a marker; its length if nowhere."""
        for letter in self._first_letters.finditer(text, max(start, len(text) - self._longest + 1)):
            tail = text[letter.start() :]
            above = bisect_right(self.words, tail)
            if above < len(self.words) and self.words[above].startswith(tail):
                return letter.start()
        return len(text)
