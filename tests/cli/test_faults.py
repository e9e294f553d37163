"""A running server whose engine, files or process go wrong."""

import asyncio
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from gguf import GGUFReader
from serving import PATIENCE, SMALL, Server, alive, injecting, until

from pumice.engine.process import encode
from pumice.errors import PumiceError
from pumice.server import engine_client
from pumice.server.launch import Launch
from pumice.server.listener import warn_if_exposed
from pumice.server.settings import Settings

POISONED = 200  # a token that the model never picks
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals or sockets")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(tiny_model, faults):
    model = shutil.copy(tiny_model, faults)
    [embeddings] = [tensor for tensor in GGUFReader(model, "r+").tensors if tensor.name == "token_embd.weight"]
    embeddings.data[POISONED] = math.nan
    environment = injecting(faults) | {"GGML_VK_FORCE_MAX_ALLOCATION_SIZE": str(16 << 20)}
    with Server("-m", model, *SMALL, "--hang-timeout", 3, environment=environment) as running:
        yield running


def test_logits_that_are_not_finite_end_only_that_request(server):
    expected, engines = server.complete(), server.engines()
    with server.start_endless(max_tokens=100) as neighbour:
        reply = server.ask("/v1/completions", {"prompt": [POISONED] * 100})
        assert list(neighbour.events())[-1]["choices"][0]["finish_reason"] == "length"
    assert reply.status >= 500 and "pumice check" in reply.json()["error"]["message"]
    assert (server.complete(), server.engines()) == (expected, engines)


@posix_only
def test_a_suspend_is_no_hang(server):
    family = [server.process, *server.engines()]
    with server.start_endless(max_tokens=200) as stream:
        events = stream.events()
        next(events)
        for process in family:
            process.suspend()
        time.sleep(4)
        family[0].resume()
        time.sleep(0.3)
        family[1].resume()
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    assert server.engines() == family[1:]


@pytest.mark.parametrize(
    ("fault", "reason"), [("lose", "device was lost"), ("kill", "process ended"), ("hang", "hung")]
)
def test_a_failed_engine_is_replaced(server, faults, fault, reason):
    expected, [engine] = server.complete(), server.engines()
    streams, plain = [server.start_endless(), server.start_endless()], server.start_endless(stream=False)
    server.wait_for(requests_processing=2, requests_deferred=1)
    (faults / "hang-load").touch()
    engine.kill() if fault == "kill" else (faults / f"{fault}-step").touch()

    assert plain.whole().status == 503
    assert reason in plain.json()["error"]["message"]
    for stream in streams:
        with stream:
            assert reason in list(stream.events())[-1]["error"]["message"]
    assert server.ask("/health").status == server.ask("/v1/completions", {"prompt": "a"}).status == 503

    for name in ("hang-load", f"{fault}-step"):
        (faults / name).unlink(missing_ok=True)
    until(lambda: server.ask("/health").status == 200)
    assert server.complete() == expected
    assert not alive(engine)
    assert "Traceback" not in server.log


def test_an_engine_that_keeps_failing_ends_the_launch(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_client, "MAX_FAILURES", 2)
    monkeypatch.setenv("FAULTS", injecting(tmp_path)["FAULTS"])
    monkeypatch.syspath_prepend(tmp_path)
    launch = Launch(Settings(model=tiny_model, context=4096, slots=2, batch=64))

    def break_the_device(_):
        (tmp_path / "lose-load").touch()
        launch.process.child.kill()

    with pytest.raises(PumiceError, match="failed 2 times in a row: the device was lost"):
        asyncio.run(asyncio.wait_for(launch.run(break_the_device), PATIENCE))


def test_only_the_engine_is_heard_on_its_port(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", injecting(tmp_path)["FAULTS"])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "hang-load").touch()

    async def intrude():
        launch = Launch(Settings(model=tiny_model, context=4096, slots=2, batch=64))
        reader, writer = await asyncio.open_connection(*launch.process.listener.getsockname())
        writer.write(bytes(32) + encode(engine_client.Failed("an intruder was heard")))
        running = asyncio.create_task(launch.run(print))
        await asyncio.gather(reader.read(), return_exceptions=True)
        await asyncio.sleep(3 * engine_client.TICK_SECONDS)
        assert not running.done()
        writer.close()

    asyncio.run(asyncio.wait_for(intrude(), PATIENCE))


@posix_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_exits_0(tiny_model, tmp_path, number):
    with Server("-m", tiny_model, *SMALL, environment=injecting(tmp_path)) as server:
        [engine] = server.engines()
        server.complete()
        stuck = number == signal.SIGINT
        silent = socket.create_connection(("127.0.0.1", server.port))
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        (tmp_path / "hang-step").touch()
        with silent, server.start_endless(max_tokens=3) as stream:
            os.killpg(server.process.pid, number)
            engine.send_signal(number)  # as a service manager does
            server.logged("stopping")
            if not stuck:
                (tmp_path / "hang-step").unlink()
            last = list(stream.events())[-1]
            assert "stopping" in last["error"]["message"] if stuck else last["choices"][0]["finish_reason"] == "length"
            assert server.process.wait(PATIENCE) == 0
        assert not alive(engine)
        assert "Traceback" not in server.log


@posix_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_loading_server_says_503_and_its_engine_never_outlives_it(tiny_model, tmp_path, number):
    (tmp_path / "hang-load").touch()
    with Server("-m", tiny_model, *SMALL, environment=injecting(tmp_path), wait=False) as server:
        health = server.ask("/health")
        assert (health.status, health.json()["error"]["message"]) == (503, "Loading model")
        assert server.ask("/").status == 200
        [engine] = server.engines()
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE) == (0 if number == signal.SIGTERM else -number)
        assert until(lambda: not alive(engine))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m missing.gguf", "missing.gguf"),
        ("-m cut.gguf", "cut.gguf"),
        ("-m whole.gguf --device Vulkan9", "unknown device 'Vulkan9'"),
        ("-m whole.gguf -c 2000000000", "-c"),
        ("-m whole.gguf --chat-template {%if", "template"),
        ("-m whole.gguf --ssl-key-file cut.gguf --ssl-cert-file cut.gguf", "cannot use cut.gguf"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_line(tiny_model, tmp_path, flags, cause):
    shutil.copy(tiny_model, tmp_path / "whole.gguf")
    (tmp_path / "cut.gguf").write_bytes(tiny_model.read_bytes()[:-1000])
    command = [sys.executable, "-m", "pumice", "serve", "--port", "0", "--log-disable", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=PATIENCE)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert cause in line


def test_exposure_without_a_key_is_warned_of(caplog):
    warn_if_exposed("127.0.0.1", Settings())
    warn_if_exposed("0.0.0.0", Settings(api_keys=("key",)))
    assert not caplog.text
    warn_if_exposed("0.0.0.0", Settings())
    assert "--api-key" in caplog.text


@posix_only
def test_a_unix_socket_left_by_a_dead_server_is_taken_over(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    socket.create_server("llm.sock", family=socket.AF_UNIX).close()
    with Server("-m", tiny_model, *SMALL, "--host", "llm.sock", wait=False), socket.socket(socket.AF_UNIX) as client:
        client.connect("llm.sock")
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 200"
