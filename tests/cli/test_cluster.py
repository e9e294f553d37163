"""Two replicas on a private Ray, which stays on loopback and reports to nobody."""

import ipaddress
import json
import random
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from serving import SMALL, Server, alive, until
from soak import words

from pumice.cli.cluster import with_absolute_paths
from pumice.server.cluster.front import routing_text
from pumice.server.settings import Settings


@pytest.fixture(scope="module")
def cluster(tiny_model):
    flags = ("-m", tiny_model, *SMALL, "--replicas", 2)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short, for Ray's sockets
        Server(*flags, command="cluster", environment={"RAY_TMPDIR": folder, "RAY_ADDRESS": ""}) as running,
    ):
        yield running


def by_replica(cluster, series):
    found = re.findall(rf'^\w+:{series}{{replica="(\w+)"}} (\S+)', cluster.ask("/metrics").text, re.MULTILINE)
    return {replica: float(value) for replica, value in found}


def test_a_conversation_extends_its_routing_text():
    turns = [{"role": "user", "content": [{"type": "text", "text": "one"}]}, {"role": "assistant", "content": "\ud800"}]
    first, second = (routing_text(json.dumps({"messages": turns[:n], "system": "s"}).encode()) for n in (1, 2))
    assert "one" in first and second.startswith(first) and second.encode() != first.encode()
    assert [routing_text(body) for body in (b"", b"[]", b"[" * 100_000)] == ["", "", ""]


def test_replicas_get_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = with_absolute_paths(Settings(model="a", draft_model="b", rule_files=("c",)))
    assert [found.model, found.draft_model, *found.rule_files] == [str(tmp_path / name) for name in "abc"]


def test_everything_stays_on_loopback(cluster):
    addresses = set()
    for process in (cluster.process, *cluster.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_it_is_the_same_server(cluster):
    assert [cluster.ask(path).status for path in ("/health", "/", "/v1/models", "/nonsense")] == [200, 200, 200, 404]
    assert cluster.ask("/v1/completions", b"{").status == 400
    assert cluster.ask("/v1/models", headers={"Origin": "http://other.test"}).status == 403
    with cluster.start_endless(temperature=0, max_tokens=8) as stream:
        assert "".join(event["choices"][0]["text"] for event in stream.events()) == cluster.complete(ignore_eos=True)


def test_conversations_spread_out_and_keep_their_cache(cluster):
    before, draw = by_replica(cluster, "tokens_predicted_total"), random.Random(1)
    conversations = [[{"role": "user", "content": words(draw, 50)}] for _ in range(6)]
    for turn in range(3):
        for messages in draw.sample(conversations, len(conversations)):
            usage = cluster.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 1}).json()["usage"]
            assert (usage["prompt_tokens_details"]["cached_tokens"] >= 64) == (turn > 0)
            messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "go on"}]
    after = by_replica(cluster, "tokens_predicted_total")
    assert [after[replica] > before[replica] for replica in before] == [True, True]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot(cluster, stream):
    finished = by_replica(cluster, "request_seconds_count")
    leaver = cluster.start_endless(stream=stream)
    until(lambda: sum(by_replica(cluster, "requests_processing").values()) == 1)
    leaver.hang_up()
    until(lambda: sum(by_replica(cluster, "kv_pages_in_use").values()) == 0)
    assert by_replica(cluster, "request_seconds_count") == finished


def test_a_replica_killed_under_load_is_replaced(cluster):
    draw, stop, replies = random.Random(2), threading.Event(), []
    expected = {prompt: cluster.complete(prompt) for prompt in (words(draw, 10) for _ in range(4))}

    def keep_asking(prompt):
        while not stop.wait(0.2):
            replies.append(
                (prompt, cluster.ask("/v1/completions", {"prompt": prompt, "max_tokens": 8, "temperature": 0}))
            )

    first = set(by_replica(cluster, "engine_ready"))
    with ThreadPoolExecutor(len(expected)) as pool, cluster.start_endless() as stream:
        events = stream.events()
        next(events)
        engine = max(cluster.engines(), key=lambda process: process.cpu_percent(0.5))  # the one with the stream
        clients = pool.map(keep_asking, expected)
        try:
            until(lambda: len(replies) >= 4)
            engine.parent().kill()
            assert "replica failed" in list(events)[-1]["error"]["message"]
            assert cluster.ask("/health").status == 200
            until(lambda: len(now := by_replica(cluster, "engine_ready")) == 2 and set(now) != first, pause=0.5)
        finally:
            stop.set()
        list(clients)

    assert not alive(engine)
    served = [(prompt, reply.json()["choices"][0]["text"]) for prompt, reply in replies if reply.status != 503]
    assert all(text == expected[prompt] for prompt, text in served)
    assert len(replies) - len(served) <= 2 * len(expected) < len(served)  # only those that met the death itself fail


def test_it_stops_cleanly(cluster):
    family = cluster.process.children(recursive=True)
    cluster.process.terminate()
    assert cluster.process.wait(60) == 0
    assert until(lambda: not any(map(alive, family)))
    assert "Traceback" not in cluster.log
