"""Turns a request's messages into the shape that a template accepts."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pumice.text.arguments import to_json
from pumice.text.families import CallFormat
from pumice.text.templates import Message, Template

Guard = Callable[[Any], Any]


def clean(messages: Sequence[Mapping[str, Any]], guard_user: Guard, guard_own: Guard) -> list[Message]:
    """Fresh messages in which content is a string, arguments are objects, and no key is null or empty."""
    cleaned, names = [], {}
    for given in messages:
        role = "system" if given["role"] == "developer" else given["role"]
        guard = guard_own if role in ("system", "assistant") else guard_user
        message = {"role": role, "content": guard(given.get("content") or "")}
        for key in ("name", "tool_call_id"):
            if given.get(key):
                message[key] = guard_user(given[key])
        if role == "assistant":
            if reasoning := given.get("reasoning_content"):
                message["reasoning_content"] = guard_user(reasoning)
            if calls := given.get("tool_calls"):
                message["tool_calls"] = guard_user([_call(call) for call in calls])
                names.update({call["id"]: call["function"]["name"] for call in message["tool_calls"]})
        elif role == "tool" and message.setdefault("tool_call_id", "") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        cleaned.append(message)
    return cleaned


def fit(messages: list[Message], template: Template, tools: list[Message]) -> list[Message]:
    """May change the messages in place."""
    if tools and not template.lists_tools:
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["content"] = _joined(messages[0]["content"], _describe_tools(tools, template.calls))
    if not template.shows_calls:
        messages = _calls_as_text(messages, template.calls)
    elif template.calls.one_per_turn:
        messages = _one_call_per_turn(messages)
    for message in messages:
        if "reasoning_content" in message:
            _fit_reasoning(message, template)
    messages = _fit_roles(messages, template)
    for message in messages:
        _fit_calls(message, template)
    return messages


def _call(given: Mapping[str, Any]) -> Message:
    function = given["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    if not isinstance(arguments, dict):  # a call that was cut off, say: show it as it was
        arguments = {"arguments": arguments}
    function = {"name": function["name"], "arguments": arguments}
    return {"id": given.get("id", ""), "type": "function", "function": function}


def _joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def _write_calls(functions: list[Message], calls: CallFormat) -> str:
    """For the formats whose arguments are JSON."""

    def body(function: Message) -> str:
        if calls.style == "envelope":
            return to_json({"name": function["name"], calls.arguments_key: function["arguments"]})
        return "".join((function["name"], *calls.after_name, to_json(function["arguments"])))

    written = "".join(calls.separator).join("".join((*calls.open, body(f), *calls.close)) for f in functions)
    return "".join((*calls.list_open, written, *calls.list_close))


def _describe_tools(tools: list[Message], calls: CallFormat) -> str:
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    example = _write_calls([{"name": "tool_name", "arguments": {"parameter": "value"}}], calls)
    return (
        f"You can call these tools, each given as JSON with a schema for its parameters:\n{listing}\n\n"
        f"To call one, write this and wait for the result:\n{example}\n\nIf no tool is needed, answer as usual."
    )


def _calls_as_text(messages: list[Message], calls: CallFormat) -> list[Message]:
    result: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            result.append({"role": "user", "content": f"{result.pop()['content']}\n{text}" if after_result else text})
        else:
            if made := message.pop("tool_calls", None):
                written = _write_calls([call["function"] for call in made], calls)
                message["content"] = _joined(message["content"], written)
            result.append(message)
        after_result = message["role"] == "tool"
    return result


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns of their own, each just before its result."""
    result: list[Message] = []
    turn: Message = {}  # the text of the turn being split, which goes with the first of its calls
    waiting: list[Message] = []

    def take(call: Message) -> None:
        waiting.remove(call)
        result.append({"role": "assistant", "content": "", **turn, "tool_calls": [call]})
        turn.clear()

    for message in [*messages, {"role": None}]:
        if message["role"] == "tool" and waiting:
            take(next((call for call in waiting if call["id"] == message["tool_call_id"]), waiting[0]))
        while message["role"] != "tool" and waiting:
            take(waiting[0])
        if "tool_calls" in message:
            waiting += message["tool_calls"]
            turn.update(message)
        else:
            result.append(message)
    return result[:-1]


def _short_id(call_id: str) -> str:
    fits = len(call_id) == 9 and call_id.isalnum()
    return call_id if fits else hashlib.sha256(call_id.encode(errors="ignore")).hexdigest()[:9]


def _fit_calls(message: Message, template: Template) -> None:
    if template.calls.short_ids and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if template.null_before_calls and "tool_calls" in message:
        message["content"] = None
    for call in message.get("tool_calls", ()):
        if template.calls.short_ids:
            call["id"] = _short_id(call["id"])
        if not template.object_arguments:
            call["function"]["arguments"] = to_json(call["function"]["arguments"])


def _fit_reasoning(message: Message, template: Template) -> None:
    thinking = template.thinking
    if thinking is None or thinking.history_key == "reasoning_content":
        return
    reasoning = message.pop("reasoning_content")
    if thinking.history_key is None:
        message["content"] = "".join((*thinking.open, reasoning, *thinking.close, message["content"]))
    elif "tool_calls" in message:  # harmony has room for only one text before a call
        message[thinking.history_key], message["content"] = _joined(reasoning, message["content"]), ""
    else:
        message[thinking.history_key] = reasoning


def _fit_roles(messages: list[Message], template: Template) -> list[Message]:
    """A system message that the template would refuse or drop joins its neighbour, or becomes a user turn."""
    groups: list[tuple[Message, list[str]]] = []  # a turn, and the texts that make its content
    folding = False  # the last turn has a system message in it, so the user's next words join it
    for message in messages:
        role, last = message["role"], groups[-1][0] if groups else {"role": None}
        misplaced = role == "system" and not (template.has_late_system if groups else template.has_system)
        if misplaced:
            joins = last["role"] in ("system", "user") or (last["role"] == "tool" and template.alternates)
            message = {**message, "role": "user"}
        else:
            joins = role == last["role"] != "tool" and (template.alternates or folding) and "tool_calls" not in last
        if joins:
            groups[-1][1].append(message["content"])
            last.update({key: value for key, value in message.items() if key == "tool_calls"})
        else:
            groups.append((message, [message["content"]]))
        folding = misplaced
    return [{**message, "content": "\n\n".join(filter(None, texts))} for message, texts in groups]
