"""Guesses the next tokens, so that one step can check several.

A guess is kept only if it is the very token that sampling gives, so drafts change speed and nothing else.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from pumice.engine.runner import Runner
from pumice.engine.sampler import Rows
from pumice.engine.scheduler import UNREAD, Batch, Scheduler
from pumice.engine.stream import Stream
from pumice.models.span import Span

WIDEST_STEP = 32  # tokens, drafts included
DRAIN_COST = 0.1  # of a step: a draft needs the last token, so the device idles while the host reads it
SHORT_MATCH, LONG_MATCH, LONGEST_MATCH = 3, 8, 64
LOOKUP_WINDOW = 65536
MEMORY = 0.9  # what a guess still weighs after the next one
RETRY_EVERY = 16  # positions between tries of a draft model that keeps missing


class Record:
    """How often recent guesses were right."""

    def __init__(self) -> None:
        self.hits = self.guesses = 0.0

    def note(self, hit: bool) -> None:
        self.hits, self.guesses = self.hits * MEMORY + hit, self.guesses * MEMORY + 1

    def chance(self, prior_hits: float, prior_misses: float) -> float:
        return (self.hits + prior_hits) / (self.guesses + prior_hits + prior_misses)


class Lookup:
    """Follows the latest earlier place where a stream's last tokens occur."""

    def __init__(self) -> None:
        self._text = ""  # a character per token, for the speed of str.rfind
        self._source = self._matched = 0  # the position whose token it expects next, after so many equal ones
        self._record = Record()
        self.chance = 0.0  # that the token after those read is as expected
        self.confirmed = 0.0  # the chance that it gave the last token read, if that came as expected

    def read(self, tokens: Sequence[int]) -> None:
        if not self._text or len(tokens) - len(self._text) > WIDEST_STEP:
            self._text, self._source, self.chance = "".join(map(chr, tokens[:-2])), 0, 0.0
        for token in tokens[len(self._text) :]:
            self._text += chr(token)
            hit = self._source > 0 and tokens[self._source] == token
            self.confirmed = self.chance if hit else 0.0
            if self._source:
                self._record.note(hit)
            if hit:
                self._source, self._matched = self._source + 1, min(self._matched + 1, LONGEST_MATCH)
            else:
                self._search()
            self.chance = self._record.chance(self._matched / 2, 2) if self._source else 0.0

    def draft(self, count: int) -> list[int]:
        following = self._text[self._source : self._source + count]
        return [ord(following[index % len(following)]) for index in range(count)]

    def _search(self) -> None:
        text, self._source = self._text, 0
        for length in (SHORT_MATCH, LONG_MATCH):
            found = text.rfind(text[-length:], max(len(text) - LOOKUP_WINDOW, 0), len(text) - 1)
            if found < 0:
                return
            self._source, self._matched = found + length, length


class Speculator:
    def __init__(self, scheduler: Scheduler, most: int, token_cost: float, lookup: bool) -> None:
        """`token_cost` is what one more token adds to a step, as a share of a one-token step."""
        self._scheduler, self._most, self._token_cost, self._lookup = scheduler, most, token_cost, lookup
        self._lookups: WeakKeyDictionary[Stream, Lookup] = WeakKeyDictionary()
        self._records: WeakKeyDictionary[Stream, Record] = WeakKeyDictionary()
        self.model: Runner | None = None
        self._model_cost = 0.0
        self._asked: dict[Stream, int] = {}  # the lengths of its latest drafts

    def use_model(self, runner: Runner, cost: float) -> None:
        """`cost` is the draft model's step as a share of the main model's. Its cache uses the same page numbers."""
        self.model, self._model_cost = runner, cost

    def needs_last_tokens(self, streams: list[Stream]) -> bool:
        """Whether to read the step in flight before planning the next.

        Lookup drafts only what this foresaw, so they are the same whether or not that step happened to be read.
        """
        return self.model is not None or bool(self._look_up(streams, confirmed=False))

    def draft(self, streams: list[Stream], settings: Callable[[Stream], bytes]) -> dict[Stream, Sequence[int]]:
        """Drafts for streams that have no token in flight, with pages reserved for them."""
        lengths = self._reserve(self._look_up(streams, confirmed=True))
        drafts = {stream: self._lookups[stream].draft(length) for stream, length in lengths.items()}
        if self.model and not drafts:
            drafts = self._ask_model(self.model, streams, settings)
        return {stream: self._before_stop(stream, draft) for stream, draft in drafts.items()}

    def follow(self, batch: Batch) -> None:
        """Keeps the draft model's cache equal to the main model's."""
        if self.model:
            context = self.model.forward.model.config.trained_context
            within = (span for span in batch.spans.values() if span.position + len(span.tokens) <= context)
            spans = [self._for_model(span, self.model.vocabulary) for span in within]
            self.model.start(spans, batch.copies, Rows())

    def learn(self, stream: Stream, gained: int) -> None:
        for index in range(min(gained, self._asked.pop(stream, 0))):
            self._records[stream].note(index < gained - 1)

    def _look_up(self, streams: list[Stream], confirmed: bool) -> dict[Stream, int]:
        if not self._lookup or len(streams) >= WIDEST_STEP:
            return {}
        chances = {}
        for stream in streams:
            lookup = self._lookups.get(stream) or self._lookups.setdefault(stream, Lookup())
            lookup.read(stream.tokens)
            if chance := lookup.confirmed if confirmed else lookup.chance:
                chances[stream] = chance
        return self._lengths(chances, len(streams), 0.0) if chances else {}

    def _lengths(self, chances: dict[Stream, float], streams: int, drafting_cost: float) -> dict[Stream, int]:
        """Lengthens drafts while the next token is likelier to be kept than its cost, in tokens forgone."""
        steps = 1 + self._token_cost * (streams - 1)
        cost = (self._token_cost * streams + drafting_cost) / steps
        odds = [
            (chance**length, length, stream)
            for stream, chance in chances.items()
            for length in range(1, self._most + 1)
            if chance**length > cost
        ]
        room = min(max(WIDEST_STEP - streams, 0), self._scheduler.draft_rows)
        chosen = sorted(odds, key=lambda each: -each[0])[:room]
        if sum(chance - cost for chance, _, _ in chosen) <= DRAIN_COST * streams:
            return {}
        return {stream: length for _, length, stream in chosen}

    def _reserve(self, lengths: dict[Stream, int]) -> dict[Stream, int]:
        fitted = ((stream, min(length, stream.limit - len(stream.tokens) - 1)) for stream, length in lengths.items())
        return {stream: length for stream, length in fitted if length > 0 and self._scheduler.reserve(stream, length)}

    def _ask_model(
        self, model: Runner, streams: list[Stream], settings: Callable[[Stream], bytes]
    ) -> dict[Stream, list[int]]:
        """Samples with each stream's own seed: where the two models agree on the odds, they agree on the token."""
        chances = {stream: self._records.setdefault(stream, Record()).chance(3, 1) for stream in streams}
        lengths = self._lengths(chances, len(streams), self._model_cost)
        if not lengths and len(streams) < WIDEST_STEP // 2:
            lengths = {
                stream: 1 for stream in streams[: self._scheduler.draft_rows] if stream.computed % RETRY_EVERY == 0
            }
        context = model.forward.model.config.trained_context
        lengths = self._asked = self._reserve({each: min(n, context - each.computed) for each, n in lengths.items()})
        drafts: dict[Stream, list[int]] = {stream: [] for stream in lengths}
        flights = []
        for index in range(max(lengths.values(), default=0) + 1):
            active = [stream for stream, length in lengths.items() if length > index]
            spans, rows = [], Rows()
            for stream in active:
                position = stream.computed + index
                tokens = UNREAD if index else (min(stream.tokens[-1], model.vocabulary - 1),)
                spans.append(Span(stream.slot, tokens, position, stream.pages_to(position + 1), 1))
                rows.add(settings(stream), position + 1, stream.slot)
            if active:
                flights.append((active, model.start(spans, (), rows)))
            if index:
                earlier, flight = flights[index - 1]
                for stream, token in zip(earlier, flight.tokens(), strict=True):
                    drafts[stream].append(max(token, 0))
        return drafts

    @staticmethod
    def _for_model(span: Span, vocabulary: int) -> Span:
        # Two models of a family may pad their vocabularies differently.
        return Span(span.slot, [min(token, vocabulary - 1) for token in span.tokens], span.position, span.pages, 0)

    @staticmethod
    def _before_stop(stream: Stream, draft: list[int]) -> list[int]:
        return draft[: next((index for index, token in enumerate(draft) if token in stream.stop_tokens), len(draft))]
