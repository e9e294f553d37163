"""Small transformers models with random weights. A row of CASES puts an architecture under test_architectures.py."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import transformers
from expert_cases import LOUDNESS, as_mxfp4, gentle_steering, loud_experts, mxfp4_experts, steady_routing
from gguf import GGMLQuantizationType
from tokenizers import Tokenizer, models, pre_tokenizers

from pumice.dispatcher.matrices import Rows
from pumice.models.checkpoint import Checkpoint, StoredTensor
from pumice.models.gguf_writer import write_gguf
from pumice.models.sources import open_checkpoint

VOCABULARY = 320
WINDOW = 24  # as are "original" contexts: far less than the tests' sequences
# Cases share sizes where they can, because they then share pipelines.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": 257,
    "eos_token_id": 258,
    "pad_token_id": 258,
}


@dataclass(frozen=True)
class Case:
    model_type: str  # transformers' name
    config: dict = field(default_factory=dict)  # on top of SIZES
    alter: Callable = lambda model: None  # changes the transformers model before it is saved
    convert: Callable = lambda checkpoint: checkpoint  # changes what the saved folder reads as
    unlike_llama_cpp: str = ""  # why llama.cpp is not expected to agree


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


class LinearAttention(torch.nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.o_proj = projection

    def forward(self, hidden_states, **_):
        return self.o_proj(hidden_states), None


def thin_out(model):
    """transformers has no Deci, so a Llama is made into one: layers with no attention, a linear one, and nothing."""
    _, bare, linear, empty, _ = model.model.layers
    for matrix in (bare.self_attn.o_proj, empty.self_attn.o_proj, empty.mlp.down_proj):
        matrix.weight.zero_()
    linear.self_attn = LinearAttention(linear.self_attn.o_proj)


def halves(tensor):
    stored = np.empty(tensor.shape, np.float16)
    tensor.read_into(stored.data.cast("B"), 0)
    return stored


def as_deci(checkpoint):
    metadata = {re.sub("^llama", "deci", key): value for key, value in checkpoint.metadata.items()}
    metadata |= {
        "general.architecture": "deci",
        "deci.attention.head_count": [2, 0, 2, 0, 2],
        "deci.attention.head_count_kv": [1, 0, 0, 0, 2],
        "deci.feed_forward_length": [256, 256, 256, 0, 256],
    }
    kept = {name: each for name, each in checkpoint.tensors.items() if not re.match(r"blk.(1.attn|3)", name)}
    for name in ("blk.4.attn_k.weight", "blk.4.attn_v.weight"):  # the same KV head twice, so that layers differ
        rows = np.tile(halves(kept[name]), (2, 1))
        kept[name] = replace(kept[name], shape=rows.shape, read_into=Rows.of(rows, "f16", 0).read_into)
    return Checkpoint(checkpoint.name, metadata, kept)


def with_nextn_block(checkpoint):
    extra = {name.replace("blk.1", "blk.2"): each for name, each in checkpoint.tensors.items() if "blk.1" in name}
    tensors = {**checkpoint.tensors, **{name: replace(each, name=name) for name, each in extra.items()}}
    metadata = {**checkpoint.metadata, "qwen3.block_count": 3, "qwen3.nextn_predict_layers": 1}
    return Checkpoint(checkpoint.name, metadata, tensors)


def long_memory(model):
    """DeltaNet heads forget within a token, or only after hundreds. Its other norms add the one themselves."""
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):
            values.uniform_(-6, 1)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values -= 1


QWEN35 = rope("default", partial_rotary_factor=0.25) | {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def as_older_deepseek(checkpoint):
    """Older files have one tensor that expands the latent, and describe the heads in the usual keys."""
    tensors = {name: each for name, each in checkpoint.tensors.items() if not re.search("attn_[kv]_b", name)}
    for layer in ("blk.0", "blk.1"):
        keys, values = (halves(checkpoint.tensors[f"{layer}.attn_{part}_b.weight"]) for part in "kv")
        both = np.concatenate([keys.swapaxes(1, 2), values], 1)
        name, rows = f"{layer}.attn_kv_b.weight", both.reshape(-1, both.shape[-1])
        tensors[name] = StoredTensor(name, rows.shape, GGMLQuantizationType.F16, Rows.of(rows, "f16", 0).read_into)
    metadata = {**checkpoint.metadata, "deepseek2.attention.head_count_kv": 2}
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    return Checkpoint(checkpoint.name, metadata, tensors)


LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
LATENT |= {"v_head_dim": 64, "n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
GROUPS = {"n_group": 4, "topk_group": 2, "q_lora_rank": 64, "routed_scaling_factor": 2.5}
ORIGINAL = {"original_max_position_embeddings": WINDOW}
LONG_ROPE = rope(
    "longrope",
    short_factor=[1 + pair / 24 for pair in range(24)],
    long_factor=[1.0 + pair for pair in range(24)],
    partial_rotary_factor=0.75,
)
GEMMA_ROPE = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 5.0,
}
GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 96, "sliding_window": WINDOW}
GPT_OSS_YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
ODD = {"vocab_size": 301, "hidden_size": 96, "intermediate_size": 200}
CASES = {
    "qwen3moe": Case(
        "qwen3_moe",
        {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "norm_topk_prob": True},
        loud_experts,
    ),
    "mixtral": Case("mixtral", {"num_local_experts": 4, "intermediate_size": 128}, loud_experts),
    # Its YaRN ramp runs from one whole pair to another, so that llama.cpp's rounding changes nothing.
    "gpt-oss": Case(
        "gpt_oss",
        GPT_OSS | rope("yarn", rope_theta=(128 / math.tau) ** (32 / 14.9999), **GPT_OSS_YARN),
        mxfp4_experts,
        as_mxfp4,
    ),
    "gpt-oss-ramp": Case(
        "gpt_oss",
        GPT_OSS | rope("yarn", beta_fast=14.0, beta_slow=6.2, **GPT_OSS_YARN),
        mxfp4_experts,
        as_mxfp4,
        unlike_llama_cpp="it rounds the ends of YaRN's ramp, which gpt-oss does not",
    ),
    "gemma4-moe": Case(
        "gemma4_text",
        GEMMA4
        | {"global_head_dim": 128, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 128},
        loud_experts,
    ),
    "llama": Case("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "qwen2": Case("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3": Case("qwen3", {"tie_word_embeddings": True}),
    # No size is a multiple of a tile, and the heads are padded.
    "odd-llama": Case("llama", ODD | {"head_dim": 16, "num_attention_heads": 6, "tie_word_embeddings": True}),
    "odd-qwen3": Case(
        "qwen3",
        ODD | {"head_dim": 48, "num_attention_heads": 6, "attention_bias": True},
        unlike_llama_cpp="its qwen3 has no output bias",
    ),
    "qwen3-nextn": Case("qwen3", convert=with_nextn_block, unlike_llama_cpp="its qwen3 has no nextn blocks"),
    "qwen35": Case("qwen3_5_text", QWEN35, long_memory),
    "qwen35moe": Case(
        "qwen3_5_moe_text",
        QWEN35
        | {"num_experts": 16, "num_experts_per_tok": 4}
        | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256},
        lambda model: (long_memory(model), loud_experts(model)),
    ),
    # As GLM-4.7-Flash: queries with a latent of their own, and a sigmoid router with a bias.
    "deepseek2-glm": Case("glm4_moe_lite", LATENT | {"q_lora_rank": 64}, steady_routing),
    # As DeepSeek-V2-Lite.
    "deepseek2-lite": Case(
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 1}
        | rope("yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.707, mscale_all_dim=0.707),
        steady_routing,
        as_older_deepseek,
    ),
    "deepseek2-v2": Case(
        "deepseek_v2",
        LATENT | GROUPS | {"first_k_dense_replace": 1, "topk_method": "group_limited_greedy"},
        steady_routing,
        unlike_llama_cpp="it scores a group of experts by its best two, and DeepSeek V2 by its best",
    ),
    "deepseek2-v3": Case(
        "deepseek_v3",
        LATENT
        | GROUPS
        | {"first_k_dense_replace": 1}
        | rope("yarn", factor=4.0, original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0),
        gentle_steering,
    ),
    "phi3-long": Case("phi3", LONG_ROPE | ORIGINAL),
    "phi3-window": Case(
        "phi3",
        {"sliding_window": WINDOW, "hidden_size": 192, "head_dim": 96, "original_max_position_embeddings": 512},
        unlike_llama_cpp="it ignores Phi-3's window",
    ),
    "mistral3": Case(
        "ministral3",
        rope("yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **ORIGINAL)
        | {"max_position_embeddings": 16 * WINDOW},
    ),
    "deci": Case("llama", {"num_hidden_layers": 5}, thin_out, as_deci),
    "gemma3": Case(
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 64,
            "rope_parameters": GEMMA_ROPE | {"full_attention": {"rope_type": "linear", "factor": 8.0}},
        },
    ),
    # As the E2B and E4B: an embedding for every layer, and layers that share a cache.
    "gemma4-e": Case(
        "gemma4_text",
        GEMMA4
        | {"global_head_dim": 128, "hidden_size_per_layer_input": 64}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    # As the 31B: global layers whose values are their keys, with the real head sizes.
    "gemma4": Case(
        "gemma4_text",
        GEMMA4
        | {"head_dim": 256, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}
        | {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    ),
}


@torch.no_grad()
def build(case, folder):
    """Saves the case in `folder`, as safetensors and as model.gguf, and returns the transformers model in fp32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model_type, **SIZES | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    for name, values in model.state_dict().items():
        _randomise(name, values, case.model_type)
    _make_loud(model)
    case.alter(model)
    for values in model.state_dict().values():
        if values.ndim > 1:
            values.copy_(values.half())
    model.save_pretrained(folder)
    vocabulary = {text: i for i, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_gguf(case.convert(open_checkpoint(folder, "F16")), folder / "model.gguf")
    return model


def _randomise(name, values, model_type):
    """Every part matters to the result: no norm is all ones, no bias zero, and attention is far from even."""
    if name.endswith("bias"):
        values.normal_(0, 0.3)
    elif values.ndim == 1:
        values.normal_(1, 0.2)
        values *= 0.35 if model_type == "gemma4_text" and re.search("[qk]_norm", name) else 1  # its scores are unscaled
        values -= int(model_type == "gemma3_text")  # it adds the one itself
    elif "embed_tokens" in name and not model_type.startswith("gemma"):
        values.normal_(0, 0.25)
    else:
        values.normal_(0, 1.2 * values.shape[-1] ** -0.5)


def _make_loud(model):
    """A few of the first feed-forward's activations pass fp16's range, as they do in real models."""
    mlp = model.model.layers[0].mlp
    if hasattr(mlp, "down_proj"):
        up = mlp.up_proj if hasattr(mlp, "up_proj") else mlp.gate_up_proj
        up.weight[-4:] *= LOUDNESS
        mlp.down_proj.weight[:, -4:] /= LOUDNESS
