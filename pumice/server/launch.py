"""From settings to a running service. The engine starts first, and everything else loads while it does."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from pumice.engine.process import EngineProcess
from pumice.engine.protocol import EngineSettings
from pumice.errors import PumiceError
from pumice.server.engine_client import EngineClient
from pumice.server.settings import Settings

if TYPE_CHECKING:
    from pumice.server.service import Service

log = logging.getLogger(__name__)
T = TypeVar("T")


class Launch:
    """Creating one starts the engine. `run` must follow."""

    def __init__(self, settings: Settings, process: EngineProcess | None = None) -> None:
        self.settings = settings
        self.process = process or EngineProcess()
        self.progress = ProgressLog()
        self.client = EngineClient(settings.hang_timeout, self.progress)
        self._found = in_background(self._find_model)

    async def run(self, on_ready: Callable[["Service"], None]) -> None:
        """Runs until it is cancelled, or raises PumiceError. Either way, the engine process is gone afterwards."""
        tasks = []
        try:
            found = await asyncio.wrap_future(self._found)
            tasks.append(asyncio.create_task(self.client.supervise(self.process, found)))
            tasks.append(asyncio.create_task(self._prepare(found, on_ready)))
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.process.kill()

    def _find_model(self) -> EngineSettings:
        settings = self.settings
        if settings.hf_repo:
            from pumice.models.hub import download

            fetched = download(settings.hf_repo, settings.hf_file, settings.hf_token, settings.offline)
            found = settings.for_engine(model=str(fetched.path), quantise=settings.quantise or fetched.quantise)
        elif settings.model:
            found = settings.for_engine(model=str(settings.model))
        else:
            raise PumiceError("no model was given")
        self.process.load(found)
        return found

    async def _prepare(self, found: EngineSettings, on_ready: Callable[["Service"], None]) -> None:
        service = await asyncio.wrap_future(in_background(lambda: self._build_service(found)))
        await self.client.first_ready.wait()
        on_ready(service)

    def _build_service(self, found: EngineSettings) -> "Service":
        from pumice.models.sources import open_checkpoint
        from pumice.server.options import ServiceOptions
        from pumice.server.service import Service

        settings = self.settings
        checkpoint = open_checkpoint(found.model, found.quantise)
        options = ServiceOptions(
            name=settings.aliases[0] if settings.aliases else settings.hf_repo or checkpoint.name,
            aliases=settings.aliases,
            model_path=found.model,
            chat_template=settings.chat_template,
            chat_template_kwargs=settings.chat_template_kwargs,
            reasoning=settings.reasoning,
            reasoning_format=settings.reasoning_format,
            max_queue=settings.max_queue,
            request_defaults=settings.request_defaults,
        )
        return Service(self.client, checkpoint.metadata, options)


@asynccontextmanager
async def running_service(settings: Settings) -> AsyncIterator["Service"]:
    """A service that is ready, without HTTP. Raises PumiceError if it cannot start."""
    ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    running: asyncio.Future[Any] = asyncio.create_task(Launch(settings).run(ready.set_result))
    try:
        await asyncio.wait([ready, running], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        yield ready.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def in_background(function: Callable[[], T]) -> "Future[T]":
    """Unlike an executor's threads, this one does not hold up the exit: Ctrl-C need not wait for a download."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class ProgressLog:
    """Logs each stage of loading, and then how far it is every second or so."""

    def __init__(self) -> None:
        self.what, self.fraction = "starting", 0.0
        self._logged = 0.0

    def __call__(self, what: str, fraction: float) -> None:
        if what != self.what or (time.monotonic() > self._logged + 1 and fraction >= self.fraction + 0.05):
            self.what, self.fraction, self._logged = what, fraction, time.monotonic()
            log.info("%s", self)

    def __str__(self) -> str:
        return f"{self.what}: {self.fraction:.0%}" if self.fraction else self.what
