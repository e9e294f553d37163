"""One running server: who may call it, what it tells of itself, and what clients cannot do to it."""

import subprocess
import sys

import pytest
from serving import SMALL, Server, until
from soak import FLAGS, Soak

KEY = {"Authorization": "Bearer first-secret"}
FRIEND = "http://friend.test:3000"
SHORT = {"prompt": "hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server("-m", tiny_model, *SMALL) as running:
        yield running


@pytest.fixture(scope="module")
def locked(tiny_model):
    flags = ["--api-key", "first-secret,second-secret", "--cors-origins", f"{FRIEND}/", "--api-prefix", "/llm", "-v"]
    flags += ["--allowed-hosts", "llm.test,*.lab.test", "-a", "mine", "-n", 3, "--ignore-eos", "-ub", 512]
    with Server("-m", tiny_model, *SMALL, *flags) as running:
        yield running


@pytest.mark.parametrize(
    "host",
    ["localhost:8080", "LOCALHOST.", "[::1]:80", "192.0.2.7", "llama_cpp:80", "box.local", "host.docker.internal"],
)
def test_names_that_cannot_be_rebound_pass(server, host):
    assert server.ask("/v1/models", headers={"Host": host}).status == 200


@pytest.mark.parametrize(
    "host", ["other.test", "other.test.:80", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost"]
)
def test_other_names_are_refused(server, host):
    for path in ("/", "/health", "/v1/models"):
        reply = server.ask(path, headers={"Host": host, "Origin": f"http://{host}"})
        assert reply.status == 403
        assert "--allowed-hosts" in reply.json()["error"]["message"]


@pytest.mark.parametrize("origin", ["http://other.test", "http://127.0.0.1:1", "null", ""])
def test_other_origins_are_refused(server, origin):
    steps = server.metrics()["n_decode_total"]
    for method in ("POST", "OPTIONS"):
        reply = server.ask("/v1/completions", SHORT, {"Origin": origin, "Content-Type": "text/plain"}, method)
        assert reply.status == 403
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert server.metrics()["n_decode_total"] == steps


def test_another_page_may_link_but_not_embed(server):
    assert server.ask("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status == 200
    assert server.ask("/props", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}).status == 403
    assert server.ask("/v1/completions", SHORT, {"Origin": server.url}).status == 200


def test_invited_origins_and_hosts(locked):
    asking = {"Origin": FRIEND, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = locked.ask("/llm/v1/completions", headers=asking, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    for headers, status in ((KEY, 200), ({}, 401)):
        reply = locked.ask("/llm/v1/completions", SHORT, {"Origin": FRIEND, **headers})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, FRIEND)
    assert locked.ask("/llm/props", headers={"Origin": f"{FRIEND}0", **KEY}).status == 403
    hosts = {"llm.test": 200, "a.lab.test:443": 200, "xllm.test": 403}
    assert {host: locked.ask("/llm/health", headers={"Host": host}).status for host in hosts} == hosts
    proxied = {"Origin": "https://llm.test", "Sec-Fetch-Site": "same-origin", **KEY}
    assert locked.ask("/llm/props", headers=proxied).status == 200
    assert locked.ask("/llm/props", headers=proxied | {"Origin": "https://other.test"}).status == 403


def test_the_key_guards_everything_but_health_and_the_page(locked):
    for path in ("/health", "/v1/health", "/", "/page/chat.js"):
        assert locked.ask(f"/llm{path}").status == 200
    guarded = locked.ask("/llm/openapi.json", headers=KEY).json()["paths"]
    for path in (*guarded, "/slots", "/metrics", "/status", "/kernels", "/health/../props", "/page/../props"):
        assert locked.ask(f"/llm{path}").status == locked.ask(f"/llm{path}", SHORT).status == 401
    for wrong in ("Bearer ", "Bearer first", "Bearer first-secret,second-secret", "Bearer \xe9"):
        assert locked.ask("/llm/props", headers={"Authorization": wrong}).status == 401
    for right in ({"Authorization": "bearer second-secret"}, {"X-Api-Key": "first-secret"}):
        assert locked.ask("/llm/props", headers=right).status == 200
    assert locked.ask("/llm/v1/messages", {}).json()["type"] == "error"


def test_the_prefix(locked):
    assert [locked.ask(path, headers=KEY).status for path in ("/props", "/llmprops", "/llm/props")] == [404, 404, 200]
    assert locked.ask("/llm").headers["Location"] == "/llm/"


def test_flags_reach_requests(locked):
    reply = locked.ask("/llm/v1/completions", {"prompt": "hello"}, KEY).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 3)
    assert locked.log.count("-ub has no effect") == 1


def test_nothing_private_is_shown(locked):
    locked.ask("/llm/v1/chat/completions?key=first-secret", {"messages": [{"role": "secret", "content": 1}]}, KEY)
    locked.ask("/llm/props", headers={"Authorization": "Bearer wrong-secret"})
    body = {"prompt": "my secret", "stop": "stop secret", "stream": True, "max_tokens": 4000}
    with locked.send("/llm/v1/completions", body, KEY) as stream:
        next(stream.events())
        until(lambda: locked.ask("/llm/slots", headers=KEY).json()[0]["is_processing"])
        shown = [locked.ask(f"/llm/{name}", headers=KEY).text for name in ("slots", "metrics", "status", "props")]
    assert not any("secret" in text for text in (*shown, locked.log))


def test_metrics_count_what_was_served(server):
    before = server.wait_for(requests_processing=0)
    usage = server.ask("/v1/completions", {"prompt": "count me", "max_tokens": 5, "ignore_eos": True}).json()["usage"]
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    assert (grown["prompt_tokens_total"], grown["tokens_predicted_total"]) == (usage["prompt_tokens"], 5)
    assert grown["time_to_first_token_seconds_count"] == grown["time_per_output_token_seconds_count"] == 1
    assert grown["request_seconds_sum"] > grown["time_to_first_token_seconds_sum"] > 0


def test_slots_show_a_running_request(server):
    server.wait_for(requests_processing=0)
    with server.start_endless() as stream:
        next(stream.events())
        assert server.wait_for(requests_processing=1)["kv_cache_usage_ratio"] > 0
        slots = server.ask("/slots").json()
    assert sorted(slot["is_processing"] for slot in slots) == [False, True]
    assert [(slot["id"], slot["n_ctx"]) for slot in slots] == [(0, 4096), (1, 4096)]


def test_kernels_are_explained(server):
    plans = server.ask("/kernels").json()["plans"]
    assert {"mul_mat", "flash_attn"} <= {plan["op"]["name"] for plan in plans}
    chosen = server.ask("/kernels/select", {"op": "mul_mat", "type": "q8_0", "shape": [4096, 1, 4096]}).json()
    assert chosen["rules"] and chosen["dispatches"][0]["kernel"]
    for bad in (b"[", [], {"op": "nonsense"}, {"shape": "\ud800"}):
        assert server.ask("/kernels/select", bad).status == 400


def test_a_port_in_use_is_one_line(server, tiny_model):
    command = [sys.executable, "-m", "pumice", "serve", "-m", tiny_model, "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and f"port {server.port}" in result.stderr


def test_a_small_soak(tiny_model):
    with Server("-m", tiny_model, *FLAGS, "-np", 4, "-c", 512, "-b", 64) as running:
        report = Soak(running, prompts=4).run(requests=50, clients=16)
    assert report["faults"] == []
    assert report["cached_tokens_total"] > 0
