"""The whole HTTP server: the dialects, the status routes and the guard, run until a signal says stop."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from collections.abc import Callable, Generator

import uvicorn

from pumice.errors import PumiceError
from pumice.server.app import create_app
from pumice.server.guard import Guard
from pumice.server.launch import Launch
from pumice.server.listener import url_of
from pumice.server.metrics import Metrics
from pumice.server.service import Service
from pumice.server.status import add_status_routes

log = logging.getLogger(__name__)

DRAIN_SECONDS = 2.5  # for open requests to finish
FAREWELL_SECONDS = 0.3  # for the rest to be told that they will not
KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that they are the ones to close


class Site:
    """A launch as an ASGI application, which answers 503 until the launch is ready."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._metrics = launch, Metrics(launch.client)
        self._routes = create_app()
        add_status_routes(self._routes, launch.settings, launch.client, self._metrics)
        self.app = Guard(self._routes, launch.settings)

    async def run(self, on_ready: Callable[[], object]) -> None:
        def publish(service: Service) -> None:
            service.on_finished.append(self._metrics.observe)
            self._routes.state.service = service
            gc.freeze()  # a full collection over the modules and the vocabulary would stall every stream
            on_ready()

        await self._launch.run(publish)


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # uvicorn would raise them again after the drain, and the exit status would not be 0


def configure(site: Site, launch: Launch) -> uvicorn.Config:
    settings = launch.settings
    config = uvicorn.Config(
        site.app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ssl_keyfile=settings.ssl_key_file,
        ssl_certfile=settings.ssl_cert_file,
    )
    try:
        config.load()
    except OSError as error:
        raise PumiceError(f"cannot use {settings.ssl_cert_file} with {settings.ssl_key_file}: {error}") from None
    return config


def serve(launch: Launch, listener: socket.socket, on_signal: Callable[[Callable[[], object]], None]) -> None:
    """`on_signal` is given the function that begins an orderly stop."""
    site = Site(launch)
    config = configure(site, launch)

    def announce() -> None:
        info, url = launch.client.info, url_of(listener, launch.settings)
        log.info("%s on %s: %d slots share %d tokens", info.model_name, info.device_name, info.slots, info.pool_tokens)
        log.info("ready at %s after %.1f s", url, time.monotonic() - launch.process.started)

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        on_signal(lambda: loop.call_soon_threadsafe(stop.set))
        server = QuietServer(config)
        engine, http = asyncio.create_task(site.run(announce)), asyncio.create_task(server.serve([listener]))
        await asyncio.wait([engine, http, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
        on_signal(lambda: None)
        server.should_exit = True
        if stop.is_set():
            log.info("stopping")
            await asyncio.wait([http], timeout=DRAIN_SECONDS)
        engine.cancel()
        await asyncio.wait([engine])
        await asyncio.wait([http], timeout=FAREWELL_SECONDS)
        for connection in list(server.server_state.connections):  # clients that have stopped reading or writing
            connection.transport.abort()
        await asyncio.wait([http], timeout=FAREWELL_SECONDS)
        logging.getLogger("uvicorn").setLevel(logging.CRITICAL)  # it reports each request that is now cut short
        for task in (engine, http):
            if task.done() and not task.cancelled():
                task.result()

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
