"""Real clients, and clients that leave or dawdle, against a real server and engine."""

import socket
import time
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from serving import PATIENCE, SMALL, Server, injecting, until

HI = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": "any", "temperature": 0}


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    unit: Literal["celsius", "kelvin"]


SCHEMA = Weather.model_json_schema()
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(tiny_model, faults):
    with Server("-m", tiny_model, *SMALL, environment=injecting(faults)) as running:
        yield running


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)


def test_openai_chat(server):
    chat = openai_client(server).chat.completions
    whole = chat.create(**GREEDY, messages=HI, max_tokens=12, n=2, logprobs=True, top_logprobs=2)
    with chat.stream(**GREEDY, messages=HI, max_tokens=12, stream_options={"include_usage": True}) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        usage = stream.current_completion_snapshot.usage
    assert [choice.message.content for choice in whole.choices] == [text, text]
    assert len(whole.choices[0].logprobs.content) == usage.completion_tokens == 12
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_openai_structured_output_and_tools(server):
    chat = openai_client(server).chat.completions
    assert isinstance(chat.parse(**GREEDY, messages=HI, response_format=Weather).choices[0].message.parsed, Weather)
    with chat.stream(**GREEDY, messages=HI, tools=[TOOL], tool_choice="required", parallel_tool_calls=False) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    Weather.model_validate_json(call.function.arguments)


def test_openai_completions_and_responses(server):
    client = openai_client(server)
    echoed = client.completions.create(**GREEDY, prompt=["ab cd", "ef"], max_tokens=4, echo=True, logprobs=1)
    assert [choice.text[:2] for choice in echoed.choices] == ["ab", "ef"]
    assert sum(len(choice.logprobs.tokens) for choice in echoed.choices) == echoed.usage.total_tokens
    with client.responses.stream(**GREEDY, input="Hello", max_output_tokens=9) as stream:
        streamed = stream.get_final_response()
    assert streamed.output_text == client.responses.create(**GREEDY, input="Hello", max_output_tokens=9).output_text
    with pytest.raises(openai.BadRequestError, match=r"\(5000 tokens\) exceeds the available context size \(4096"):
        client.completions.create(model="any", prompt=[1] * 5000, stream=True)


def test_anthropic(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=PATIENCE).messages
    fields = {"model": "any", "messages": HI, "extra_body": {"temperature": 0}}
    whole = messages.create(**fields, max_tokens=12)
    with messages.stream(**fields, max_tokens=12) as stream:
        assert ("".join(stream.text_stream), whole.stop_reason) == (whole.content[0].text, "max_tokens")
    read = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert messages.count_tokens(model="any", messages=HI).input_tokens == read
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with messages.stream(**fields, max_tokens=500, tools=tools, tool_choice=choice) as stream:
        Weather.model_validate(stream.get_final_message().content[0].input)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["decode", "prefill", "queued"])
def test_a_client_that_leaves_frees_its_slot_within_two_steps(server, faults, stage, stream):
    def steps():
        return list(map(int, (faults / "steps").read_text().split()))

    before = server.wait_for(requests_processing=0)
    others = [server.start_endless() for _ in range(2 if stage == "queued" else 1)]
    server.wait_for(requests_processing=len(others))
    leaver = server.start_endless([1 + stream] * 4000 if stage == "prefill" else "hello", stream=stream)
    server.wait_for(requests_processing=2, requests_deferred=stage == "queued")
    (faults / "hang-step").touch()  # so that steps are counted from the moment that it leaves
    leaver.hang_up()
    time.sleep(0.3)
    server.ask("/health")
    taken = len(steps())
    (faults / "hang-step").unlink()
    until(lambda: len(others) in steps()[taken:])
    assert steps()[taken:].index(len(others)) <= 1  # besides the one that was held
    for other in others:
        other.hang_up()
    after = server.wait_for(requests_processing=0, kv_pages_in_use=0)
    assert after["request_seconds_count"] == before["request_seconds_count"]  # none of them ran to its end
    assert after["prompt_tokens_total"] - before["prompt_tokens_total"] < 4000


def test_a_client_that_stops_reading_holds_nobody_up_and_loses_nothing(server):
    fields = {"max_tokens": 300, "ignore_eos": True, "temperature": 0, "cache_prompt": False}
    ended = server.metrics()["request_seconds_count"]
    stalled = server.start_endless(logprobs=20, **fields)
    stalled.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    server.wait_for(request_seconds_count=ended + 1, kv_pages_in_use=0)
    expected = server.complete(**fields)
    with stalled:
        assert "".join(event["choices"][0]["text"] for event in stalled.events()) == expected


def test_a_real_model_calls_a_tool_and_reads_its_result(smol_gguf):
    with Server("-m", smol_gguf("Q8_0"), *SMALL) as server:
        chat = openai_client(server).chat.completions
        fields = {**GREEDY, "tools": [TOOL], "parallel_tool_calls": False}
        message = chat.create(**fields, messages=HI, tool_choice="required", max_tokens=80).choices[0].message
        (call,) = message.tool_calls
        assert Weather.model_validate_json(call.function.arguments).city == "Paris"
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        after = chat.create(**fields, messages=[*HI, message, result], max_tokens=1)
    assert after.usage.prompt_tokens_details.cached_tokens > 100
