"""Bad requests, limits, clients that leave or stop reading, and an engine that fails."""

import json
from contextlib import ExitStack
from dataclasses import replace

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted import wait_until

from pumice.engine.protocol import MAX_DRY_ALLOWED_LENGTH
from pumice.server import bulk, limits, transport
from pumice.server.body import Fields
from pumice.server.dialects.anthropic import MessagesBody
from pumice.server.dialects.chat import ChatBody
from pumice.server.dialects.completions import CompletionBody
from pumice.server.dialects.native import NativeBody
from pumice.server.dialects.responses import ResponsesBody

HI = [{"role": "user", "content": "hi"}]
CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
GOOD = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "hi"},
    MESSAGES: {"messages": HI, "max_tokens": 9},
    RESPONSES: {"input": "hi"},
    "/completion": {"prompt": "hi"},
}
BODIES = dict(zip(GOOD, (ChatBody, CompletionBody, MessagesBody, ResponsesBody, NativeBody), strict=True))
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def user(content):
    return [{"role": "user", "content": content}]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"messages": None}, "messages: is required"),
        (CHAT, {"messages": []}, "messages: "),
        (CHAT, {"messages": ["hi"]}, "messages[0]: should be an object"),
        (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role: is required"),
        (CHAT, {"messages": [{"role": "user", "text": "hi"}]}, "messages[0]: needs content"),
        (CHAT, {"messages": user([{"type": "text", "content": "hi"}])}, "messages[0].content[0]: needs text"),
        (MESSAGES, {"messages": user([{"type": "text", "content": "hi"}])}, "messages[0].content[0]: needs text"),
        (RESPONSES, {"input": [{"role": "user", "text": "hi"}]}, "input[0]: needs content"),
        (CHAT, {"messages": user(5)}, "messages[0].content: should be a valid string or a valid list"),
        (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type: 'image_url' is not supported"),
        (CHAT, {"messages": user("\ud83d")}, "messages[0].content: holds a lone surrogate"),
        (CHAT, {"chat_template_kwargs": {"\udc00": 1}}, "chat_template_kwargs: a key holds a lone surrogate"),
        (CHAT, {"temperature": "hot"}, "temperature: should be a valid number"),
        (CHAT, {"temperature": float("nan")}, "temperature: must be a finite number"),
        (CHAT, {"max_tokens": True}, "max_tokens: should be a valid integer"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        (CHAT, {"tool_choice": "sometimes"}, "tool_choice: should be 'auto', 'none' or 'required' or an object"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name: is required"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type: "),
        (CHAT, {"response_format": {"schema": {}}}, "response_format: has a schema, so its type"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"enum": [1]}}}, "response_format: needs"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format: needs the schema"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking: "),
        (TEXT, {"add_special_tokens": False}, "add_special_tokens: is not supported"),
        (CHAT, {"mirostat": 2}, "mirostat: is not supported; leave it out or set it to 0"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions: is not supported"),
        (CHAT, {"samplers": ["temperature", "top_k"]}, "samplers: "),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "grammar: cannot be combined"),
        (TEXT, {"prompt": ""}, "prompt: is empty"),
        (TEXT, {"prompt": []}, "prompt: is empty"),
        (TEXT, {"prompt": ["a", ""]}, "prompt: is empty"),
        (TEXT, {"prompt": [1, 520]}, "prompt: token id 520 is outside"),
        (TEXT, {"prompt": [[-1]]}, "prompt: token id -1 is outside"),
        (TEXT, {"prompt": [1, [2]]}, "prompt: mixes"),
        (TEXT, {"prompt": [1, 1.5]}, "prompt[1]: "),
        (TEXT, {"logit_bias": {"99999": 1}}, "logit_bias: token id 99999"),
        (TEXT, {"logit_bias": [[7]]}, "logit_bias[0][1]: is required"),
        (TEXT, {"dry_allowed_length": MAX_DRY_ALLOWED_LENGTH + 1}, "dry_allowed_length: "),
        (TEXT, {"n": 0}, "n: "),
        (TEXT, {"prompt": ["a", "b"], "n": limits.MAX_CHOICES}, "n: prompts times n"),
        (TEXT, {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop: "),
        (TEXT, {"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, "stop: "),
        (TEXT, {"json_schema": {"title": "a" * limits.MAX_SCHEMA_BYTES}}, "json_schema: is larger than the limit"),
        (TEXT, {"prompt": [1] * (limits.MAX_ITEMS + 1)}, "prompt: has more than"),
        (CHAT, {"messages": HI * (limits.MAX_MESSAGES + 1)}, "messages: list should have at most"),
        (TEXT, {"other": nested(limits.MAX_NESTING)}, "other[0][0]: is nested more than"),
        (MESSAGES, {"messages": user([{"type": "image"}])}, "messages[0].content[0].type: 'image' is not supported"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools: 'web_search_20250305' is not"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools: 'web_search' is not supported"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0].type: "),
        (RESPONSES, {"input": ""}, "input: is empty"),
        ("/completion", {"n_probs": 21}, "n_probs: "),
    ],
)
def test_a_bad_field_is_named(api, path, fields, message):
    response = api.http.post(path, content=json.dumps(GOOD[path] | fields | {"stream": True}))
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)
    assert not api.engine.requests


@pytest.mark.parametrize("fields", [{"grammar": "root ::= ("}, {"json_schema": {"type": "nonsense"}}])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_bad_grammar_or_schema_is_a_400(api, path, fields):
    assert api.http.post(path, json=GOOD[path] | fields).status_code == 400


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"n": 1e999}', b"9" * 9999])
def test_malformed_json_in_each_error_shape(api, content):
    replies = {path: api.http.post(path, content=content) for path in GOOD}
    assert {reply.status_code for reply in replies.values()} == {400}
    assert replies[CHAT].json()["error"].keys() == {"message", "type", "param", "code"}
    assert replies["/completion"].json()["error"]["code"] == 400
    assert replies[MESSAGES].json()["type"] == "error"
    streams = {reply.extensions["network_stream"] for reply in replies.values()}
    assert len(streams) == 1, "the connection stayed usable"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_however_it_is_labelled(api, encoding, content_type):
    content = '{"prompt": "é"}'.encode(encoding)
    assert api.http.post(TEXT, content=content, headers={"content-type": content_type}).status_code == 200
    assert api.prompt == "<|begin|>é"


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 9) | st.floats() | st.text(max_size=4),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "name", "function", "schema"]), values)
    ),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data(), path=st.sampled_from(list(GOOD)))
def test_any_value_in_any_field_gives_200_or_400(api, data, path):
    fields = data.draw(st.dictionaries(st.sampled_from(list(BODIES[path].model_fields)), JSON_VALUES, max_size=2))
    assert api.http.post(path, content=json.dumps(GOOD[path] | fields)).status_code in (200, 400)


@pytest.mark.parametrize("path", GOOD)
def test_a_bulky_body_is_read_in_another_process_to_the_same_effect(api, path, monkeypatch):
    fields = GOOD[path] | {"stop": ["l"], "seed": 1, "grammar": 'root ::= "Hello"'}
    light = api.events(path, **fields)
    monkeypatch.setattr(Fields, "from_json", None)  # in this process
    bulky = api.events(path, **fields, padding=[0] * bulk.BULKY_VALUES)
    assert [event.keys() for event in bulky] == [event.keys() for event in light]
    first, second = api.engine.requests
    assert first.id != second.id and replace(second, id=first.id) == first


def test_a_bulky_body_s_errors_keep_their_details_and_its_process_is_replaced(api):
    for _ in range(2):
        error = api.http.post(TEXT, json={"prompt": [1] * 100_000}).json()["error"]
        assert (error["code"], error["n_prompt_tokens"]) == ("context_length_exceeded", 100_000)
        assert api.post("/detokenize", tokens=[65] * 100_000) == {"content": "A" * 100_000}
        api.app._bulk._process.kill()
        api.app._bulk._process.wait()


@pytest.mark.parametrize(
    ("path", "built_in", "own"),
    [
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"name": "shell", "input_schema": {}}),
        (RESPONSES, {"type": "web_search"}, {"type": "function", "name": "shell"}),
    ],
)
def test_built_in_tools_are_left_out_beside_the_client_s_own(api, path, built_in, own):
    api.post(path, **GOOD[path], tools=[built_in, own])
    assert "shell" in api.prompt and "web_search" not in api.prompt


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_strict_tool_s_arguments_are_enforced(api, path, strict):
    schema = {"properties": {"colour": {"enum": ["teal"]}}}
    function = {"name": "paint", "strict": strict, "input_schema" if path == MESSAGES else "parameters": schema}
    api.post(path, **GOOD[path], tools=[{"function": function} if path == CHAT else function])
    assert ("teal" in (api.request.grammar or "")) == strict
    assert "teal" in api.prompt and "strict" not in api.prompt


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_tool_choice_may_allow_some_of_the_tools(api, path, mode):
    def tools(*names):
        return [{"type": "function"} | ({"function": {"name": n}} if path == CHAT else {"name": n}) for n in names]

    allowed = {"mode": mode, "tools": tools("red", "blue")}
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if path == CHAT else allowed)
    api.post(path, **GOOD[path], tools=tools("red", "green", "blue"), tool_choice=choice)
    assert [name in api.request.grammar for name in ("red", "green", "blue")] == [True, False, True]
    assert "green" in api.prompt, "the prompt stays the same, and so stays cached"
    assert api.http.post(path, json=GOOD[path] | {"tools": tools("red"), "tool_choice": choice}).status_code == 400


def test_continue_final_message_leaves_it_open(api):
    messages = [*HI, {"role": "assistant", "content": "Hel"}]
    api.post(CHAT, messages=messages, add_generation_prompt=False, continue_final_message=True)
    assert api.prompt.endswith("assistant\nHel")


def test_too_large_a_body(api):
    with api.open(TEXT) as connection:
        connection.recv(4096)
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert b"larger than the limit" in read_until(connection, b"limit"), "refused before any of it is sent"
    in_chunks = (b" " * (1 << 20) for _ in range((limits.MAX_BODY_BYTES >> 20) + 1))
    assert api.http.post(TEXT, content=in_chunks).status_code == 413


def test_other_statuses(api):
    assert api.http.get("/v1/nothing").json()["error"]["type"] == "not_found_error"
    assert api.http.get(CHAT).status_code == 405
    api.engine.ready = False
    for response in (api.http.post(CHAT, json=GOOD[CHAT]), api.http.get("/v1/models"), api.http.get("/props")):
        assert (response.status_code, response.json()["error"]["message"]) == (503, "Loading model")


def test_a_full_queue(api):
    api.configure(max_queue=1)
    api.say("", end="")
    with ExitStack() as waiting:
        for _ in range(api.engine.info.slots + 1):
            waiting.enter_context(api.open(TEXT, prompt="hi"))
        wait_until(lambda: len(api.engine.running) == 3)
        response = api.http.post(CHAT, json=GOOD[CHAT])
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    wait_until(lambda: not api.engine.running)
    api.say("again")
    assert api.post(TEXT, prompt="hi")["choices"][0]["text"] == "again"


@pytest.mark.parametrize("said", ["", "so far"], ids=["waiting", "generating"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GOOD)
def test_a_disconnect_cancels(api, path, stream, said):
    api.say(said, end="")
    with api.open(path, **GOOD[path], stream=stream):
        wait_until(lambda: api.engine.running and api.engine.sent == len(said))
    wait_until(lambda: api.engine.cancelled)
    assert api.engine.cancelled == [api.request.id]


def read_until(connection, ending):
    received = b""
    while ending not in received:
        received += (more := connection.recv(1 << 16))
        assert more
    return received


def test_headers_go_out_at_once_then_only_keep_alives(api, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.05)
    api.say("", end="")
    with api.open(CHAT, messages=HI, stream=True) as connection:
        received = read_until(connection, b": keep-alive\n\n") + read_until(connection, b": keep-alive\n\n")
    assert received.startswith(b"HTTP/1.1 200")
    assert b"data:" not in received


def test_a_slow_reader_gets_all_the_text_in_fewer_events(api):
    api.engine.script, api.engine.per_step = [65] * 20_000, 1
    with api.open(CHAT, messages=HI, stream=True, max_tokens=20_000, logprobs=True, top_logprobs=2) as connection:
        wait_until(lambda: api.engine.requests and not api.engine.running)
        assert api.post("/tokenize", content="A") == {"tokens": [65]}
        with connection.makefile("rb") as lines:
            chunks = [json.loads(line[6:]) for line in iter(lines.readline, b"data: [DONE]\n") if line[:5] == b"data:"]
    texts = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert "".join(texts) == "A" * 20_000
    assert max(map(len, texts)) > 1000


def test_a_client_that_never_reads_is_cut_off(api):
    api.engine.script, api.engine.per_step = [65] * 100_000, 16
    with api.open(TEXT, prompt="hi", stream=True, logprobs=20) as connection:
        wait_until(lambda: api.engine.cancelled)
        assert api.engine.sent < 100_000
        with connection.makefile("rb") as lines:
            assert any(b"stopped reading" in line for line in lines)


def test_an_engine_error_reaches_every_client(api):
    api.say("so far", end="")
    api.engine.error = "the logits are not finite"
    assert api.http.post(CHAT, json=GOOD[CHAT] | {"n": 2}).status_code == 500
    with pytest.raises(openai.APIError, match="not finite"):
        list(api.openai.chat.completions.create(model="any", messages=HI, stream=True))
    with pytest.raises(anthropic.APIError, match="not finite"):
        list(api.anthropic.messages.create(model="any", max_tokens=99, messages=HI, stream=True))
    assert api.events(RESPONSES, input="hi")[-1]["response"]["error"]["message"] == api.engine.error
    *pieces, last = api.events("/completion", prompt="hi")
    assert ("".join(piece["content"] for piece in pieces), last["error"]["code"]) == ("so far", 500)


def test_bulky_bodies_past_their_total_get_429_and_give_their_room_back(api, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_BYTES", 300_000)
    refused = api.http.post("/detokenize", json={"tokens": [65] * 200_000})
    assert refused.status_code == 429 and "retry-after" in refused.headers
    for _ in range(2):
        assert api.post("/detokenize", tokens=[65] * 60_000) == {"content": "A" * 60_000}
