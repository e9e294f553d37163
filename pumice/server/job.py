"""The one request type and the one event type that every dialect is translated to and from."""

from dataclasses import dataclass, field
from typing import Literal

from pumice.engine.protocol import Request, TokenLogprobs, Usage
from pumice.text.chat import ChatPrompt
from pumice.text.deltas import Content, Delta

Reason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    closing: list[int]  # written for a model that is still thinking after that many
    grammar: str | None  # for what follows it


@dataclass(frozen=True)
class Job:
    """A checked, tokenized request."""

    choices: list[Request]  # by prompt, then by sample
    stream: bool = False
    samples: int = 1  # choices of each prompt
    stops: tuple[str, ...] = ()
    chat: ChatPrompt | None = None  # knows how to read the answer; None for raw text
    budget: ThinkingBudget | None = None
    least_indent: int = 0  # these two end the text at a line
    most_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Reason
    stop_string: str | None
    usage: Usage
    reasoning_tokens: int


@dataclass(slots=True)
class Event:
    """What one choice has produced since its last event: a token, or many if the reader is behind."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first event, if asked for
    usage: Usage | None = None  # in the first event: what the prompt cost
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join([delta.text for delta in self.deltas if isinstance(delta, Content)])
