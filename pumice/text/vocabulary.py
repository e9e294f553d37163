"""What each token of a GGUF vocabulary is: its bytes, its kind, and its role in starting and ending text."""
# ruff: noqa: RUF001

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from pumice.errors import PumiceError
from pumice.text.splitting import SPACE_MARK, splitting_for


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Converters often leave these roles out of the metadata, so they are also found by spelling.
_ENDINGS = """<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <|return|> <|call|> <end_of_turn>
    <eos> <turn|> <|tool_response> </s> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> <｜end▁of▁sentence｜>"""
_FILL_IN = {  # role: (metadata names, spellings)
    "prefix": (
        "prefix fim_pre",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>",
    ),
    "suffix": (
        "suffix fim_suf",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>",
    ),
    "middle": ("middle fim_mid", "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>"),
    "pad": ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    "repository": ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "separator": ("fim_sep", "<|file_sep|>"),
}
_CHANNEL_MARKERS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")

# Byte-level BPE spells the 68 unprintable bytes as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def read_array(metadata: Mapping[str, Any], name: str, kinds: tuple[type, ...], length: int = 0) -> list[Any]:
    """A copy of the array tokenizer.ggml.NAME, which must hold `length` or more values of these kinds."""
    value = metadata.get(f"tokenizer.ggml.{name}")
    value = value.tolist() if value is not None and hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or len(value) < length or (value and not isinstance(value[0], kinds)):
        raise PumiceError(f"the model's tokenizer.ggml.{name} is missing or damaged")
    return list(value)


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.splitting = splitting_for(metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre"))
        self.spellings: list[str] = read_array(metadata, "tokens", (str,), 1)
        self.size = len(self.spellings)
        self.ids = dict(zip(self.spellings, range(self.size), strict=True))
        self.kinds: list[int] = [Kind.NORMAL] * self.size
        if "tokenizer.ggml.token_type" in metadata:
            self.kinds = read_array(metadata, "token_type", (int,), self.size)[: self.size]

        scored = self.splitting.by_scores
        self.bos = self._declared("bos", default=1 if scored else None)
        self.eos = self._declared("eos", default=2 if scored else None)
        self.bos_text = "" if self.bos is None else self.spellings[self.bos]
        self.eos_text = "" if self.eos is None else self.spellings[self.eos]
        wants_bos = metadata.get("tokenizer.ggml.add_bos_token", self.splitting.add_bos) or self.splitting.force_bos
        self.add_bos = bool(wants_bos)
        self.add_eos = bool(metadata.get("tokenizer.ggml.add_eos_token"))
        self.fim = self._find_fill_in()
        self.has_fim = {"prefix", "suffix", "middle"} <= self.fim.keys()
        self.end_of_generation = self._find_endings()
        self._bytes: dict[int, bytes] = {}

    def is_control(self, token: int) -> bool:
        return self.kinds[token] in (Kind.CONTROL, Kind.UNKNOWN)

    def token_bytes(self, token: int) -> bytes:
        """A token's text, control tokens spelled out. An id in the output layer's padding has none."""
        known = self._bytes.get(token)
        if known is None:
            if not 0 <= token < self.size:
                return b""
            known = self._bytes[token] = self._spell(self.spellings[token], self.kinds[token])
        return known

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise PumiceError(f"token ids must be from 0 to {self.size - 1}")
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def with_bos(self, tokens: list[int]) -> list[int]:
        """If the model wants one, and the tokens do not open with it."""
        return [self.bos, *tokens] if self.add_bos and self.bos is not None and tokens[:1] != [self.bos] else tokens

    def _spell(self, spelling: str, kind: int) -> bytes:
        try:
            if kind == Kind.NORMAL and self.splitting.byte_level:
                return spelling.translate(_TO_LATIN1).encode("latin-1")
            if kind == Kind.BYTE:
                return bytes.fromhex(spelling[3:5])
        except ValueError:  # an added token, stored as plain text under the wrong kind
            return spelling.encode(errors="replace")
        if kind == Kind.NORMAL:
            spelling = spelling.replace(SPACE_MARK, " ")
        return b"" if kind == Kind.UNUSED else spelling.encode(errors="replace")

    def _declared(self, *names: str, default: int | None = None) -> int | None:
        candidates = [*(self.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in names), default]
        return next((token for token in candidates if isinstance(token, int) and 0 <= token < self.size), None)

    def _as_control(self, spellings: list[str]) -> list[int]:
        """The tokens with these spellings, which are control tokens whatever the file says."""
        found = [self.ids[spelling] for spelling in spellings if spelling in self.ids]
        for token in found:
            self.kinds[token] = Kind.CONTROL
        return found

    def _find_fill_in(self) -> dict[str, int]:
        roles = {}
        for role, (names, spellings) in _FILL_IN.items():
            declared = self._declared(*names.split())
            if found := [declared] if declared is not None else self._as_control(spellings.split()):
                roles[role] = found[0]
        return roles

    def _find_endings(self) -> frozenset[int]:
        endings, always_shown = _ENDINGS.split(), list(_CHANNEL_MARKERS)
        if "<|return|>" in self.ids and "<|call|>" in self.ids:
            endings.remove("<|end|>")  # in harmony it ends a message, and the turn goes on
            always_shown.append("<|end|>")
        if "<|tool_response>" in self.ids:
            endings.remove("</s>")  # in Gemma 4 it is the HTML tag
        for spelling in self.ids.keys() & always_shown:
            self.kinds[self.ids[spelling]] = Kind.USER_DEFINED
        declared = [self.eos, self._declared("eot"), self._declared("eom")]
        declared += [self.fim.get(role) for role in ("pad", "repository", "separator")]
        if "tokenizer.ggml.eos_token_ids" in self.metadata:
            declared += [
                token for token in read_array(self.metadata, "eos_token_ids", (int,)) if 0 <= token < self.size
            ]
        return frozenset(self._as_control(endings)) | {token for token in declared if token is not None}
