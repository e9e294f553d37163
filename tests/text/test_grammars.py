import json
import random
from functools import cache
from typing import Literal

import numpy as np
import pydantic
import pytest
from text_samples import CALLS, THINK, TOOLS, TWO_CALLS, byte_metadata, thinking_of

from pumice.errors import PumiceError
from pumice.text.deltas import join
from pumice.text.grammar import gbnf_grammar, json_grammar, reply_grammar
from pumice.text.matcher import Matchers
from pumice.text.parser import ReplyFormat, ReplyParser
from pumice.text.tokenizer import Tokenizer

WIDTH = 320


class Stop(pydantic.BaseModel, strict=True):
    place: str
    then: "Stop | None" = None


class Trip(pydantic.BaseModel, strict=True):
    mode: Literal["rail", "1"]
    days: int = pydantic.Field(ge=1, le=30)
    note: str = ""
    code: str = pydantic.Field(pattern=r"^[A-C]{2}/[0-9]+$")
    tag: str | None = pydantic.Field(None, min_length=2, max_length=4)
    link: str = pydantic.Field(pattern="^go", max_length=6)
    stops: list[Stop]
    paid: bool = False


@cache
def model(markers="user-defined"):
    tokenizer = Tokenizer(byte_metadata(markers))
    return tokenizer, Matchers(tokenizer, WIDTH)


def allowed(matcher):
    mask = np.full(WIDTH // 32, 0xFFFFFFFF, np.uint32)
    matcher.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def accepts(grammar, text, markers="user-defined"):
    tokenizer, matchers = model(markers)
    matcher = matchers.start(grammar)
    for token in tokenizer.encode(text):
        if not matcher.count_allowed([token]):
            return False
        matcher.accept(token)
    return tokenizer.eos in allowed(matcher)


def babble(grammar, markers, seed):
    """What a model that picks at random among the allowed tokens writes, given a taste for closing things."""
    tokenizer, matchers = model(markers)
    matcher, chooser, tokens = matchers.start(grammar), random.Random(seed), []
    for _ in range(3000):
        options = allowed(matcher)
        weights = [20 if t > 255 or tokenizer.token_bytes(t) in b'"]}' else 1 for t in options]
        [token] = chooser.choices(options, weights)
        if token in tokenizer.end_of_generation:
            return tokenizer.decode(tokens)
        hurry = tokenizer.encode("</parameter>") if "parameter" in grammar and len(options) > 150 else []
        for step in [token] if not hurry or chooser.random() < 0.8 else hurry:
            if matcher.count_allowed([step]):
                matcher.accept(step)
                tokens.append(step)
    raise AssertionError(f"the reply did not end: {tokenizer.decode(tokens)[:600]!r}")


@pytest.mark.parametrize("markers", ["user-defined", "control", None])
@pytest.mark.parametrize("family", CALLS)
def test_required_calls_allow_what_the_family_writes_and_no_text(family, markers):
    thinking, thought = thinking_of(family)
    grammar = reply_grammar(model(markers)[0], ReplyFormat(thinking, calls=CALLS[family], tools=TOOLS))
    assert accepts(grammar, TWO_CALLS[family], markers)
    assert accepts(grammar, thought + TWO_CALLS[family], markers)
    for wrong in ("", "Hello", thought, TWO_CALLS[family].replace("get_weather", "other")):
        assert not accepts(grammar, wrong, markers)


@pytest.mark.parametrize("markers", ["user-defined", "control", None])
@pytest.mark.parametrize("family", CALLS)
def test_strict_calls_leave_the_answer_free_and_allow_no_wrong_call(family, markers):
    (thinking, thought), calls = thinking_of(family), TWO_CALLS[family]
    grammar = reply_grammar(model(markers)[0], ReplyFormat(thinking, calls=CALLS[family], tools=TOOLS, strict=True))
    header = "".join(thinking.answer_open)
    for reply in (header + "Hello <b> [1]", header + '{"a": 1}', calls):
        assert accepts(grammar, reply, markers)
        assert accepts(grammar, thought + reply, markers)
    if markers != "control":
        assert accepts(grammar, thought.replace("see", f"use {CALLS[family].trigger} tags") + header + "No.", markers)
    if CALLS[family].trigger and not header:
        assert accepts(grammar, "I will look.\n" + calls, markers)
    for wrong in (calls.replace("get_weather", "other"), calls.replace("2", "two"), calls.replace("city", "town")):
        assert not accepts(grammar, wrong, markers)
        assert not accepts(grammar, thought + wrong, markers)
        assert not accepts(grammar, thought + "I will look.\n" + wrong, markers) or not CALLS[family].trigger


@pytest.mark.parametrize("markers", ["user-defined", "control"])
@pytest.mark.parametrize("family", CALLS)
def test_whatever_a_required_call_allows_parses_and_validates(family, markers):
    tools = {"plan": Trip.model_json_schema()}
    expected = ReplyFormat(thinking_of(family)[0], calls=CALLS[family], tools=tools, parallel=False)
    for seed in range(4):
        parser = ReplyParser(expected)
        text = babble(reply_grammar(model(markers)[0], expected), markers, seed)
        reply = join(parser.push(text) + parser.finish())
        assert (reply.content, [call.name for call in reply.calls], parser.cut_off) == ("", ["plan"], False), text
        Trip.model_validate_json(reply.calls[0].arguments, extra="forbid")


@pytest.mark.parametrize("pattern", ["(?<=a)b", "(", "a\\", 5])
def test_a_raw_string_s_pattern_is_passed_over_if_it_cannot_be_enforced(pattern):
    def grammar(**demands):
        tools = {"f": {"properties": {"text": {"type": "string", **demands}}}}
        return reply_grammar(model()[0], ReplyFormat(calls=CALLS["qwen3-coder"], tools=tools))

    assert grammar(pattern=pattern) == grammar()


def test_whatever_a_schema_allows_validates():
    grammar = json_grammar(Trip.model_json_schema(), model()[0])
    for seed in range(20):
        Trip.model_validate_json(babble(grammar, "user-defined", seed), extra="forbid")


def test_json_object_is_any_object_with_bounded_whitespace():
    grammar = json_grammar({"type": "object"}, model()[0])
    assert accepts(grammar, json.dumps({"a": [1, {"é": None}]}, indent=4))
    assert not accepts(grammar, "[1]")
    assert not accepts(grammar, "{" + " " * 200 + "}")


def test_thinking_opened_by_the_prompt_must_close_before_the_json():
    grammar = reply_grammar(model()[0], ReplyFormat(THINK, "thinking"), schema={"type": "integer"})
    assert accepts(grammar, "Hm.</think>\n\n4")
    assert not accepts(grammar, "4")


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= "yes" | "no"  # a comment', "no", "maybe"),
        ('root ::= word "ing"\nword ::= [a-z]+', "singing", "sing!"),
        ('root ::= "(" root* ")"', "(()())", "(()"),
        ('root ::= "\\u00e9" [\\u0041-\\u0043&~]{2} .', "éA&\n", "éAD\n"),
        ('root ::= item ("," item)*\nitem ::= [0-9]+ | "[" root "]"', "1,[22,[3]]", "1,,2"),
    ],
)
def test_gbnf(gbnf, good, bad):
    grammar = gbnf_grammar(gbnf, model()[0])
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


@pytest.mark.parametrize("gbnf", ["", "root ::= other", 'root ::= "a', "root ::= [z-a]", "root ::= " + "(" * 5000])
def test_bad_gbnf_is_refused(gbnf):
    with pytest.raises(PumiceError, match=r"^the grammar[^\n]*$"):
        gbnf_grammar(gbnf, model()[0])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "thing"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "pattern": "("},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"properties": 3},
        {"const": "x" * 2_000_000},
        "object",
    ],
)
def test_bad_schemas_are_refused(schema):
    with pytest.raises(PumiceError, match=r"^the JSON schema[^\n]*$"):
        json_grammar(schema, model()[0])


def test_matcher_steps_back():
    tokenizer, matchers = model()
    matcher = matchers.start(gbnf_grammar("root ::= [ab] [cd]", tokenizer))
    a, b, c, d = tokenizer.encode("abcd")
    assert matcher.count_allowed([a, c, c]) == 2
    matcher.accept(a)
    matcher.accept(c)
    assert set(allowed(matcher)) == tokenizer.end_of_generation
    matcher.rollback(2)
    assert allowed(matcher) == [a, b]
    with pytest.raises(PumiceError, match="grammar"):
        matcher.accept(d)
