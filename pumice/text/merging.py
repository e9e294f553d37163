"""Builds the `tokenizers` model that turns plain text, with no special tokens in it, into ids."""

import re
from collections.abc import Iterator

import tokenizers
from tokenizers import pre_tokenizers

from pumice.errors import PumiceError
from pumice.text.splitting import SPACE_MARK
from pumice.text.vocabulary import Kind, Vocabulary, read_array

_BATCH = 1024  # texts at a time; the library's results take about 100 bytes a token


class Merger:
    def __init__(self, vocabulary: Vocabulary) -> None:
        splitting = vocabulary.splitting
        merges = _merges_from_scores(vocabulary) if splitting.by_scores else _stored_merges(vocabulary)
        try:
            model = tokenizers.models.BPE(
                vocabulary.ids, merges, ignore_merges=splitting.whole_words, byte_fallback=not splitting.byte_level
            )
        except Exception as error:  # the library raises nothing narrower
            raise PumiceError(f"the model's vocabulary and merges do not agree: {str(error)[:200]!r}") from None
        self._backend = tokenizers.Tokenizer(model)
        if splitting.byte_level:
            steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self._backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
            word_break = "(?<=[a-z]) (?=[a-z])|(?<=[\u4e00-\u9fa5])\u3002"  # where every family ends a word
        else:
            # These families merge across spaces. Cutting where no token spans the cut changes nothing, and lets
            # the library cache words.
            joiners = set(re.findall(f"(.){SPACE_MARK}", "\n".join(vocabulary.spellings))) | {SPACE_MARK}
            word_break = f"(?<![{re.escape(''.join(joiners))}]){SPACE_MARK}"
            self._backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(word_break), "merged_with_next")
        self.word_break = re.compile(word_break)  # text may be cut before a match and merged in parts

    def merge(self, texts: list[str]) -> Iterator[list[int]]:
        """Runs on all cores, without the GIL."""
        for start in range(0, len(texts), _BATCH):
            for encoding in self._backend.encode_batch_fast(texts[start : start + _BATCH], add_special_tokens=False):
                yield encoding.ids


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    merges = read_array(vocabulary.metadata, "merges", (str,))
    return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in merges]


def _merges_from_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored token: every way to make one is a merge."""
    scores: list[float] = [0.0] * vocabulary.size
    if "tokenizer.ggml.scores" in vocabulary.metadata:
        scores = read_array(vocabulary.metadata, "scores", (int, float), vocabulary.size)
    ids, spellings = vocabulary.ids, vocabulary.spellings
    normal = [token for token, kind in enumerate(vocabulary.kinds) if kind == Kind.NORMAL]
    # Equal scores go to the leftmost pair. In a run of one character that is the pair with the longest left side.
    normal.sort(key=lambda token: (-scores[token], -len(spellings[token])))
    return [
        (word[:cut], word[cut:])
        for word in map(spellings.__getitem__, normal)
        for cut in range(len(word) - 1, 0, -1)
        if word[:cut] in ids and word[cut:] in ids
    ]
