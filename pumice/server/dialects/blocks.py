"""Replies made of blocks that open, grow and close one after another: Anthropic's messages and OpenAI's responses."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from pumice.server.dialects.reply import Reply
from pumice.server.errors import JSON
from pumice.server.job import Event, Job
from pumice.server.service import Service
from pumice.text.deltas import CallArguments, CallStart, Delta


@dataclass
class Block:
    index: int
    first: Delta  # says what kind of block this is
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    def __init__(self, service: Service, job: Job) -> None:
        super().__init__(service, job)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> list[JSON]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> JSON: ...

    @abstractmethod
    def closed(self, block: Block, cut_off: bool) -> list[JSON]: ...

    def follow(self, event: Event) -> Iterator[JSON]:
        """Adds the event to the blocks, and gives the stream's messages for it."""
        for delta in event.deltas:
            continues = isinstance(delta, CallArguments) or (
                self.blocks and not isinstance(delta, CallStart) and type(delta) is type(self.blocks[-1].first)
            )
            if not continues:
                if self.blocks:
                    yield from self.closed(self.blocks[-1], False)
                self.blocks.append(Block(len(self.blocks), delta))
                yield from self.opened(self.blocks[-1])
            if not isinstance(delta, CallStart):
                self.blocks[-1].pieces.append(delta.text)
                yield self.grown(self.blocks[-1], delta.text)
        if event.finish and self.blocks:
            yield from self.closed(self.blocks[-1], event.finish.reason == "length")
