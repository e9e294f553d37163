"""DeciLM and the Llama Nemotrons: Llama whose layers differ in size, and may have a part missing or made linear."""

from dataclasses import dataclass

from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Norm, Stream
from pumice.models.blocks import load_attention, load_feed_forward, load_heads
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope
from pumice.models.step import Step


@dataclass(frozen=True)
class Linear:
    norm: Norm
    matrix: Matrix

    def __call__(self, step: Step, x: Stream) -> None:
        step.ops.add(x, self.matrix, step.ops.copied(x, self.norm), "attn_output")


def build(reader: Reader) -> Model:
    model, rope = Model.begin(reader), None
    width = model.config.width
    for layer in map("blk.{}".format, range(model.config.layers)):
        queries = reader.layer_count("attention.head_count", layer)
        if reader.layer_count("attention.head_count_kv", layer, queries):
            heads = load_heads(reader, layer)
            rope = rope or load_rope(reader, heads.size, split_halves=False)
            model.blocks.append(load_attention(reader, model, layer, heads, rope))
        elif queries:
            matrix = reader.layout.stack([reader.rows(f"{layer}.attn_output", width, width)])
            model.blocks.append(Linear(reader.norm(f"{layer}.attn_norm", width), matrix))
        if reader.layer_count("feed_forward_length", layer):
            model.blocks.append(load_feed_forward(reader, model, layer))
    if rope is None:
        raise reader.fault("none of its layers has attention")
    return model
