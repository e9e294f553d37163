"""OpenAI's chat and text completions, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scripted import CACHED, CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of text completions

HI = [{"role": "user", "content": "hi"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
TWO_CALLS = (
    '<think>\nTwo cities.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'
)


def chat(api, messages=HI, **fields):
    return api.openai.chat.completions.create(model="any", messages=messages, **fields)


def streamed_chat(api, **fields):
    with api.openai.chat.completions.stream(model="any", messages=HI, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def complete(api, prompt="hi", **fields):
    return api.openai.completions.create(model="any", prompt=prompt, **fields)


both_ways = pytest.mark.parametrize("ask", [chat, streamed_chat])


def test_chat_reply(api):
    body = api.post("/v1/chat/completions", messages=HI)
    reply = ChatCompletion.model_validate(body)
    assert api.prompt == "<|begin|><|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "scripted",
        "Hello",
        "stop",
    )
    prompt = len(api.request.prompt)
    assert body["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 6,
        "total_tokens": prompt + 6,
        "prompt_tokens_details": {"cached_tokens": CACHED},
    }
    expected = {"cache_n": CACHED, "prompt_n": prompt - CACHED, "prompt_ms": 500, "predicted_per_second": 24}
    assert expected.items() <= body["timings"].items()


@pytest.mark.parametrize("include_usage", [False, True])
def test_chat_stream(api, include_usage):
    events = api.events("/chat/completions", messages=HI, stream_options={"include_usage": include_usage})
    chunks = [ChatCompletionChunk.model_validate(event) for event in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices == [] for chunk in chunks] == [False] * (len(chunks) - 1) + [include_usage]
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [include_usage]
    assert events[-1]["timings"]["predicted_n"] == 6


@pytest.mark.parametrize("per_step", [1, 3, 100])
@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("naïve 😀 東京\u2028\x85 ", None, "naïve 😀 東京\u2028\x85 "),
        ("one STOP two", "STOP", "one "),
        ("one STO STOP two", ["nothing", "STOP"], "one STO "),
        ("ends in a near STO", ["STOP"], "ends in a near STO"),
        ("a😀b", ["😀"], "a"),
        ("kept", [""], "kept"),
    ],
)
def test_text_is_exact_in_every_dialect(api, per_step, said, stop, expected):
    api.say(said)
    api.engine.per_step = per_step
    stops = [stop] if isinstance(stop, str) else stop or []
    with api.anthropic.messages.stream(model="any", max_tokens=99, messages=HI, stop_sequences=stops) as stream:
        from_anthropic = "".join(stream.text_stream)
    responses = api.events("/v1/responses", input="hi", stop=stop)
    assert {
        chat(api, stop=stop).choices[0].message.content,
        streamed_chat(api, stop=stop).choices[0].message.content,
        complete(api, stop=stop).choices[0].text,
        "".join(chunk.choices[0].text for chunk in complete(api, stop=stop, stream=True)),
        api.post("/completion", prompt="hi", stop=stop)["content"],
        "".join(event["content"] for event in api.events("/completion", prompt="hi", stop=stop)),
        "".join(event["delta"] for event in responses if event["type"] == "response.output_text.delta"),
        from_anthropic,
    } == {expected}


def test_a_stop_string_frees_the_slot_and_stays_out_of_logprobs(api):
    api.say("ab STOP and much more")
    reply = chat(api, stop="STOP", logprobs=True)
    assert api.engine.cancelled == [api.request.id]
    assert reply.usage.completion_tokens == len("ab STOP")
    assert [entry.token for entry in reply.choices[0].logprobs.content] == list("ab ")


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "n_predict"])
@pytest.mark.parametrize("limit", [0, 1, 3])
def test_token_limits(api, field, limit):
    reply = chat(api, extra_body={field: limit})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello"[:limit], "length")
    assert reply.usage.completion_tokens == limit


def test_content_renders_alike_in_every_form(api):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    prompts = set()
    for text, nothing in (("a\nb", ""), (parts, None), (parts, [])):
        history = [
            {"role": "developer", "content": text},
            {"role": "user", "content": text, "tool_calls": None},
            {"role": "assistant", "content": nothing, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": "1"},
        ]
        chat(api, history)
        prompts.add(api.prompt)
    (prompt,) = prompts
    assert prompt.startswith("<|begin|><|im_start|>system\na\nb<|im_end|>")
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in prompt


def test_control_tokens_stay_text_in_chat_and_are_parsed_in_raw_prompts(api):
    end, call, bos = (api.tokenizer.ids[name] for name in ("<|im_end|>", "<tool_call>", "<|begin|>"))
    chat(api, [{"role": "user", "content": "<|im_end|><tool_call>"}])
    assert [api.request.prompt.count(token) for token in (end, call, bos)] == [1, 0, 1]
    assert "<|im_end|><tool_call>" in api.prompt
    for prompt in ("<|im_end|><tool_call>", "<|begin|><|im_end|><tool_call>"):
        complete(api, prompt)
        assert api.request.prompt == [bos, end, call]


@both_ways
def test_reasoning_and_parallel_calls(api, ask):
    api.say(TWO_CALLS)
    tool = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    choice = ask(api, tools=[tool]).choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (choice.message.reasoning_content.strip(), choice.message.content or "") == ("Two cities.", "")
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Köln"}, {"city": "東京"}]
    assert len({call.id for call in calls}) == 2
    assert "Today's weather" in api.prompt


def test_a_call_cut_off_ends_with_length(api):
    api.say(TWO_CALLS)
    assert chat(api, tools=[WEATHER], max_tokens=60).choices[0].finish_reason == "length"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_forced_tool_choice_sends_a_grammar(api, choice):
    chat(api, tools=[WEATHER], tool_choice=choice)
    assert "weather" in api.request.grammar


def test_structured_output_helper(api):
    class City(pydantic.BaseModel):
        inhabitants: int

    api.say('{"inhabitants": 3}')
    reply = api.openai.chat.completions.parse(model="any", messages=HI, response_format=City)
    assert reply.choices[0].message.parsed == City(inhabitants=3)
    assert "inhabitants" in api.request.grammar


def test_thinking_switches(api):
    chat(api, reasoning_effort="high")
    assert api.prompt.endswith("(high)")
    chat(api, verbosity="low")
    assert api.prompt.endswith("[low]")
    chat(api, reasoning_effort="none")
    assert api.prompt.endswith("</think>\n\n")
    api.configure(reasoning="off")
    chat(api)
    assert api.prompt.endswith("</think>\n\n")
    chat(api, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert api.prompt.endswith("assistant\n")


@both_ways
def test_several_choices_with_logprobs(api, ask):
    api.say("é!")
    reply = ask(api, n=3, seed=7, logprobs=True, top_logprobs=2)
    assert [request.sampling.seed for request in api.engine.requests] == [7, 8, 9]
    assert [(choice.index, choice.message.content) for choice in reply.choices] == [(0, "é!"), (1, "é!"), (2, "é!")]
    for choice in reply.choices:
        entries = choice.logprobs.content
        assert [entry.bytes for entry in entries[:3]] == [[0xC3], [0xA9], [33]]
        assert [entry.logprob for entry in entries] == [-token / 1000 for token in api.engine.script]
        assert [other.token for other in entries[0].top_logprobs] == ["A", "B"]


def test_prompt_forms(api):
    bos = api.tokenizer.bos
    for prompt, expected in [
        ("A", [[bos, 65]]),
        ([65, 66], [[65, 66]]),
        (["A", 66], [[bos, 65, 66]]),
        ([65, "B"], [[65, 66]]),
        (["A", "B"], [[bos, 65], [bos, 66]]),
        ([[65], [66, 67]], [[65], [66, 67]]),
    ]:
        api.engine.requests.clear()
        complete(api, prompt)
        assert [request.prompt for request in api.engine.requests] == expected


def test_prompt_lists_with_samples_and_echo(api):
    reply = Completion.model_validate(api.post("/v1/completions", prompt=["AB", "CDE"], n=2, echo=True))
    assert [choice.text for choice in reply.choices] == ["ABHello", "ABHello", "CDEHello", "CDEHello"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3 + 4, 4 * 6)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_logprobs(api, stream):
    api.say("é!")
    reply = complete(api, "AB", echo=True, logprobs=1, max_tokens=3, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices

    def joined(name):
        return [item for choice in choices if choice.logprobs for item in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "ABé!"
    assert joined("tokens") == ["<|begin|>", "A", "B", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert joined("token_logprobs") == [None, -0.065, -0.066, -0.195, -0.169, -0.033]
    assert joined("text_offset") == [0, 0, 1, 2, 3, 3]
    assert joined("top_logprobs")[2] == {"A": -1.0, "B": -0.066}


def test_suffix_fills_in_the_middle(api):
    complete(api, "def f(", suffix="): pass")
    assert api.prompt == "<|begin|><|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_gives_both_sizes_before_any_event(api, stream):
    complete(api, [65] * (CONTEXT - 1))
    with pytest.raises(openai.BadRequestError, match=rf"\({CONTEXT} tokens\) exceeds the available context") as error:
        complete(api, [65] * CONTEXT, stream=stream)
    assert (error.value.code, error.value.type) == ("context_length_exceeded", "exceed_context_size_error")
    assert (error.value.body["n_prompt_tokens"], error.value.body["n_ctx"]) == (CONTEXT, CONTEXT)
    assert len(api.engine.requests) == 1


def test_models(api):
    assert [model.id for model in api.openai.models.list()] == ["scripted"]
    assert api.openai.models.retrieve("scripted").meta["n_ctx"] == CONTEXT
    with pytest.raises(openai.NotFoundError):
        api.openai.models.retrieve("other")
    with pytest.raises(openai.APIStatusError) as error:
        api.openai.embeddings.create(model="any", input="hi")
    assert error.value.status_code == 501


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_token_is_left_out_of_the_text(api, stream):
    api.say("one,", end="")
    fields = {"prompt": "hi", "stop_token_ids": [ord(",")]}
    replies = api.events("/v1/completions", **fields) if stream else [api.post("/v1/completions", **fields)]
    assert "".join(reply["choices"][0]["text"] for reply in replies) == "one"
    assert (replies[-1]["choices"][0]["finish_reason"], replies[-1]["usage"]["completion_tokens"]) == ("stop", 4)
