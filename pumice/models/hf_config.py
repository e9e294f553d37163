"""Turns a Hugging Face config.json into GGUF's hyperparameter keys. To add a family, add a row to FAMILIES."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.errors import PumiceError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str  # GGUF's name
    interleaves_qk: bool = False  # GGUF stores each head's Q and K rows so that RoPE turns adjacent pairs
    norm_offset: float = 0.0  # GGUF folds this into every norm's weight
    activation: str = "silu"
    defaults: Config = field(default_factory=dict)  # what transformers assumes when config.json is silent


FAMILIES = {
    "llama": Family("llama", interleaves_qk=True),
    "mistral": Family("llama", interleaves_qk=True),
    "mixtral": Family("llama", interleaves_qk=True, defaults={"rope_theta": 1e6}),
    "qwen2": Family("qwen2", defaults={"use_sliding_window": False}),
    "qwen3": Family("qwen3", defaults={"use_sliding_window": False, "head_dim": 128}),
    "qwen3_moe": Family("qwen3moe", defaults={"use_sliding_window": False, "norm_topk_prob": False}),
}

_REQUIRED_KEYS = {
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "vocab_size": "vocab_size",
}
_OPTIONAL_KEYS = {
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
# Settings that change the result and that GGUF has no key for, with the only value that it can express.
_FIXED = {"norm_topk_prob": True, "use_sliding_window": False, "partial_rotary_factor": 1.0, "rope_interleaved": False}
_MAX_COUNT = 1 << 24


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise PumiceError(f"safetensors models of type {kind!r} are not supported (only {', '.join(FAMILIES)})")
    if "quantization_config" in config:
        method = config["quantization_config"].get("quant_method")
        raise PumiceError(f"safetensors models quantised with {method!r} are not supported; use a GGUF file")
    return FAMILIES[kind]


def hyperparameters(family: Family, config: Config) -> dict[str, Any]:
    """GGUF's keys, without the architecture's name in front."""
    config = {**family.defaults, **config}
    for key, value in {**_FIXED, "hidden_act": family.activation}.items():
        if config.get(key) not in (None, value):
            raise PumiceError(f"config.json: {key} = {config[key]!r} is not supported")
    values: dict[str, Any] = {name: _count(config, key) for key, name in _REQUIRED_KEYS.items()}
    values |= {name: _count(config, key) for key, name in _OPTIONAL_KEYS.items() if config.get(key)}
    heads = values["attention.head_count"]
    head_size = _count(config, "head_dim", values["embedding_length"] // heads)
    values["attention.head_count_kv"] = _count(config, "num_key_value_heads", heads)
    values["attention.key_length"] = values["attention.value_length"] = values["rope.dimension_count"] = head_size
    values["attention.layer_norm_rms_epsilon"] = float(config.get("rms_norm_eps", 1e-6))
    values |= _rope_keys(_rope(config), values["context_length"])
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        # GGUF's llama has no window. Inside the window the result is the same, so the context ends there.
        values["context_length"] = min(values["context_length"], _count(config, "sliding_window"))
    return values


def rope_factors(family: Family, config: Config, head_size: int) -> NDArray[np.float32] | None:
    """Llama 3's scaling as GGUF's rope_freqs tensor: what each frequency is divided by."""
    rope = _rope({**family.defaults, **config})
    if rope["rope_type"] != "llama3":
        return None
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _count(config: Config, key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if not isinstance(value, int) or not 0 < value <= _MAX_COUNT:
        raise PumiceError(f"config.json: {key} must be a whole number from 1 to {_MAX_COUNT}, not {value!r:.40}")
    return value


def _rope(config: Config) -> dict[str, Any]:
    """One view of the spellings that transformers 4 and 5 use."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return rope


def _rope_keys(rope: Config, context: int) -> dict[str, Any]:
    kind = rope["rope_type"]
    if kind not in ("default", "llama3", "linear", "yarn"):
        raise PumiceError(f"config.json: RoPE scaling of type {kind!r} is not supported")
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        original = rope.get("original_max_position_embeddings") or context
        keys["rope.scaling.original_context_length"] = original
        keys["context_length"] = max(context, int(original * rope["factor"]))
        keys |= {f"rope.scaling.yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if rope.get(key)}
    for key, value in {"attention_factor": None, "mscale": None, "truncate": True, "partial_rotary_factor": 1}.items():
        if rope.get(key) not in (None, value):
            raise PumiceError(f"config.json: the RoPE setting {key} = {rope[key]!r} is not supported")
    return keys
