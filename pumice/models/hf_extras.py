"""The GGUF keys that only one Hugging Face family has. Each function also gets the keys that all share."""

from collections.abc import Mapping
from typing import Any

from pumice.errors import PumiceError
from pumice.models.hf_rope import rope_settings

Keys = Mapping[str, Any]


def phi3(config: Keys, keys: Keys) -> Keys:
    return {"attention.sliding_window": config.get("sliding_window") or 0}


def ministral3(config: Keys, keys: Keys) -> Keys:
    rope = rope_settings(config)
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def gemma3(config: Keys, keys: Keys) -> Keys:
    return {**_gemma(config), "attention.scale": config["query_pre_attn_scalar"] ** -0.5}


def gemma4(config: Keys, keys: Keys) -> Keys:
    common, layers = _gemma(config), keys["block_count"]
    slides, shared = common["attention.sliding_window_pattern"], config.get("num_kv_shared_layers", 0)
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    usual = {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    # transformers 5 spells the global layers' sizes out for each of them.
    overrides = {int(index): entry for index, entry in (config.get("per_layer_config") or {}).items()}
    wide = overrides.get(slides.index(False), {}) if "per_layer_config" in config else usual
    if overrides and overrides != {index: wide for index in range(layers) if not slides[index]}:
        raise PumiceError("config.json: a per_layer_config that differs among the global layers is not supported")
    if unknown := set(wide) - set(usual):
        raise PumiceError(f"config.json: {min(unknown)} in per_layer_config is not supported")
    size, kv, hidden = keys["attention.key_length"], keys["attention.head_count_kv"], keys["feed_forward_length"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    first_doubled = layers - shared if config.get("use_double_wide_mlp") else layers
    return {
        **common,
        **{key: wide.get("head_dim", size) for key in sizes},
        **{f"{key}_swa": size for key in sizes},
        "attention.head_count_kv": [kv if each else wide.get("num_key_value_heads") or kv for each in slides],
        "feed_forward_length": [hidden if index < first_doubled else 2 * hidden for index in range(layers)],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"] or 0,
    }


def _gemma(config: Keys) -> dict[str, Any]:
    period, local = config.get("sliding_window_pattern", 6), rope_settings(config, "sliding_attention")
    periodic = [(index + 1) % period > 0 for index in range(config["num_hidden_layers"])]
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()] or periodic
    if local["rope_type"] != "default" or local.get("partial_rotary_factor", 1) != 1:
        raise PumiceError("config.json: RoPE scaling in sliding-window layers is not supported")
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise PumiceError("config.json: use_bidirectional_attention is not supported")
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": float(local["rope_theta"]),
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
    }
