"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a sliding window on every other layer."""

from dataclasses import replace

from pumice.models.architectures.gemma3 import window_of
from pumice.models.blocks import load_attention, load_heads
from pumice.models.experts import load_experts
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope


def build(reader: Reader) -> Model:
    model, heads = Model.begin(reader), load_heads(reader)
    # It was trained with a YaRN ramp whose ends are not rounded. GGUF files have no key to say so.
    rope = load_rope(reader, heads.size, split_halves=True, exact_ramp=True)
    reader.expect("rope.freq_base_swa", reader.number("rope.freq_base", 10000.0))
    for index in range(model.config.layers):
        layer, own = f"blk.{index}", replace(heads, window=window_of(reader, index, period=2))
        sinks = reader.layout.vector(reader.floats(f"{layer}.attn_sinks.weight", heads.queries))
        model.blocks.append(replace(load_attention(reader, model, layer, own, rope), sinks=sinks))
        model.blocks.append(load_experts(reader, model, layer, norm="post_attention_norm", activation="clamped"))
    return model
