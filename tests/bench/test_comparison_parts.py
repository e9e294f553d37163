import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pumice.bench.http_load import Endpoint, run_load
from pumice.bench.limits import Limits, fastest_rate
from pumice.bench.rows import Result, parse_rows, plot, table
from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.bench.timing import Workload
from pumice.bench.verification import MAX_DIVERGENCE, divergence
from pumice.cli.model_options import numbers
from pumice.errors import PumiceError


def test_lists_of_numbers():
    assert numbers("1, 4,8-10") == [1, 4, 8, 9, 10]
    for bad in ["", "x", "-1", "4-2", "1-2-3", "0", "1-99999999999"]:
        with pytest.raises(PumiceError, match="not a list"):
            numbers(bad, least=1)


def test_rows_and_groups():
    assert [row.workload for row in parse_rows("pp17 @ d100,slots9,slots9")] == [
        Workload(prompt=17, depth=100),
        Workload(128, 64, slots=9),
    ]
    assert len(parse_rows("all")) == 16
    for bad in ["tg0", "slots4@d8", "fast"]:
        with pytest.raises(PumiceError, match="unknown row"):
            parse_rows(bad)


def test_a_ratio_above_one_is_faster_in_every_unit(tmp_path):
    results = [Result("tg", "t/s", [90, 100], [50, 40], fastest=400), Result("wait", "ms", [5, 6], [15]), Result("bad")]
    assert [result.ratio for result in results] == [2, 3, None]
    cells = [cell.strip() for cell in table(results).splitlines()[2].split("|")[1:-1]]
    assert cells == ["tg", "t/s", "100.0", "50.0", "2.00x", "10% / 20%", "25%", "-"]
    plot(results, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_divergence_tells_rounding_from_wrong_output():
    theirs = {token: -(token + 1) * math.log(2) for token in range(30)}
    assert divergence([(0, math.log(0.4))], theirs) == pytest.approx(0.4 * math.log(0.8) + 0.6 * math.log(1.2))
    assert divergence([(token, theirs[token] - 0.01) for token in range(3)], theirs) < MAX_DIVERGENCE
    assert divergence([(100 + token, theirs[token]) for token in range(3)], theirs) > 1


def test_limits_follow_the_bytes_and_products_of_a_step():
    limits = Limits(bandwidth=3000e9, flops=300e12)
    dense = synthetic_checkpoint(SHAPES["llama-8b"], "Q4_K_M")
    # 4.62 GB without the embeddings, and 6.98 billion weights in the layers.
    assert fastest_rate(dense, 0, Workload(generate=128), limits) == pytest.approx(3000 / 4.62, rel=0.01)
    assert fastest_rate(dense, 0, Workload(prompt=512), limits) == pytest.approx(300e3 / 2 / 6.98, rel=0.02)
    assert fastest_rate(dense, 0, Workload(prompt=512), Limits(3000e9, None)) is None
    sparse = synthetic_checkpoint(SHAPES["qwen3moe-30b"], "Q8_0")
    assert fastest_rate(sparse, 0, Workload(generate=1), limits) == pytest.approx(3000 / (3.04 * 34 / 32), rel=0.02)


@pytest.fixture
def server():
    """Answers every completion with its `events`, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "m", "meta": {"n_vocab": 50}}]}))

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer("".join(f"data: {json.dumps(event)}\n\n" for event in server.events) + "data: [DONE]\n\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.endpoint = [], Endpoint(f"127.0.0.1:{server.server_port}/v1/")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_load_counts_tokens_as_the_server_does(server):
    server.events = [{"choices": [{"text": "three at once"}]}, {"choices": [], "usage": {"completion_tokens": 3}}]
    assert run_load(server.endpoint, clients=2, requests=4, prompt=20, generate=3).tokens == 12
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 4
    assert all(body["model"] == "m" and max(body["prompt"]) < 50 for body in server.bodies)


@pytest.mark.parametrize(("last", "message"), [({"error": "pool full"}, "pool full"), ({}, "token count")])
def test_a_stream_that_fails_is_not_a_result(server, last, message):
    server.events = [{"choices": [{"text": "a"}]}, last]
    with pytest.raises(PumiceError, match=message):
        run_load(server.endpoint, clients=1, requests=1, prompt=4, generate=3)
