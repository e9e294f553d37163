"""Small vocabularies, and a reply as each model family writes it."""
# ruff: noqa: E501, RUF001

import random

from tokenizers.pre_tokenizers import ByteLevel

from pumice.text.families import CALL_FORMATS, THINKING_FORMATS

CALLS = {calls.name: calls for calls in CALL_FORMATS}
HARMONY, GEMMA_THOUGHT, MISTRAL_THINK, THINK = THINKING_FORMATS

MARKERS = """<tool_call> </tool_call> <think> </think> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <|channel|>
    <|message|> <|start|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <arg_key> </arg_key>
    <arg_value> </arg_value> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜>
    <｜tool▁calls▁end｜> <|python_tag|> <|end|>"""


def byte_metadata(markers="user-defined", **changes):
    """A token per byte, a few controls, and every family's markers as the given kind of token (or as none)."""
    controls = ["<s>", "<|im_start|>", "<|im_end|>", "<|return|>", "<|call|>"]
    added = MARKERS.split() if markers else []
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*sorted(ByteLevel.alphabet()), *controls, "<table>", *added],
        "token_type": [1] * 256 + [3] * len(controls) + [4] + [3 if markers == "control" else 4] * len(added),
        "merges": [],
        "bos_token_id": 256,
        "eos_token_id": 258,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (values | changes).items()}


def mixed_corpus():
    pieces = """Hello| world| |  |    |\n|\n\n|\r\n|\t|'s|'LL|don't|123|1234567|3.14|٣٤|½|你好|世界|日本語の|テキスト|々|한국어
        |😀|👨‍👩‍👧|é|e\u0301|नमस्ते|สวัสดี|Привет|МирМир|camelCase|HTTPServer|foo_bar|()|{};|->|//|~/|$|`|...|—|。|\u00a0
        |def f(x):\n    return x + 1\n|aaaaaaa|=====|a|A| the| and""".split("|")  # noqa: SIM905
    chooser = random.Random(1)
    return "".join(chooser.choices([*pieces, " " * 40, "<|im_end|>"], k=4000)) + "end"


TOOLS = {
    "get_weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}},
        "required": ["city"],
    },
    "get": {"type": "object", "properties": {}},
}
ARGUMENTS = {"city": 'São "Paulo" }\n\\', "days": 2, "zip": "123"}
_JSON = '{"city": "São \\"Paulo\\" }\\n\\\\", "days": 2, "zip": "123"}'
_CITY = ARGUMENTS["city"]

# Each calls get_weather with ARGUMENTS and then, if the family can, get with none.
TWO_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    "llama3": f'{{"name": "get_weather", "parameters": {_JSON}}}',
    "qwen3-coder": f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{_CITY}\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n<parameter=zip>\n123\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=get>\n</function>\n</tool_call>",
    "glm4.5": f"<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{_CITY}</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n<arg_key>zip</arg_key>\n<arg_value>123</arg_value>\n</tool_call>\n<tool_call>get\n</tool_call>",
    "glm4.7": f"<tool_call>get_weather<arg_key>city</arg_key><arg_value>{_CITY}</arg_value><arg_key>days</arg_key>"
    "<arg_value>2</arg_value><arg_key>zip</arg_key><arg_value>123</arg_value></tool_call><tool_call>get</tool_call>",
    "gemma4": f'<|tool_call>call:get_weather{{city:<|"|>{_CITY}<|"|>,days:2,zip:<|"|>123<|"|>}}<tool_call|>'
    "<|tool_call>call:get{}<tool_call|>",
    "harmony": f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_JSON}",
    "mistral-nemo": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_JSON}, "id": "abcdefghi"}}, '
    '{"name": "get", "arguments": {}}]',
    "ministral-3": f"[TOOL_CALLS]get_weather[ARGS]{_JSON}[TOOL_CALLS]get[ARGS]{{}}",
    "mistral-small-3.2": f"[TOOL_CALLS]get_weather[CALL_ID]abcdefghi[ARGS]{_JSON}"
    "[TOOL_CALLS]get[CALL_ID]123456789[ARGS]{}",
    "deepseek-v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-r1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n"
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
}


def thinking_of(family):
    """The family's thinking format, and "Let me see." thought in it."""
    if family == "harmony":
        return HARMONY, "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
    if family == "gemma4":
        return GEMMA_THOUGHT, "<|channel>thought\nLet me see.\n<channel|>"
    if "stral" in family:
        return MISTRAL_THINK, "[THINK]Let me see.[/THINK]"
    if family == "glm4.5":
        return THINK, "\n<think>Let me see.</think>\n"
    return THINK, "<think>\nLet me see.\n</think>\n\n"
