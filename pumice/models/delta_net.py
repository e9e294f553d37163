"""Gated DeltaNet: a block that stands in for attention, and keeps a recurrent state in place of a KV cache."""

from dataclasses import dataclass

import numpy as np

from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Norm, Stream
from pumice.dispatcher.recurrence import TAPS, DeltaHeads, DeltaWeights, delta_rule
from pumice.kernels.formats import TILE_ROWS
from pumice.models.model import Model
from pumice.models.reader import Reader
from pumice.models.step import Step


@dataclass(frozen=True)
class DeltaNet:
    heads: DeltaHeads
    state: int
    norm: Norm
    weights: DeltaWeights
    output: Matrix

    def __call__(self, step: Step, x: Stream) -> None:
        ops, states = step.ops, step.states[self.state]
        recalled = delta_rule(ops, self.weights, ops.norm(x, self.norm), self.heads, states, step.state_work)
        ops.add(x, self.output, recalled, "ssm_out")


def load_delta_heads(reader: Reader) -> DeltaHeads:
    size, keys, values = (reader.count(f"ssm.{key}") for key in ("state_size", "group_count", "time_step_rank"))
    reader.expect("ssm.conv_kernel", TAPS)
    reader.expect("ssm.inner_size", values * size)
    if size not in (32, 64, 128) or values % keys or values % TILE_ROWS:
        raise reader.fault(f"DeltaNet with {keys} key heads and {values} value heads of size {size} is not supported")
    return DeltaHeads(size, keys, values)


def load_delta_net(reader: Reader, model: Model, layer: str, heads: DeltaHeads) -> DeltaNet:
    width, inner, layout = model.config.width, heads.values * heads.size, reader.layout
    counts = {"attn_qkv": heads.channels, "attn_gate": inner, "ssm_beta": heads.values, "ssm_alpha": heads.values}
    # The gates go through the convolution's code too, with taps that pass the newest input alone.
    passing = np.tile(np.eye(TAPS, dtype=np.float32)[-1], (inner, 1))
    taps = np.concatenate([reader.floats(f"{layer}.ssm_conv1d.weight", heads.channels, TAPS), passing])
    terms = np.stack([reader.floats(f"{layer}.{name}", heads.values) for name in ("ssm_dt.bias", "ssm_a")], 1)
    weights = DeltaWeights(
        projection=layout.stack([reader.rows(f"{layer}.{name}", count, width) for name, count in counts.items()]),
        taps=layout.vector(taps.ravel()),
        decay_terms=layout.vector(terms.ravel()),
        norm=reader.norm(f"{layer}.ssm_norm", heads.size),
    )
    model.states.append(heads.cell_bytes)
    output = layout.stack([reader.rows(f"{layer}.ssm_out", width, inner)])
    return DeltaNet(heads, len(model.states) - 1, reader.norm(f"{layer}.attn_norm", width), weights, output)
