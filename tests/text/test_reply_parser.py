import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_samples import ARGUMENTS, CALLS, HARMONY, THINK, TOOLS, TWO_CALLS, thinking_of

from pumice.text.deltas import CallArguments, CallStart, Content, join
from pumice.text.parser import ReplyFormat, ReplyParser


def expecting(family, **changes):
    return ReplyFormat(**{"thinking": thinking_of(family)[0], "calls": CALLS[family], "tools": TOOLS} | changes)


def parse(expected, chunks):
    """Reasoning, content, each call's name and arguments, and whether a call was cut off."""
    parser = ReplyParser(expected)
    reply = join([delta for chunk in chunks for delta in parser.push(chunk)] + parser.finish())
    assert len({call.id for call in reply.calls}) == len(reply.calls) == parser.calls_made
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls], parser.cut_off


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", CALLS)
def test_reads_reasoning_and_calls(family):
    reasoning, content, calls, cut_off = parse(expecting(family), [thinking_of(family)[1] + TWO_CALLS[family]])
    assert (reasoning, content, cut_off) == ("Let me see.", "", False)
    assert decoded(calls) == [("get_weather", ARGUMENTS), ("get", {})][: 1 if CALLS[family].one_per_turn else 2]


@pytest.mark.parametrize("family", CALLS)
def test_a_reply_cut_anywhere_has_valid_arguments_or_says_so(family):
    text = TWO_CALLS[family]
    for end in range(len(text)):
        whole = parse(expecting(family), [text[:end]])
        assert parse(expecting(family), text[:end]) == whole
        *_, calls, cut_off = whole
        assert all(arguments in (ARGUMENTS, {}) for _, arguments in decoded(calls[:-1] if cut_off else calls))
    assert parse(expecting(family), [text[: text.index("Paulo")]])[3]


@pytest.mark.parametrize("family", CALLS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_chunking_never_changes_the_result(family, data):
    thinking, thought = thinking_of(family)
    sample = TWO_CALLS[family]
    fragments = st.one_of(
        st.sampled_from([*CALLS[family].parts, *thinking.parts, thought, sample, *' \n{}[]",:\\<a']),
        st.builds(lambda start, end: sample[start:end], st.integers(0, 40), st.integers(0, len(sample))),
    )
    text = "".join(data.draw(st.lists(fragments, max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    expected = expecting(
        family,
        start=data.draw(st.sampled_from(["turn", "thinking", "answer"])),
        reasoning_format=data.draw(st.sampled_from(["deepseek", "none"])),
    )
    whole = parse(expected, [text])
    assert parse(expected, text) == whole
    assert parse(expected, [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]) == whole


@pytest.mark.parametrize("family", CALLS)
def test_arguments_stream_before_the_call_ends(family):
    deltas = ReplyParser(expecting(family)).push(TWO_CALLS[family].partition("Paulo")[0])
    assert [type(delta) for delta in deltas] == [CallStart, CallArguments]
    assert "São" in deltas[1].text


@pytest.mark.parametrize("family", sorted(CALLS.keys() - {"harmony"}))
@pytest.mark.parametrize("text", [" Hello \n", '{"name": "Ann", "age": 3}', "a <think> b <tool", "Use {} like so. Ok"])
def test_text_that_is_no_call_is_kept_exactly(family, text):
    text = text.replace("{}", CALLS[family].trigger)
    assert parse(expecting(family), text) == ("", text, [], False)


@pytest.mark.parametrize(
    ("family", "text", "content", "arguments"),
    [
        ("hermes", 'On it.\n\n<tool_call>{"arguments":{"a":1},"name":"get"}</tool_call>', "On it.", {"a": 1}),
        ("hermes", '<tool_call>{"name": "get", "arguments": "{\\"a\\": 1}"}', "", {"a": 1}),
        ("hermes", '<tool_call>{"name": "get"}</tool_call>\nDone.', "Done.", {}),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": "</tool_call>"}}', "", {"a": "</tool_call>"}),
        ("llama3", '<|python_tag|>{"type": "function", "name": "get", "parameters": {"a": 1}}', "", {"a": 1}),
        ("llama3", '<|python_tag|>get.call(query="a, b")', "", {"query": "a, b"}),
        ("glm4.5", "\n<tool_call>get\n<arg_key>a</arg_key>\n<arg_value>[1]</arg_value>\n</tool_call>", "", {"a": [1]}),
        (
            "gemma4",
            '<|tool_call>call:get{a:[{b:true},-1.5,null],<|"|>c d<|"|>:<|"|>{:}<|"|>}<tool_call|>',
            "",
            {"a": [{"b": True}, -1.5, None], "c d": "{:}"},
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>On it.<|end|>"
            "<|start|>assistant to=functions.get<|channel|>commentary json<|message|>{}",
            "On it.",
            {},
        ),
    ],
)
def test_variants_that_models_write(family, text, content, arguments):
    _, seen, calls, cut_off = parse(expecting(family), text)
    assert (seen, decoded(calls), cut_off) == (content, [("get", arguments)], False)


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"type": "object"}, '{"b": [1]}', {"b": [1]}),
    ],
)
def test_raw_values_take_their_type_from_the_schema(schema, raw, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["007", "7"]}}}}
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert decoded(parse(expecting("qwen3-coder", tools=tools), text)[2]) == [("f", {"a": value})]


def test_reasoning_opened_by_the_prompt():
    assert parse(ReplyFormat(THINK, "thinking"), "Hm.\n</think>\n\nYes")[:2] == ("Hm.", "Yes")
    assert parse(ReplyFormat(THINK, "thinking"), "Hm, </thi")[:2] == ("Hm, </thi", "")


def test_reasoning_formats():
    text = "<think>\nHm.\n</think>\n\nYes"
    assert parse(ReplyFormat(THINK, reasoning_format="none"), text)[:2] == ("", text)
    assert parse(ReplyFormat(THINK, reasoning_format="deepseek-legacy"), text)[:2] == ("Hm.", text)


def test_harmony_answer_streams():
    deltas = ReplyParser(ReplyFormat(HARMONY)).push(thinking_of("harmony")[1] + "<|channel|>final<|message|>Yes")
    assert deltas[-1] == Content("Yes")


def test_only_the_first_call_is_kept_without_parallel_calls():
    assert decoded(parse(expecting("hermes", parallel=False), TWO_CALLS["hermes"])[2]) == [("get_weather", ARGUMENTS)]
