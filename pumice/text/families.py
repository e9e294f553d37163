"""How each model family writes tool calls and reasoning. The parser, the grammars and the prompt all read this.

Fixed text is a tuple of parts. Grammars write the parts as given; the parser allows any whitespace between them.
"""
# ruff: noqa: RUF001

from dataclasses import dataclass
from typing import Literal

Parts = tuple[str, ...]

NAME_CHARACTER = r'[^\s<>\[\]{}"]'  # of a tool's name, where a format writes it bare
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class CallFormat:
    name: str
    signs: Parts  # a chat template of this family has all of these
    # envelope: a JSON object holds name and arguments. The others write the name bare and then: json, an object;
    # pairs, each key and raw value between markers; gemma, JSON with bare keys and GEMMA_QUOTE around raw strings.
    style: Literal["envelope", "json", "pairs", "gemma"]
    open: Parts = ()
    after_name: Parts = ()
    close: Parts = ()
    list_open: Parts = ()  # around and between the calls of one turn
    separator: Parts = ()
    list_close: Parts = ()
    key_open: Parts = ()
    key_close: Parts = ()
    value_close: Parts = ()
    arguments_key: str = "arguments"
    id_marker: str = ""  # the model writes an id of its own after the name
    code_marker: str = ""  # opens `name.call(key=value)`
    one_per_turn: bool = False
    short_ids: bool = False  # the template wants ids of nine letters and digits

    @property
    def trigger(self) -> str:
        """What announces calls. Without one, they can only open the answer."""
        return (*self.list_open, *self.open, "")[0]

    @property
    def parts(self) -> Parts:
        around = self.list_open + self.open + self.after_name + self.close + self.list_close
        pair = self.key_open + self.key_close + self.value_close
        return (*around, *pair, self.id_marker, self.code_marker, GEMMA_QUOTE if self.style == "gemma" else "")


@dataclass(frozen=True)
class ThinkingFormat:
    sign: str
    open: Parts
    close: Parts
    history_key: str | None = "reasoning_content"  # where the template looks for past reasoning; None: in the content
    answer_open: Parts = ()  # set where every message of a turn has a header that names its channel

    @property
    def parts(self) -> Parts:
        return self.open + self.close + self.answer_open


# Also the format that is taught, through the prompt, to models that have none of their own.
HERMES = CallFormat(
    "hermes",
    ("<tool_call>", '"arguments"'),
    "envelope",
    open=("<tool_call>", "\n"),
    close=("\n", "</tool_call>"),
    separator=("\n",),
)

CALL_FORMATS = (  # the first whose signs match is used
    CallFormat(
        "harmony",
        ("<|channel|>", "<|call|>"),
        "json",
        open=("<|channel|>", "commentary to=functions."),
        after_name=(" ", "<|constrain|>", "json", "<|message|>"),
        one_per_turn=True,
    ),
    CallFormat(
        "qwen3-coder",
        ("<tool_call>", "<function=", "<parameter="),
        "pairs",
        open=("<tool_call>", "\n", "<function="),
        after_name=(">", "\n"),
        key_open=("<parameter=",),
        key_close=(">", "\n"),
        value_close=("\n", "</parameter>", "\n"),
        close=("</function>", "\n", "</tool_call>"),
        separator=("\n",),
    ),
    CallFormat(
        "glm4.5",
        ("<tool_call>", "</arg_key>\n<arg_value>"),
        "pairs",
        open=("<tool_call>",),
        after_name=("\n",),
        key_open=("<arg_key>",),
        key_close=("</arg_key>", "\n", "<arg_value>"),
        value_close=("</arg_value>", "\n"),
        close=("</tool_call>",),
        separator=("\n",),
    ),
    CallFormat(
        "glm4.7",
        ("<tool_call>", "<arg_key>"),
        "pairs",
        open=("<tool_call>",),
        key_open=("<arg_key>",),
        key_close=("</arg_key>", "<arg_value>"),
        value_close=("</arg_value>",),
        close=("</tool_call>",),
    ),
    CallFormat("gemma4", ("<|tool_call>call:",), "gemma", open=("<|tool_call>", "call:"), close=("<tool_call|>",)),
    CallFormat(
        "deepseek-r1",
        ("<｜tool▁sep｜>", "```json"),
        "json",
        list_open=("<｜tool▁calls▁begin｜>",),
        open=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
        after_name=("\n", "```json", "\n"),
        close=("\n", "```", "<｜tool▁call▁end｜>"),
        separator=("\n",),
        list_close=("<｜tool▁calls▁end｜>",),
    ),
    CallFormat(
        "deepseek-v3.1",
        ("<｜tool▁sep｜>",),
        "json",
        list_open=("<｜tool▁calls▁begin｜>",),
        open=("<｜tool▁call▁begin｜>",),
        after_name=("<｜tool▁sep｜>",),
        close=("<｜tool▁call▁end｜>",),
        list_close=("<｜tool▁calls▁end｜>",),
    ),
    CallFormat(
        "mistral-small-3.2",
        ("[TOOL_CALLS]", "[CALL_ID]"),
        "json",
        open=("[TOOL_CALLS]",),
        id_marker="[CALL_ID]",
        after_name=("[ARGS]",),
        short_ids=True,
    ),
    CallFormat("ministral-3", ("[TOOL_CALLS]", "[ARGS]"), "json", open=("[TOOL_CALLS]",), after_name=("[ARGS]",)),
    CallFormat(
        "mistral-nemo",
        ("[TOOL_CALLS]",),
        "envelope",
        list_open=("[TOOL_CALLS]", "["),
        separator=(", ",),
        list_close=("]",),
        short_ids=True,
    ),
    HERMES,
    CallFormat(
        "llama3",
        ("<|start_header_id|>ipython", '"parameters": '),
        "envelope",
        arguments_key="parameters",
        code_marker="<|python_tag|>",
        one_per_turn=True,
    ),
)

THINKING_FORMATS = (
    ThinkingFormat(
        "<|channel|>analysis",
        open=("<|channel|>", "analysis", "<|message|>"),
        close=("<|end|>", "<|start|>", "assistant"),
        history_key="thinking",
        answer_open=("<|channel|>", "final", "<|message|>"),
    ),
    ThinkingFormat("<channel|>", open=("<|channel>", "thought", "\n"), close=("<channel|>",)),
    ThinkingFormat("[THINK]", open=("[THINK]",), close=("[/THINK]",), history_key=None),
    ThinkingFormat("think>", open=("<think>",), close=("</think>",)),
)


def detect_calls(template: str) -> CallFormat | None:
    text = template.replace('\\"', '"')
    return next((calls for calls in CALL_FORMATS if all(sign in text for sign in calls.signs)), None)


def detect_thinking(template: str) -> ThinkingFormat | None:
    return next((thinking for thinking in THINKING_FORMATS if thinking.sign in template), None)
