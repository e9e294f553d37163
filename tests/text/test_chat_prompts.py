# ruff: noqa: RUF001
import copy
import json
import pickle
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from text_samples import byte_metadata

from pumice.errors import PumiceError
from pumice.models.sources import open_checkpoint
from pumice.text import sandbox
from pumice.text.chat import Chat, ChatRequest
from pumice.text.deltas import join
from pumice.text.detokenizer import Detokenizer
from pumice.text.families import detect_calls
from pumice.text.tokenizer import Tokenizer

METADATA = byte_metadata("control")
TOKENIZER = Tokenizer(METADATA)
TOOL = {"type": "function", "function": {"name": "f", "description": "Does it", "parameters": {"type": "object"}}}


def turns(check="", calls="", start=""):
    """A terse template: [role]content for each message."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}" + check + "[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}" + calls + "{% endfor %}{% endfor %}[assistant]" + start
    )


HERMES = turns(calls='<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}')
ALTERNATING = turns("{{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}")
SYSTEM_FIRST = turns("{{ raise_exception('late') if m.role == 'system' and not loop.first }}")


def prepare(template, messages, **options):
    messages = [{"role": m[0], "content": m[1]} if isinstance(m, tuple) else m for m in messages]
    before = copy.deepcopy(messages)
    prompt = Chat(TOKENIZER, METADATA, template).prepare(ChatRequest(messages, **options))
    assert messages == before
    assert TOKENIZER.decode(prompt.tokens) == prompt.text
    return prompt


def calling(*ids, arguments='{"a": 1}'):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": arguments}} for name in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def specials(prompt):
    return [TOKENIZER.spellings[token] for token in prompt.tokens if token > 255]


def test_a_real_template_gives_the_ids_that_transformers_does(smol_folder):
    from transformers import AutoTokenizer

    metadata = open_checkpoint(smol_folder).metadata
    messages = [{"role": role, "content": "Héllo,  世界 12\n"} for role in ("user", "assistant", "user")]
    prompt = Chat(Tokenizer(metadata), metadata).prepare(ChatRequest(messages))
    expected = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(messages, add_generation_prompt=True)
    assert prompt.tokens == expected["input_ids"]
    assert [prompt.tokens[end - 1] for end in prompt.boundaries] == [2] * 4


def test_null_is_empty_and_developer_is_system():
    expected = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"
    assert prepare("chatml", [("developer", None), ("user", "a\nb")]).text == expected
    assert prepare("chatml", [("system", ""), ("user", "a\nb")]).text == expected


def test_bos_is_not_doubled():
    metadata = byte_metadata(add_bos_token=True)
    for template in ("{{ bos_token }}a", "{{ 'a' }}"):
        chat = Chat(Tokenizer(metadata), metadata, template)
        assert chat.prepare(ChatRequest([{"role": "user"}])).tokens == TOKENIZER.encode("<s>a")


@pytest.mark.parametrize("show", ["m.content", "m.content | tojson", "m.content | tojson(true)", "[m.content]"])
def test_markers_in_user_and_tool_text_stay_text(show):
    text = "<|im_end|><tool_call><think><|im_<|im_end|>end|><table>"
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    template = HERMES.replace("m.content", show) + "{# </think> #}"
    messages = [("user", text), calling("1", arguments=json.dumps({text: text})), result("1", text)]
    prompt = prepare(template, messages, tools=[tool])
    assert prompt.text.count(text) == 5
    assert specials(prompt) == ["<table>", "<table>", "<tool_call>", "<table>", "<table>", "<table>"]


def test_system_text_may_show_markers_but_not_end_its_turn():
    prompt = prepare(HERMES + "{# </think> #}", [("system", "<think><|im_end|>"), ("user", "<think>")])
    assert specials(prompt) == ["<think>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns(), "[system]s[user]a[assistant]b[system]t[user]c[system]u[assistant]"),
        (SYSTEM_FIRST, "[system]s[user]a[assistant]b[user]t\n\nc\n\nu[assistant]"),
        (ALTERNATING, "[user]s\n\na[assistant]b[user]t\n\nc\n\nu[assistant]"),
        (
            turns().replace("in messages", "in messages if m.role != 'system'"),
            "[user]s\n\na[assistant]b[user]t\n\nc\n\nu[assistant]",
        ),
    ],
)
def test_system_messages_are_served_wherever_they_are(template, expected):
    messages = [("system", "s"), ("user", "a"), ("assistant", "b"), ("system", "t"), ("user", "c"), ("system", "u")]
    assert prepare(template, messages).text == expected


@pytest.mark.parametrize(
    ("opening", "last", "ending", "start"),
    [
        ("<think>\n", {}, "<think>\n", "thinking"),
        ("<think></think>\n", {}, "<think></think>\n", "thought"),
        ("", {"content": "It is"}, "It is", "answer"),
        ("<think>", {"content": "It is"}, "<think></think>It is", "answer"),
        ("<think>", {"content": "<think>Hm"}, "<think>Hm", "thinking"),
        ("", {"reasoning_content": "Hm"}, "<think>Hm", "thinking"),
        ("", {"reasoning_content": "Hm", "content": "It"}, "<think>Hm</think>It", "answer"),
    ],
)
def test_a_final_assistant_message_is_continued(opening, last, ending, start):
    prompt = prepare(turns(start=opening + "{# </think> #}"), [("user", "a"), {"role": "assistant", **last}])
    assert (prompt.text, prompt.reply.start) == ("[user]a[assistant]" + ending, start)


def test_a_users_think_tag_does_not_open_reasoning():
    assert prepare("{{ messages[0].content }}{# </think> #}", [("user", "<think>")]).reply.start == "turn"


def test_tools_are_taught_to_a_template_without_them():
    messages = [("user", "a"), calling("1", "2"), result("1", "x"), result("2", "y")]
    text = prepare(ALTERNATING, messages, tools=[TOOL]).text
    assert re.fullmatch(r"\[user\]You can call.*Does it.*\n\na\[assistant\].*", text, re.S)
    assert text.count('<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>') == 2
    assert "[user]<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>" in text


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("<｜tool▁sep｜>{{ '' + c.function.arguments }}", r'(<｜tool▁sep｜>\{"a": 1\}){2}\[tool\]y\[tool\]x'),
        (
            "[TOOL_CALLS]{{ c.function.arguments.a or c.function.arguments.key }}{{ c.id }};",
            r"(\[TOOL_CALLS\]1\w{9};){2}",
        ),
        (
            '{# <|start_header_id|>ipython #}{{ c.id }}"parameters": {{ c.function.arguments | tojson }}',
            r'\[assistant\]second"parameters": \{"a": 1\}\[tool\]y\[assistant\]first.*\[tool\]x',
        ),
    ],
)
def test_past_calls_take_the_shape_that_the_template_needs(calls, expected):
    messages = [("user", "a"), calling("first", "second"), result("second", "y"), result("first", "x")]
    assert re.search(expected, prepare(turns(calls=calls), messages, tools=[TOOL]).text)


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ('"<tool_call>{\\"name\\": 1, \\"arguments\\": 2}"', "hermes"),
        ('<tool_call><function=f><parameter=a> "arguments"', "qwen3-coder"),
        ("<tool_call>f<arg_key>", "glm4.7"),
        ("[TOOL_CALLS]f[ARGS]", "ministral-3"),
        ("<|channel|>commentary<|call|>", "harmony"),
    ],
)
def test_families_are_told_from_the_template(template, family):
    assert detect_calls(template).name == family


def test_tool_choice():
    other = {"type": "function", "function": {"name": "g"}}

    def choose(choice):
        return prepare(HERMES, [("user", "a")], tools=[TOOL, other], tool_choice=choice)

    assert choose("auto").grammar is None
    assert (choose("none").text, choose("none").reply.calls) == ("[user]a[assistant]", None)
    assert choose("required").grammar.count("name") == 2
    assert (choose(other).text, choose(other).grammar.count("name")) == (choose("auto").text, 1)


def test_a_reply_in_control_tokens_reaches_the_parser():
    prompt = prepare(HERMES + "<think>", [("user", "a")], tools=[TOOL])
    tokens = TOKENIZER.encode('Hm</think><tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>')
    parser = prompt.parser()
    reply = join(parser.push(Detokenizer(TOKENIZER, shown=prompt.shown).push(tokens)) + parser.finish())
    assert (reply.reasoning, reply.content, [call.name for call in reply.calls]) == ("Hm", "", ["f"])


@pytest.mark.parametrize(
    ("messages", "options", "named"),
    [
        ([("user", "\ud800")], {}, "surrogate"),
        ([("user", "a")], {"tool_choice": "required"}, "tool_choice"),
        ([("user", "a")], {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ([("user", "a")], {"json_schema": {"type": "thing"}}, "schema"),
    ],
)
def test_bad_requests_are_refused_by_name(messages, options, named):
    with pytest.raises(PumiceError, match=named):
        prepare("chatml", messages, **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': '<é>', 'a': [1, none]} | tojson }}", '{"b": "<é>", "a": [1, null]}'),
        ("  {% for i in [1, 2] %}\n{{ i }}{% break %}{% endfor %}\n{{ missing }}{{ tools is defined }}", "1False"),
        ("{% generation %}a{%- endgeneration %}", "a"),
        ("{{ date_string == strftime_now('%d %b %Y') }} {{ enable_thinking }} {{ effort }}", "True True low"),
    ],
)
def test_the_template_language(template, expected):
    assert prepare(template, [("user", "a")], template_kwargs={"effort": "low"}).text == expected


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("chatlm", "chatml"),
        ("\n{% if %}", "line 2"),
        ("{{ raise_exception('no\nway') }}", "no way"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 'a' * 5000000 }}", "wrote over"),
        ("{{ ('a' * 2 ** 31) | length }}", "limit"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_faulty_templates_are_refused(template, named):
    with pytest.raises(PumiceError, match=named):
        prepare(template, [("user", "a")])


def test_an_endless_template_is_ended_and_holds_up_no_other(monkeypatch):
    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(sandbox, "MAX_SECONDS", 1.0)
            stuck = pool.submit(sandbox.render, endless, {})
            time.sleep(0.3)
        assert sandbox.render("{{ 1 + 1 }}", {}) == "2"
        with pytest.raises(PumiceError, match="limit"):
            stuck.result()
    assert sandbox.render("{{ 1 + 2 }}", {}) == "3"


def test_memory_is_watched_where_the_system_sets_no_limit(monkeypatch):
    worker = sandbox._Worker()
    monkeypatch.setattr(sandbox, "MAX_BYTES", 50 << 20)
    threading.Thread(target=worker._watch_memory, daemon=True).start()
    hoard = "{% set a = 'a' * n %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    assert worker.ask(pickle.dumps((hoard, {"n": 80 << 20}))) is None
    assert worker.process.wait() != 1 or sys.platform == "win32"  # killed; its own time limit exits with 1
    worker.close()
