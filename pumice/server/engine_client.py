"""The server's side of the engine: passes requests in, hands outputs out, and replaces an engine that has failed."""

import asyncio
import hmac
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import psutil

from pumice.engine.process import EXIT_SECONDS, Answer, Call, EngineProcess, Failed, Loading, Step, decode, encode
from pumice.engine.protocol import Cancel, EngineInfo, EngineSettings, Output, Progress, Request, Stats
from pumice.errors import PumiceError

if TYPE_CHECKING:
    from pumice.engine.engine import Engine

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.1
MAX_FAILURES = 5  # in a row
HEALTHY_SECONDS = 300  # an engine that ran this long ends a row of failures
LOADING_PATIENCE = 10  # times the hang timeout: drivers compile shaders in silence


class Connection(asyncio.Protocol):
    """One connection to the engine's port. It is heard only if it opens with the secret."""

    def __init__(self, client: "EngineClient", process: EngineProcess) -> None:
        self._client, self._secret = client, process.secret
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._client.connection is not self:
            if len(self._received) < len(self._secret):
                return
            if not hmac.compare_digest(self._received[: len(self._secret)], self._secret):
                return self.transport.abort()
            del self._received[: len(self._secret)]
            self._client.connection = self
        for message in decode(self._received):
            self._client.receive(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._client.connection is self:
            self._client.fail("the engine process ended")


class EngineClient:
    """Lives on one event loop. It is usable while `supervise` runs and `ready` is true."""

    info: EngineInfo  # from the first time that it is ready

    def __init__(self, hang_timeout: float, progress: Progress) -> None:
        self.ready = False
        self.first_ready = asyncio.Event()
        self.stats = Stats()  # renewed ten times a second, and whenever a request ends
        self.restarts = 0
        self.connection: Connection | None = None
        self._hang_timeout, self._progress = hang_timeout, progress
        self._requests: dict[int, Callable[[Output], None]] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._call_ids = itertools.count()
        self._failure: str | None = None
        self._silent_ticks = 0

    def submit(self, request: Request, deliver: Callable[[Output], None]) -> None:
        """`deliver` is called on the loop with each output. The last has `finish` set, even if the engine dies."""
        self._requests[request.id] = deliver
        if self.ready:
            self._send(request)
        else:
            asyncio.get_running_loop().call_soon(self._end, request.id, "the engine is not running")

    def cancel(self, request_id: int) -> None:
        """Nothing more is delivered. A request that has ended is ignored."""
        if self._requests.pop(request_id, None) and self.ready:
            self._send(Cancel(request_id))

    async def call(self, function: Callable[["Engine"], T]) -> T:
        """Runs a picklable function of the engine in its process, between two steps."""
        if not self.ready:
            raise PumiceError("the engine is not running")
        call = Call(next(self._call_ids), function)
        self._send(call)
        self._calls[call.id] = answer = asyncio.get_running_loop().create_future()
        return cast(T, await answer)

    def receive(self, message: object) -> None:
        self._silent_ticks = 0
        match message:
            case Step(outputs, stats):
                self.stats = stats or self.stats
                for values in outputs:
                    self._deliver(Output(*values))
            case Answer():
                self._answer(message)
            case Loading(what, fraction):
                self._progress(what, fraction)
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)
            case EngineInfo():
                self.info, self.ready = message, True
                self.first_ready.set()
                if self.restarts:
                    log.info("the engine is running again")
            case Failed(reason):
                self.fail(reason)

    def fail(self, reason: str) -> None:
        """Gives up on the running engine, and ends all that waits for it."""
        self.ready, self.stats = False, Stats()
        self._failure = self._failure or reason
        if self.connection:
            connection, self.connection = self.connection, None
            connection.transport.abort()
        for request_id in list(self._requests):
            self._end(request_id, reason)
        for call_id in list(self._calls):
            self._answer(Answer(call_id, None, reason))

    async def supervise(self, process: EngineProcess, settings: EngineSettings) -> None:
        """Keeps an engine running, starting with one that is loading. Raises PumiceError once that is hopeless."""
        failures = 0
        while True:
            started = time.monotonic()
            reason = await self._watch(process)
            if not self.first_ready.is_set():
                raise PumiceError(reason)
            failures = failures + 1 if time.monotonic() - started < HEALTHY_SECONDS else 1
            if failures == MAX_FAILURES:
                raise PumiceError(f"the engine failed {failures} times in a row: {reason}")
            log.error("%s; starting a new engine", reason)
            await asyncio.sleep(failures - 1)  # a device that was reset may take a while to come back
            self.restarts += 1
            process = EngineProcess()
            process.load(settings)

    async def _watch(self, process: EngineProcess) -> str:
        """Serves from one engine process until it fails, and says why. The process is gone afterwards."""
        self._failure, self._silent_ticks = None, 0
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self, process), sock=process.listener
        )
        try:
            busy_before = 0.0
            # Silence is counted in ticks, not by the clock, so that time spent suspended does not count.
            while not self._failure:
                await asyncio.sleep(TICK_SECONDS)
                if self.connection:
                    server.close()
                if process.child.poll() is not None:
                    self.fail("the engine process ended")
                elif self._requests or self._calls or self.stats.slots or not self.ready:
                    self._silent_ticks += 1
                if self._silent_ticks * TICK_SECONDS > self._hang_timeout * (1 if self.ready else LOADING_PATIENCE):
                    # A step on a software device may take any time; there, a hung engine is one that computes nothing.
                    busy = cpu_seconds(process) if self.ready and self.info.device_type == "software" else 0.0
                    if busy > busy_before + TICK_SECONDS:
                        self._silent_ticks, busy_before = 0, busy
                    else:
                        self.fail(f"the engine hung: it finished nothing in {self._silent_ticks * TICK_SECONDS:.0f} s")
            status = process.child.poll()
            return f"{self._failure} with status {status}" if status else self._failure
        finally:
            healthy = self.ready
            self.fail("the server is stopping")  # a healthy engine frees the device when its connection closes
            server.close()
            try:
                if healthy:
                    await exited(process)
            finally:
                process.kill()
            await exited(process)

    def _send(self, message: object) -> None:
        assert self.connection
        self.connection.transport.write(encode(message))

    def _deliver(self, output: Output) -> None:
        deliver = self._requests.pop(output.id, None) if output.finish else self._requests.get(output.id)
        if deliver:
            try:
                deliver(output)
            except Exception:  # one request's fault must not reach the others in this step
                log.exception("could not deliver an output")
                if not output.finish:
                    self._send(Cancel(output.id))
                    self._end(output.id, "internal error")

    def _end(self, request_id: int, reason: str) -> None:
        self._deliver(Output(request_id, [], finish="error", error=reason))

    def _answer(self, answer: Answer) -> None:
        if (future := self._calls.pop(answer.id)).cancelled():
            return
        if answer.error:
            future.set_exception(PumiceError(answer.error))
        else:
            future.set_result(answer.value)


async def exited(process: EngineProcess) -> None:
    """Waits for the process to end, but not for ever: one that is stuck in a driver cannot even be killed."""
    deadline = time.monotonic() + EXIT_SECONDS
    while process.child.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def cpu_seconds(process: EngineProcess) -> float:
    with suppress(psutil.Error):
        parent = psutil.Process(process.child.pid)  # on Windows, a launcher whose child is the interpreter
        return float(sum(sum(member.cpu_times()[:2]) for member in (parent, *parent.children())))
    return 0.0
