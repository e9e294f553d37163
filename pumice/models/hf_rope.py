"""Turns the RoPE settings of a Hugging Face config.json into GGUF's keys and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.errors import PumiceError

KINDS = ("default", "llama3", "linear", "yarn", "longrope", "proportional")
STILL = 1e30  # divides the frequency of a pair that does not turn


def rope_settings(config: Mapping[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    """One view of the spellings that transformers 4 and 5 use."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if layer_type == "sliding_attention":
        rope = {"rope_theta": config.get("rope_local_base_freq", 10000.0), **given.get(layer_type, {})}
    else:
        outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        rope = {"rope_theta": 10000.0, **{key: config[key] for key in outer if config.get(key)}}
        rope |= given.get(layer_type, given)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] not in KINDS:
        raise PumiceError(f"config.json: RoPE scaling of type {rope['rope_type']!r} is not supported")
    return rope


def rope_keys(rope: Mapping[str, Any], context: int, head_size: int) -> dict[str, Any]:
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings") or context
    turning = 1 if kind == "proportional" else rope.get("partial_rotary_factor") or 1
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    keys["rope.dimension_count"] = int(head_size * turning)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "yarn":
        keys |= {"context_length": max(context, int(original * rope["factor"])), **_yarn_keys(rope)}
    if kind == "longrope":
        stretch = max(rope.get("factor") or context / original, 1)
        magnitude = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(original))
        keys["rope.scaling.attn_factor"] = float(magnitude)
    return keys


def rope_tensors(rope: Mapping[str, Any], size: int) -> dict[str, NDArray[np.float32]]:
    """What each frequency is divided by, under GGUF's names."""
    divisors = {}
    if rope["rope_type"] == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        divisors["rope_freqs"] = 1 / (kept + (1 - kept) / rope["factor"])
    if rope["rope_type"] == "proportional":
        turning = np.arange(size // 2) < rope.get("partial_rotary_factor", 1) * size // 2
        divisors["rope_freqs"] = np.where(turning, rope.get("factor", 1), STILL)
    if rope["rope_type"] == "longrope":
        divisors = {f"rope_factors_{length}": rope[f"{length}_factor"] for length in ("long", "short")}
    return {f"{name}.weight": np.asarray(values, np.float32) for name, values in divisors.items()}


def _yarn_keys(rope: Mapping[str, Any]) -> dict[str, float]:
    keys = {f"yarn_{key}": rope[key] for key in ("beta_fast", "beta_slow") if rope.get(key)}
    sharpening = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("attention_factor"):
        keys["attn_factor"] = rope["attention_factor"] / (1 + sharpening)
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        keys["attn_factor"] = (1 + sharpening * rope["mscale"]) / (1 + sharpening)
        keys["yarn_log_multiplier"] = rope["mscale_all_dim"]
    return {f"rope.scaling.{key}": float(value) for key, value in keys.items()}
