"""Deploys the replicas and passes requests on to them. Placement, routing and restarts are Ray's."""

import asyncio
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pumice.errors import PumiceError
from pumice.server.cluster.replica import Forwarded, Replica, is_last
from pumice.server.errors import ApiError, error_response, json_response
from pumice.server.limits import MAX_CHOICES
from pumice.server.settings import Settings
from pumice.server.transport import read_body

log = logging.getLogger(__name__)

APPLICATION = "pumice"
# The router's public name, in ray.serve.llm, cannot be imported without another inference engine.
ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
ROUTING = {
    "imbalanced_threshold": 8,  # open requests; past this difference, load matters more than the cache
    "do_eviction": True,
    "eviction_threshold_chars": 20_000_000,
    "eviction_target_chars": 16_000_000,
}
ROUTED_CHARACTERS = 1 << 18
PROMPT_FIELDS = ("instructions", "system", "messages", "input", "prompt", "input_prefix")
POLL_SECONDS = 5.0  # for a replica to say how it is


def deploy(settings: Settings) -> Any:
    """Gives the replicas' handle without waiting for them."""
    router: dict[str, Any] = {"request_router_class": ROUTER, "request_router_kwargs": ROUTING}
    deployment = serve.deployment(
        Replica,
        num_replicas=settings.replicas,
        ray_actor_options={"num_gpus": 1, "num_cpus": 0},
        max_ongoing_requests=settings.max_queue + MAX_CHOICES,  # a replica refuses what is too much by itself
        max_queued_requests=settings.max_queue + MAX_CHOICES,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
        request_router_config=RequestRouterConfig(**router),
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    log.info("loading the model on %d replicas", settings.replicas)
    target = serve.RunTarget(deployment.bind(replace(settings, api_keys=())), name=APPLICATION, route_prefix=None)
    return serve.run_many([target], wait_for_applications_running=False)[0]


class Front:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._replicas = settings, deploy(settings)
        self._ready, self._stopped = False, asyncio.Event()

    async def run(self, on_ready: Callable[[], object]) -> None:
        try:
            while (state := (await asyncio.to_thread(serve.status)).applications[APPLICATION]).status != "RUNNING":
                if state.status == "DEPLOY_FAILED":
                    report = " ".join(each.message for each in state.deployments.values()) or state.message
                    ours = re.findall(r"pumice\.errors\.\w+: (.*)", report)
                    raise PumiceError(ours[-1] if ours else f"a replica could not start: {report}")
                await asyncio.sleep(0.2)
            self._ready = True
            on_ready()
            await self._stopped.wait()
        finally:
            self._stopped.set()

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, response = Request(scope, receive), None
        try:
            if not self._ready:
                raise ApiError(503, "Loading model")
            if scope["path"] in ("/health", "/v1/health"):
                if not any(await self._ask_all("ready")):
                    raise ApiError(503, "no replica is ready")
                response = json_response({"status": "ok"})
            elif scope["path"] == "/metrics" and self._settings.metrics_endpoint:
                merged = generate_latest(LabelledMetrics(await self._ask_all("metrics")))
                response = Response(merged, media_type=CONTENT_TYPE_PLAIN_0_0_4)
            else:
                await self._forward(request, send)
        except ApiError as error:
            response = error_response(error, scope["path"])
        if response:
            await response(scope, receive, send)

    async def _ask_all(self, method: str) -> list[Any]:
        with suppress(TimeoutError, RayError, RayServeException):
            answers = self._replicas.broadcast(method).results_async(return_exceptions=True)
            return [each for each in await asyncio.wait_for(answers, POLL_SECONDS) if not isinstance(each, Exception)]
        return []

    async def _forward(self, request: Request, send: Send) -> None:
        path, body, started = request.scope["path"], await read_body(request), False
        # Requests without a prompt all look alike to the router, so the page keeps watching one replica.
        forwarded = Forwarded(request.method, path, body, routing_text(body) or "status")
        answer = self._replicas.options(stream=True).answer.remote(forwarded)

        async def relay() -> bool:
            nonlocal started
            with suppress(RayError, RayServeException):
                async for batch in answer:
                    started = True
                    for message in batch:
                        await send(message)
                    if is_last(batch[-1]):
                        return True
            return False

        relaying = asyncio.create_task(relay())
        tasks = [relaying, asyncio.ensure_future(request.receive()), asyncio.create_task(self._stopped.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        if relaying.done() and relaying.result():
            return
        answer.cancel()
        error = ApiError(503, "the server is stopping" if self._stopped.is_set() else "the replica failed or is full")
        if not started:
            raise error
        event = b"event: error\ndata: %b\n\n" % bytes(error_response(error, path).body)
        await send({"type": "http.response.body", "body": event})


def routing_text(body: bytes) -> str:
    """The start of what a request says, in any dialect, such that a conversation's next turn extends it."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):  # the replica says what is wrong with it
        fields = json.loads(body)
        parts = [fields[name] for name in PROMPT_FIELDS if fields.get(name)]
        items = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        said = (item.get("content") or item.get("text") if isinstance(item, dict) else item for item in items)
        return " ".join(map(str, said))[:ROUTED_CHARACTERS].encode(errors="replace").decode()
    return ""


class LabelledMetrics(Collector):
    def __init__(self, by_replica: list[tuple[str, bytes]]) -> None:
        self._by_replica = by_replica

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._by_replica:
            for family in text_string_to_metric_families(text.decode()):
                target = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    target.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return iter(merged.values())
