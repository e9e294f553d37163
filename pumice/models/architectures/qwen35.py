"""Qwen 3.5 and later: most layers are Gated DeltaNet, and the rest attention with a gate on its result."""

from pumice.dispatcher.attention import HeadStage
from pumice.models.blocks import load_attention, load_feed_forward, load_heads
from pumice.models.delta_net import load_delta_heads, load_delta_net
from pumice.models.experts import load_experts
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.rope import load_rope


def build(reader: Reader) -> Model:
    model, heads, delta_heads = Model.begin(reader), load_heads(reader), load_delta_heads(reader)
    rope = load_rope(reader, heads.size, split_halves=True)
    _check_sections(reader, rope.rotary_size // 2)
    load_rest = load_experts if reader.architecture == "qwen35moe" else load_feed_forward
    for index, recurrent in enumerate(_recurrent_layers(reader, model.config.layers)):
        layer = f"blk.{index}"
        if recurrent:
            model.blocks.append(load_delta_net(reader, model, layer, delta_heads))
        else:
            model.blocks.append(load_attention(reader, model, layer, heads, rope, HeadStage(gated=True)))
        model.blocks.append(load_rest(reader, model, layer, norm="post_attention_norm"))
    return model


def _recurrent_layers(reader: Reader, layers: int) -> list[bool]:
    period = reader.count("full_attention_interval", 4)
    listed = reader.setting("attention.recurrent_layers", [(index + 1) % period > 0 for index in range(layers)])
    if not isinstance(listed, list) or len(listed) < layers:
        raise reader.fault(f"{reader.architecture}.attention.recurrent_layers must list every layer")
    if all(listed[:layers]):
        raise reader.fault("a model without any attention layer is not supported")
    return [bool(each) for each in listed[:layers]]


def _check_sections(reader: Reader, pairs: int) -> None:
    """Pairs take turns to follow time, height and width. For text all three are the position, so this is plain RoPE."""
    sections = reader.setting("rope.dimension_sections")
    whole = isinstance(sections, list) and len(sections) >= 3 and all(isinstance(each, int) for each in sections)
    if not whole or sum(sections) < pairs or any(pair // 3 >= sections[pair % 3] for pair in range(pairs)):
        raise reader.fault(f"{reader.architecture}.rope.dimension_sections = {str(sections)[:40]} is not supported")
