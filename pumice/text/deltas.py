"""The pieces that a reply is parsed into, and their sum."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    index: int
    text: str  # the next part of a JSON object


Delta = Content | Reasoning | CallStart | CallArguments


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


def join(deltas: Iterable[Delta]) -> Reply:
    content: list[str] = []
    reasoning: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            calls.append((delta, []))
        elif isinstance(delta, CallArguments):
            calls[delta.index][1].append(delta.text)
        else:
            (content if isinstance(delta, Content) else reasoning).append(delta.text)
    made = [Call(start.id, start.name, "".join(arguments)) for start, arguments in calls]
    return Reply("".join(content), "".join(reasoning), made)
