"""The engine in a process of its own: how it is started, what it says, and its loop.

The two sides exchange length-prefixed pickles over a loopback connection, which every platform's event loop can
watch. The child gets the port and a secret on its standard input, and sends the secret before anything is unpickled.
"""

import gc
import logging
import logging.handlers
import math
import os
import pickle
import queue
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from pumice.engine.protocol import Cancel, EngineSettings, Output, Request, Stats
from pumice.errors import DeviceLostError, PumiceError

if TYPE_CHECKING:
    from pumice.engine.engine import Engine

log = logging.getLogger(__name__)

LENGTH = struct.Struct("<Q")
STATS_SECONDS = 0.1
INTAKE_SECONDS = 0.005
QUIET_SECONDS = 5.0  # without work, after which the engine does what can wait
EXIT_SECONDS = 1.0  # how long the engine may take to free the device once its server has gone
USUAL_COLLECTIONS = gc.get_threshold()
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


class Call(NamedTuple):
    """Asks for `function(engine)` to be run between two steps."""

    id: int
    function: Callable[["Engine"], Any]


class Answer(NamedTuple):
    id: int
    value: Any
    error: str | None


class Loading(NamedTuple):
    what: str
    fraction: float


class Step(NamedTuple):
    outputs: list[tuple[Any, ...]]  # the fields of each Output: tuples pickle several times faster
    stats: Stats | None


class Failed(NamedTuple):
    """The engine's last word."""

    reason: str


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def decode(received: bytearray) -> Iterator[Any]:
    """Takes the complete messages off the front of `received`."""
    while len(received) >= LENGTH.size and len(received) >= (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
        message = pickle.loads(received[LENGTH.size : end])
        del received[:end]
        yield message


class EngineProcess:
    """The parent's handle. The child starts importing at once, while the parent is still finding the model."""

    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.secret = secrets.token_bytes(32)
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as engine; engine.main()"],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Its own group, so that Ctrl-C reaches only the server, which lets open requests finish first.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._port = self.listener.getsockname()[1]

    def load(self, settings: EngineSettings) -> None:
        assert self.child.stdin
        with suppress(OSError, ValueError), self.child.stdin as pipe:  # the supervisor reports a dead child
            pickle.dump((self._port, self.secret, log.getEffectiveLevel(), settings), pipe)

    def kill(self) -> None:
        self.listener.close()
        self.child.kill()


class Link:
    """The child's end of the connection. Sending never waits for the server: what does not fit is kept for later."""

    def __init__(self, port: int, secret: bytes) -> None:
        self.inbox: queue.SimpleQueue[Request | Cancel | Call | None] = queue.SimpleQueue()
        self.unsent = bytearray()
        self._lock = threading.Lock()
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(secret)
        self._socket.setblocking(False)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        self.flush(encode(message))

    put_nowait = send  # for logging's QueueHandler

    def flush(self, more: bytes = b"") -> None:
        with self._lock, suppress(OSError):  # full, or closed, which `_receive` deals with
            self.unsent += more
            del self.unsent[: self._socket.send(self.unsent)]

    def _receive(self) -> None:
        received = bytearray()
        try:
            while select.select([self._socket], [], []) and (data := self._socket.recv(1 << 16)):
                received += data
                for message in decode(received):
                    self.inbox.put(message)
        finally:
            # The server has gone. Leave, even if the main thread is loading or stuck in the driver.
            self.inbox.put(None)
            time.sleep(EXIT_SECONDS)
            os._exit(0)


def next_message(engine: "Engine", link: Link) -> Request | Cancel | Call | None:
    while link.inbox.empty() and engine.record_another():
        gc.freeze()
    try:
        return link.inbox.get(timeout=QUIET_SECONDS)
    except queue.Empty:
        engine.prepare_grammars()
        return link.inbox.get()


def obey(engine: "Engine", link: Link) -> bool:
    """Acts on all that the server has sent, waiting for it if there is no work. False once the server has gone."""
    while not engine.busy and link.unsent and link.inbox.empty():
        time.sleep(0.001)
        link.flush()
    wait = not engine.busy
    deadline = math.inf if wait else time.monotonic() + INTAKE_SECONDS  # a flood must not hold up the streams
    while wait or (not link.inbox.empty() and time.monotonic() < deadline):
        wait = False
        match next_message(engine, link):
            case Request() as request:
                engine.add(request)
            case Cancel(request_id):
                engine.cancel(request_id)
            case Call(call_id, function):
                try:
                    link.send(Answer(call_id, function(engine), None))
                except DeviceLostError:
                    raise
                except Exception as error:  # a question about the engine must not end its requests
                    link.send(Answer(call_id, None, describe(error)))
            case None:
                return False
    return True


def run(engine: "Engine", link: Link) -> None:
    as_tuple = attrgetter(*(item.name for item in fields(Output)))
    link.send(Step([], engine.stats()))
    link.send(engine.info)
    gc.set_threshold(*USUAL_COLLECTIONS)
    gc.collect()
    gc.freeze()  # a full collection over all that lasts would stall every stream
    stats_due = 0.0
    while obey(engine, link):
        outputs = engine.step() if engine.busy else []
        stats = None
        if (now := time.monotonic()) >= stats_due or not engine.busy or any(output.finish for output in outputs):
            stats, stats_due = engine.stats(), now + STATS_SECONDS
        link.send(Step([as_tuple(output) for output in outputs], stats))  # also the sign of life, so sent if empty
    engine.close()


def describe(error: Exception) -> str:
    if isinstance(error, PumiceError):
        return str(error)
    log.debug("the engine raised", exc_info=error)
    return f"internal error, which -v shows in full: {error!r}"


def main() -> None:
    for number in STOP_SIGNALS:  # service managers signal every process of a service
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(100_000)  # start-up makes many objects and few cycles
    sys.setswitchinterval(0.0002)  # how long a thread that reads or compiles waits for the GIL
    from pumice.gpu.adapters import load_drivers

    threading.Thread(target=load_drivers, daemon=True).start()
    from pumice.engine.engine import Engine

    try:
        port, secret, log_level, settings = pickle.load(sys.stdin.buffer)
        link = Link(port, secret)
    except (EOFError, OSError):
        return  # the server has gone already
    logging.getLogger().addHandler(logging.handlers.QueueHandler(link))  # type: ignore[arg-type]  # it only puts
    logging.getLogger("pumice").setLevel(log_level)
    try:
        run(Engine(settings, lambda what, fraction: link.send(Loading(what, fraction))), link)
    except Exception as error:
        link.send(Failed(describe(error)))
        while True:  # until the server has read it and ends this process; a lost device cannot be tidied up
            time.sleep(0.01)
            link.flush()
    os._exit(0)
