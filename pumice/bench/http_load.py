"""Streams completions from any OpenAI-compatible server, from many clients at once."""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from itertools import pairwise
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

from pumice.errors import PumiceError

TIMEOUT_SECONDS = 600
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
PERCENTILES = (50, 90, 99)
SMALLEST_VOCABULARY = 32000  # assumed of a server that does not tell its own

_opener = build_opener(ProxyHandler({}))  # a proxy would be timed too


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = None

    @contextmanager
    def open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        base = self.url if self.url.startswith(("http://", "https://")) else f"http://{self.url}"
        url = base.rstrip("/").removesuffix("/v1") + path
        try:
            request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
            if self.api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
            with _opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except HTTPError as error:
            raise PumiceError(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise PumiceError(f"no usable answer from {url}: {getattr(error, 'reason', error)}") from None

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self.open(path, body) as response:
            return json.load(response)


@dataclass(frozen=True)
class LoadResult:
    clients: int
    requests: int
    tokens: int  # generated, as the server counts them
    tokens_per_second: float  # over the whole time, reading the prompts included
    first_token_ms: dict[str, float]  # by percentile
    between_tokens_ms: dict[str, float]


@dataclass(frozen=True)
class Reply:
    sent: float
    lines: list[tuple[float, bytes]]  # parsed only after the clock has stopped

    def read(self) -> tuple[list[float], int]:
        """When text arrived, and how many tokens there were."""
        arrivals, tokens = [], None
        for arrived, line in self.lines:
            if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                continue
            event = json.loads(data)
            if "error" in event:
                raise PumiceError(f"the server ended a stream with an error: {event['error']}")
            if any(map(_has_output, event.get("choices", []))):
                arrivals.append(arrived)
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        if tokens is None or not arrivals:
            raise PumiceError("a stream ended without text or without its token count")
        return arrivals, tokens


def _has_output(choice: dict[str, Any]) -> bool:
    return bool(choice.get("text") or choice.get("delta", {}).get("content") or choice.get("finish_reason"))


def stream(endpoint: Endpoint, path: str, body: dict[str, Any]) -> Reply:
    sent = time.perf_counter()
    with endpoint.open(path, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        return Reply(sent, [(time.perf_counter(), line) for line in response])


def run_load(
    endpoint: Endpoint, clients: int, requests: int, prompt: int, generate: int, model: str | None = None
) -> LoadResult:
    """Prompts are random token ids, new in every run, so that no server can reuse a prefix."""
    served = next(iter(endpoint.json("/v1/models").get("data") or [{}]))
    vocabulary = range((served.get("meta") or {}).get("n_vocab") or SMALLEST_VOCABULARY)
    fields = {"model": model or served.get("id"), "max_tokens": generate, "ignore_eos": True, "cache_prompt": False}
    bodies = [fields | SAMPLING | {"prompt": random.choices(vocabulary, k=prompt)} for _ in range(requests)]

    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda body: stream(endpoint, "/v1/completions", body), bodies))
        seconds = time.perf_counter() - start
    arrivals, counts = zip(*(reply.read() for reply in replies), strict=True)
    waits = [times[0] - reply.sent for times, reply in zip(arrivals, replies, strict=True)]
    gaps = [later - earlier for times in arrivals for earlier, later in pairwise(times)]
    return LoadResult(clients, requests, sum(counts), sum(counts) / seconds, _percentiles(waits), _percentiles(gaps))


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(seconds or [0.0], rank)) * 1000 for rank in PERCENTILES}
