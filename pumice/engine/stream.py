"""One open request as the scheduler sees it."""

import os
import time
from array import array
from hashlib import blake2b

from pumice.engine.pages import chain
from pumice.engine.protocol import FinishReason, Request, Usage
from pumice.kernels.kernel import ceil_div
from pumice.kernels.ops import PAGE_TOKENS


class Stream:
    def __init__(self, request: Request, context: int) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)  # then those that were sampled and read back
        self.prompt_length = len(self.tokens)
        wanted = context if request.max_tokens is None else self.prompt_length + request.max_tokens
        self.limit = min(wanted, context)
        self.stop_tokens = frozenset(request.stop_tokens)

        self.slot = -1  # while queued or paused
        self.pages: list[int] = []
        # For windows.py: the pages' twins, 0 before the first pinned one; and where the cache's prefix ended.
        self.twins: list[int] = []
        self.first_twin = self.branch_page = 0
        self.published = 0  # full pages offered for reuse
        self.computed = 0  # positions whose keys and values are written, or will be by a submitted step
        self.unread = 0  # sampled tokens that are still on the device
        self.decoding = False
        self.paused = False  # ever
        # The position before which no logits are wanted.
        self.scored = 0 if request.prompt_logprobs else self.prompt_length - 1
        self.closed = False
        self.finish: FinishReason | None = None

        # A private salt lets a request that shuns the cache still resume from its own pages after a pause.
        salt = request.cache_salt.encode(errors="surrogatepass") if request.cache_prompt else os.urandom(16)
        self._prefixes = [blake2b(salt, digest_size=20, person=b"salt").digest()]

        self.cached = self.drafted = self.accepted = 0
        self.arrived_at = time.perf_counter()
        self.started_at = self.first_token_at = 0.0

    @property
    def reusable_end(self) -> int:
        """How far the cache may serve it: logits that are wanted have to be computed."""
        return self.scored if self.scored < self.prompt_length - 1 else len(self.tokens) - 1

    def content(self, page: int, end: int) -> bytes:
        """The tokens of one of its pages, as far as position `end`."""
        return self.tokens[page * PAGE_TOKENS : min((page + 1) * PAGE_TOKENS, end)].tobytes()

    def pages_to(self, end: int) -> list[int]:
        return self.pages[: ceil_div(end, PAGE_TOKENS)]

    def prefix(self, pages: int) -> bytes:
        """The name of its first pages, which must be full."""
        names = self._prefixes
        while len(names) <= pages:
            names.append(chain(names[-1], self.content(len(names) - 1, len(self.tokens))))
        return names[pages]

    def full_prefixes(self) -> list[bytes]:
        self.prefix(len(self.tokens) // PAGE_TOKENS)
        return self._prefixes[1:]

    def usage(self) -> Usage:
        now = time.perf_counter()
        started, first_token = self.started_at or now, self.first_token_at or now
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            generated_tokens=len(self.tokens) - self.prompt_length,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            queue_seconds=started - self.arrived_at,
            prompt_seconds=first_token - started,
            generate_seconds=now - first_token,
        )
