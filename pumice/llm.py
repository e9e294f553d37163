"""The server's engine and request handling in your own Python program, without HTTP."""

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import wait
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar, overload

from pumice.engine.protocol import TokenLogprobs, Usage
from pumice.errors import PumiceError
from pumice.server.body import Fields
from pumice.server.dialects.chat import ChatBody, assistant_message
from pumice.server.dialects.completions import CompletionBody
from pumice.server.errors import JSON
from pumice.server.fields import BUDGET_NAMES, GenerationFields
from pumice.server.generation import Generation
from pumice.server.job import Event, Job
from pumice.server.launch import running_service
from pumice.server.settings import Settings
from pumice.text.deltas import Call, Delta, Reasoning, join

T = TypeVar("T")
Body = TypeVar("Body", bound=Fields)

REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:\w+)?")
# Request fields that shape an HTTP reply, or would change what a method returns.
NOT_OPTIONS = {"prompt", "messages", "stream", "stream_options", "echo", "n"}


@dataclass(frozen=True)
class Completion:
    """An answer, or in a stream the next part of one. There, the last part has the calls, the reason and the usage."""

    text: str
    reasoning: str
    tool_calls: list[Call]
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str | None
    usage: Usage | None
    message: JSON | None  # the whole answer as a chat message, to append to the history


class LLM:
    """A loaded model. Calls from several threads are batched together.

    `model` is a GGUF file, a safetensors folder or a Hugging Face "user/repo[:quant]". The keywords of the methods
    are the HTTP API's request fields: max_tokens, temperature, stop, tools, response_format and so on.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if unknown := settings.keys() - {item.name for item in fields(Settings)}:
            raise PumiceError(f"unknown setting: {', '.join(sorted(unknown))}")
        check_names(GenerationFields, settings.get("request_defaults", {}))
        if model is not None:
            on_hub = isinstance(model, str) and REPOSITORY.fullmatch(model) and not os.path.exists(model)
            settings["hf_repo" if on_hub else "model"] = os.path.expanduser(model)
        self._loop = BackgroundLoop()
        self._finalizer = weakref.finalize(self, self._loop.close)
        try:
            self._service = self._loop.run(self._loop.stack.enter_async_context(running_service(Settings(**settings))))
        except BaseException:
            self.close()
            raise

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: str | Sequence[object], **options: Any) -> Completion | list[Completion]:
        """Continues a text or token ids. A list of prompts runs as one batch, and gives a list."""
        job = checked(CompletionBody, options, prompt=prompt).job(self._service)
        answers = self._answers(job)
        return answers[0] if isinstance(prompt, str) or any(isinstance(item, int) for item in prompt) else answers

    def chat(self, messages: str | list[JSON], **options: Any) -> Completion:
        """Answers a conversation in OpenAI's form. A string is one user message."""
        return self._answers(self._chat_job(messages, options))[0]

    def stream(self, prompt: str | list[int], **options: Any) -> Generator[Completion, None, None]:
        """`generate`, part by part. Closing the iterator cancels the request."""
        job = checked(CompletionBody, options, prompt=prompt).job(self._service)
        if len(job.choices) > 1:
            raise PumiceError("prompt: a stream takes one prompt")
        return self._parts(job)

    def stream_chat(self, messages: str | list[JSON], **options: Any) -> Generator[Completion, None, None]:
        """`chat`, part by part."""
        return self._parts(self._chat_job(messages, options))

    def tokenize(self, text: str) -> list[int]:
        return self._service.tokenizer.encode(text)

    def detokenize(self, tokens: list[int]) -> str:
        return self._service.tokenizer.decode(self._service.checked_tokens(tokens, "tokens"))

    def close(self) -> None:
        """Frees the GPU. It also happens when the object is collected, or Python exits."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat_job(self, messages: str | list[JSON], options: JSON) -> Job:
        history = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return checked(ChatBody, options, messages=history).job(self._service)

    def _answers(self, job: Job) -> list[Completion]:
        async def result() -> list[Event]:
            with self._service.start(job) as generation:
                return await generation.result()

        return [as_completion(event, event.deltas) for event in self._loop.run(result())]

    def _parts(self, job: Job) -> Generator[Completion, None, None]:
        async def start() -> Generation:
            return self._service.start(job)

        generation = self._loop.run(start())
        deltas: list[Delta] = []
        try:
            finish = None
            while not finish:
                for event in self._loop.run(generation.next_events()):
                    deltas += event.deltas
                    finish = event.finish
                    yield as_completion(event, deltas)
        finally:
            self._loop.call_soon(generation.cancel)


def check_names(body_type: type[Fields], options: JSON) -> None:
    """Unlike over HTTP, an unknown name is an error: here it can only be a slip."""
    known = {*body_type.model_fields, *body_type.refused, *BUDGET_NAMES}
    if unknown := options.keys() - (known - NOT_OPTIONS):
        raise PumiceError(f"unknown option: {', '.join(sorted(unknown))}")


def checked(body_type: type[Body], options: JSON, **given: object) -> Body:
    check_names(body_type, options)
    data = {name: list(value) if isinstance(value, tuple) else value for name, value in (options | given).items()}
    return body_type.from_data(data)


def as_completion(event: Event, all_deltas: list[Delta]) -> Completion:
    reasoning = "".join(delta.text for delta in event.deltas if isinstance(delta, Reasoning))
    finish = event.finish
    return Completion(
        text=event.text,
        reasoning=reasoning,
        tool_calls=join(all_deltas).calls if finish else [],
        tokens=event.tokens,
        logprobs=event.logprobs,
        finish_reason=finish.reason if finish else None,
        usage=finish.usage if finish else None,
        message=assistant_message(all_deltas) if finish else None,
    )


class BackgroundLoop:
    """An event loop in a thread of its own, so that LLM also works where one is running already, as in a notebook."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="pumice", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if not self._loop.is_closed():
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            try:
                while future.done() or not self._loop.is_closed():
                    if wait([future], 0.1).done:  # on Windows, Ctrl-C cannot interrupt an endless wait
                        return future.result()
            finally:
                future.cancel()
        coroutine.close()
        raise PumiceError("this LLM has been closed")

    def call_soon(self, function: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # closed, and with it everything that ran on it
            self._loop.call_soon_threadsafe(function)

    def close(self) -> None:
        self.call_soon(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the collector may call this from there
            self._thread.join()

    def _serve(self) -> None:
        with closing(self._loop):
            self._loop.run_forever()
            self._loop.run_until_complete(self._wind_up())

    async def _wind_up(self) -> None:
        await self.stack.aclose()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
