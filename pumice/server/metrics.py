"""/metrics: llama-server's series, and under `pumice:` those that it lacks. No series holds text from a request."""

import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pumice.engine.protocol import Usage
from pumice.kernels.ops import PAGE_TOKENS
from pumice.server.engine_client import EngineClient

log = logging.getLogger(__name__)

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]


def ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


class Metrics(Collector):
    def __init__(self, client: EngineClient) -> None:
        self._client, self._longest = client, 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._queue, self._first_token, self._per_token, self._request = (
            Histogram(f"pumice:{name}_seconds", meaning, buckets=SECONDS, registry=self._registry)
            for name, meaning in {
                "queue": "Time that a request waited for a slot.",
                "time_to_first_token": "Time from reaching the engine to the first token.",
                "time_per_output_token": "A request's mean time between tokens.",
                "request": "Time from reaching the engine to the last token.",
            }.items()
        )

    def observe(self, usage: Usage) -> None:
        first_token = usage.queue_seconds + usage.prompt_seconds
        self._longest = max(self._longest, usage.prompt_tokens + usage.generated_tokens)
        self._queue.observe(usage.queue_seconds)
        self._first_token.observe(first_token)
        self._request.observe(first_token + usage.generate_seconds)
        if usage.generated_tokens > 1:
            self._per_token.observe(usage.generate_seconds / (usage.generated_tokens - 1))
        log.info(
            "read %d tokens (%d cached) in %.0f ms, wrote %d in %.0f ms",
            *(usage.prompt_tokens, usage.cached_tokens, 1000 * first_token),
            *(usage.generated_tokens, 1000 * usage.generate_seconds),
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        client, stats = self._client, self._client.stats
        prompt_rate = ratio(stats.prompt_tokens, stats.prompt_seconds)
        generated_rate = ratio(stats.generated_tokens, stats.generate_seconds)
        decodes = stats.generated_tokens - stats.accepted_tokens
        for name, value, meaning in [
            ("llamacpp:prompt_tokens_total", stats.prompt_tokens, "Prompt tokens computed."),
            ("llamacpp:prompt_seconds_total", stats.prompt_seconds, "Time spent on prompts."),
            ("llamacpp:tokens_predicted_total", stats.generated_tokens, "Tokens generated."),
            ("llamacpp:tokens_predicted_seconds_total", stats.generate_seconds, "Time spent generating."),
            ("llamacpp:n_decode_total", stats.steps, "Steps run."),
            ("llamacpp:n_tokens_max", self._longest, "Most tokens that a finished request held."),
            ("llamacpp:prompt_tokens_seconds", prompt_rate, "Mean prompt tokens a second."),
            ("llamacpp:predicted_tokens_seconds", generated_rate, "Mean generated tokens a second."),
            ("llamacpp:requests_processing", len(stats.slots), "Requests in a slot."),
            ("llamacpp:requests_deferred", stats.waiting, "Requests that wait for one."),
            ("llamacpp:n_busy_slots_per_decode", ratio(decodes, stats.steps), "Mean generating slots in a step."),
            ("llamacpp:kv_cache_usage_ratio", ratio(stats.pages_in_use, stats.pages), "Share of the KV pool in use."),
            ("llamacpp:kv_cache_tokens", stats.pages_in_use * PAGE_TOKENS, "Room in the pages that are in use."),
            ("pumice:kv_pages", stats.pages, "Pages in the KV pool."),
            ("pumice:kv_pages_in_use", stats.pages_in_use, "Pages that open requests hold."),
            ("pumice:kv_pages_cached", stats.pages_cached, "Free pages that still hold a prefix."),
            ("pumice:cached_tokens_total", stats.cached_tokens, "Prompt tokens found in the cache."),
            ("pumice:drafted_tokens_total", stats.drafted_tokens, "Tokens guessed by speculation."),
            ("pumice:accepted_tokens_total", stats.accepted_tokens, "Guesses that were right."),
            ("pumice:pauses_total", stats.pauses, "Requests paused because the pool was full."),
            ("pumice:engine_restarts_total", client.restarts, "Engines that were replaced."),
            ("pumice:engine_ready", client.ready, "1 while the engine takes requests."),
        ]:
            yield (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning, value)
