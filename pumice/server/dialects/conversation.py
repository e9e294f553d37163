"""What the three chat dialects share. Each rewrites its history as OpenAI chat messages."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pumice.server.body import Fields, Items, T
from pumice.server.errors import JSON
from pumice.server.fields import GenerationFields
from pumice.server.limits import MAX_MESSAGES
from pumice.server.service import Service
from pumice.text.chat import ChatPrompt, ChatRequest

log = logging.getLogger(__name__)

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


def only(*kinds: str, hint: str) -> AfterValidator:
    def check(kind: str) -> str:
        if kind not in kinds:
            raise ValueError(f"{kind!r:.40} is not supported: {hint}")
        return kind

    return AfterValidator(check)


def without_built_in_tools(function_type: str) -> BeforeValidator:
    """Agents offer their provider's tools, such as web search, beside their own. The model is shown only theirs."""

    def keep_functions(tools: object) -> object:
        if not isinstance(tools, list):
            return tools
        kinds = [(tool.get("type") if isinstance(tool, dict) else None) or function_type for tool in tools]
        if tools and function_type not in kinds:
            raise ValueError(f"{kinds[0]!r:.40} is not supported: {FUNCTIONS_ONLY}")
        for kind in {f"{kind!r:.40}" for kind in kinds if kind != function_type}:
            note_left_out(kind)
        return [tool for tool, kind in zip(tools, kinds, strict=True) if kind == function_type]

    return BeforeValidator(keep_functions)


@lru_cache(maxsize=64)
def note_left_out(kind: str) -> None:
    log.warning("tools of type %s are not shown to the model: %s", kind, FUNCTIONS_ONLY)


FUNCTIONS_ONLY = "tools must be functions that the client runs"
READS_TEXT = "this server reads text only, not images, audio or files"
History = Annotated[Items[T], Field(min_length=1, max_length=MAX_MESSAGES)]
Name = Annotated[str, Field(min_length=1)]
ToolType = Annotated[str, only("function", hint=FUNCTIONS_ONLY)]


class TextPart(Fields):
    type: Annotated[str, only(*TEXT_PARTS, hint=READS_TEXT)] = "text"
    text: str = ""
    refusal: str = ""

    @classmethod
    def missing_key(cls, data: JSON) -> str | None:
        return "text" if data.get("type", "text") in ("text", "input_text") and "text" not in data else None


Text = str | Items[TextPart]


def plain(content: str | Sequence[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)


class Function(Fields):
    name: Name
    description: str = ""
    parameters: JSON | None = None
    strict: bool = False

    def as_tool(self) -> JSON:
        return {"type": "function", "function": dict(self)}


def function_call(call_id: str, name: str, arguments: str | JSON) -> JSON:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_message(role: str, content: str | None, **optional: object) -> JSON:
    """With only the keys in use: some templates take a key's presence as its truth."""
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def named_choice(name: str) -> JSON:
    return {"type": "function", "function": {"name": name}}


def allowed_choice(mode: str, names: Iterable[str]) -> JSON:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named_choice(name) for name in names]}}


def effort_kwargs(effort: str | None, verbosity: str | None = None) -> JSON:
    kwargs = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    return {name: value for name, value in {**kwargs, "verbosity": verbosity}.items() if value is not None}


class ConversationFields(GenerationFields):
    chat_template_kwargs: JSON = {}
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {**GenerationFields.refused, "chat_template": ()}

    @abstractmethod
    def conversation(self) -> ChatRequest: ...

    def render(self, service: Service) -> ChatPrompt:
        return service.render(self, self.conversation(), self.reasoning_format)
