"""A job while it runs: the engine's tokens come in, and events go out when their reader is ready."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from pumice.engine.protocol import EngineInfo, Output, Request, TokenLogprobs, Usage
from pumice.server.errors import ApiError
from pumice.server.job import Event, Finish, Job, Reason
from pumice.text.deltas import CallArguments, CallStart, Content, Delta, Reasoning
from pumice.text.detokenizer import Detokenizer
from pumice.text.lines import LineLimit
from pumice.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
request_ids = itertools.count(1)


class Client(Protocol):
    """What is needed of the engine."""

    ready: bool
    info: EngineInfo

    def submit(self, request: Request, deliver: Callable[[Output], None]) -> None: ...

    def cancel(self, request_id: int) -> None: ...


class Generation:
    """A job, running from the moment this is made. As a context manager, it cancels whatever is left on the way out."""

    def __init__(
        self,
        job: Job,
        client: Client,
        tokenizer: Tokenizer,
        on_end: Callable[[Usage | None], None],
        max_unread: int | None = None,
    ) -> None:
        self.client, self.on_end = client, on_end
        self.unfinished = len(job.choices)
        self._choices = [Choice(self, job, index, tokenizer) for index in range(len(job.choices))]
        self._events: dict[int, Event] = {}
        self._unread, self._max_unread = 0, max_unread
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._eager = True
        for choice in self._choices:
            client.submit(choice.request, choice.receive)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        self.fail(ApiError(499, "the request was cancelled"))
        self._choices.clear()  # they point back here, and a cycle would keep their prompts until a full collection

    @property
    def done(self) -> bool:
        """Whether every event has been read."""
        return not (self.unfinished or self._events or self._error)

    async def next_events(self) -> list[Event]:
        """Waits for news. The list is empty after a bare `wake`."""
        if not self._events and not self._error:
            await self._sleep()
        if self._error and not self._events:
            raise self._error
        return self._take()

    async def result(self) -> list[Event]:
        """Waits for the end, and gives each choice as one event."""
        self._eager = False
        while self.unfinished:
            await self._sleep()
        if self._error:
            raise self._error
        return sorted(self._take(), key=lambda event: event.index)

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def fail(self, error: ApiError) -> None:
        """Ends the choices that are still running. The reader gets the error after the events so far."""
        if self.unfinished:
            self._error = error
            for choice in self._choices:
                choice.end(None)
        self.wake()

    def event(self, index: int) -> Event:
        """The unread event that a choice adds to."""
        if (event := self._events.get(index)) is None:
            event = self._events[index] = Event(index)
        return event

    def announce(self, size: int) -> None:
        self._unread += size
        if self._max_unread and self._unread > self._max_unread:
            self.fail(ApiError(408, "the client stopped reading the stream"))
        elif self._eager or not self.unfinished:
            self.wake()

    async def _sleep(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _take(self) -> list[Event]:
        events = list(self._events.values())
        self._events, self._unread = {}, 0
        for event in events:
            if len(event.deltas) > 1:
                event.deltas = merge(event.deltas)
        return events


class Choice:
    """Turns one sequence's tokens into deltas as they arrive, so that a stop string frees the slot at once."""

    def __init__(self, generation: Generation, job: Job, index: int, tokenizer: Tokenizer) -> None:
        self.request = replace(job.choices[index], id=next(request_ids))
        self._generation, self._index = generation, index
        self._detokenizer = Detokenizer(tokenizer, job.stops, job.chat.shown if job.chat else frozenset())
        # A token that ends the text is no part of it. Control tokens are left to the detokenizer: one may be a stop.
        self._silent = {token for token in self.request.stop_tokens if not tokenizer.is_control(token)}
        self._lines = (
            LineLimit(job.least_indent, job.most_seconds) if job.least_indent or job.most_seconds > 0 else None
        )
        self._parser = job.chat.parser() if job.chat else None
        # Tokens wait with their text: those that spell a stop string are never shown.
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._generated: list[int] = []
        self._reasoning_tokens, self._budget = 0, job.budget
        self._first: tuple[Usage, float] | None = None
        self._ended = False

    def receive(self, output: Output) -> None:
        try:
            self._receive(output)
        except Exception:  # this request must still end, and the others in the step must not notice
            log.exception("could not read an answer")
            self._generation.fail(ApiError(500, "internal error; the server's log has the details"))

    def _receive(self, output: Output) -> None:
        if output.finish == "error":
            status = 400 if output.bad_request else 500 if self._generation.client.ready else 503
            return self._generation.fail(ApiError(status, output.error or "the engine failed"))
        event = self._generation.event(self._index)
        if self._first is None and output.usage:
            self._first = output.usage, time.monotonic()
            event.usage, event.prompt_logprobs = output.usage, output.prompt_logprobs
        finish = output.finish
        for position, token in enumerate(output.tokens):
            self._read(token, output.logprobs[position] if output.logprobs else None, event)
            if self._detokenizer.stop_word is not None:
                break
            if self._lines and self._lines.reached:
                finish = "length"
                break
            if self._reasoning_tokens == len(self._generated) and self._close_thinking(event):
                finish = None
                break
        if finish or self._detokenizer.stop_word is not None:
            self._finish(finish == "length", output.usage, event)
        self._generation.announce(len(output.tokens) * (1 + (self.request.logprobs or 0)))

    def end(self, usage: Usage | None) -> None:
        if not self._ended:
            self._ended = True
            self._generation.client.cancel(self.request.id)
            self._generation.unfinished -= 1
            self._generation.on_end(usage)

    def _read(self, token: int, logprobs: TokenLogprobs | None, event: Event) -> None:
        self._generated.append(token)
        self._tokens.append(token)
        if logprobs:
            self._logprobs.append(logprobs)
        if token not in self._silent and (text := self._detokenizer.push([token])):
            self._release(text, event)

    def _close_thinking(self, event: Event) -> bool:
        """Once the budget is spent, goes on in a new request whose prompt, mostly cached, ends the thinking."""
        client, request, budget = self._generation.client, self.request, self._budget
        if budget is None or self._reasoning_tokens < budget.tokens:
            return False
        self._budget = None
        used = len(self._generated) + len(budget.closing)
        room = client.info.context - len(request.prompt)
        left = (room if request.max_tokens is None else min(room, request.max_tokens)) - used
        if left <= 0:
            return False
        client.cancel(request.id)
        for token in budget.closing:
            self._read(token, None if request.logprobs is None else TokenLogprobs(0.0, []), event)
        prompt = [*request.prompt, *self._generated]
        self.request = replace(request, id=next(request_ids), prompt=prompt, max_tokens=left, grammar=budget.grammar)
        client.submit(self.request, self.receive)
        return True

    def _release(self, text: str, event: Event) -> None:
        if self._lines and not (text := self._lines.push(text)):
            return
        if self._parser is None:
            event.deltas.append(Content(text))
        elif deltas := self._parser.push(text):
            event.deltas += deltas
            if isinstance(deltas[-1], Reasoning):
                self._reasoning_tokens = len(self._generated)
        self._release_tokens(event)

    def _release_tokens(self, event: Event) -> None:
        event.tokens += self._tokens
        event.logprobs += self._logprobs
        self._tokens.clear()
        self._logprobs.clear()

    def _finish(self, at_limit: bool, usage: Usage | None, event: Event) -> None:
        if text := self._detokenizer.finish():
            self._release(text, event)
        stop_string = self._detokenizer.stop_word
        if stop_string is None:
            self._release_tokens(event)
        reason: Reason = "length" if at_limit and stop_string is None else "stop"
        if self._parser:
            event.deltas += self._parser.finish()
            if self._parser.cut_off:
                reason = "length"
            elif self._parser.calls_made and reason == "stop":
                reason = "tool_calls"
        assert self._first, "the engine's first output carries its usage"
        first, started = self._first
        if usage is None or usage.prompt_tokens != first.prompt_tokens:  # stopped here, or went on in a new request
            usage = replace(first, generate_seconds=time.monotonic() - started)
        usage = replace(usage, generated_tokens=len(self._generated))
        event.finish = Finish(reason, stop_string, usage, self._reasoning_tokens)
        self.end(usage)


def merge(deltas: list[Delta]) -> list[Delta]:
    """Joins neighbours that continue the same text."""
    merged: list[Delta] = []
    for _, neighbours in itertools.groupby(deltas, lambda delta: (type(delta), getattr(delta, "index", None))):
        run = list(neighbours)
        texts = [delta.text for delta in run if not isinstance(delta, CallStart)]
        if isinstance(run[0], Content | Reasoning | CallArguments):
            run = [replace(run[0], text="".join(texts))]
        merged += run
    return merged
