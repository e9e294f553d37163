"""A chat request to a prompt, with the grammar and the parser for its reply."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pumice.errors import PumiceError
from pumice.text import history
from pumice.text.families import NAME_CHARACTER
from pumice.text.grammar import reply_grammar
from pumice.text.markers import any_of
from pumice.text.parser import ReplyFormat, ReplyParser
from pumice.text.templates import Message, Template, template_source
from pumice.text.tokenizer import GUARD, NOT_UNICODE, Tokenizer, unguard

_REASONING_FORMATS = {"auto": "deepseek", "deepseek": "deepseek", "deepseek-legacy": "deepseek-legacy", "none": "none"}
_RESULT_MARKERS = ("<tool_response>", "</tool_response>")


@dataclass(frozen=True)
class ChatRequest:
    """Messages, tools and tool_choice are in OpenAI's shapes, which the server has checked. Content is a string."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    gbnf: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    reasoning_format: str = "deepseek"


@dataclass(frozen=True)
class ChatPrompt:
    grammar: str | None
    shown: frozenset[int]  # the control tokens that the parser must see
    reply: ReplyFormat
    _guarded_text: str
    _tokenizer: Tokenizer
    _endings: frozenset[int]

    @cached_property
    def tokens(self) -> list[int]:
        return self._tokenizer.with_bos(self._tokenizer.encode(self._guarded_text))

    @property
    def text(self) -> str:
        """For people to read. Unlike the tokens, it cannot show which spellings of special tokens are plain text."""
        try:
            return unguard(self._guarded_text).encode().decode()
        except UnicodeError:
            raise PumiceError(NOT_UNICODE) from None

    @property
    def boundaries(self) -> list[int]:
        """The offsets in `tokens` at which a message has just ended."""
        return [index for index, token in enumerate(self.tokens, 1) if token in self._endings]

    def parser(self) -> ReplyParser:
        return ReplyParser(self.reply)


class _Guard:
    """Keeps spellings of special tokens plain text, in every string of a JSON value."""

    def __init__(self, words: Iterable[str]) -> None:
        self._pattern = any_of(word for word in words if len(word) > 1)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            while self._pattern.search(value):  # again, in case two spellings overlap
                value = self._pattern.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self(key): self(inner) for key, inner in value.items()}
        return [self(inner) for inner in value] if isinstance(value, list | tuple) else value


def _is_marker(part: str) -> bool:
    return len(part) > 2 and part[0] in "<[" and part[-1] in ">]"


class Chat:
    def __init__(self, tokenizer: Tokenizer, metadata: Mapping[str, Any], template: str | None = None) -> None:
        """`template`, Jinja text or a name, replaces the model's own."""
        self.source = template_source(template or metadata.get("tokenizer.chat_template") or "chatml")
        self._tokenizer = tokenizer
        self._template = Template(self.source, tokenizer)
        for_tools = None if template else metadata.get("tokenizer.chat_template.tool_use")
        self._with_tools = Chat(tokenizer, metadata, for_tools) if for_tools else self

        calls, thinking = self._template.calls, self._template.thinking
        markers = {part for part in (*calls.parts, *(thinking.parts if thinking else ())) if _is_marker(part)}
        # Other user-defined tokens, such as runs of spaces and HTML tags, are ordinary text to a model.
        framing = {
            word
            for word, token in tokenizer.specials.items()
            if tokenizer.is_control(token) or (_is_marker(word) and word in self.source)
        }
        self._guard_user = _Guard(framing | markers | set(_RESULT_MARKERS))
        # System and assistant text may show thinking and calls, but not end a turn or start one.
        message_end = thinking.close[:1] if thinking and thinking.answer_open else ()
        self._guard_own = self._guard_user if message_end else _Guard(framing - markers)
        self._endings = tokenizer.end_of_generation | self._ids(message_end)

    @property
    def capabilities(self) -> dict[str, bool]:
        """As llama-server's chat_template_caps. What a template lacks is made up for, so most are always true."""
        template = self._with_tools._template
        given = dict.fromkeys(("tools", "tool_calls", "system_role", "string_content", "typed_content"), True)
        given["parallel_tool_calls"] = not template.calls.one_per_turn
        given["object_arguments"] = template.object_arguments
        given["preserve_reasoning"] = template.thinking is not None
        return {f"supports_{name}": value for name, value in given.items()}

    def prepare(self, request: ChatRequest) -> ChatPrompt:
        """Blocks while the template runs, so a server calls it from a thread."""
        if request.tools and self._with_tools is not self:
            return self._with_tools.prepare(request)
        if request.reasoning_format not in _REASONING_FORMATS:
            raise PumiceError(f"reasoning_format must be one of {', '.join(_REASONING_FORMATS)}")
        tools, callable_tools, required = self._tools(request)
        template = self._template
        has_form = request.json_schema is not None or request.gbnf is not None
        # Left to itself, a model may miss a strict tool's schema, or call a tool that is shown but not allowed.
        promised = len(callable_tools) < len(tools) or any(tool["function"].get("strict") for tool in request.tools)
        reply = ReplyFormat(
            template.thinking,
            calls=template.calls if callable_tools else None,
            tools=callable_tools,
            structured=has_form and not required,
            strict=promised and bool(callable_tools) and not (has_form or required),
            reasoning_format=_REASONING_FORMATS[request.reasoning_format],
            parallel=request.parallel_tool_calls,
        )
        try:
            text, reply = self._render(request, tools, reply)
        except RecursionError:
            raise PumiceError("the messages or tools are nested too deeply") from None

        grammar = None
        if required or reply.strict:
            grammar = reply_grammar(self._tokenizer, reply)
        elif reply.structured:
            grammar = reply_grammar(self._tokenizer, reply, schema=request.json_schema, gbnf=request.gbnf)
        parts = (*(reply.calls.parts if reply.calls else ()), *(reply.thinking.parts if reply.thinking else ()))
        return ChatPrompt(grammar, self._ids(parts), reply, text, self._tokenizer, self._endings)

    def _ids(self, spellings: Iterable[str]) -> frozenset[int]:
        return frozenset(self._tokenizer.ids[spelling] for spelling in spellings if spelling in self._tokenizer.ids)

    def _tools(self, request: ChatRequest) -> tuple[list[Message], dict[str, Mapping[str, Any]], bool]:
        """The tools to show, the parameters of those that may be called, and whether one must be."""
        tools, parameters = [], {}
        for index, tool in enumerate(request.tools):
            function = tool["function"]
            name = function["name"]
            if self._template.calls.style != "envelope" and not re.fullmatch(f"{NAME_CHARACTER}+", name):
                raise PumiceError(f"tools[{index}].function.name may not have spaces, quotes or brackets")
            parameters[name] = function.get("parameters") or {"type": "object", "properties": {}}
            shown = {"name": name, "description": function.get("description") or "", "parameters": parameters[name]}
            tools.append({"type": "function", "function": shown})

        choice = request.tool_choice
        if isinstance(choice, Mapping):
            allowed = choice.get("allowed_tools", {"mode": "required", "tools": [choice]})
            choice, names = allowed["mode"], [tool["function"]["name"] for tool in allowed["tools"]]
            if unknown := [name for name in names if name not in parameters]:
                raise PumiceError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
            parameters = {name: parameters[name] for name in names}
        if choice == "required" and not parameters:
            raise PumiceError("tool_choice is required, but there are no tools")
        return ([], {}, False) if choice == "none" or not parameters else (tools, parameters, choice == "required")

    def _render(self, request: ChatRequest, tools: list[Message], reply: ReplyFormat) -> tuple[str, ReplyFormat]:
        template, thinking = self._template, self._template.thinking
        messages = history.clean(request.messages, self._guard_user, self._guard_own)
        last: Message = {"content": ""}
        if request.add_generation_prompt and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            last = messages.pop()  # to be continued, so it follows the generation prompt
        tools = self._guard_user(tools)
        text = template.render(
            history.fit(messages, template, tools),
            tools if template.lists_tools else None,
            request.add_generation_prompt,
            self._guard_user(dict(request.template_kwargs)),
        )
        content, reasoning = last["content"], last.get("reasoning_content", "")
        if thinking is None:
            return text + content, reply

        opening, closing = "".join(thinking.open).rstrip(), "".join(thinking.close)
        is_open = text.rstrip().endswith(opening)
        is_closed = text.rstrip().endswith(closing) and not thinking.answer_open  # there it ends any message
        if not reasoning and content.lstrip().startswith(opening):  # the thinking is given in the content
            text += content.lstrip()[len(opening) :].lstrip() if is_open else content
            return text, replace(reply, start="answer" if thinking.close[0] in content else "thinking")
        if reasoning and not is_closed:
            text += reasoning if is_open else "".join((*thinking.open, reasoning))
            is_open = True
        if content:
            text += "".join((closing if is_open else "", *thinking.answer_open, content))
            return text, replace(reply, start="answer")
        return text, replace(reply, start="thinking" if is_open else "thought" if is_closed else "turn")
