"""Text to token ids, as llama.cpp does it, remembering recent text so that a growing chat pays only for what is new."""

import random
import re
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pumice.errors import PumiceError
from pumice.text.markers import any_of
from pumice.text.splitting import SPACE_MARK
from pumice.text.vocabulary import Kind, Vocabulary

if TYPE_CHECKING:
    from pumice.text.merging import Merger

# Put inside a special token's spelling to keep it plain text. No valid text holds lone surrogates; they are random
# because a template may print them escaped, and that spelling must not be in a user's text either.
GUARD = "".join(chr(random.randrange(0xDC00, 0xE000)) for _ in range(4))
_ESCAPED_GUARD = ascii(GUARD)[1:-1]

NOT_UNICODE = "the text is not valid Unicode: it has a lone surrogate"
MAX_UNBROKEN_CHARACTERS = 2 << 20  # the library's regular expressions give up at a few times this
_CHUNK_CHARACTERS = 1024
_CACHE_BYTES = 32 << 20  # for each of two generations, roughly
_SPECIAL_KINDS = frozenset({Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED})


def unguard(text: str) -> str:
    return text.replace(GUARD, "").replace(_ESCAPED_GUARD, "")


class Tokenizer(Vocabulary):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self.specials = {self.spellings[t]: t for t, kind in enumerate(self.kinds) if kind in _SPECIAL_KINDS}
        self._splitters: dict[bool, re.Pattern[str]] = {}
        self._space_prefix = self.splitting.by_scores and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        self._eats_space: set[str] = set()
        if re.search("phi-?3", str(metadata.get("general.name", "")), re.IGNORECASE):
            self._eats_space = self.specials.keys() - {"<unk>", "<s>", "<|endoftext|>"}
        self._merger: Merger | None = None
        self._building = threading.Lock()
        self._recent: dict[str, array[int]] = {}
        self._older: dict[str, array[int]] = {}
        self._recent_bytes = 0

    def warm(self) -> "Merger":
        """Builds the merge tables now, if that has not been done. The first `encode` would otherwise."""
        with self._building:
            if self._merger is None:
                from pumice.text.merging import Merger

                self._merger = Merger(self)
            return self._merger

    def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, follows_text: bool = False
    ) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. `parse_special` reads spellings of control tokens
        as those tokens; user-defined tokens are always read. `follows_text` leaves out the space that SentencePiece
        puts before a text."""
        pieces = list(self._pieces(text, parse_special, self._space_prefix and not follows_text))
        merged = self._merge({piece for piece in pieces if isinstance(piece, str)})
        tokens = array("i")
        for piece in pieces:
            if isinstance(piece, str):
                tokens += merged[piece]
            else:
                tokens.append(piece)
        if add_special and self.add_eos and self.eos is not None:
            tokens.append(self.eos)
        return self.with_bos(tokens.tolist()) if add_special else tokens.tolist()

    def infill(self, prefix: str, suffix: str, prompt: str = "", extra: Iterable[tuple[str, str]] = ()) -> list[int]:
        """A fill-in-the-middle prompt. `extra` holds other files of the project, as (name, text)."""
        if not self.has_fim:
            raise PumiceError("this model has no fill-in-the-middle tokens")

        def part(role: str, text: str) -> list[int]:
            return [*([self.fim[role]] if role in self.fim else []), *self.encode(text, parse_special=False)]

        by_file = "separator" in self.fim
        tokens = self.with_bos([])
        if "repository" in self.fim:
            tokens += part("repository", "myproject\n")
        for name, text in extra:
            tokens += part("separator", f"{name}\n" if by_file else "\n\n--- snippet ---\n\n") + part("", text)
        if by_file:
            tokens += part("separator", "filename\n")
        return tokens + part("prefix", prefix) + part("", prompt) + part("suffix", suffix) + part("middle", "")

    def _splitter(self, parse_special: bool) -> re.Pattern[str]:
        if parse_special not in self._splitters:
            pattern = any_of(word for word, t in self.specials.items() if parse_special or not self.is_control(t))
            if self.splitting.whole_newlines:
                pattern = re.compile(f"({pattern.pattern[1:-1]}|\n+)")
            self._splitters[parse_special] = pattern
        return self._splitters[parse_special]

    def _pieces(self, text: str, parse_special: bool, space_prefix: bool) -> Iterator[int | str]:
        """Special tokens, and the text between them in chunks that merge independently."""
        word_break = self.warm().word_break
        parts = self._splitter(parse_special).split(text)
        for index, part in enumerate(parts):
            if index % 2 and part in self.ids:
                yield self.ids[part]
                continue
            if index and parts[index - 1] in self._eats_space:
                part = part.lstrip(" \t\n\r\v\f")
            if not part:
                continue
            part = unguard(part)
            if not self.splitting.byte_level:
                part = (" " * space_prefix + part).replace(" ", SPACE_MARK)
            start = 0
            while cut := word_break.search(part, start + _CHUNK_CHARACTERS):
                yield part[start : cut.start()]
                start = cut.start()
            yield part[start:]

    def _merge(self, chunks: set[str]) -> dict[str, "array[int]"]:
        if self._recent_bytes > _CACHE_BYTES:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        recent, older = self._recent, self._older
        found = {chunk: known for chunk in chunks if (known := recent.get(chunk) or older.get(chunk))}
        if missing := list(chunks - found.keys()):
            if max(map(len, missing)) > MAX_UNBROKEN_CHARACTERS:
                raise PumiceError(f"the text has over {MAX_UNBROKEN_CHARACTERS} characters with no break between words")
            try:
                merged = self.warm().merge(missing)
                found.update((chunk, array("i", ids)) for chunk, ids in zip(missing, merged, strict=True))
            except (TypeError, UnicodeError):
                raise PumiceError(NOT_UNICODE) from None
        for chunk, ids in found.items():
            if chunk not in recent and self._recent_bytes <= _CACHE_BYTES > len(chunk) * 8:
                recent[chunk] = ids
                self._recent_bytes += 200 + 2 * len(chunk) + 4 * len(ids)
        return found
