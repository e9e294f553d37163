"""Phi-3 and Phi-4: fused projections, and RoPE factors for short and for long contexts."""

from dataclasses import replace

from pumice.models.blocks import load_attention, load_feed_forward, load_heads
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope


def build(reader: Reader) -> Model:
    model, window = Model.begin(reader), reader.count("attention.sliding_window", 0)
    heads = replace(load_heads(reader), window=window if window < model.config.trained_context else 0)
    rope = load_rope(reader, heads.size, split_halves=True)
    for layer in map("blk.{}".format, range(model.config.layers)):
        model.blocks.append(load_attention(reader, model, layer, heads, rope))
        model.blocks.append(load_feed_forward(reader, model, layer, fused=True))
    return model
