"""Serves HTTP behind the guard until a signal says stop, and then drains."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from pumice.errors import PumiceError
from pumice.server.guard import Guard
from pumice.server.listener import url_of
from pumice.server.settings import Settings

log = logging.getLogger(__name__)

DRAIN_SECONDS = 2.5  # for open requests to finish
FAREWELL_SECONDS = 0.3  # for the rest to be told that they will not
KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that they are the ones to close


class Backend(Protocol):
    @property
    def app(self) -> ASGIApp:
        """Answers 503 until the backend is ready."""

    async def run(self, on_ready: Callable[[], object]) -> None:
        """Runs until it is cancelled, which ends its open requests with an error, or raises PumiceError."""


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # uvicorn would raise them again after the drain, and the exit status would not be 0


def configure(app: ASGIApp, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        Guard(app, settings),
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


def serve(
    backend: Backend, settings: Settings, listener: socket.socket, on_signal: Callable[[Callable[[], object]], None]
) -> None:
    """`on_signal` is given the function that begins an orderly stop."""
    sys.setswitchinterval(0.0005)  # how long streams wait, at each system call, for a thread that reads a request
    config = configure(backend.app, settings)
    announce = partial(log.info, "ready at %s", url_of(listener, settings))

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        on_signal(lambda: loop.call_soon_threadsafe(stop.set))
        server = QuietServer(config)
        engine, http = asyncio.create_task(backend.run(announce)), asyncio.create_task(server.serve([listener]))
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
