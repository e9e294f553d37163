"""Anthropic's /v1/messages."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from pumice.engine.protocol import Usage
from pumice.server.body import Fields, Items
from pumice.server.dialects.blocks import Block, BlockReply
from pumice.server.dialects.conversation import (
    READS_TEXT,
    ConversationFields,
    Function,
    History,
    Text,
    TextPart,
    chat_message,
    effort_kwargs,
    function_call,
    named_choice,
    only,
    plain,
    without_built_in_tools,
)
from pumice.server.dialects.reply import named_event, new_id, timings
from pumice.server.errors import JSON, ApiError
from pumice.server.fields import Count, Limited, ResponseFormat, ShortStrings
from pumice.server.job import Event, Finish
from pumice.server.service import Service
from pumice.text.chat import ChatRequest
from pumice.text.deltas import CallStart, Reasoning

BILLING_HEADER = "x-anthropic-billing-header"
BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ContentBlock(Fields):
    type: Annotated[str, only(*BLOCK_TYPES, hint=READS_TEXT)]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JSON = {}
    tool_use_id: str = ""
    content: Text = ""
    is_error: bool = False

    @classmethod
    def missing_key(cls, data: JSON) -> str | None:
        return TextPart.missing_key(data)


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def as_messages(self) -> Iterator[JSON]:
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        blocks = {kind: [block for block in self.content if block.type == kind] for kind in BLOCK_TYPES}
        for result in blocks["tool_result"]:
            verdict = "Error: " if result.is_error else ""  # templates have no other place for it
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": verdict + plain(result.content)}
        if len(blocks["tool_result"]) < len(self.content) or not self.content:
            yield chat_message(
                self.role,
                "\n".join(block.text for block in blocks["text"]),
                reasoning_content="\n".join(block.thinking for block in blocks["thinking"]),
                tool_calls=[function_call(use.id, use.name, use.input) for use in blocks["tool_use"]],
            )


class AnthropicTool(Function):
    parameters: JSON | None = Field(None, alias="input_schema")


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(ConversationFields):
    messages: History[Turn]
    system: Text = ""
    stop_sequences: ShortStrings = []
    tools: Annotated[Limited[Items[AnthropicTool]], without_built_in_tools("custom")] = []
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the earlier place of output_config.format

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {**ConversationFields.refused, "mcp_servers": ([],)}

    @property
    def thinking_limit(self) -> int | None:
        return self.thinking.budget_tokens if self.thinking else super().thinking_limit

    @property
    def stop_strings(self) -> list[str]:
        return self.stop_sequences or super().stop_strings

    @property
    def wanted_schema(self) -> JSON | None:
        form = (self.output_config and self.output_config.format) or self.output_format
        return form.wanted() if form else super().wanted_schema

    def conversation(self) -> ChatRequest:
        system = without_billing_header(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.as_messages()]
        choice = self.tool_choice or AnthropicToolChoice()
        translated: JSON = {"any": "required", "tool": named_choice(choice.name)}
        kwargs = effort_kwargs(self.output_config.effort if self.output_config else None)
        if self.thinking:
            kwargs["enable_thinking"] = self.thinking.type != "disabled"
        return ChatRequest(
            messages=messages,
            tools=[tool.as_tool() for tool in self.tools],
            tool_choice=translated.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=kwargs | self.chat_template_kwargs,
        )


def without_billing_header(system: Text) -> str:
    """Some clients open with a line that differs in every request, which would defeat prefix reuse."""
    text = plain(system)
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def count_tokens(body: MessagesBody, service: Service) -> JSON:
    return {"input_tokens": len(body.render(service).tokens)}


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, service: Service) -> None:
        super().__init__(service, service.job(body, body.render(service)))
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}

    def whole(self, events: list[Event]) -> JSON:
        finish = events[0].finish
        assert finish
        list(self.follow(events[0]))
        content = [content_block(block) for block in self.blocks]
        return self._head | {"content": content} | ending(finish) | totals(finish.usage)

    def chunk(self, event: Event) -> bytes:
        messages: list[JSON] = []
        if event.usage:
            usage = token_counts(event.usage) | {"output_tokens": 0}
            empty: JSON = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            messages.append({"type": "message_start", "message": self._head | empty})
        messages += self.follow(event)
        if event.finish:
            messages.append({"type": "message_delta", "delta": ending(event.finish)} | totals(event.finish.usage))
            messages.append({"type": "message_stop"})
        return b"".join(map(named_event, messages))

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.as_anthropic())

    def opened(self, block: Block) -> list[JSON]:
        return [{"type": "content_block_start", "index": block.index, "content_block": content_block(block)}]

    def grown(self, block: Block, text: str) -> JSON:
        if isinstance(block.first, CallStart):
            delta = {"type": "input_json_delta", "partial_json": text}
        elif isinstance(block.first, Reasoning):
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block, cut_off: bool) -> list[JSON]:
        return [{"type": "content_block_stop", "index": block.index}]


def content_block(block: Block) -> JSON:
    if isinstance(block.first, CallStart):
        return {"type": "tool_use", "id": block.first.id, "name": block.first.name, "input": tool_input(block.text)}
    if isinstance(block.first, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def tool_input(arguments: str) -> object:
    """Always an object: of a call that was cut off, the part that is whole."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def ending(finish: Finish) -> JSON:
    if finish.reason == "stop" and finish.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
    return {"stop_reason": STOP_REASONS[finish.reason], "stop_sequence": None}


def token_counts(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    }


def totals(usage: Usage) -> JSON:
    return {"usage": token_counts(usage), "timings": timings(usage)}
