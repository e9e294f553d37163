"""Llama and the many models of its shape, such as Mistral, Mixtral and SmolLM."""

from pumice.models.blocks import load_attention, load_feed_forward, load_heads
from pumice.models.experts import load_experts
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope


def build(reader: Reader, split_halves: bool = False) -> Model:
    reader.count("expert_used_count", 0)
    load_mixer = load_experts if reader.count("expert_count", 0) else load_feed_forward
    model, heads = Model.begin(reader), load_heads(reader)
    rope = load_rope(reader, heads.size, split_halves)
    for layer in map("blk.{}".format, range(model.config.layers)):
        model.blocks += [load_attention(reader, model, layer, heads, rope), load_mixer(reader, model, layer)]
    return model
