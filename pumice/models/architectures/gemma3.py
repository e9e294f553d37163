"""Gemma 3: sliding-window layers between global ones, a norm after every block, GELU and scaled embeddings."""

from dataclasses import replace

from pumice.models.blocks import FeedForward, SelfAttention, load_attention, load_feed_forward, load_heads
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope, load_window_rope

LAYERS_OF_27B = 62  # the one size whose scores are not scaled by its head size; GGUF files do not say so


def begin(reader: Reader) -> Model:
    model = Model.begin(reader)
    model.embedding_scale = model.config.width**0.5
    model.logit_cap = reader.number("final_logit_softcapping", 0.0)
    return model


def window_of(reader: Reader, index: int, period: int = 6) -> int:
    """The pattern is a flag for each layer, or the period of the global ones."""
    key = "attention.sliding_window_pattern"
    entry = reader.layer_count(key, f"blk.{index}", period)
    slides = entry if isinstance(reader.setting(key, period), list) else (index + 1) % entry
    return reader.count("attention.sliding_window", 0) * bool(slides)


def load_layer(reader: Reader, model: Model, layer: str, attention: SelfAttention) -> tuple[SelfAttention, FeedForward]:
    first, second = (reader.norm(f"{layer}.post_{part}_norm", model.config.width) for part in ("attention", "ffw"))
    feed_forward = load_feed_forward(reader, model, layer)
    return replace(attention, post_norm=first), replace(feed_forward, activation="gelu", post_norm=second)


def build(reader: Reader) -> Model:
    model, heads = begin(reader), load_heads(reader)
    scaled_by = model.config.width / heads.queries if model.config.layers == LAYERS_OF_27B else heads.size
    scale = reader.number("attention.scale", scaled_by**-0.5)
    ropes = [load(reader, heads.size, split_halves=True) for load in (load_rope, load_window_rope)]
    for index in range(model.config.layers):
        layer, own = f"blk.{index}", replace(heads, scale=scale, window=window_of(reader, index))
        attention = load_attention(reader, model, layer, own, ropes[own.window > 0])
        model.blocks += load_layer(reader, model, layer, attention)
    return model
