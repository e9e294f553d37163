"""The blocks that architectures are built from. They name ops, never kernels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pumice.dispatcher.attention import PLAIN_HEADS, Heads, HeadStage, attend, attend_in_floats, project_heads
from pumice.dispatcher.elementwise import output_gate
from pumice.dispatcher.matrices import Matrix, Rows
from pumice.dispatcher.ops import Norm, Ops, Stream
from pumice.gpu.memory import Buffer
from pumice.models.head_padding import pad_columns, pad_rows, pad_values, runnable_size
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
    stage: HeadStage = PLAIN_HEADS

    def __call__(self, step: Step, x: Stream) -> None:
        ops, cache, rotations = step.ops, step.caches[self.cache], step.rotations[self.rope]
        normed, places = ops.norm(x, self.norm), step.window_places if self.heads.window else step.places
        queries = project_heads(
            ops, self.qkv, normed, self.heads, cache, rotations, places, self.head_norm, self.stage, step.positions
        )
        work = step.work[self.heads]
        if self.stage.gated:
            attended = output_gate(ops, attend_in_floats(ops, queries, self.heads, cache, work, step.pages), self.qkv)
        else:
            attended = attend(ops, queries, self.heads, cache, work, step.pages, self.sinks)
        ops.add(x, self.output, attended, "attn_output", self.post_norm)


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    gate_up: Matrix
    down: Matrix
    activation: str = "silu"
    post_norm: Norm | None = None

    def __call__(self, step: Step, x: Stream) -> None:
        self.apply(step.ops, x)

    def apply(self, ops: Ops, x: Stream) -> None:
        hidden = ops.gated(self.gate_up, ops.norm(x, self.norm), self.activation)
        ops.add(x, self.down, hidden, "ffn_down", self.post_norm)


def load_heads(reader: Reader, layer: str = "blk.0", suffix: str = "") -> Heads:
    """`suffix` is "_swa" where sliding-window layers have a head size of their own."""
    queries = reader.layer_count("attention.head_count", layer)
    kv = reader.layer_count("attention.head_count_kv", layer, queries)
    size = reader.count(f"attention.key_length{suffix}", reader.count("embedding_length") // max(queries, 1))
    reader.expect(f"attention.value_length{suffix}", size)
    if not queries * kv * size or queries % kv or size % 2:
        raise reader.fault(f"attention with {queries} query heads and {kv} KV heads of size {size} is not supported")
    return Heads(size, queries, kv, scale=size**-0.5)


def load_attention(
    reader: Reader,
    model: Model,
    layer: str,
    heads: Heads,
    rope: Rope,
    stage: HeadStage = PLAIN_HEADS,
    shared_cache: int | None = None,
) -> SelfAttention:
    """Biases and norms over each head are taken if the file has them. `shared_cache` is an earlier layer's."""
    width, layout = model.config.width, reader.layout
    stage = replace(stage, queries_only=shared_cache is not None)
    counts = {part: (heads.queries if part == "q" else heads.kv) * heads.size for part in "qkv"}
    if stage.gated:
        queries, gates = reader.alternating(f"{layer}.attn_q", heads.size, counts["q"], width)
        rows = [queries, *(reader.rows(f"{layer}.attn_{part}", counts[part], width) for part in "kv"), gates]
        biases: list[NDArray[np.float32]] = []
    else:
        rows, biases = _load_projections(reader, layer, counts, width, stage)
    size, padded = heads.size, runnable_size(heads)
    bias = head_norm = None
    if biases:
        bias = pad_values(np.concatenate([_paired(each, rope) for each in biases[:2]] + biases[2:]), size, padded)
    if reader.has(f"{layer}.attn_q_norm.weight"):
        parts = "qq" if stage.queries_only else "qk"
        weights = [_paired(reader.floats(f"{layer}.attn_{part}_norm.weight", heads.size), rope) for part in parts]
        share = size / padded  # by which the zeros lower a head's mean square
        scaled = pad_values(np.concatenate(weights) * share**0.5, size, padded)
        head_norm = Norm(layout.vector(scaled), reader.epsilon * share)
    elif stage.values_normed:
        raise reader.fault(f"the tensor {layer}.attn_q_norm.weight is missing")
    output = pad_columns(reader.rows(f"{layer}.attn_output", width, counts["q"]), size, padded)
    if padded != size:
        if stage.values_normed:
            raise reader.fault(f"normalised values in {heads.queries} heads of size {size} are not supported")
        rows, heads = [pad_rows(each, size, padded) for each in rows], replace(heads, size=padded)
        earlier = (each for each in model.ropes if each.table is rope.table and each.head_size == padded)
        rope = next(earlier, replace(rope, head_size=padded))  # its table already ends in zeros
    if shared_cache is None:
        model.caches.append(heads)
    if rope not in model.ropes:
        model.ropes.append(rope)
    return SelfAttention(
        heads,
        cache=len(model.caches) - 1 if shared_cache is None else shared_cache,
        rope=rope,
        norm=reader.norm(f"{layer}.attn_norm", width),
        qkv=layout.stack([_paired_rows(each, rope) for each in rows[:2]] + rows[2:], bias),
        head_norm=head_norm,
        output=layout.stack([output], reader.bias(f"{layer}.attn_output", width)),
        stage=stage,
    )


def _load_projections(
    reader: Reader, layer: str, counts: dict[str, int], width: int, stage: HeadStage
) -> tuple[list[Rows], list[NDArray[np.float32]]]:
    """The rows and any biases of the queries, keys and values."""
    parts, fused, sizes = "q" if stage.queries_only else "qkv", f"{layer}.attn_qkv", list(counts.values())
    if stage.queries_only:
        reader.skip(f"{layer}.attn_k")
        reader.skip(f"{layer}.attn_v")
    if reader.has(f"{fused}.weight"):
        rows, bias = reader.parts(fused, sizes, width)[: len(parts)], reader.bias(fused, sum(sizes))
        return rows, [] if bias is None else np.split(bias, np.cumsum(sizes))[: len(parts)]
    if stage.values_normed and not reader.has(f"{layer}.attn_v.weight"):
        parts = parts.replace("v", "k")  # the values are then the keys, without the norm's weights and RoPE
    rows = [reader.rows(f"{layer}.attn_{part}", counts[part], width) for part in parts]
    biased = any(reader.has(f"{layer}.attn_{part}.bias") for part in parts)
    return rows, [reader.floats(f"{layer}.attn_{part}.bias", counts[part]) for part in parts if biased]


def load_feed_forward(
    reader: Reader, model: Model, layer: str, fused: bool = False, norm: str = "ffn_norm"
) -> FeedForward:
    """If `fused`, the tensor ffn_up has the gate's rows first."""
    width, hidden = model.config.width, reader.layer_count("feed_forward_length", layer)
    if not hidden:
        raise reader.fault(f"{reader.architecture}.feed_forward_length is 0 for {layer}")
    if fused:
        gate, up = reader.parts(f"{layer}.ffn_up", [hidden, hidden], width)
    else:
        gate, up = (reader.rows(f"{layer}.ffn_{part}", hidden, width) for part in ("gate", "up"))
    biases = None
    if reader.has(f"{layer}.ffn_gate.bias"):
        biases = np.stack([reader.floats(f"{layer}.ffn_{part}.bias", hidden) for part in ("gate", "up")])
    down = reader.rows(f"{layer}.ffn_down", width, hidden)
    return FeedForward(
        norm=reader.norm(f"{layer}.{norm}", width),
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
