"""Starts a server on a free loopback port, for as long as it is measured."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pumice.bench.http_load import Endpoint
from pumice.errors import PumiceError

LAUNCH_LIMIT_SECONDS = 600
POLL_SECONDS = 0.01


@contextmanager
def running_server(command: Sequence[str]) -> Iterator[tuple[Endpoint, float]]:
    """Gives the server and the seconds from its launch until /health answered."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _is_healthy(endpoint):
                if process.poll() is not None or time.perf_counter() - start > LAUNCH_LIMIT_SECONDS:
                    log.seek(0)
                    raise failure(command, log.read())
                time.sleep(POLL_SECONDS)
            yield endpoint, time.perf_counter() - start
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def failure(command: Sequence[str], log: bytes) -> PumiceError:
    return PumiceError(f"`{' '.join(command)}` failed: {' '.join(log.decode(errors='replace').split())[-400:]}")


def _is_healthy(endpoint: Endpoint) -> bool:
    try:
        endpoint.json("/health")
    except PumiceError:
        return False
    return True
