"""OpenAI's /v1/responses. Nothing is stored, so each request carries its whole history."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from pumice.server.body import Fields, Items
from pumice.server.dialects.blocks import Block, BlockReply
from pumice.server.dialects.conversation import (
    ConversationFields,
    Function,
    History,
    Text,
    ToolType,
    allowed_choice,
    chat_message,
    effort_kwargs,
    function_call,
    named_choice,
    only,
    plain,
    without_built_in_tools,
)
from pumice.server.dialects.reply import named_event, new_id, timings
from pumice.server.errors import JSON, ApiError, FieldError
from pumice.server.fields import Alternatives, Limited, ResponseFormat, TokenLimit
from pumice.server.job import Event, Finish
from pumice.server.service import Service
from pumice.text.chat import ChatRequest
from pumice.text.deltas import CallStart, Content, Reasoning

ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")


class InputItem(Fields):
    type: Annotated[str, only(*ITEM_TYPES, hint=f"items must be {', '.join(ITEM_TYPES)}")] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Text = ""

    @classmethod
    def missing_key(cls, data: JSON) -> str | None:
        key = {"message": "content", "function_call_output": "output"}.get(str(data.get("type") or "message"))
        return None if key in data else key

    @property
    def from_model(self) -> bool:
        return self.role == "assistant" if self.type == "message" else self.type != "function_call_output"


class FunctionTool(Function):
    type: ToolType = "function"

    def translated(self) -> JSON:
        """As a tool_choice."""
        return named_choice(self.name)


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool]

    def translated(self) -> JSON:
        return allowed_choice(self.mode, (tool.name for tool in self.tools))


class TextOptions(Fields):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesBody(ConversationFields):
    input: str | History[InputItem]
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    tools: Annotated[Limited[Items[FunctionTool]], without_built_in_tools("function")] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] = []
    top_logprobs: Alternatives = 0
    metadata: Limited[JSON] = {}

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationFields.refused,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    @property
    def token_limit(self) -> int | None:
        return super().token_limit if self.max_output_tokens is None else self.max_output_tokens

    @property
    def wanted_schema(self) -> JSON | None:
        return self.text.format.wanted() if self.text and self.text.format else super().wanted_schema

    def conversation(self) -> ChatRequest:
        if not self.input:
            raise FieldError("input", "is empty")
        items = [InputItem.model_construct(content=self.input)] if isinstance(self.input, str) else self.input
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice, effort = self.tool_choice, self.reasoning.effort if self.reasoning else None
        return ChatRequest(
            messages=[*messages, *as_messages(items)],
            tools=[tool.as_tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.translated(),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_kwargs(effort, self.text.verbosity if self.text else None)
            | self.chat_template_kwargs,
        )


def as_messages(items: list[InputItem]) -> Iterator[JSON]:
    """A turn's reasoning, text and calls are separate items, and one chat message."""
    for from_model, run in itertools.groupby(items, lambda item: item.from_model):
        if from_model:
            yield assistant_turn(list(run))
            continue
        for item in run:
            if item.type == "function_call_output":
                yield {"role": "tool", "tool_call_id": item.call_id, "content": plain(item.output)}
            else:
                yield {"role": item.role, "content": plain(item.content)}


def assistant_turn(items: list[InputItem]) -> JSON:
    def text(kind: str) -> str:
        return "\n".join(plain(item.content or item.summary) for item in items if item.type == kind)

    calls = [function_call(item.call_id, item.name, item.arguments) for item in items if item.type == "function_call"]
    return chat_message("assistant", text("message"), reasoning_content=text("reasoning"), tool_calls=calls)


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, service: Service) -> None:
        with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        job = service.job(body, body.render(service), logprobs=body.top_logprobs if with_logprobs else None)
        super().__init__(service, job)
        self._events_sent = 0
        self._item_ids: list[str] = []
        self._output: list[JSON] = []
        self._logprobs: list[JSON] = []  # of every token so far
        self._logprobs_sent = 0
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "instructions": body.instructions or None,
            "max_output_tokens": job.choices[0].max_tokens,
            "temperature": job.choices[0].sampling.temperature,
            "top_p": job.choices[0].sampling.top_p,
        } | body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls", "metadata"})

    def whole(self, events: list[Event]) -> JSON:
        assert events[0].finish
        self._follow(events[0])
        return self._final(events[0].finish)

    def opening(self) -> bytes:
        return self._events([{"type": name, "response": self._response} for name in ("created", "in_progress")])

    def chunk(self, event: Event) -> bytes:
        messages = self._follow(event)
        if event.finish:
            # Also when the status is "incomplete": the SDK's stream helper has no result without this event.
            messages.append({"type": "completed", "response": self._final(event.finish)})
        return self._events(messages)

    def failure(self, error: ApiError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}, "output": self._output}
        return self._events([{"type": "failed", "response": self._response | failed}])

    def opened(self, block: Block) -> list[JSON]:
        prefix = {CallStart: "fc_", Reasoning: "rs_", Content: "msg_"}[type(block.first)]
        self._item_ids.append(new_id(prefix))
        added = {"type": "output_item.added", "output_index": block.index, "item": self._item(block, "in_progress")}
        if isinstance(block.first, CallStart):
            return [added]
        return [added, self._about(block, "content_part.added", part=self._part(block, []))]

    def grown(self, block: Block, text: str) -> JSON:
        if isinstance(block.first, CallStart):
            return self._about(block, "function_call_arguments.delta", delta=text)
        if isinstance(block.first, Reasoning):
            return self._about(block, "reasoning_text.delta", delta=text)
        logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return self._about(block, "output_text.delta", delta=text, logprobs=logprobs)

    def closed(self, block: Block, cut_off: bool) -> list[JSON]:
        item = self._item(block, "incomplete" if cut_off else "completed")
        self._output.append(item)
        done = {"type": "output_item.done", "output_index": block.index, "item": item}
        if isinstance(block.first, CallStart):
            return [self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text), done]
        part = item["content"][0]
        return [
            self._about(block, f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", [])),
            self._about(block, "content_part.done", part=part),
            done,
        ]

    def _follow(self, event: Event) -> list[JSON]:
        if event.logprobs:
            self._logprobs += self.probabilities(event, with_ids=False)
        return list(self.follow(event))

    def _events(self, messages: list[JSON]) -> bytes:
        first, self._events_sent = self._events_sent, self._events_sent + len(messages)
        return b"".join(
            named_event(message | {"type": f"response.{message['type']}", "sequence_number": number})
            for number, message in enumerate(messages, first)
        )

    def _about(self, block: Block, kind: str, **details: object) -> JSON:
        return {
            "type": kind,
            "item_id": self._item_ids[block.index],
            "output_index": block.index,
            "content_index": 0,
            **details,
        }

    def _item(self, block: Block, status: str) -> JSON:
        item = {"id": self._item_ids[block.index], "status": status}
        if isinstance(call := block.first, CallStart):
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        content = [self._part(block, self._logprobs[:])] if block.pieces else []
        if isinstance(block.first, Reasoning):
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block, logprobs: list[JSON]) -> JSON:
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _final(self, finish: Finish) -> JSON:
        usage, cut_off = finish.usage, finish.reason == "length"
        return self._response | {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "completed_at": int(time.time()),
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
            "timings": timings(usage),
        }
