"""A real `pumice serve` process on loopback, and a plain HTTP client for it. Needs only what pumice itself needs."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = int(
    os.environ.get("PUMICE_TEST_PATIENCE", 180)
)  # seconds; it bounds a test that would hang, and measures nothing
SMALL = ("-c", 4096, "-np", 2, "-b", 64)  # few pipelines to build, and the same ones for every test


def until(condition, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def injecting(folder):
    """The environment of a server whose engine obeys the files in this folder: see faulty_engine.py."""
    shutil.copy(Path(__file__).with_name("faulty_engine.py"), folder / "sitecustomize.py")
    return {"FAULTS": str(folder), "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


class Reply:
    def __init__(self, connection):
        self.connection = connection

    def __enter__(self):
        self.response = self.connection.getresponse()
        self.status, self.headers = self.response.status, self.response.headers
        return self

    def __exit__(self, *_):
        self.response.close()
        self.connection.close()

    def whole(self):
        with self:
            self.text = self.response.read().decode()
        return self

    def json(self):
        return json.loads(self.text)

    def events(self):
        for line in self.response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))

    def hang_up(self):
        self.connection.sock.shutdown(socket.SHUT_RDWR)
        self.connection.close()


class Server:
    def __init__(self, *flags, command="serve", environment=None, wait=True):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "pumice", command, "--port", "0", *map(str, flags)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (environment or {}),
                process_group=0,
            )
        try:
            self.url = self.logged(r"listening on (\S+)")[1]
            if wait:
                self.logged("ready at")
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            for survivor in psutil.wait_procs(family[:1], 30)[1] + family[1:]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()
        print(re.sub(r".* read \d+ tokens .*\n", "", self.log))
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(re.search(r":(\d+)", self.url)[1])

    def logged(self, pattern):
        until(lambda: re.search(pattern, self.log) or not alive(self.process))
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def engines(self):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] if "pumice.engine.process" in " ".join(child.cmdline()) else []
        return found

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and leaves the reply to be read with `whole` or in a `with`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return Reply(connection)

    def ask(self, *request, **options):
        return self.send(*request, **options).whole()

    def complete(self, prompt="hello", **fields):
        reply = self.ask("/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 0, **fields})
        assert reply.status == 200, reply.text
        return reply.json()["choices"][0]["text"]

    def start_endless(self, prompt="hello", **fields):
        return self.send("/v1/completions", {"prompt": prompt, "ignore_eos": True, "stream": True, **fields})

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        return {sample.name.partition(":")[2]: sample.value for family in families for sample in family.samples}

    def wait_for(self, **wanted):
        return until(lambda: (now := self.metrics()).items() >= wanted.items() and now)
