"""pumice.LLM and `pumice chat`, on the real engine with a tiny model."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from rich.console import Console
from scripted import wait_until

import pumice
from pumice.cli.chat import answer, converse
from pumice.errors import PumiceError

SMALL = {"context": 512, "slots": 2, "batch": 64, "max_draft": 0}  # few pipelines to build
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with pumice.LLM(tiny_model, **SMALL, request_defaults={"n_predict": 6}) as model:
        yield model


def test_text_ids_lists_and_streams_agree(llm):
    whole = llm.generate("one two", **GREEDY)
    assert (len(whole.tokens), whole.usage.generated_tokens, whole.finish_reason) == (8, 8, "length")
    assert whole.text == llm.detokenize(whole.tokens)
    assert llm.generate(llm.tokenize("one two"), **GREEDY).text == whole.text
    assert "".join(part.text for part in llm.stream("one two", **GREEDY)) == whole.text
    other = llm.generate("three", **GREEDY)
    assert other.text != whole.text
    assert [reply.text for reply in llm.generate(["one two", "three"], **GREEDY)] == [whole.text, other.text]
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda prompt: llm.generate(prompt, **GREEDY).text, ["one two", "three"] * 2)
    assert list(replies) == [whole.text, other.text] * 2


def test_chat(llm):
    whole = llm.chat("hi", **GREEDY, logprobs=True, top_logprobs=2)
    parts = list(llm.stream_chat([{"role": "user", "content": "hi"}], **GREEDY))
    assert "".join(part.text for part in parts) == whole.text
    assert parts[-1].message == whole.message == {"role": "assistant", "content": whole.text}
    assert [len(scores.top) for scores in whole.logprobs] == [2] * 8


def test_schemas_and_forced_calls_hold_even_for_random_weights(llm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(llm.chat("hi", json_schema=schema, max_tokens=200, seed=1).text)["a"] in (1, 2)
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = llm.chat("hi", tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=99, seed=1)
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("f", {})]
    assert reply.finish_reason == "tool_calls"


def test_leaving_a_stream_cancels_it(llm):
    stats = lambda: llm._service.client.stats  # noqa: E731
    before = stats().generated_tokens
    for _ in llm.stream("hi", max_tokens=400, ignore_eos=True):
        break
    llm.generate("hi", **GREEDY)
    wait_until(lambda: not stats().slots)
    assert stats().generated_tokens - before < 400


def test_slips_are_named(llm, tiny_model, tmp_path):
    with pytest.raises(PumiceError, match="unknown option: max_token"):
        llm.generate("hi", max_token=3)
    with pytest.raises(PumiceError, match="top_p"):
        llm.stream("hi", top_p=2)
    with pytest.raises(PumiceError, match="unknown setting: ctx"):
        pumice.LLM("model.gguf", ctx=1)
    with pytest.raises(PumiceError, match="unknown option: temp"):
        pumice.LLM("model.gguf", request_defaults={"temp": 0})
    with pytest.raises(PumiceError, match="reasoning: should be"):
        pumice.LLM(tiny_model, **SMALL, reasoning=True)
    assert llm.chat("hi", thinking_budget_tokens=5, **GREEDY).text == llm.chat("hi", **GREEDY).text
    children = psutil.Process().children()
    with pytest.raises(PumiceError, match=r"missing\.gguf"):
        pumice.LLM(tmp_path / "missing.gguf")
    wait_until(lambda: psutil.Process().children() == children)


def test_a_conversation_in_the_terminal(llm, monkeypatch):
    asked, stream_chat = [], llm.stream_chat
    monkeypatch.setattr(llm, "stream_chat", lambda messages: asked.append(messages) or stream_chat(messages, **GREEDY))
    monkeypatch.setattr("sys.stdin", io.StringIO("/system Be brief.\none\ntwo\n/clear\n" + "A" * 999 + "\nthree\n"))
    screen = io.StringIO()
    converse(llm, Console(file=screen, soft_wrap=True))
    roles = [[message["role"][0] for message in messages] for messages in asked]
    assert roles == [list("su"), list("suau"), list("su"), list("su")]
    assert "exceeds the available context size" in screen.getvalue()


def test_a_model_cannot_drive_the_terminal(llm, monkeypatch):
    stream_chat, screen = llm.stream_chat, io.StringIO()
    monkeypatch.setattr(llm, "stream_chat", lambda messages: stream_chat(messages, grammar=r'root ::= "\x1b[2Ja"'))
    assert answer(llm, [{"role": "user", "content": "hi"}], Console(file=screen))["content"] == "\x1b[2Ja"
    assert screen.getvalue() == "[2Ja\n"


def test_pumice_chat_answers_piped_input(tiny_model):
    flags = ["-m", tiny_model, "-c", "512", "-np", "2", "-b", "64", "--spec-draft-n-max", "0"]
    command = [sys.executable, "-m", "pumice", "chat", *flags, "--grammar", r'root ::= "[b]\tyes"']
    result = subprocess.run(command, input="hi", capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "[b]\tyes\n"), result.stderr


def test_a_script_that_never_closes_still_exits(tiny_model):
    script = f"import pumice; llm = pumice.LLM({str(tiny_model)!r}, **{SMALL}); s = llm.stream('hi'); next(s); print(1)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert "Traceback" not in result.stderr and "Task was destroyed" not in result.stderr
