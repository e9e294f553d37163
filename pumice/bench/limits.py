"""The rate that a device's memory bandwidth and arithmetic would allow, if nothing else took time."""

import math
from dataclasses import dataclass

from pumice.bench.timing import Workload
from pumice.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Limits:
    bandwidth: float | None  # bytes per second
    flops: float | None


def fastest_rate(model: Checkpoint, kv_bytes_per_token: float, workload: Workload, limits: Limits) -> float | None:
    """Tokens per second: of one decode step if the workload generates, and else of its prompt as one step."""
    if not (limits.bandwidth if workload.generate else limits.flops):
        return None

    def size(key: str, default: int = 0) -> float:
        value = model.metadata.get(f"{model.metadata['general.architecture']}.{key}", default)
        return float(sum(value) / len(value) if isinstance(value, list) else value)

    tokens = workload.slots * (1 if workload.generate else workload.prompt)
    position = workload.length - (workload.generate or workload.prompt) / 2
    head = model.tensors.get("output.weight") or model.tensors["token_embd.weight"]
    read = head.size + workload.slots * position * kv_bytes_per_token
    attention_width = model.tensors["token_embd.weight"].shape[-1]
    if size("attention.key_length"):
        attention_width = int(size("attention.head_count") * size("attention.key_length"))
    products = workload.slots * math.prod(head.shape) + tokens * 2 * size("block_count") * attention_width * position
    for name, tensor in model.tensors.items():
        if name.startswith("blk."):
            used = size("expert_used_count") / size("expert_count") if "_exps" in name else 1.0
            read += tensor.size * (1 - (1 - used) ** tokens)  # the experts that at least one token picks
            products += math.prod(tensor.shape) * used * tokens
    return float(tokens / max(read / (limits.bandwidth or math.inf), 2 * products / (limits.flops or math.inf)))
