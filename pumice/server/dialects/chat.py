"""OpenAI's /v1/chat/completions."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pumice.server.body import Fields, Items
from pumice.server.dialects.conversation import (
    ConversationFields,
    Function,
    History,
    Name,
    Text,
    ToolType,
    allowed_choice,
    chat_message,
    effort_kwargs,
    function_call,
    named_choice,
    plain,
)
from pumice.server.dialects.openai import ChoiceFields, ChoicesReply
from pumice.server.errors import JSON, FieldError
from pumice.server.fields import Alternatives, Limited
from pumice.server.job import Event, Job
from pumice.server.service import Service
from pumice.text.chat import ChatRequest
from pumice.text.deltas import CallStart, Content, Delta, Reasoning, join


class CalledFunction(Fields):
    name: Name
    arguments: str | JSON = "{}"


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""

    @classmethod
    def missing_key(cls, data: JSON) -> str | None:
        return "content" if data.get("role") != "assistant" and "content" not in data else None

    def as_dict(self) -> JSON:
        calls = [function_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return chat_message(
            self.role,
            plain(self.content),
            name=self.name,
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
        )


class Tool(Fields):
    type: ToolType = "function"
    function: Function

    def translated(self) -> JSON:
        """As a tool_choice."""
        return named_choice(self.function.name)


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class AllowedChoice(Fields):
    allowed_tools: AllowedTools

    def translated(self) -> JSON:
        return allowed_choice(self.allowed_tools.mode, (tool.function.name for tool in self.allowed_tools.tools))


class ChatBody(ConversationFields, ChoiceFields):
    messages: History[Message]
    tools: Limited[Items[Tool]] = []
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # vLLM's clients send it with the above turned off
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    n_probs: Alternatives = 0

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationFields.refused,
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
        "parse_tool_calls": (True,),
    }

    def conversation(self) -> ChatRequest:
        choice = self.tool_choice
        return ChatRequest(
            messages=[message.as_dict() for message in self.messages],
            tools=[tool.function.as_tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.translated(),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_kwargs(self.reasoning_effort, self.verbosity) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt or self.continue_final_message,
        )

    def job(self, service: Service) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        alternatives = (self.top_logprobs or self.n_probs) if self.logprobs or self.n_probs else None
        return service.job(self, self.render(service), self.n, alternatives)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(service, body.job(service), body)
        self._opened = False

    def whole_choice(self, event: Event) -> JSON:
        logprobs = None if self.job.choices[0].logprobs is None else {"content": self.probabilities(event)}
        return {"index": event.index, "message": assistant_message(event.deltas), "logprobs": logprobs}

    def chunk_choices(self, event: Event) -> list[JSON]:
        choices = [chunk_choice(event.index, as_delta(delta)) for delta in event.deltas]
        if event.logprobs:
            choices = choices or [chunk_choice(event.index, {})]
            choices[0]["logprobs"] = {"content": self.probabilities(event)}
        if not self._opened:
            # With the first token, because benchmarks time the first chunk; in order, because clients index by it.
            self._opened = True
            choices[:0] = [chunk_choice(i, {"role": "assistant", "content": ""}) for i in range(self.job.samples)]
        return choices

    def last_choice(self) -> JSON:
        return {"delta": {}, "logprobs": None}


def assistant_message(deltas: list[Delta]) -> JSON:
    reply = join(deltas)
    calls = [function_call(call.id, call.name, call.arguments) for call in reply.calls]
    content = None if calls and not reply.content else reply.content
    return chat_message("assistant", content, reasoning_content=reply.reasoning, tool_calls=calls)


def chunk_choice(index: int, delta: JSON) -> JSON:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def as_delta(delta: Delta) -> JSON:
    if isinstance(delta, Content):
        return {"content": delta.text}
    if isinstance(delta, Reasoning):
        return {"reasoning_content": delta.text}
    if isinstance(delta, CallStart):
        return {"tool_calls": [{"index": delta.index} | function_call(delta.id, delta.name, "")]}
    return {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}
