"""Latent attention, with the latents alone in its cache."""

from dataclasses import dataclass, replace

import numpy as np

from pumice.dispatcher.attention import Heads, attend
from pumice.dispatcher.expert_matrices import ExpertMatrices, ExpertRows, stack_experts
from pumice.dispatcher.latent import MOST_ROWS, absorb_keys, expand_values, project_both
from pumice.dispatcher.matrices import Matrix, Rows, row_bytes
from pumice.dispatcher.ops import Norm, Stream
from pumice.kernels.formats import STEP_COLUMNS
from pumice.kernels.reference import dequantise
from pumice.models.files import split_into_runs
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import Rope
from pumice.models.step import Step


@dataclass(frozen=True)
class LatentSizes:
    heads: int
    rank: int  # of the latent
    query_rank: int  # 0 if queries take one matmul, not two
    key: int  # of a head, without the part that turns
    turning: int
    value: int


@dataclass(frozen=True)
class LatentAttention:
    heads: Heads
    cache: int
    rope: Rope
    norm: Norm
    inputs: tuple[Matrix, Matrix]  # to the queries or their latent, and to the keys' latent
    query_expansion: tuple[Norm, Matrix] | None
    latent_norm: Norm
    keys: ExpertMatrices
    values: ExpertMatrices
    output: Matrix

    def __call__(self, step: Step, x: Stream) -> None:
        ops, heads, cache, rotations = step.ops, self.heads, step.caches[self.cache], step.rotations[self.rope]
        query_norm, expansion = self.query_expansion or (None, None)
        projection, latents = project_both(ops, self.inputs, ops.norm(x, self.norm), query_norm)
        if expansion:
            projection = projection.then(expansion, "attn_q_b")
        queries = absorb_keys(
            ops, heads, cache, self.keys, projection, latents, self.latent_norm, rotations, step.places
        )
        attended = attend(ops, queries, heads, cache, step.work[heads], step.pages, sinks=None)
        ops.add(x, self.output, expand_values(ops, heads, self.values, attended), "attn_output")


def load_latent_sizes(reader: Reader) -> LatentSizes:
    """Newer files describe the cache in the usual keys, and the heads in keys of their own."""
    heads, rank = reader.count("attention.head_count"), reader.count("attention.kv_lora_rank")
    turning = reader.count("rope.dimension_count")
    key, value = (
        reader.count(f"attention.{part}_length_mla", reader.count(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    reader.count("attention.head_count_kv", heads)
    sizes = LatentSizes(heads, rank, reader.count("attention.q_lora_rank", 0), key - turning, turning, value)
    if sizes.key <= 0 or any(size % STEP_COLUMNS for size in (rank, sizes.query_rank, key, turning, value)):
        raise reader.fault(f"latent attention whose sizes are not multiples of {STEP_COLUMNS} is not supported")
    return sizes


def load_latent_attention(
    reader: Reader, model: Model, layer: str, sizes: LatentSizes, rope: Rope, scale: float
) -> LatentAttention:
    width, layout, query_rows = model.config.width, reader.layout, sizes.heads * (sizes.key + sizes.turning)
    heads = Heads(sizes.rank + sizes.turning, sizes.heads, 1, scale, keys_are_values=True)
    expansion = None
    if sizes.query_rank:
        queries = reader.rows(f"{layer}.attn_q_a", sizes.query_rank, width)
        expanding = layout.stack([reader.rows(f"{layer}.attn_q_b", query_rows, sizes.query_rank)])
        expansion = reader.norm(f"{layer}.attn_q_a_norm", sizes.query_rank), expanding
    else:
        queries = reader.rows(f"{layer}.attn_q", query_rows, width)
    keys, values = _load_head_matrices(reader, layer, sizes)
    model.caches.append(heads)
    model.most_tokens = min(model.most_tokens, MOST_ROWS // sizes.heads)
    return LatentAttention(
        heads,
        cache=len(model.caches) - 1,
        rope=rope,
        norm=reader.norm(f"{layer}.attn_norm", width),
        inputs=(layout.stack([queries]), layout.stack([reader.rows(f"{layer}.attn_kv_a_mqa", heads.size, width)])),
        query_expansion=expansion,
        latent_norm=reader.norm(f"{layer}.attn_kv_a_norm", sizes.rank),
        keys=stack_experts(layout, keys),
        values=stack_experts(layout, values),
        output=layout.stack([reader.rows(f"{layer}.attn_output", width, sizes.heads * sizes.value)]),
    )


def _load_head_matrices(reader: Reader, layer: str, sizes: LatentSizes) -> tuple[ExpertRows, ExpertRows]:
    """From a head's query to the latent, and from the latent to its value. Older files keep both in one tensor."""
    heads, rank = sizes.heads, sizes.rank
    if reader.has(f"{layer}.attn_k_b.weight"):
        reader.skip(f"{layer}.attn_kv_b.")
        keys = reader.stack(f"{layer}.attn_k_b", heads, rank, sizes.key)
        values = reader.stack(f"{layer}.attn_v_b", heads, sizes.value, rank)
        return ExpertRows(keys, heads, rank), ExpertRows(values, heads, sizes.value)
    both = reader.rows(f"{layer}.attn_kv_b", heads * (sizes.key + sizes.value), rank)
    return ExpertRows(_transposed_keys(both, sizes), heads, rank), ExpertRows(both, heads, sizes.value, sizes.key)


def _transposed_keys(both: Rows, sizes: LatentSizes) -> Rows:
    """Blocks cannot be transposed, so these are made halves."""
    head_bytes = 2 * sizes.rank * sizes.key

    def read_into(view: memoryview, offset: int) -> None:
        stored = row_bytes(both)
        for head, within, part in split_into_runs(view, offset, head_bytes):
            blocks = np.empty((sizes.key, stored), np.uint8)
            both.read_into(blocks.data.cast("B"), head * (sizes.key + sizes.value) * stored)
            part[:] = dequantise(blocks, both.type).T.astype(np.float16).tobytes()[within : within + len(part)]

    return replace(both, type="f16", count=sizes.heads * sizes.rank, depth=sizes.key, read_into=read_into)
