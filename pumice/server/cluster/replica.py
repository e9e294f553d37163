"""What runs on each GPU: the whole server but for its socket and its guard."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import ray
from ray import serve
from starlette.types import Message

from pumice.engine.devices import best_adapters
from pumice.server.launch import Launch
from pumice.server.settings import Settings
from pumice.server.site import Site

# A message through Ray costs about a millisecond of CPU, so a stream's events travel together after its first token.
BATCH_SECONDS = 0.03
EAGER_BATCHES = 2


@dataclass(frozen=True)
class Forwarded:
    method: str
    path: str
    body: bytes
    prompt: str  # Ray's router looks for an attribute of this name


def local_devices() -> list[str]:
    return [f"Vulkan{each.index}" for each in best_adapters()]


def listen_only_on_the_nodes_address() -> None:
    """Ray opens a port for each replica on every interface, even when the rest of it is on loopback."""
    runtime: Any = import_module("ray.serve._private.replica")
    add_port, address = runtime.add_port_to_grpc_server, ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    runtime.add_port_to_grpc_server = lambda server, _: add_port(
        server, f"[{address}]:0" if ":" in address else f"{address}:0"
    )


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it
        logging.getLogger("pumice").setLevel(settings.log_level)
        logging.getLogger("pumice").addHandler(logging.StreamHandler())
        listen_only_on_the_nodes_address()
        devices = local_devices()
        device = settings.device or devices[int(ray.get_gpu_ids()[0]) % len(devices)]
        self._launch = Launch(replace(settings, device=device))
        self._site, ready = Site(self._launch), asyncio.Event()
        self._running = asyncio.create_task(self._site.run(ready.set))
        await asyncio.wait([self._running, asyncio.create_task(ready.wait())], return_when=asyncio.FIRST_COMPLETED)
        await self.check_health()

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._running.done():
            self._running.result()

    async def ready(self) -> bool:
        return self._launch.client.ready

    async def metrics(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, self._site.metrics.text()

    async def answer(self, request: Forwarded) -> AsyncIterator[list[Message]]:
        while not (self._launch.client.ready or self._running.done()):
            await asyncio.sleep(0.1)  # the cluster as a whole is healthy, so wait for the new engine and do not refuse
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        scope = {"type": "http", "method": request.method, "path": request.path, "headers": [], "query_string": b""}
        answering = asyncio.create_task(self._site.app(scope, incoming.get, outgoing.put))
        try:
            for batches in itertools.count(1):
                batch = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                yield batch
                if is_last(batch[-1]):
                    return
                if batches > EAGER_BATCHES:
                    await asyncio.wait([answering], timeout=BATCH_SECONDS)
        finally:
            answering.cancel()


def is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
