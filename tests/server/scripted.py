"""A real HTTP server in front of an engine that says what the test tells it to."""

import asyncio
import json
import socket
import threading
import time
from dataclasses import replace

import anthropic
import httpx
import openai
import uvicorn

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.engine.protocol import EngineInfo, Output, TokenLogprobs, Usage
from pumice.server.app import create_app
from pumice.server.options import ServiceOptions
from pumice.server.service import Service

CONTEXT = 4096
CACHED = 2  # tokens of every prompt
END = "<|im_end|>"
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>
Call one like this: <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if reasoning_effort is defined %}({{ reasoning_effort }}){% endif %}
{%- if verbosity is defined %}[{{ verbosity }}]{% endif %}
{%- if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""


def vocabulary(**more):
    """The tiny model's, whose first 256 ids are the bytes, with markers for tools, thoughts and filling in."""
    metadata = dict(synthetic_checkpoint(SHAPES["tiny"], "F16").metadata)
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    controls = ["<|begin|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    metadata["tokenizer.ggml.tokens"] += markers + controls
    metadata["tokenizer.ggml.token_type"] += [4] * len(markers) + [3] * len(controls)
    metadata["tokenizer.ggml.bos_token_id"] = metadata["tokenizer.ggml.tokens"].index("<|begin|>")
    metadata["tokenizer.ggml.add_bos_token"] = True
    metadata["tokenizer.chat_template"] = TEMPLATE
    return metadata | more


def scores(token, alternatives):
    """Made from the token's id, so that a test can tell whose they are."""
    return TokenLogprobs(-token / 1000, [(65 + rank, -1.0 - rank) for rank in range(alternatives)])


class ScriptedEngine:
    """Answers every request with `script`, `per_step` tokens at a time. After the script it stalls, or fails."""

    def __init__(self):
        self.info = EngineInfo("scripted", "none", "cpu", 520, CONTEXT, CONTEXT, CONTEXT, 2, 1, 1)
        self.reset()

    def reset(self):
        self.ready, self.script, self.per_step, self.error = True, [], 1, None
        self.next_scripts = []  # each replaces the script after one request
        self.requests, self.running, self.cancelled, self.sent = [], set(), [], 0

    def submit(self, request, deliver):
        self.requests.append(replace(request, prompt=list(request.prompt)))
        self.running.add(request.id)
        asyncio.get_running_loop().call_soon(self._step, request, deliver, self.script, 0)
        if self.next_scripts:
            self.script = self.next_scripts.pop(0)

    def cancel(self, request_id):
        if request_id in self.running:
            self.running.remove(request_id)
            self.cancelled.append(request_id)

    def _step(self, request, deliver, script, done):
        if request.id not in self.running:
            return
        limit = len(script) + 1 if request.max_tokens is None else request.max_tokens
        output = Output(request.id, script[done : min(done + self.per_step, limit)])
        done += len(output.tokens)
        self.sent += len(output.tokens)
        if output.tokens and output.tokens[-1] in request.stop_tokens:
            output.finish = "stop"
        elif done == limit:
            output.finish = "length"
        elif not output.tokens:
            if not self.error:
                return
            output.finish, output.error = "error", self.error
        if done == len(output.tokens) or output.finish:
            output.usage = Usage(len(request.prompt), min(CACHED, len(request.prompt)), done, 0, 0, 0.0, 0.5, 0.25)
        if request.logprobs is not None:
            output.logprobs = [scores(token, request.logprobs) for token in output.tokens]
        if request.prompt_logprobs and done == len(output.tokens):
            output.prompt_logprobs = [scores(token, request.logprobs) for token in request.prompt[1:]]
        if output.finish:
            self.running.remove(request.id)
        deliver(output)
        asyncio.get_running_loop().call_soon(self._step, request, deliver, script, done)


class Api:
    def __init__(self):
        self.engine, self.app = ScriptedEngine(), create_app()
        self._standard = self.configure()
        self.tokenizer = self.service.tokenizer
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_level="warning", lifespan="off", ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=60)

    @property
    def service(self):
        return self.app.state.service

    @property
    def request(self):
        """The last one that the engine got."""
        return self.engine.requests[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt)

    def configure(self, metadata=None, **options):
        options = ServiceOptions(name="scripted", **options)
        self.app.state.service = Service(self.engine, metadata or vocabulary(), options)
        return self.service

    def reset(self):
        self.engine.reset()
        self.app.state.service = self._standard
        self.say("Hello")

    def say(self, text, end=END):
        """Byte by byte, but for special tokens: the hardest way to receive it."""
        self.engine.script = [
            piece
            for token in self.tokenizer.encode(text + end)
            for piece in ([token] if token >= 509 else self.tokenizer.token_bytes(token))
        ]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The JSON of each event of a stream."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        data = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
        return [json.loads(item) for item in data if item != "[DONE]"]

    def open(self, path, **body):
        """Sends a request on a socket of its own, and reads nothing."""
        content = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def close(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
