"""What the mixture-of-experts rows of architecture_cases.CASES do to their models."""

from dataclasses import replace

import gguf
import numpy as np
import torch

from pumice.models.checkpoint import Checkpoint

MXFP4 = gguf.GGMLQuantizationType.MXFP4
ROUTED_BY = 16  # dimensions
LOUDNESS = 2.0**15


def steady_routing(model):
    """Routers read dimensions that only the embedding writes.

    Otherwise a rounding error decides a near tie now and then, and two right implementations differ by a whole expert.
    """
    transposed = model.config.model_type == "gpt_oss"
    for name, values in model.state_dict().items():
        if name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight")):
            values[:, ROUTED_BY:] = 0
            values *= 3
        elif name.endswith("experts.down_proj_bias") or (transposed and name.endswith("experts.down_proj")):
            values[..., :ROUTED_BY] = 0
        elif name.endswith("experts.down_proj"):
            values[:, :ROUTED_BY] = 0
        elif name.endswith(("o_proj.weight", "o_proj.bias", "out_proj.weight", "down_proj.weight")):
            values[:ROUTED_BY] = 0


def gentle_steering(model):
    """With a bias as large as the others, every token would pick from the same groups."""
    steady_routing(model)
    model.model.layers[-1].mlp.gate.e_score_correction_bias /= 10


def loud_experts(model):
    """A few of the first experts' activations pass fp16's range."""
    steady_routing(model)
    layer = model.model.layers[0]
    experts = layer.experts if hasattr(layer, "experts") else layer.mlp.experts
    experts.gate_up_proj[:, -4:] *= LOUDNESS
    experts.down_proj[..., -4:] /= LOUDNESS


def mxfp4_experts(model):
    """The gates are large enough to be clamped, the values survive MXFP4, and the stream is loud."""
    steady_routing(model)
    for layer in model.model.layers:
        for values, gain in ((layer.mlp.experts.gate_up_proj, 4), (layer.mlp.experts.down_proj, 1 / 8)):
            blocks = gguf.quantize(np.ascontiguousarray(gain * values.mT.numpy()), MXFP4)
            values.copy_(torch.tensor(gguf.dequantize(blocks, MXFP4)).mT)
    loud_stream(model)


def loud_stream(model):
    """For gpt-oss, whose gates are clamped: the residual stream, and what blocks add to it, pass fp16's range.

    Everything grows alike and the norms undo it, so no part of the model is drowned out.
    """
    for name, values in model.state_dict().items():
        if any(part in name for part in ("embed_tokens", "o_proj", "down_proj")):
            values *= LOUDNESS


def as_mxfp4(checkpoint):
    def quantised(tensor):
        values = np.empty(tensor.shape, np.float16)
        tensor.read_into(values.data.cast("B"), 0)
        raw = gguf.quantize(values.astype(np.float32), MXFP4).tobytes()

        def read_into(view, at):
            view.cast("B")[:] = raw[at : at + view.nbytes]

        return replace(tensor, type=MXFP4, read_into=read_into)

    experts = {name: quantised(each) for name, each in checkpoint.tensors.items() if name.endswith("_exps.weight")}
    return Checkpoint(checkpoint.name, checkpoint.metadata, {**checkpoint.tensors, **experts})
