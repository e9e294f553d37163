"""What OpenAI's text and chat completions share: choices inside an envelope, usage, and the end of a stream."""

from abc import abstractmethod
from typing import ClassVar

from pumice.engine.protocol import Usage
from pumice.server.body import Fields
from pumice.server.dialects.reply import Reply, data_event, new_id, timings, total_usage
from pumice.server.errors import JSON, ApiError
from pumice.server.fields import Choices, GenerationFields
from pumice.server.job import Event, Job
from pumice.server.service import Service


class StreamOptions(Fields):
    include_usage: bool = False


class ChoiceFields(GenerationFields):
    n: Choices = 1
    stream_options: StreamOptions | None = None


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    always_reports_usage: ClassVar[bool] = False

    def __init__(self, service: Service, job: Job, body: ChoiceFields) -> None:
        super().__init__(service, job)
        self._usage_chunk = bool(body.stream_options and body.stream_options.include_usage)
        self._usages: dict[int, Usage] = {}
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": "pumice",
        }

    @abstractmethod
    def whole_choice(self, event: Event) -> JSON: ...

    @abstractmethod
    def chunk_choices(self, event: Event) -> list[JSON]:
        """Each becomes a chunk."""

    @abstractmethod
    def last_choice(self) -> JSON:
        """The empty content that goes with a finish reason."""

    def whole(self, events: list[Event]) -> JSON:
        choices = [self.whole_choice(event) | self._finished(event) for event in events]
        return self._head | {"choices": choices} | self._totals()

    def chunk(self, event: Event) -> bytes:
        chunks = [self._head | {"choices": [choice]} for choice in self.chunk_choices(event)]
        if event.finish:
            chunks.append(self._head | {"choices": [self.last_choice() | self._finished(event)]})
            if len(self._usages) == len(self.job.choices):
                totals = self._totals()
                if self._usage_chunk:
                    chunks.append(self._head | {"choices": []} | totals)
                else:
                    chunks[-1] |= totals if self.always_reports_usage else {"timings": totals["timings"]}
        return b"".join(map(data_event, chunks))

    def closing(self) -> bytes:
        return b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return data_event(error.as_openai())

    def _finished(self, event: Event) -> JSON:
        assert event.finish
        self._usages[event.index] = event.finish.usage
        return {"index": event.index, "finish_reason": event.finish.reason}

    def _totals(self) -> JSON:
        usage = total_usage([self._usages[index] for index in sorted(self._usages)], self.job.samples)
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return {"usage": counts, "timings": timings(usage)}
