"""What every dialect's reply must do, and the pieces that several share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from pydantic_core import to_json

from pumice.engine.protocol import TokenLogprobs, Usage
from pumice.server.errors import JSON, ApiError
from pumice.server.job import Event, Job
from pumice.server.service import Service

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    """One request's answer: either `whole`, or `opening`, a `chunk` for each event, and `closing` or `failure`."""

    def __init__(self, service: Service, job: Job) -> None:
        self.job, self.tokenizer, self.model = job, service.tokenizer, service.options.name
        self.created = int(time.time())

    @abstractmethod
    def whole(self, events: list[Event]) -> object:
        """Given one event for each choice."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def chunk(self, event: Event) -> bytes: ...

    def closing(self) -> bytes:
        return b""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    def probabilities(self, event: Event, with_ids: bool = True) -> Iterator[JSON]:
        """Each token with its alternatives, as chat and the native endpoints report them."""

        def entry(token: int, logprob: float) -> JSON:
            spelling = self.tokenizer.token_bytes(token)
            described = {"token": spelling.decode(errors="replace"), "bytes": list(spelling)}
            return ({"id": token} if with_ids else {}) | described | {"logprob": max(logprob, LOWEST_LOGPROB)}

        def with_alternatives(token: int, logprobs: TokenLogprobs) -> JSON:
            return entry(token, logprobs.logprob) | {"top_logprobs": [entry(*other) for other in logprobs.top]}

        return map(with_alternatives, event.tokens, event.logprobs)


def data_event(data: object) -> bytes:
    # ASCII only: some clients also split lines at U+0085 and U+2028.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


def named_event(data: JSON) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), data_event(data))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def total_usage(usages: list[Usage], samples: int) -> Usage:
    """Of all choices, given in order. A prompt counts once, however many samples it has."""
    prompts = [usages[start : start + samples] for start in range(0, len(usages), samples)]
    return replace(
        usages[0],
        prompt_tokens=sum(choices[0].prompt_tokens for choices in prompts),
        cached_tokens=sum(min(usage.cached_tokens for usage in choices) for choices in prompts),
        generated_tokens=sum(usage.generated_tokens for usage in usages),
        drafted_tokens=sum(usage.drafted_tokens for usage in usages),
        accepted_tokens=sum(usage.accepted_tokens for usage in usages),
        prompt_seconds=max(usage.prompt_seconds for usage in usages),
        generate_seconds=max(usage.generate_seconds for usage in usages),
    )


def timings(usage: Usage) -> JSON:
    """In llama-server's shape, which dashboards read."""
    result: JSON = {"cache_n": usage.cached_tokens}
    for name, tokens, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds),
        ("predicted", usage.generated_tokens, usage.generate_seconds),
    ):
        result[f"{name}_n"] = tokens
        result[f"{name}_ms"] = 1000 * seconds
        result[f"{name}_per_token_ms"] = 1000 * seconds / tokens if tokens else 0.0
        result[f"{name}_per_second"] = tokens / seconds if seconds else 0.0
    if usage.drafted_tokens:
        result |= {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    return result
