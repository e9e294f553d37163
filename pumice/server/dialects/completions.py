"""OpenAI's /v1/completions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pumice.engine.protocol import TokenLogprobs
from pumice.server.body import Items
from pumice.server.dialects.openai import ChoiceFields, ChoicesReply
from pumice.server.dialects.reply import LOWEST_LOGPROB
from pumice.server.errors import JSON, FieldError
from pumice.server.fields import Alternatives
from pumice.server.job import Event, Job
from pumice.server.limits import MAX_CHOICES
from pumice.server.service import Service

Prompts = str | Items[int | str | Items[int | str]]
OnePrompt = str | Sequence[int | str]


def each_prompt(prompt: Prompts) -> Sequence[OnePrompt]:
    """A list with a token id in it is one prompt; any other list is several."""
    if isinstance(prompt, str):
        return [prompt]
    several: list[OnePrompt] = [item for item in prompt if not isinstance(item, int)]
    if several and len(several) == len(prompt):
        if len(several) > MAX_CHOICES:
            raise FieldError("prompt", f"may hold at most {MAX_CHOICES} prompts")
        return several
    one = [item for item in prompt if not isinstance(item, list)]
    if len(one) < len(prompt):
        raise FieldError("prompt", "mixes token ids with lists")
    return [one]


class CompletionBody(ChoiceFields):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | bool = False

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {**ChoiceFields.refused, "add_special_tokens": (True,)}

    def job(self, service: Service) -> Job:
        prompts = [self._encode(prompt, service) for prompt in each_prompt(self.prompt)]
        alternatives = None if self.logprobs is False else int(self.logprobs)
        return service.job(self, prompts, self.n, alternatives, self.echo and alternatives is not None)

    def _encode(self, prompt: OnePrompt, service: Service) -> list[int]:
        if not self.suffix:
            return service.encode(prompt)
        if not service.tokenizer.has_fim:
            raise FieldError("suffix", "needs a model with fill-in-the-middle tokens")
        if self.echo or not isinstance(prompt, str):
            raise FieldError("suffix", "needs a text prompt and no echo")
        return service.tokenizer.infill(prompt, self.suffix)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    always_reports_usage = True

    def __init__(self, body: CompletionBody, service: Service) -> None:
        job = body.job(service)
        super().__init__(service, job, body)
        self._with_logprobs = job.choices[0].logprobs is not None
        self._offsets = [0] * len(job.choices)
        self._echoes: dict[int, str] = {}  # by choice, until they are sent
        if body.echo:
            texts = [
                prompt if isinstance(prompt, str) else service.tokenizer.decode(choice.prompt)
                for prompt, choice in zip(each_prompt(body.prompt), job.choices[:: body.n], strict=True)
            ]
            self._echoes = {index: texts[index // body.n] for index in range(len(job.choices))}

    def whole_choice(self, event: Event) -> JSON:
        echo = self._echoes.pop(event.index, None)
        logprobs = self._logprobs(event, echo) if self._with_logprobs else None
        return {"index": event.index, "text": (echo or "") + event.text, "logprobs": logprobs, "finish_reason": None}

    def chunk_choices(self, event: Event) -> list[JSON]:
        choice = self.whole_choice(event)
        return [choice] if choice["text"] or event.logprobs else []

    def last_choice(self) -> JSON:
        return {"text": "", "logprobs": None}

    def _logprobs(self, event: Event, echo: str | None) -> JSON:
        tokens = event.tokens
        scores: list[TokenLogprobs | None] = [*event.logprobs]
        offset = self._offsets[event.index]
        if echo is not None:
            prompt = self.job.choices[event.index].prompt
            tokens, scores = [*prompt, *tokens], [None, *(event.prompt_logprobs or ()), *scores]
            # Counted back from the echo's end: a BOS or a space that the tokenizer added is not in the text.
            offset = len(echo) - sum(map(self._characters, prompt))
        offsets = []
        for token in tokens:
            offsets.append(max(offset, 0))
            offset += self._characters(token)
        self._offsets[event.index] = offset
        return {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for score in scores],
            "top_logprobs": (score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)),
            "text_offset": offsets,
        }

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The alternatives, and always the token itself."""
        entries = (*score.top, (token, score.logprob))
        return {self._spelling(other): max(logprob, LOWEST_LOGPROB) for other, logprob in entries}

    def _spelling(self, token: int) -> str:
        spelling = self.tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _characters(self, token: int) -> int:
        """How many start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.tokenizer.token_bytes(token))
