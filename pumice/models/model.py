"""A decoder-only language model: an embedding, blocks that add to the residual stream, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from pumice.dispatcher.attention import Heads
from pumice.dispatcher.matrices import Matrix, WeightLayout
from pumice.dispatcher.ops import Norm, Ops, Stream
from pumice.models.reader import Reader
from pumice.models.rope import Rope
from pumice.models.step import Step


class Block(Protocol):
    """A dataclass. One that uses a KV cache, a recurrent state or a RoPE has it as `cache`, `state` or `rope`."""

    def __call__(self, step: Step, x: Stream) -> None: ...


@runtime_checkable
class Tokenwise(Protocol):
    """A block that needs nothing but each token's own column. Ending a model, it skips those that give no logits."""

    def apply(self, ops: Ops, x: Stream) -> None: ...


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    vocabulary: int
    trained_context: int


@dataclass
class Model:
    """Made with no blocks; an architecture adds them, and says which caches and RoPE tables they use."""

    config: Config
    layout: WeightLayout
    embedding: Matrix
    final_norm: Norm
    head: Matrix
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    expert_share: float = 1.0  # of the experts, that a token uses
    most_tokens: int = 65535  # in one step
    blocks: list[Block] = field(default_factory=list)
    caches: list[Heads] = field(default_factory=list)
    ropes: list[Rope] = field(default_factory=list)
    states: list[int] = field(default_factory=list)  # the bytes of a cell, for each recurrent layer
    window: int = 0  # the widest sliding window, if only some layers have one. Those can then keep a smaller cache
    indivisible: str = ""  # what keeps its layers on one device
    # A part of a model, on one of several devices, may lack either end.
    has_embedding: bool = True
    has_head: bool = True

    @staticmethod
    def begin(reader: Reader) -> "Model":
        width = reader.count("embedding_length")
        tokens = reader.rows("token_embd", 0, width)
        layers = reader.count("block_count") - reader.count("nextn_predict_layers", 0)
        if layers <= 0:
            raise reader.fault("all of its layers are nextn_predict_layers")
        for layer in range(layers, reader.count("block_count")):
            reader.skip(f"blk.{layer}.")  # these only guess at later tokens
        config = Config(layers, width, tokens.count, reader.count("context_length"))
        embedding = head = reader.layout.stack([tokens])
        if reader.has("output.weight"):
            head = reader.layout.stack([reader.rows("output", tokens.count, width)])
        return Model(config, reader.layout, embedding, reader.norm("output_norm", width), head)

    @property
    def weight_bytes(self) -> int:
        return self.layout.bytes

    @property
    def head_shapes(self) -> Sequence[Heads]:
        return list(dict.fromkeys(self.caches))
