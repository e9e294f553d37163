"""Anthropic's messages and OpenAI's responses, through the official clients."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from scripted import CACHED, CONTEXT

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's", "input_schema": SCHEMA}
RESPONSES_TOOL = {"type": "function", "name": "weather", "description": "Today's", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": SCHEMA}}
ANSWER = (
    '<think>\nLook it up.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n'
    '</tool_call>\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


def message(api, messages=HI, max_tokens=999, **fields):
    return api.anthropic.messages.create(model="any", max_tokens=max_tokens, messages=messages, **fields)


def streamed_message(api, messages=HI, max_tokens=999, **fields):
    with api.anthropic.messages.stream(model="any", max_tokens=max_tokens, messages=messages, **fields) as stream:
        return stream.get_final_message()


def response(api, input="hi", **fields):
    return api.openai.responses.create(model="any", input=input, **fields)


def streamed_response(api, input="hi", **fields):
    with api.openai.responses.stream(model="any", input=input, **fields) as stream:
        list(stream)
        return stream.get_final_response()


messages_both_ways = pytest.mark.parametrize("ask", [message, streamed_message])
responses_both_ways = pytest.mark.parametrize("ask", [response, streamed_response])


def as_chat_history(api):
    """The prompt that the chat endpoint makes of ANSWER and its results."""
    calls = [
        {"id": city, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Köln", "Oslo")
    ]
    history = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Köln", "content": "rain"},
        {"role": "tool", "tool_call_id": "Oslo", "content": "snow"},
    ]
    return api.post("/apply-template", messages=history, tools=[CHAT_TOOL])["prompt"]


@messages_both_ways
def test_message_with_thinking_and_tools_goes_round(api, ask):
    api.say(ANSWER)
    reply = ask(api, tools=[ANTHROPIC_TOOL])
    thinking, text, *uses = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Look it up.", "One moment.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Köln"}), ("weather", {"city": "Oslo"})]
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(api.request.prompt) - CACHED, CACHED)
    assert usage.output_tokens == len(api.engine.script)

    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "rain"},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": [{"type": "text", "text": "snow"}]},
    ]
    history = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    ask(api, history, system="Be brief.", tools=[ANTHROPIC_TOOL])
    assert api.prompt == as_chat_history(api)


def test_messages_meet_the_sdk_types(api):
    api.say(ANSWER)
    body = {"messages": HI, "max_tokens": 999, "tools": [ANTHROPIC_TOOL]}
    assert len(Message.model_validate(api.post("/v1/messages", **body)).content) == 4
    events = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(api.events("/v1/messages", **body))
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")


@messages_both_ways
def test_stop_reasons(api, ask):
    assert ask(api).stop_reason == "end_turn"
    assert ask(api, max_tokens=2).stop_reason == "max_tokens"
    reply = ask(api, stop_sequences=["ll"])
    assert (reply.stop_reason, reply.stop_sequence, reply.content[0].text) == ("stop_sequence", "ll", "He")
    api.say(ANSWER)
    reply = ask(api, tools=[ANTHROPIC_TOOL], max_tokens=72)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})


@messages_both_ways
@pytest.mark.parametrize("per_step", [1, 4, 100])
def test_thinking_ends_at_its_budget(api, ask, per_step):
    api.say('{"city": "Oslo"}')
    api.engine.next_scripts, api.engine.per_step = [api.engine.script], per_step
    api.say("<think>ABCDEFGHIJ</think>never mind")
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    reply = ask(api, max_tokens=50, thinking={"type": "enabled", "budget_tokens": 6}, output_config=form)
    first, second = api.engine.requests
    assert (reply.content[0].thinking, reply.content[1].text) == ("ABCDE", '{"city": "Oslo"}')
    assert api.prompt.endswith("assistant\n<think>ABCDE</think>")
    assert (second.max_tokens, reply.usage.output_tokens) == (50 - 7, 7 + len(api.engine.script))
    assert reply.usage.input_tokens == len(first.prompt) - CACHED
    assert ["think" in request.grammar for request in (first, second)] == [True, False]
    assert "city" in second.grammar


def test_thinking_within_its_budget_is_left_alone(api):
    api.configure(request_defaults={"reasoning_budget": 6})
    api.say("<think>ABCD</think>A longer answer")
    assert message(api).content[1].text == "A longer answer"
    assert len(api.engine.requests) == 1
    api.say("<think>ABCDEFGH</think>Unlimited")
    assert message(api, extra_body={"thinking_budget_tokens": -1}).content[0].thinking == "ABCDEFGH"
    assert message(api, max_tokens=7).stop_reason == "max_tokens"
    assert len(api.engine.requests) == 3


def test_billing_header_is_dropped(api):
    rules = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    message(api, system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"}, rules])
    assert api.prompt.startswith("<|begin|><|im_start|>system\nBe brief.<|im_end|>")


def test_count_tokens(api):
    fields = {"messages": HI, "system": "Be brief.", "tools": [ANTHROPIC_TOOL]}
    message(api, **fields)
    assert api.anthropic.messages.count_tokens(model="any", **fields).input_tokens == len(api.request.prompt)


def test_message_options(api):
    message(api, thinking={"type": "disabled"})
    assert api.prompt.endswith("</think>\n\n")
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        message(api, tools=[ANTHROPIC_TOOL], tool_choice=choice)
        assert "weather" in api.request.grammar
    message(api, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert "city" in api.request.grammar


def test_overflow_in_anthropic_words(api):
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"):
        streamed_message(api, [{"role": "user", "content": "A" * CONTEXT}])


@responses_both_ways
def test_response_with_reasoning_and_tools_goes_round(api, ask):
    api.say(ANSWER)
    reply = ask(api, tools=[RESPONSES_TOOL])
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Look it up.", "One moment.", "completed")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Köln"}, {"city": "Oslo"}]
    assert reply.usage.input_tokens_details.cached_tokens == CACHED
    assert reply.usage.output_tokens_details.reasoning_tokens == 1 + len("\nLook it up.")

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ("rain", [{"type": "input_text", "text": "snow"}]), strict=True)
    ]
    ask(api, [*HI, *reply.output, *results], instructions="Be brief.", tools=[RESPONSES_TOOL])
    assert api.prompt == as_chat_history(api)


def test_responses_meet_the_sdk_types(api):
    api.say(ANSWER)
    body = {"input": "hi", "tools": [RESPONSES_TOOL], "top_logprobs": 1}
    assert len(Response.model_validate(api.post("/responses", **body)).output) == 4
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(api.events("/v1/responses", **body))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


@responses_both_ways
def test_response_cut_short(api, ask):
    reply = ask(api, max_output_tokens=2, include=["message.output_text.logprobs"])
    assert (reply.output_text, reply.status) == ("He", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert [entry.token for entry in reply.output[0].content[0].logprobs] == ["H", "e"]


def test_response_options(api):
    class City(pydantic.BaseModel):
        inhabitants: int

    api.say('{"inhabitants": 3}')
    assert api.openai.responses.parse(model="any", input="hi", text_format=City).output_parsed.inhabitants == 3
    assert "inhabitants" in api.request.grammar
    response(api, tools=[RESPONSES_TOOL], tool_choice={"type": "function", "name": "weather"})
    assert "weather" in api.request.grammar
    response(api, reasoning={"effort": "low"})
    assert api.prompt.endswith("(low)")
    response(api, text={"verbosity": "high"})
    assert api.prompt.endswith("[high]")


@pytest.mark.parametrize("failed", [False, True])
def test_a_failed_tool_result_says_so(api, failed):
    use = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "no such city", "is_error": failed}
    turns = [("user", "hi"), ("assistant", [use]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    api.anthropic.messages.create(model="any", max_tokens=8, messages=messages)
    assert "no such city" in api.prompt
    assert ("Error: no such city" in api.prompt) == failed
