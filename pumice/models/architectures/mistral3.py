"""Ministral 3 and Devstral 2: Llama with YaRN, whose queries grow once past the original context."""

from pumice.dispatcher.attention import PLAIN_HEADS, HeadStage
from pumice.models.blocks import load_attention, load_feed_forward, load_heads
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope, original_context


def build(reader: Reader) -> Model:
    model, heads = Model.begin(reader), load_heads(reader)
    rope, growth = load_rope(reader, heads.size, split_halves=False), reader.number("attention.temperature_scale", 0.0)
    stage = HeadStage(growth=growth, growth_period=original_context(reader)) if growth else PLAIN_HEADS
    for layer in map("blk.{}".format, range(model.config.layers)):
        model.blocks.append(load_attention(reader, model, layer, heads, rope, stage))
        model.blocks.append(load_feed_forward(reader, model, layer))
    return model
