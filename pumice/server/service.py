"""The model as requests see it: makes jobs from checked fields, and runs them on the engine."""

import asyncio
import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from pumice.engine.protocol import MAX_LOGIT_BIASES, Request, Sampling, Usage
from pumice.server.errors import ApiError, ContextOverflowError, FieldError
from pumice.server.fields import GenerationFields, default_fields
from pumice.server.generation import Client, Generation
from pumice.server.job import Job, ThinkingBudget
from pumice.server.limits import MAX_BATCH_TOKENS, MAX_CHOICES
from pumice.server.options import ServiceOptions
from pumice.text.chat import Chat, ChatPrompt, ChatRequest
from pumice.text.grammar import gbnf_grammar, json_grammar, reply_grammar
from pumice.text.tokenizer import Tokenizer

T = TypeVar("T")

RANDOM_SEEDS = (-1, 2**32 - 1)  # llama-server's two spellings of "draw one"
WORKERS = 4  # threads share the event loop's interpreter lock, so more would only slow the streams


class Service:
    def __init__(self, client: Client, metadata: Mapping[str, Any], options: ServiceOptions) -> None:
        self.client, self.options, self.metadata = client, options, metadata
        self.tokenizer = Tokenizer(metadata)
        self.chat = Chat(self.tokenizer, metadata, options.chat_template)
        self.defaults = default_fields(metadata, options.request_defaults)
        self.on_finished: list[Callable[[Usage], None]] = []  # told of each choice that ran to its end
        self.open = 0  # choices in the engine, and requests that wait for a worker
        self.workers = ThreadPoolExecutor(WORKERS, "pumice-request")  # for heavy work, so that light work need not wait
        self._template_kwargs = checked_kwargs(options.chat_template_kwargs)
        if options.reasoning not in ("auto", "on", "off"):
            raise FieldError("reasoning", "should be 'auto', 'on' or 'off'")
        if options.reasoning != "auto":
            self._template_kwargs["enable_thinking"] = options.reasoning == "on"
        self.tokenizer.warm()

    def encode(self, prompt: str | Sequence[int | str], field: str = "prompt") -> list[int]:
        """A raw prompt: text, token ids or a mix. It gets the model's BOS only if it starts with text."""
        parts = [prompt] if isinstance(prompt, str) else prompt
        if not any(part != "" for part in parts):
            raise FieldError(field, "is empty")
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, str):
                tokens += self.tokenizer.encode(part, add_special=not tokens)
            else:
                tokens.append(part)
        return self.checked_tokens(tokens, field)

    def checked_tokens(self, tokens: list[int], field: str) -> list[int]:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.tokenizer.size:
                raise FieldError(field, f"token id {token} is outside the vocabulary of {self.tokenizer.size}")
        return tokens

    def render(
        self, body: GenerationFields, conversation: ChatRequest, reasoning_format: str | None = None
    ) -> ChatPrompt:
        """A conversation as the model reads it, under the server's defaults."""
        fields = body.over(self.defaults)
        conversation = replace(
            conversation,
            template_kwargs=self._template_kwargs | checked_kwargs(conversation.template_kwargs),
            reasoning_format=reasoning_format or self.options.reasoning_format,
            json_schema=one_constraint(fields),
            gbnf=fields.grammar or None,
        )
        return self.chat.prepare(conversation)

    def job(
        self,
        body: GenerationFields,
        prompts: list[list[int]] | ChatPrompt,
        samples: int = 1,
        logprobs: int | None = None,
        prompt_logprobs: bool = False,
    ) -> Job:
        fields = body.over(self.defaults)
        chat = None if isinstance(prompts, list) else prompts
        tokens = prompts if isinstance(prompts, list) else [prompts.tokens]
        self._check_sizes(tokens, samples)
        sampling = self.sampling(fields)
        first = Request(
            id=0,  # given when it starts
            prompt=[],
            max_tokens=None if (fields.token_limit or 0) < 0 else fields.token_limit,
            stop_tokens=(
                *self.tokenizer.end_of_generation,
                *self.checked_tokens(fields.stop_token_ids, "stop_token_ids"),
            ),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=chat.grammar if chat else self._grammar(fields),
            cache_prompt=fields.cache_prompt,
            cache_salt=fields.cache_salt,
            boundaries=tuple(chat.boundaries) if chat else (),
        )
        choices = [
            replace(first, prompt=prompt, sampling=reseeded(sampling, sample))
            for prompt in (array("i", each) for each in tokens)  # which reach the engine at the speed of a copy
            for sample in range(samples)
        ]
        budget = self._budget(fields, chat) if chat else None
        stops = tuple(stop for stop in fields.stop_strings if stop)
        return Job(choices, body.stream, samples, stops, chat, budget, fields.n_indent, fields.t_max_predict_ms / 1000)

    def sampling(self, fields: GenerationFields) -> Sampling:
        values = {name: getattr(fields, name) for name in Sampling.__dataclass_fields__}
        values.update(
            temperature=max(fields.temperature, 0.0),
            top_k=max(fields.top_k, 0),
            seed=None if fields.seed in RANDOM_SEEDS else fields.seed % 2**63,
            logit_bias=self._biases(fields),
            dry_sequence_breakers=tuple(fields.dry_sequence_breakers),
        )
        return Sampling(**values)

    def check_queue(self) -> None:
        if self.open >= self.client.info.slots + self.options.max_queue:
            raise ApiError(429, f"the queue is full ({self.options.max_queue} requests are waiting); try again soon")

    def start(self, job: Job, max_unread: int | None = None) -> Generation:
        generation = Generation(job, self.client, self.tokenizer, self._ended, max_unread)
        self.open += len(job.choices)
        return generation

    async def in_thread(self, function: Callable[[], T], threads: Executor | None = None) -> T:
        """Keeps work off the loop, so that streams flow. It counts as a waiting request meanwhile."""
        self.open += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, function)
        finally:
            self.open -= 1

    def _ended(self, usage: Usage | None) -> None:
        self.open -= 1
        if usage:
            for listener in self.on_finished:
                listener(usage)

    def _check_sizes(self, prompts: list[list[int]], samples: int) -> None:
        if len(prompts) * samples > MAX_CHOICES:
            raise FieldError("n", f"prompts times n may be at most {MAX_CHOICES}")
        for prompt in prompts:
            if not prompt:
                raise FieldError("prompt", "is empty")
            if len(prompt) >= self.client.info.context:  # the answer needs a place too
                raise ContextOverflowError(len(prompt), self.client.info.context)
        if sum(map(len, prompts)) * samples > MAX_BATCH_TOKENS:
            raise FieldError("n", f"the prompts of all choices may hold at most {MAX_BATCH_TOKENS} tokens")

    def _grammar(self, fields: GenerationFields) -> str | None:
        if (schema := one_constraint(fields)) is not None:
            return json_grammar(schema, self.tokenizer)
        return gbnf_grammar(fields.grammar, self.tokenizer) if fields.grammar else None

    def _budget(self, fields: GenerationFields, chat: ChatPrompt) -> ThinkingBudget | None:
        if fields.reasoning_budget < 0 or chat.reply.thinking is None:
            return None
        if chat.reply.reasoning_format == "none":
            raise FieldError("reasoning_budget", "cannot be combined with the reasoning format none")
        grammar, answer = None, replace(chat.reply, start="thought")
        if chat.grammar and answer.structured:
            grammar = reply_grammar(self.tokenizer, answer, schema=fields.wanted_schema, gbnf=fields.grammar or None)
        elif chat.grammar:
            grammar = reply_grammar(self.tokenizer, answer)
        closing = self.tokenizer.encode("".join(chat.reply.thinking.close))
        return ThinkingBudget(fields.reasoning_budget, closing, grammar)

    def _biases(self, fields: GenerationFields) -> tuple[tuple[int, float], ...]:
        given = fields.logit_bias
        pairs: Iterable[tuple[int | str, float]] = given.items() if isinstance(given, dict) else given
        biases: dict[int, float] = {}
        for key, bias in pairs:
            if isinstance(key, int):
                tokens = [key]
            elif isinstance(given, dict) and key.removeprefix("-").isdecimal() and len(key) < 20:
                tokens = [int(key)]
            else:
                tokens = self.tokenizer.encode(key, parse_special=False)
            if bias is True:
                raise FieldError("logit_bias", "a bias is a number, or false to ban the token")
            for token in self.checked_tokens(tokens, "logit_bias"):
                biases[token] = -math.inf if bias is False else max(-1e9, min(bias, 1e9))
        if len(biases) > MAX_LOGIT_BIASES:
            raise FieldError("logit_bias", f"may name at most {MAX_LOGIT_BIASES} tokens")
        return tuple(biases.items())


def checked_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(kwargs.get("enable_thinking"), str):  # to a template, "false" is true
        raise FieldError("chat_template_kwargs.enable_thinking", "should be true or false, without quotes")
    return dict(kwargs)


def one_constraint(fields: GenerationFields) -> dict[str, Any] | None:
    """The schema, if any, having checked that no grammar competes with it."""
    if fields.grammar and fields.wanted_schema is not None:
        raise FieldError("grammar", "cannot be combined with json_schema or response_format")
    return fields.wanted_schema


def reseeded(sampling: Sampling, sample: int) -> Sampling:
    return replace(sampling, seed=sampling.seed + sample) if sample and sampling.seed is not None else sampling
