"""Gemma 4: Gemma 3 with larger global heads, shared caches, an embedding for every layer, or experts."""

from dataclasses import dataclass, replace

from pumice.dispatcher.attention import Heads, HeadStage
from pumice.dispatcher.elementwise import layer_input
from pumice.dispatcher.experts import Mixture
from pumice.dispatcher.launch import side_by_side
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Norm, Ops, Parts, Stream
from pumice.kernels.formats import STEP_COLUMNS
from pumice.models.architectures import gemma3
from pumice.models.blocks import FeedForward, load_attention, load_heads
from pumice.models.experts import MixtureOfExperts, load_experts
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope, load_window_rope
from pumice.models.step import Step


def _floats(ops: Ops, name: str, width: int) -> Stream:
    return Stream(ops.scratch.get(name, 4 * ops.columns * width), width)


@dataclass(frozen=True)
class LayerEmbeddings:
    """Runs first, and makes two vectors for each layer: one looked up, one projected from the main embedding."""

    size: int
    table: Matrix
    projection: Matrix
    norm: Norm

    def results(self, ops: Ops) -> tuple[Stream, Stream]:
        return _floats(ops, "layers projected", self.table.depth), _floats(ops, "layers embedded", self.table.depth)

    def __call__(self, step: Step, x: Stream) -> None:
        projected, embedded = self.results(step.ops)
        step.ops.project(self.projection, step.ops.copied(x), projected.buffer, "per_layer_model_proj")
        step.ops.embed(embedded, self.table, step.tokens, step.last_sampled, (self.size / 2) ** 0.5)


@dataclass(frozen=True)
class LayerInput:
    embeddings: LayerEmbeddings
    index: int
    gate: Matrix
    output: Matrix
    post_norm: Norm

    def __call__(self, step: Step, x: Stream) -> None:
        ops, (projected, embedded) = step.ops, self.embeddings.results(step.ops)
        gates = ops.projected(self.gate, ops.copied(x), "inp_gate")
        gated = layer_input(ops, gates, projected.buffer, embedded, self.embeddings.norm, self.index)
        ops.add(x, self.output, gated, "per_layer_proj", self.post_norm)


@dataclass(frozen=True)
class DenseAndExperts:
    """Both read the same stream. Each result has a norm of its own, and their sum another."""

    dense: FeedForward
    mixture: MixtureOfExperts
    router_norm: Norm
    mixture_post_norm: Norm
    post_norm: Norm | None

    def __call__(self, step: Step, x: Stream) -> None:
        self.apply(step.ops, x)

    def apply(self, ops: Ops, x: Stream) -> None:
        both, dense = replace(_floats(ops, "dense and experts", x.width), depth=x.depth), self.dense
        hidden = ops.gated(dense.gate_up, ops.norm(x, dense.norm), dense.activation)
        first, beside = len(ops.launches), Ops(ops.planner, ops.scratch, ops.columns)
        result = ops.projected(dense.down, hidden, "ffn_down")
        ops.add_parts(both, Parts(result.buffer, post_norm=dense.post_norm, replaces=True))
        ops.settle(both)
        sources = beside.copied(x, self.mixture.norm), beside.copied(x, self.router_norm, "router's")
        mixed = Mixture(beside, self.mixture.experts, *sources).parts()
        ops.launches[first:] = side_by_side(ops.launches[first:], beside.launches)
        ops.add_parts(both, replace(mixed, post_norm=self.mixture_post_norm))
        ops.settle(both)
        ops.add_parts(x, Parts(both.buffer, post_norm=self.post_norm))


def build(reader: Reader) -> Model:
    has_experts = reader.count("expert_count", 0)
    for key in () if has_experts else ("expert_used_count", "expert_feed_forward_length"):
        reader.expect(key, 0)
    model = gemma3.begin(reader)
    ropes = [
        load(reader, reader.count(f"attention.key_length{suffix}"), split_halves=True)
        for load, suffix in ((load_rope, ""), (load_window_rope, "_swa"))
    ]
    first_sharing = model.config.layers - reader.count("attention.shared_kv_layers", 0)
    embeddings = _load_embeddings(reader, model)
    if embeddings or first_sharing < model.config.layers:
        model.indivisible = "per-layer embeddings" if embeddings else "KV caches that layers share"
    latest: dict[Heads, int] = {}  # the last cache of each shape, which the layers without one read
    for index in range(model.config.layers):
        layer, window = f"blk.{index}", gemma3.window_of(reader, index)
        heads = replace(load_heads(reader, layer, "_swa" if window else ""), scale=1.0, window=window)
        if index >= first_sharing and heads not in latest:
            raise reader.fault(f"{layer} shares a KV cache, but no earlier layer has one of its kind")
        shared = latest[heads] if index >= first_sharing else None
        attention = load_attention(
            reader, model, layer, heads, ropes[window > 0], HeadStage(values_normed=True), shared
        )
        latest[heads] = attention.cache
        attention, feed_forward = gemma3.load_layer(reader, model, layer, attention)
        model.blocks.append(attention)
        last: FeedForward | DenseAndExperts | LayerInput = feed_forward
        if has_experts:
            last = _add_experts(reader, model, layer, feed_forward)
        if embeddings:
            model.blocks.append(last)
            last = _load_layer_input(reader, model, embeddings, index)
        if last.post_norm and reader.has(name := f"{layer}.layer_output_scale.weight"):
            last = replace(last, post_norm=replace(last.post_norm, stream_scale=float(reader.floats(name, 1)[0])))
        model.blocks.append(last)
    return model


def _add_experts(reader: Reader, model: Model, layer: str, dense: FeedForward) -> DenseAndExperts:
    width = model.config.width
    mixture = load_experts(reader, model, layer, norm="pre_ffw_norm_2", activation=dense.activation)
    router_weights = reader.layout.vector(reader.floats(f"{layer}.ffn_gate_inp.scale", width) * width**-0.5)
    first, second = (reader.norm(f"{layer}.post_ffw_norm_{number}", width) for number in (1, 2))
    router_norm = Norm(router_weights, reader.epsilon)
    return DenseAndExperts(replace(dense, post_norm=first), mixture, router_norm, second, dense.post_norm)


def _load_embeddings(reader: Reader, model: Model) -> LayerEmbeddings | None:
    size, config, layout = reader.count("embedding_length_per_layer_input", 0), model.config, reader.layout
    if not size:
        return None
    if size % STEP_COLUMNS:
        raise reader.fault(f"per-layer embeddings of {size} values are not supported")
    table = layout.stack([reader.rows("per_layer_token_embd", config.vocabulary, config.layers * size)])
    projection = layout.stack([reader.rows("per_layer_model_proj", config.layers * size, config.width)])
    # The projection is divided by sqrt(width) before its norm, and the sum of the two vectors by sqrt(2).
    weights = reader.floats("per_layer_proj_norm.weight", size) * 0.5**0.5
    embeddings = LayerEmbeddings(size, table, projection, Norm(layout.vector(weights), reader.epsilon * config.width))
    model.blocks.append(embeddings)
    return embeddings


def _load_layer_input(reader: Reader, model: Model, embeddings: LayerEmbeddings, index: int) -> LayerInput:
    layer, width, stack = f"blk.{index}", model.config.width, reader.layout.stack
    gate = stack([reader.rows(f"{layer}.inp_gate", embeddings.size, width)])
    output = stack([reader.rows(f"{layer}.proj", width, embeddings.size)])
    return LayerInput(embeddings, index, gate, output, reader.norm(f"{layer}.post_norm", width))
