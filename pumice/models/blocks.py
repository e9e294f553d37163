"""The blocks that architectures are built from. They name ops, never kernels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.attention import Heads, attend, project_heads
from pumice.dispatcher.matrices import Matrix, Rows
from pumice.dispatcher.ops import Norm, Stream
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import STEP_COLUMNS
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import Rope
from pumice.models.step import Step


@dataclass(frozen=True)
class SelfAttention:
    heads: Heads
    cache: int
    rope: Rope
    norm: Norm
    qkv: Matrix
    head_norm: Norm | None
    output: Matrix
    sinks: Buffer | None = None
    post_norm: Norm | None = None

    def __call__(self, step: Step, x: Stream) -> None:
        ops, cache, rotations = step.ops, step.caches[self.cache], step.rotations[self.rope]
        normed = ops.norm(x, self.norm)
        queries = project_heads(ops, self.qkv, normed, self.heads, cache, rotations, step.places, self.head_norm)
        attended = attend(ops, queries, self.heads, cache, step.work[self.heads], step.pages, self.sinks)
        ops.add(x, self.output, attended, "attn_output", self.post_norm)


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    gate_up: Matrix
    down: Matrix
    activation: str = "silu"
    post_norm: Norm | None = None

    def __call__(self, step: Step, x: Stream) -> None:
        hidden = step.ops.gated(self.gate_up, step.ops.norm(x, self.norm), self.activation)
        step.ops.add(x, self.down, hidden, "ffn_down", self.post_norm)


def load_heads(reader: Reader) -> Heads:
    queries = reader.count("attention.head_count")
    kv = reader.count("attention.head_count_kv", queries)
    size = reader.count("attention.key_length", reader.count("embedding_length") // queries)
    reader.expect("attention.value_length", size)
    if queries % kv or not size or size % 32 or queries * size % STEP_COLUMNS:
        raise reader.fault(f"attention with {queries} query heads and {kv} KV heads of size {size} is not supported")
    return Heads(size, queries, kv, scale=size**-0.5)


def load_attention(reader: Reader, model: Model, layer: str, heads: Heads, rope: Rope) -> SelfAttention:
    """Biases and norms over each head are taken if the file has them."""
    width, layout = model.config.width, reader.layout
    counts = {"q": heads.queries * heads.size, "k": heads.kv * heads.size, "v": heads.kv * heads.size}
    q, k, v = (reader.rows(f"{layer}.attn_{part}", count, width) for part, count in counts.items())
    bias = head_norm = None
    if any(reader.has(f"{layer}.attn_{part}.bias") for part in counts):
        q_bias, k_bias, v_bias = (reader.floats(f"{layer}.attn_{part}.bias", count) for part, count in counts.items())
        bias = np.concatenate([_paired(q_bias, rope), _paired(k_bias, rope), v_bias])
    if reader.has(f"{layer}.attn_q_norm.weight"):
        weights = [_paired(reader.floats(f"{layer}.attn_{part}_norm.weight", heads.size), rope) for part in "qk"]
        head_norm = Norm(layout.vector(np.concatenate(weights)), reader.epsilon)
    output = reader.rows(f"{layer}.attn_output", width, counts["q"])
    model.caches.append(heads)
    if rope not in model.ropes:
        model.ropes.append(rope)
    return SelfAttention(
        heads,
        cache=len(model.caches) - 1,
        rope=rope,
        norm=reader.norm(f"{layer}.attn_norm", width),
        qkv=layout.stack([_paired_rows(q, rope), _paired_rows(k, rope), v], bias),
        head_norm=head_norm,
        output=layout.stack([output], reader.bias(f"{layer}.attn_output", width)),
    )


def load_feed_forward(reader: Reader, model: Model, layer: str) -> FeedForward:
    width, hidden = model.config.width, reader.count("feed_forward_length")
    gate, up = (reader.rows(f"{layer}.ffn_{part}", hidden, width) for part in ("gate", "up"))
    biases = None
    if reader.has(f"{layer}.ffn_gate.bias"):
        biases = np.stack([reader.floats(f"{layer}.ffn_{part}.bias", hidden) for part in ("gate", "up")])
    down = reader.rows(f"{layer}.ffn_down", width, hidden)
    return FeedForward(
        norm=reader.norm(f"{layer}.ffn_norm", width),
        gate_up=reader.layout.gate_and_up(gate, up, biases),
        down=reader.layout.stack([down], reader.bias(f"{layer}.ffn_down", width)),
    )


# Kernels turn adjacent dimensions. Reordering those of queries and keys alike leaves their products unchanged.


def _paired_rows(rows: Rows, rope: Rope) -> Rows:
    return replace(rows, head_size=rope.head_size, rotary_size=rope.rotary_size) if rope.split_halves else rows


def _paired(values: NDArray[np.float32], rope: Rope) -> NDArray[np.float32]:
    order = np.arange(rope.head_size)
    if rope.split_halves:
        order[: rope.rotary_size] = order[: rope.rotary_size].reshape(2, -1).T.ravel()
    return values.reshape(-1, rope.head_size)[:, order].ravel()
