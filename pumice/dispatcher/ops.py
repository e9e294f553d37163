"""The operations that models are written in. Calling them traces a step into launches.

An op whose result feeds a matmul returns a `Source`, and runs only once that matmul has chosen its kernels:
the producer can then write the form that they read, and fold a norm into its own epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pumice.dispatcher.launch import Launch, Planner
from pumice.dispatcher.matmul import (
    ACTIVATIONS,
    EPILOGUES,
    FORMS,
    Consumer,
    Epilogue,
    Inputs,
    Product,
    epilogue_forms,
    input_bytes,
)
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.scratch import Scratch
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import STEP_COLUMNS, TILE_ROWS, tile_layout
from pumice.kernels.kernel import ceil_div, round_up

Source = Callable[[Consumer], Inputs]


@dataclass(frozen=True)
class Norm:
    weights: Buffer
    epsilon: float
    stream_scale: float = 1.0  # of a post-norm: multiplies the stream once the addition is made


@dataclass(frozen=True)
class _PendingAdd:
    product: Product
    inputs: Inputs
    post_norm: Norm | None

    @property
    def fuses(self) -> bool:
        return self.product.fuses and not self.post_norm


@dataclass(frozen=True)
class Parts:
    """An addition that lies ready in fp32: one vector for each column, or several that each have a weight."""

    buffer: Buffer
    count: int = 1
    weights: Buffer | None = None
    post_norm: Norm | None = None
    replaces: bool = False  # the stream starts afresh with it


@dataclass
class Stream:
    """The residual stream, in fp32. Its latest addition waits to see which norm follows."""

    buffer: Buffer
    depth: int
    pending: _PendingAdd | None = None
    parts: Parts | None = None

    @property
    def width(self) -> int:
        return round_up(self.depth, STEP_COLUMNS)


class Ops:
    def __init__(self, planner: Planner, scratch: Scratch, columns: int) -> None:
        self.planner, self.scratch, self.columns = planner, scratch, columns
        self.launches: list[Launch] = []

    def embed(self, x: Stream, matrix: Matrix, tokens: Buffer, last_sampled: Buffer, scale: float = 1.0) -> None:
        for segment in matrix.segments:
            layout = tile_layout(segment.type, matrix.depth)
            variant = self.planner.row_variant("embed", self.columns, matrix.depth, weight_type=segment.type, **layout)
            arguments: dict[str, Argument] = {
                "weights": segment.buffer,
                "tokens": tokens,
                "last_sampled": last_sampled,
                "residual": x.buffer,
                "rows": segment.rows,
                "first_row": segment.first_row,
                "scale": scale,
            }
            groups = (ceil_div(x.width // 16, variant.constants["workgroup"]), self.columns)
            self.launches.append(Launch(variant, groups, arguments, "embed", overlaps=True))
        self.launches[-1].overlaps = False

    def gather(self, x: Stream, picks: Buffer) -> Stream:
        """A stream of only the columns that `picks` lists."""
        return Stream(self._prepare(x, "gathered", "f32", None, picks), x.depth)

    def norm(self, x: Stream, norm: Norm) -> Source:
        def produce(consumer: Consumer) -> Inputs:
            add = x.pending
            if add and add.fuses and add.product.defers_norm:
                form = consumer.forms[0]
                if consumer.defers_norm and len(consumer.forms) == 1:
                    outputs = self.activations("normed", form, x.width)
                    squares = self.scratch.get("squares", self.columns * x.width // TILE_ROWS * 4)
                    constants = {"starts_norm": True, "output_form": FORMS.index(form)}
                    self._add_fused(
                        x, Epilogue(constants, {"outputs": outputs, "norm_weights": norm.weights, "squares": squares})
                    )
                    return Inputs({form: outputs}, squares, norm.epsilon)
            return Inputs({form: self._prepare(x, "normed", form, norm) for form in consumer.forms})

        return produce

    def copied(self, x: Stream, norm: Norm | None = None, name: str = "copied") -> Source:
        """The stream as it is, or normalised, in buffers that no matmul's epilogue writes."""
        return lambda consumer: Inputs({form: self._prepare(x, name, form, norm) for form in consumer.forms})

    def add(self, x: Stream, matrix: Matrix, source: Source, label: str, post_norm: Norm | None = None) -> None:
        """x += matrix @ source, normalised first if there is a post-norm."""
        product = Product(self.planner, matrix, self.columns, "store" if post_norm else "residual", label)
        self.add_product(x, product, source(product), post_norm)

    def add_product(self, x: Stream, product: Product, inputs: Inputs, post_norm: Norm | None = None) -> None:
        self.settle(x)
        x.pending = _PendingAdd(product, inputs, post_norm)

    def add_parts(self, x: Stream, parts: Parts) -> None:
        self.settle(x)
        x.parts = parts

    def settle(self, x: Stream) -> None:
        """Makes the stream's pending addition without a norm to follow."""
        if x.pending and x.pending.fuses:
            self._add_fused(x, Epilogue())
        elif x.pending or x.parts:
            self._prepare(x, "normed", "f16", None)

    def gated(self, matrix: Matrix, source: Source, activation: str = "silu") -> Source:
        """activation(gate @ source) * (up @ source)"""
        product = Product(self.planner, matrix, self.columns, "gated" if matrix.interleaved else "store", "ffn_gate_up")
        inputs, width = source(product), matrix.rows // 2
        fuses = product.fuses and matrix.interleaved

        def write(form: str, outputs: Buffer) -> None:
            constants = {
                "epilogue": EPILOGUES.index("gated"),
                "activation": ACTIVATIONS.index(activation),
                "output_form": FORMS.index(form),
            }
            epilogue = Epilogue(constants, {"outputs": outputs, "output_width": width})
            self.multiply(product, inputs, epilogue, fuses, stacked=not matrix.interleaved)

        return self.source("hidden", width, epilogue_forms(product.all_matvec) if fuses else FORMS, write)

    def projected(self, matrix: Matrix, source: Source, label: str) -> Stream:
        """`project`, into a buffer that only matmuls of this label write."""
        outputs = self.scratch.get(label, 4 * self.columns * matrix.rows)
        self.project(matrix, source, outputs, label)
        return Stream(outputs, matrix.rows)

    def project(self, matrix: Matrix, source: Source, outputs: Buffer, label: str) -> None:
        """outputs[column, row] = matrix @ source, in fp32 and `matrix.rows` wide."""
        product = Product(self.planner, matrix, self.columns, "store", label)
        self.multiply(product, source(product), Epilogue.storing(outputs, matrix.rows), product.fuses)

    def floats(self, buffer: Buffer, width: int) -> Source:
        """Activations that already lie in a buffer as fp32, padded to whole steps."""
        return lambda consumer: self._converted("given", Stream(buffer, width), consumer.forms)

    def source(self, name: str, width: int, forms: Sequence[str], write: Callable[[str, Buffer], None]) -> Source:
        """For a producer that can write any one of `forms`. Other needs are met from fp32."""

        def produce(consumer: Consumer) -> Inputs:
            direct = len(consumer.forms) == 1 and consumer.forms[0] in forms
            form = consumer.forms[0] if direct else "f32"
            outputs = self.activations(name, form, width)
            write(form, outputs)
            return Inputs({form: outputs}) if direct else self._converted(name, Stream(outputs, width), consumer.forms)

        return produce

    def activations(self, name: str, form: str, width: int) -> Buffer:
        return self.scratch.get(f"{name} {form}", input_bytes(form, self.columns, width))

    def shares(self, product: Product, inputs: Inputs) -> Buffer:
        """Runs a matmul without its epilogue."""
        shares = self.scratch.get("shares", 4 * product.splits * product.share_floats)
        self.launches += product.unfused(inputs, shares)
        return shares

    def multiply(
        self, product: Product, inputs: Inputs, epilogue: Epilogue, fuses: bool, stacked: bool = False
    ) -> None:
        if fuses:
            self.launches += product.fused(inputs, epilogue)
            return
        matrix, constants = product.matrix, {**epilogue.constants, "stacked": stacked}
        variant = self.planner.row_variant("finish", self.columns, matrix.rows, **constants, biased=bool(matrix.bias))
        arguments = {
            **epilogue.arguments,
            "inputs": self.shares(product, inputs),
            "bias": matrix.bias,
            "rows": matrix.rows,
            "splits": product.splits,
            "split_stride": product.share_floats,
        }
        pairs = matrix.rows // (4 if constants["epilogue"] == EPILOGUES.index("gated") else 2)
        groups = (ceil_div(pairs, variant.constants["workgroup"]), self.columns)
        self.launches.append(Launch(variant, groups, arguments, "finish"))

    def _add_fused(self, x: Stream, extra: Epilogue) -> None:
        assert x.pending is not None
        constants = {"epilogue": EPILOGUES.index("residual"), **extra.constants}
        arguments = {"residual": x.buffer, "output_width": x.width, **extra.arguments}
        self.launches += x.pending.product.fused(x.pending.inputs, Epilogue(constants, arguments))
        x.pending = None

    def _converted(self, name: str, floats: Stream, forms: Sequence[str]) -> Inputs:
        return Inputs(
            {form: floats.buffer if form == "f32" else self._prepare(floats, name, form, None) for form in forms}
        )

    def _prepare(self, x: Stream, name: str, form: str, norm: Norm | None, picks: Buffer | None = None) -> Buffer:
        """One launch of glsl/norm.comp, which also makes a pending addition that its matmul could not."""
        if x.pending and x.pending.fuses:
            self._add_fused(x, Epilogue())
        outputs = self.activations(name, form, x.width)
        constants = {
            "width": x.width,
            "output_form": FORMS.index(form),
            "normalised": bool(norm),
            "gathered": bool(picks),
        }
        arguments: dict[str, Argument] = {
            "source": x.buffer,
            "outputs": outputs,
            "picks": picks,
            "inverse_depth": 1 / x.depth,
        }
        if norm:
            arguments |= {"norm_weights": norm.weights, "epsilon": norm.epsilon}
        post_norm = None
        if add := x.pending:
            product, post_norm, x.pending = add.product, add.post_norm, None
            constants |= {"splits": product.splits, "biased": bool(product.matrix.bias)}
            arguments |= {
                "shares": self.shares(product, add.inputs),
                "bias": product.matrix.bias,
                "split_stride": product.share_floats,
            }
        elif parts := x.parts:
            post_norm, x.parts = parts.post_norm, None
            constants |= {"splits": parts.count, "mixed": bool(parts.weights), "fresh": parts.replaces}
            arguments |= {"shares": parts.buffer, "share_weights": parts.weights}
        if post_norm:
            constants["post_normed"] = True
            arguments |= {"post_norm_weights": post_norm.weights, "epsilon": post_norm.epsilon}
            arguments["stream_scale"] = post_norm.stream_scale
        variant = self.planner.row_variant("norm", self.columns, x.depth, **constants)
        self.launches.append(Launch(variant, (self.columns,), arguments, "norm" if norm else "convert"))
        return outputs
