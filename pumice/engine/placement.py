"""Which weights stay in host memory. The GPU still does all the work: it reads them across the bus."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pumice.engine.protocol import EngineSettings
from pumice.models.model import Model
from pumice.models.parts import layer_of

GIB = 1 << 30
USUAL_BUS = 25e9  # bytes a second, of PCIe 4.0 x16


@dataclass(frozen=True)
class Weight:
    name: str
    size: int
    layer: int  # the head is the one past the last, and the embeddings are before the first
    share: float  # of it that one token reads
    is_experts: bool


def weights_of(model: Model) -> list[Weight]:
    """In the order in which they leave the device: what a token reads least of goes first."""
    weights = []
    for name, size in model.layout.matrix_bytes.items():
        block, is_experts = layer_of(name), "_exps." in name
        is_head = model.has_head and name == ("token_embd.weight" if model.head is model.embedding else "output.weight")
        is_table = name.endswith("token_embd.weight") and not is_head
        layer = block if block is not None else model.config.layers if is_head else -1
        share = 0.0 if is_table else model.expert_share if is_experts else 1.0
        weights += [Weight(name, size, layer, share, is_experts)] * bool(name)
    return sorted(weights, key=lambda weight: (weight.share, weight.layer))


def asked_for_host(model: Model, settings: EngineSettings) -> list[Weight]:
    """As in llama.cpp, `gpu_layers` counts back from the head."""
    first_on_device = model.config.layers + 1 - settings.gpu_layers if settings.gpu_layers >= 0 else 0
    return [
        weight
        for weight in weights_of(model)
        if max(weight.layer, 0) < first_on_device
        or (weight.is_experts and weight.layer < settings.host_expert_layers)
        or any(re.search(pattern, weight.name) for pattern in settings.host_tensors)
    ]


def fitted(model: Model, in_host: Collection[Weight], excess: int) -> list[Weight]:
    """`in_host` and as many more as make `excess` bytes in all; but no more if nothing would be enough."""
    chosen = list(in_host)
    for weight in weights_of(model):
        if total_bytes(chosen) < excess and weight not in in_host:
            chosen.append(weight)
    return chosen if total_bytes(chosen) >= excess else list(in_host)


def total_bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def describe(in_host: Collection[Weight], model: Model, by_choice: bool) -> str:
    experts = {weight.layer for weight in in_host if weight.is_experts}
    others = [weight for weight in in_host if weight.share and not weight.is_experts]
    parts = {
        "the embeddings": any(not weight.share for weight in in_host),
        f"experts of {len(experts)} of {model.config.layers} layers": experts,
        f"{len(others)} other matrices": others,
    }
    read = sum(weight.size * weight.share for weight in in_host)
    cost = "a token reads only its own row of them"
    if read:
        speed = f"{USUAL_BUS / read:,.1f}"
        cost = f"each token reads {read / 1e6:,.0f} MB of them, which PCIe 4.0 x16 can do about {speed} times a second"
    return (
        f"{'As asked' if by_choice else 'To fit the device'}, {total_bytes(in_host) / GIB:.1f} of "
        f"{model.weight_bytes / GIB:.1f} GiB of weights stay in host memory "
        f"({', '.join(part for part, present in parts.items() if present)}): {cost}"
    )
