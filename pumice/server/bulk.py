"""A second process for bulky request bodies. Parsing one holds Python's interpreter lock, and so every stream."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, TypeVar, cast

from pumice.errors import PumiceError
from pumice.server import limits
from pumice.server.errors import ApiError
from pumice.server.generation import Client
from pumice.server.service import Service
from pumice.text.tokenizer import Tokenizer

T = TypeVar("T")

# Each is about 5 ms of parsing. A chat of 200,000 tokens stays below both.
BULKY_BYTES = 1 << 20
BULKY_VALUES = 40_000


def is_bulky(body: bytes) -> bool:
    return len(body) > BULKY_BYTES or body.count(b",") > BULKY_VALUES


class Bulk:
    """Starts its process when first needed."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._thread = ThreadPoolExecutor(1, "pumice-bulk")
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting_bytes = 0

    async def run(self, function: Callable[[Service], T], size: int) -> T:
        """Calls a picklable function of `size` bytes there, with a twin of the service that has no engine."""
        if self._waiting_bytes + size > limits.MAX_WAITING_BYTES:
            raise ApiError(429, "too many large requests are waiting to be read; try again soon")
        self._waiting_bytes += size
        try:
            return await self.service.in_thread(lambda: self._ask(function), self._thread)
        finally:
            self._waiting_bytes -= size

    def _ask(self, function: Callable[[Service], T]) -> T:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdin and self._process.stdout
        # Pickled straight to the pipe, which lets other threads run after every frame.
        pickle.dump(function, self._process.stdin)
        self._process.stdin.flush()
        result = Receiver(self._process.stdout, self.service.tokenizer).load()
        if isinstance(result, PumiceError):
            raise result
        return cast(T, result)

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the server; the end of the input is what ends this
        )
        assert process.stdin
        weakref.finalize(self, stop, process)
        metadata = self.service.metadata
        wanted = {key: metadata[key] for key in metadata if key.startswith(("tokenizer.", "general."))}
        pickle.dump((self.service.client.info, wanted, self.service.options), process.stdin)
        return process


def stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # closes the pipes and reaps it
        pass


class Sender(pickle.Pickler):
    """Each side has a tokenizer of its own, so one is only named."""

    def persistent_id(self, value: object) -> str | None:
        return "tokenizer" if isinstance(value, Tokenizer) else None


class Receiver(pickle.Unpickler):
    def __init__(self, pipe: IO[bytes], tokenizer: Tokenizer) -> None:
        super().__init__(pipe)
        self._tokenizer = tokenizer

    def persistent_load(self, name: object) -> Tokenizer:
        return self._tokenizer


def main() -> None:
    with suppress(EOFError, OSError):  # the server has gone
        info, metadata, options = pickle.load(sys.stdin.buffer)
        service = Service(cast(Client, SimpleNamespace(info=info)), metadata, options)
        while True:
            try:
                result = pickle.load(sys.stdin.buffer)(service)
            except PumiceError as error:
                result = error
            Sender(sys.stdout.buffer).dump(result)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
