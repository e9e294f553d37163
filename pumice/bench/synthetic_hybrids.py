"""The keys and layers of synthetic models with DeltaNet or latent attention."""

from collections.abc import Callable, Iterator
from typing import Any

from gguf import GGMLQuantizationType as Type

from pumice.bench.random_weights import random_tensor
from pumice.bench.shapes import Shape
from pumice.models.checkpoint import StoredTensor

Maker = Callable[..., StoredTensor]
DELTA_SIZE, TAPS, TURNING, RANK = 128, 4, 64, 512  # as in all real models


def hybrid_keys(shape: Shape) -> dict[str, Any]:
    if shape.delta_heads:
        key_heads, heads = shape.delta_heads
        ssm = {"state_size": DELTA_SIZE, "group_count": key_heads, "time_step_rank": heads}
        ssm |= {"inner_size": heads * DELTA_SIZE, "conv_kernel": TAPS}
        keys = {"rope.dimension_count": TURNING, "rope.dimension_sections": [11, 11, 10, 0]}
        keys |= {f"ssm.{key}": value for key, value in ssm.items()}
        return keys | ({"expert_shared_feed_forward_length": shape.ffn} if shape.experts else {})
    if not shape.query_rank:
        return {}
    lengths = {"key_length": RANK + TURNING, "value_length": RANK, "kv_lora_rank": RANK}
    lengths |= {"key_length_mla": shape.head_size, "value_length_mla": shape.head_size, "q_lora_rank": shape.query_rank}
    return {f"attention.{key}": value for key, value in lengths.items()} | {
        "rope.dimension_count": TURNING,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
    }


def hybrid_layer(
    shape: Shape, layer: int, most: Type, sensitive: Type, matrix: Maker, norm: Maker
) -> Iterator[StoredTensor]:
    """`matrix` takes a name, a shape, a type and a gain; `norm` a name, a size and a mean."""
    block, width, size = f"blk.{layer}", shape.width, shape.head_size
    inner = shape.heads * size
    norms = {"attn_norm": width, "ffn_norm" if shape.query_rank else "post_attention_norm": width}
    matrices: dict[str, tuple[int, ...]] = {"attn_output": (width, inner)}
    if shape.query_rank:
        norms |= {"attn_q_a_norm": shape.query_rank, "attn_kv_a_norm": RANK}
        matrices |= {"attn_q_a": (shape.query_rank, width), "attn_q_b": (inner, shape.query_rank)}
        matrices |= {"attn_k_b": (shape.heads, RANK, size - TURNING), "attn_v_b": (shape.heads, size, RANK)}
        matrices["attn_kv_a_mqa"] = (RANK + TURNING, width)
        yield random_tensor(f"{block}.exp_probs_b.bias", (shape.experts,), Type.F32, 0.01)
    elif shape.delta_heads and layer % 4 < 3:
        key_heads, heads = shape.delta_heads
        inner, channels = heads * DELTA_SIZE, (2 * key_heads + heads) * DELTA_SIZE
        norms["ssm_norm"] = DELTA_SIZE
        matrices = {"attn_qkv": (channels, width), "attn_gate": (inner, width), "ssm_out": (width, inner)}
        matrices |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (heads, width))
        yield matrix(f"{block}.ssm_conv1d", (channels, TAPS), Type.F32)
        yield random_tensor(f"{block}.ssm_dt.bias", (heads,), Type.F32, 1.0)
        yield random_tensor(f"{block}.ssm_a", (heads,), Type.F32, 0.01, mean=-0.1)
    else:
        norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), size)
        matrices["attn_q"] = (2 * inner, width)
        matrices |= dict.fromkeys(("attn_k", "attn_v"), (shape.kv_heads * size, width))
    for suffix, stack in {"_exps": (shape.experts,), "_shexp": ()}.items() if shape.experts else [("", ())]:
        matrices |= dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (*stack, shape.ffn, width))
        matrices[f"ffn_down{suffix}"] = (*stack, width, shape.ffn)
    if shape.experts:
        yield matrix(f"{block}.ffn_gate_inp", (shape.experts, width), Type.F32)
    if shape.experts and shape.delta_heads:
        yield matrix(f"{block}.ffn_gate_inp_shexp", (width,), Type.F32)
    yield from (norm(f"{block}.{name}", length) for name, length in norms.items())
    for name, dimensions in matrices.items():
        kind = sensitive if name in ("attn_v", "attn_qkv") or "down" in name else most
        yield matrix(f"{block}.{name}", dimensions, kind, 0.1 if "out" in name else 0.5 if "down" in name else 1.0)
