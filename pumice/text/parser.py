"""Splits a model's reply, as it streams, into reasoning, content and tool calls."""

import ast
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pumice.text.arguments import INVALID, copy_gemma, copy_json, copy_pairs, read_json, to_json
from pumice.text.deltas import CallArguments, CallStart, Content, Delta, Reasoning
from pumice.text.families import NAME_CHARACTER, CallFormat, ThinkingFormat
from pumice.text.scanner import BLANKS, Reader, Scanner, Sink

_NAME = re.compile(f"{NAME_CHARACTER}*")
_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME_CHARACTER}+)")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class ReplyFormat:
    """What to expect after one prompt."""

    thinking: ThinkingFormat | None = None
    # Where the prompt leaves off: before any thinking, inside it, after it, or inside an answer to be continued.
    start: Literal["turn", "thinking", "thought", "answer"] = "turn"
    calls: CallFormat | None = None  # None if no tool may be called
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each one's parameters, by name
    parallel: bool = True  # otherwise, whatever follows the first call is dropped
    structured: bool = False  # the answer follows a grammar, so nothing inside it is a call
    strict: bool = False  # the answer is free, but its calls follow a grammar
    reasoning_format: str = "deepseek"  # or "none": leave it in the content; or "deepseek-legacy": both


class _Trimmed:
    """Holds back whitespace, which is layout rather than text if a marker follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.held: list[str] = []

    def __call__(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._sink("".join(self.held) + body)
            self.held.clear()
        self.held.append(text[len(body) :])


class ReplyParser:
    def __init__(self, expected: ReplyFormat) -> None:
        self.calls_made = 0
        self.cut_off = False  # the reply ended inside a call
        self._expected = expected
        self._scan = Scanner()
        self._deltas: list[Delta] = []
        self._kind: type[Content | Reasoning | CallArguments] = Content  # of the text in _pending
        self._pending: list[str] = []
        self._before_calls = _Trimmed(self._content)
        self._reader = self._read()

    def push(self, text: str) -> list[Delta]:
        self._scan.feed(text)
        next(self._reader, None)
        self._flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        self._scan.ended = True
        return self.push("")

    def _emit(self, kind: type[Content | Reasoning | CallArguments], text: str) -> None:
        if text:
            if kind is not self._kind:
                self._flush()
                self._kind = kind
            self._pending.append(text)

    def _flush(self) -> None:
        if self._pending:
            text, kind = "".join(self._pending), self._kind
            self._pending.clear()
            self._deltas.append(kind(self.calls_made - 1, text) if issubclass(kind, CallArguments) else kind(text))

    def _content(self, text: str) -> None:
        self._emit(Content, text)

    def _arguments(self, text: str) -> None:
        self._emit(CallArguments, text)

    def _start_call(self, name: str) -> None:
        self._scan.unpin()
        self._before_calls.held.clear()
        self._flush()
        self._deltas.append(CallStart(self.calls_made, f"call_{secrets.token_hex(12)}", name))
        self.calls_made += 1

    def _read(self) -> Reader[None]:
        scan, thinking, calls = self._scan, self._expected.thinking, self._expected.calls
        if thinking and thinking.answer_open:
            yield from self._read_channels(thinking)
            return
        if thinking and (self._expected.start == "thinking" or (yield from scan.accept(thinking.open))):
            yield from self._read_reasoning(thinking)
        if calls and calls.trigger and not self._expected.structured:
            while (yield from scan.until((calls.trigger,), self._before_calls, consume=False)):
                if not (yield from self._read_calls(calls)):
                    self._before_calls(scan.advance(len(calls.trigger)))
            self._content("".join(self._before_calls.held))
        elif calls:
            is_code = calls.code_marker and (yield from scan.accept((calls.code_marker,)))
            if not (yield from self._read_calls(calls)) and is_code:
                yield from self._read_code()
        yield from scan.until((), self._content)

    def _read_reasoning(self, thinking: ThinkingFormat) -> Reader[None]:
        mode = self._expected.reasoning_format
        in_content = self._content if mode != "deepseek" else lambda text: None
        apart = _Trimmed(lambda text: self._emit(Reasoning, text)) if mode != "none" else lambda text: None
        in_content("".join(thinking.open).rstrip() + (yield from self._scan.take(BLANKS)))
        if (yield from self._scan.until(thinking.close[:1], lambda text: (in_content(text), apart(text)))):
            in_content(thinking.close[0] + (yield from self._scan.take(BLANKS)))

    def _read_channels(self, thinking: ThinkingFormat) -> Reader[None]:
        """A turn is a row of messages, and each one's header names a channel and perhaps a tool."""
        scan, end = self._scan, thinking.close[:1]
        answer_end = () if self._expected.structured else end
        if self._expected.start == "thinking":
            yield from self._read_reasoning(thinking)
        elif self._expected.start == "answer":
            yield from scan.until(answer_end, self._content)
        while True:
            parts: list[str] = []
            has_body = yield from scan.until(thinking.open[-1:], parts.append)
            header = "".join(parts)
            recipient = _RECIPIENT.search(header) if self._expected.calls else None
            if not has_body:
                self.cut_off |= recipient is not None
                self._content("" if recipient or "<|" in header else header)
                return
            if recipient:
                self._start_call(recipient[1])
                self.cut_off = not (yield from copy_json(scan, self._arguments, end))
                yield from scan.until(end, lambda text: self._arguments(text if not text.isspace() else ""))
            elif thinking.sign in header:
                yield from self._read_reasoning(thinking)
            else:
                yield from scan.until(answer_end, self._content)

    def _read_calls(self, calls: CallFormat) -> Reader[bool]:
        """Reads the calls that come next. Text that only looked like one is left unread."""
        scan, before, lead = self._scan, self.calls_made, calls.list_open + calls.open
        read_call = self._read_envelope if calls.style == "envelope" else self._read_named
        while True:
            scan.pin()
            if not ((yield from scan.accept(lead)) and (yield from read_call(calls))):
                scan.rewind()
                self.cut_off |= scan.starved and bool(calls.trigger) and scan.at < len(scan.text)
                break
            if not self._expected.parallel:
                yield from scan.until((), lambda text: None)
            for part in calls.close:
                yield from scan.accept((part,))
                if scan.starved:
                    scan.advance(len(scan.text))  # half of a closing marker
            yield from scan.take(_BETWEEN_CALLS)
            lead = calls.open
        if self.calls_made > before:
            yield from scan.accept(calls.list_close)
            yield from scan.take(BLANKS)
        return self.calls_made > before

    def _read_named(self, calls: CallFormat) -> Reader[bool]:
        scan = self._scan
        yield from scan.take(BLANKS)
        name = yield from scan.take(_NAME)
        if calls.id_marker and (yield from scan.accept((calls.id_marker,))):
            yield from scan.take(_NAME)
        if not name or not (yield from scan.accept(calls.after_name)):
            return False
        if not "".join(calls.after_name).strip() and (yield from scan.peek()) not in ("{", "<"):
            return False  # prose that mentions the marker
        self._start_call(name)
        if calls.style == "pairs":
            whole = yield from copy_pairs(scan, self._arguments, calls, self._expected.tools.get(name, {}))
        elif calls.style == "gemma":
            whole = yield from copy_gemma(scan, self._arguments, calls)
        else:
            whole = yield from copy_json(scan, self._arguments, calls.close[-1:])
        self.cut_off = not whole
        return True

    def _read_envelope(self, calls: CallFormat) -> Reader[bool]:
        scan, started, streamed, arguments = self._scan, False, False, "{}"
        more = yield from scan.accept("{")
        while more:
            key = yield from read_json(scan)
            if not (started or key in ("name", "type", "id", *_ARGUMENT_KEYS)) or not (yield from scan.accept(":")):
                break
            if key in _ARGUMENT_KEYS and started and not streamed and (yield from scan.peek()) == "{":
                streamed = True
                self.cut_off = not (yield from copy_json(scan, self._arguments, calls.close[-1:]))
            elif (value := (yield from read_json(scan))) is INVALID:
                break
            elif key in _ARGUMENT_KEYS and value:
                arguments = value if isinstance(value, str) else to_json(value)
            elif key == "name" and not started:
                # With no marker, only a tool's name tells a call from an answer in JSON.
                if not isinstance(value, str) or not (calls.trigger or value in self._expected.tools):
                    break
                self._start_call(value)
                started = True
            more = yield from scan.accept(",")
        if started:
            yield from scan.accept("}")
            if not streamed:
                self.cut_off = scan.starved
                self._arguments("" if scan.starved else arguments)
        return started

    def _read_code(self) -> Reader[None]:
        """Llama's built-in tools: name.call(key=value). Any other code is content."""
        parts: list[str] = []
        yield from self._scan.until((), parts.append)
        code = "".join(parts)
        try:
            match ast.parse(code.strip(), mode="eval").body:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="call"), args=[], keywords=keywords):
                    arguments = to_json({word.arg: ast.literal_eval(word.value) for word in keywords})
                    self._start_call(name)
                    self._arguments(arguments)
                    return
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            pass
        self._content(code)
