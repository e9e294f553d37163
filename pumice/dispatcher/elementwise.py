"""Small ops that only a few architectures use."""

from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import FORMS, Product
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Norm, Ops, Source, Stream
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.kernel import ceil_div


def soft_cap(ops: Ops, logits: Buffer, width: int, cap: float) -> None:
    """logits = cap * tanh(logits / cap)"""
    variant = ops.planner.row_variant("soft_cap", ops.columns, width)
    groups = (ceil_div(width // 4, variant.constants["workgroup"]), ops.columns)
    ops.launches.append(Launch(variant, groups, {"logits": logits, "quads": width // 4, "cap": cap}, "soft_cap"))


def layer_input(ops: Ops, gates: Stream, projected: Buffer, embedded: Stream, norm: Norm, layer: int) -> Source:
    """GELU(gates) * (norm(projected) + embedded), where the last two hold a part for each layer."""

    def write(form: str, outputs: Buffer) -> None:
        variant = ops.planner.row_variant("layer_input", ops.columns, gates.width, output_form=FORMS.index(form))
        arguments: dict[str, Argument] = {
            "gates": gates.buffer,
            "projected": projected,
            "embedded": embedded.buffer,
            "norm_weights": norm.weights,
            "outputs": outputs,
            "width": gates.width,
            "first": layer * gates.width,
            "all_layers": embedded.width,
            "epsilon": norm.epsilon,
        }
        ops.launches.append(Launch(variant, (ops.columns,), arguments, "layer_input"))

    return ops.source("layer input", gates.width, FORMS, write)


def output_gate(ops: Ops, attended: Stream, qkv: Matrix) -> Source:
    """attended * sigmoid(gates). The gates are the last rows of the QKV projection, which left them in its shares."""
    product, width = Product(ops.planner, qkv, ops.columns, "store", "attn_qkv"), attended.width
    shares = ops.scratch.get("shares", 4 * product.splits * product.share_floats)

    def write(form: str, outputs: Buffer) -> None:
        variant = ops.planner.row_variant("output_gate", ops.columns, width, output_form=FORMS.index(form))
        arguments: dict[str, Argument] = {
            "attended": attended.buffer,
            "shares": shares,
            "outputs": outputs,
            "width": width,
            "first_gate": qkv.rows - width,
            "input_width": qkv.rows,
            "split_stride": product.share_floats,
            "splits": product.splits,
        }
        groups = (ceil_div(width // 2, variant.constants["workgroup"]), ops.columns)
        ops.launches.append(Launch(variant, groups, arguments, "output_gate"))

    return ops.source("gated heads", width, FORMS, write)
