"""llama-server's own /completion and /infill."""

from dataclasses import asdict
from typing import Any

from pumice.engine.protocol import Sampling
from pumice.server.body import Fields, Items
from pumice.server.dialects.completions import Prompts, each_prompt
from pumice.server.dialects.reply import Reply, data_event, timings
from pumice.server.errors import JSON, ApiError
from pumice.server.fields import Alternatives, Choices, GenerationFields, ShortStrings
from pumice.server.job import Event
from pumice.server.service import Service


class NativeFields(GenerationFields):
    n: Choices = 1
    n_cmpl: Choices | None = None
    n_probs: Alternatives = 0
    return_tokens: bool = False
    response_fields: ShortStrings = []


class NativeBody(NativeFields):
    prompt: Prompts

    def prompts(self, service: Service) -> list[list[int]]:
        return [service.encode(prompt) for prompt in each_prompt(self.prompt)]


class ExtraFile(Fields):
    filename: str = "tmp"
    text: str


class InfillBody(NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = []
    prompt: str = ""

    def prompts(self, service: Service) -> list[list[int]]:
        if not service.tokenizer.has_fim:
            raise ApiError(501, "this model has no fill-in-the-middle tokens")
        extra = [(file.filename, file.text) for file in self.input_extra]
        return [service.tokenizer.infill(self.input_prefix, self.input_suffix, self.prompt, extra)]


class NativeReply(Reply):
    def __init__(self, body: NativeBody | InfillBody, service: Service) -> None:
        prompts = body.prompts(service)
        super().__init__(service, service.job(body, prompts, body.n_cmpl or body.n, body.n_probs or None))
        self._with_tokens, self._fields = body.return_tokens, body.response_fields
        self._context = service.client.info.context
        self._prompt_texts = [service.tokenizer.decode(prompt) for prompt in prompts]
        self._predicted = [0] * len(self.job.choices)
        self._with_new_line: set[int] = set()

    def whole(self, events: list[Event]) -> object:
        hidden: JSON = {} if self._with_tokens else {"tokens": []}
        results = [self._chosen_fields(self._piece(event) | hidden | self._summary(event)) for event in events]
        return results if len(results) > 1 else results[0]

    def chunk(self, event: Event) -> bytes:
        piece = self._piece(event)
        data = data_event(piece) if piece["content"] or event.tokens else b""
        if event.finish:
            data += data_event(self._chosen_fields(self._piece(Event(event.index)) | self._summary(event)))
        return data

    def failure(self, error: ApiError) -> bytes:
        return data_event(error.as_native())

    def _piece(self, event: Event) -> JSON:
        self._predicted[event.index] += len(event.tokens)
        piece = {
            "index": event.index,
            "content": (text := event.text),
            "tokens": event.tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._predicted[event.index],
            "tokens_evaluated": len(self.job.choices[event.index].prompt),
        }
        if "\n" in text:
            self._with_new_line.add(event.index)
        if event.logprobs:
            piece["completion_probabilities"] = self.probabilities(event)
        return piece

    def _summary(self, event: Event) -> JSON:
        assert event.finish
        finish, usage, request = event.finish, event.finish.usage, self.job.choices[event.index]
        stop_type = "word" if finish.stop_string is not None else "limit" if finish.reason == "length" else "eos"
        return {
            "stop": True,
            "model": self.model,
            "prompt": self._prompt_texts[event.index // self.job.samples],
            "tokens_predicted": usage.generated_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": generation_settings(request.sampling, request.max_tokens, list(self.job.stops)),
            "has_new_line": event.index in self._with_new_line,
            "truncated": stop_type == "limit" and usage.prompt_tokens + usage.generated_tokens >= self._context,
            "stop_type": stop_type,
            "stopping_word": finish.stop_string or "",
            "timings": timings(usage),
        }

    def _chosen_fields(self, result: JSON) -> JSON:
        """`response_fields` picks values by paths such as "timings/prompt_n"."""
        chosen = {}
        for path in self._fields:
            value: Any = result
            for key in path.split("/"):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                chosen[path] = value
        return chosen if self._fields else result


def generation_settings(sampling: Sampling, max_tokens: int | None, stop: list[str]) -> JSON:
    limit = -1 if max_tokens is None else max_tokens
    return asdict(sampling) | {
        "seed": -1 if sampling.seed is None else sampling.seed,
        "logit_bias": [{"token": token, "bias": max(bias, -1e9)} for token, bias in sampling.logit_bias],
        "max_tokens": limit,
        "n_predict": limit,
        "stop": stop,
    }
