"""Renders untrusted Jinja in worker processes, which are ended if a template takes too long or too much memory."""

import atexit
import contextlib
import marshal
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pumice.errors import PumiceError

MAX_SECONDS = 10.0
MAX_BYTES = 1 << 30
_MAX_WORKERS = 4
_PATIENCE_SECONDS = 0.05  # how long to wait for a busy worker before starting another


class TemplateError(PumiceError):
    """The template refused its input, or is faulty."""


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("template_worker.py")
        # A virtual environment's python.exe only launches the real one, whose memory is what must be watched.
        python = getattr(sys, "_base_executable", sys.executable) if sys.platform == "win32" else sys.executable
        self.process = subprocess.Popen(
            [python, "-S", "-P", script, str(MAX_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # so that it serves on while a signalled server drains
        )
        self._busy = threading.Event()
        if sys.platform != "linux":
            threading.Thread(target=self._watch_memory, daemon=True).start()

    def ask(self, request: bytes) -> tuple[bool, str] | None:
        """The worker's reply; None if it died."""
        assert self.process.stdin and self.process.stdout
        self._busy.set()
        try:
            self.process.stdin.write(pickle.dumps((MAX_SECONDS, (4 << 20) + 16 * len(request))) + request)
            self.process.stdin.flush()
            worked, text = marshal.loads(self.process.stdout.read(int.from_bytes(self.process.stdout.read(8))))
        except (OSError, EOFError, ValueError):
            return None
        finally:
            self._busy.clear()
        return worked, text

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.process:  # closes the pipes and reaps it
            pass

    def _watch_memory(self) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            watched = psutil.Process(self.process.pid)
            while self.process.poll() is None:
                if self._busy.wait(5) and watched.memory_info().rss > MAX_BYTES:
                    self.process.kill()
                time.sleep(0.01)


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
_room = threading.Semaphore(_MAX_WORKERS)
_started: set[_Worker] = set()


def render(source: str, variables: Mapping[str, Any]) -> str:
    request = pickle.dumps((source, dict(variables)))
    with _room:
        worker, reply = _take_worker(), None
        try:
            reply = worker.ask(request)
        finally:
            if reply is None:  # dead, or interrupted with a reply still to come
                _retire(worker)
            else:
                _idle.put(worker)
    if reply is None:
        raise PumiceError(f"the chat template ran past its limit of {MAX_SECONDS:g} s or {MAX_BYTES >> 20} MiB")
    if not reply[0]:
        reason = reply[1].encode(errors="ignore").decode()  # it may quote guarded text
        raise TemplateError(f"the chat template failed: {' '.join(reason.split())}")
    return reply[1]


def _take_worker() -> _Worker:
    with contextlib.suppress(queue.Empty):
        while (worker := _idle.get(bool(_started), _PATIENCE_SECONDS)).process.poll() is not None:
            _retire(worker)
        return worker
    _started.add(worker := _Worker())
    return worker


def _retire(worker: _Worker) -> None:
    _started.discard(worker)
    worker.close()


@atexit.register
def _retire_all() -> None:
    for worker in list(_started):
        _retire(worker)
