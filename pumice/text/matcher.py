"""The engine's side of a grammar: which tokens may come next."""

from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from pumice.errors import PumiceError
from pumice.text.grammar import first_line
from pumice.text.tokenizer import Tokenizer


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, state: llguidance.LLMatcher) -> None:
        self._state = state
        self._check()

    def fill_mask(self, out: NDArray[np.uint32]) -> None:
        """Sets bit `token % 32` of word `token // 32` if the token is allowed, and clears it if not. Tokens that end
        generation are allowed only where the grammar is satisfied. The GIL is released meanwhile."""
        mask = np.frombuffer(self._state.compute_bitmask(), np.uint32)[: len(out)]
        self._check()
        out[: len(mask)] = mask
        out[len(mask) :] = 0

    def accept(self, token: int) -> None:
        self._state.consume_token(token)
        self._check()

    def count_allowed(self, draft: Sequence[int]) -> int:
        """How many tokens from the start of the draft could be accepted in turn. Accepts none."""
        return self._state.validate_tokens(list(draft))

    def rollback(self, tokens: int) -> None:
        self._state.rollback(tokens)
        self._check()

    def _check(self) -> None:
        if self._state.is_error():
            raise PumiceError(f"the grammar cannot be followed: {first_line(self._state.get_error())}")


class _TokenSource:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = None, min(tokenizer.end_of_generation)
        self.tokens = [tokenizer.token_bytes(token) for token in range(max(width, tokenizer.size))]
        for token, piece in enumerate(self.tokens):
            # This prefix says that a token is not text: a grammar can allow it only by id.
            if not piece or tokenizer.is_control(token) or token in tokenizer.end_of_generation:
                self.tokens[token] = b"\xff" + (piece or b"<[%d]>" % token)

    def __call__(self, text: bytes) -> list[int]:
        """Text that a grammar dictates is forced in the tokens that the model knows it by."""
        return self._tokenizer.encode(text.decode(), parse_special=False, follows_text=True)


class Matchers:
    """A vocabulary indexed for grammars. Slow to build, so keep one per model."""

    def __init__(self, tokenizer: Tokenizer, width: int = 0) -> None:
        """`width` is the number of logits, which may exceed the vocabulary."""
        endings = sorted(tokenizer.end_of_generation)
        if not endings:
            raise PumiceError("this model has no end-of-generation token, so it cannot follow a grammar")
        tokenizer.warm()  # now, and not when a mask first needs it
        source = llguidance.TokenizerWrapper(_TokenSource(tokenizer, width))
        self._tokenizer = llguidance.LLTokenizer(source, eos_token=endings)

    def start(self, grammar: str) -> Matcher:
        return Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0))
