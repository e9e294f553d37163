"""The launches of one matmul: a launch for each segment of the matrix and each chunk of columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pumice.dispatcher.launch import Launch, Planner, Variant
from pumice.dispatcher.matrices import Matrix, Segment
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import STEP_COLUMNS, tile_layout
from pumice.kernels.kernel import Kernel, ceil_div, round_up
from pumice.kernels.ops import MatMul

# In the order of their numbers in the GLSL.
FORMS = ("f32", "f16", "q8", "q8_32")
EPILOGUES = ("store", "residual", "gated", "rope", "projected", "halves")
ACTIVATIONS = ("silu", "gelu", "clamped")

FORM_BYTES = {"f32": 4, "f16": 2, "q8": 1.5, "q8_32": 1.5}


def input_bytes(form: str, columns: int, width: int) -> int:
    padded_columns = round_up(columns, 8) if form == "f16" else columns
    return int(padded_columns * round_up(width, STEP_COLUMNS) * FORM_BYTES[form])


def is_matvec(kernel: Kernel) -> bool:
    """Mat-vec kernels finish in shared memory, so they can quantise their output and take part in a deferred norm."""
    return kernel.name.startswith("matvec")


def epilogue_forms(all_matvec: bool) -> Sequence[str]:
    """Those in which a matmul can write the next one's input."""
    return FORMS[:3] if all_matvec else FORMS[:2]


def matmul_groups(variant: Variant, rows: int, columns: int, splits: int) -> tuple[int, int, int]:
    down, across = ceil_div(rows, variant.constants["tile_rows"]), ceil_div(columns, variant.constants["tile_columns"])
    # Neighbouring workgroups of a wide matmul share their weights, which then come from memory once.
    lone_picks = variant.constants.get("picks_per_input") and variant.constants["tile_columns"] == 1
    return (down, across, splits) if is_matvec(variant.kernel) and not lone_picks else (across, down, splits)


@dataclass(frozen=True)
class Inputs:
    """Activations in each form that their matmul asked for. With `squares`, it must finish their RMSNorm."""

    by_form: Mapping[str, Buffer]
    squares: Buffer | None = None
    epsilon: float = 0.0

    def norm_arguments(self, depth: int) -> dict[str, Argument]:
        if self.squares is None:
            return {}
        return {"squares": self.squares, "inverse_depth": 1 / depth, "epsilon": self.epsilon}


class Consumer(Protocol):
    """What a producer of activations must know of the matmuls that read them."""

    forms: list[str]
    defers_norm: bool


class Needs:
    """Of several matmuls together."""

    def __init__(self, consumers: Sequence[Consumer]) -> None:
        self.forms = sorted({form for each in consumers for form in each.forms})
        self.defers_norm = all(each.defers_norm for each in consumers)


@dataclass(frozen=True)
class Epilogue:
    """Constants and arguments of glsl/epilogue.glsl."""

    constants: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Argument] = field(default_factory=dict)

    @staticmethod
    def storing(outputs: Buffer, width: int) -> "Epilogue":
        return Epilogue({"epilogue": EPILOGUES.index("store")}, {"outputs": outputs, "output_width": width})


class Product:
    """A matmul whose kernels have been chosen. Its properties say what the ops around it can ask of it."""

    def __init__(self, planner: Planner, matrix: Matrix, columns: int, epilogue: str, label: str) -> None:
        self._planner, self.matrix, self.rows, self.columns, self.label = planner, matrix, matrix.rows, columns, label
        # Segments run side by side, so each is planned as a part of the whole.
        types = [segment.type for segment in matrix.segments]
        mixed = len(set(types)) > 1
        self._ops = [MatMul(type, matrix.rows, columns, matrix.depth, epilogue, mixed=mixed) for type in types]
        plans = [planner.plan(op) for op in self._ops]
        self.forms = sorted({plan.kernel.input for plan in plans})
        self.all_matvec = all(is_matvec(plan.kernel) for plan in plans)
        self.defers_norm = self.all_matvec and all(plan.defer_norm and plan.fuse for plan in plans)
        self.splits = 1
        if not any(is_matvec(plan.kernel) for plan in plans):
            self.splits = plans[0].dispatches[0].constants.get("split_k", 1)
        self.fuses = self.splits == 1 and all(plan.fuse for plan in plans)

    @property
    def share_floats(self) -> int:
        return self.columns * self.matrix.rows

    def parts(self) -> Iterator[tuple[MatMul, Segment, dict[str, int]]]:
        """The segments, cut where a plan's tail begins, each with the constants in which it departs from the plan."""
        for op, segment in zip(self._ops, self.matrix.segments, strict=True):
            constants = self._planner.plan(op).dispatches[0].constants
            before = min(max(op.m - constants.get("tail_rows", 0) - segment.first_row, 0), segment.rows)
            if before:
                yield op, segment.part(0, before), {}
            if before < segment.rows:
                yield op, segment.part(before, segment.rows - before), {"tile_columns": constants["tile_columns"] // 2}

    def fused(self, inputs: Inputs, epilogue: Epilogue) -> list[Launch]:
        bias = self.matrix.bias
        constants = {**epilogue.constants, "biased": bias is not None}
        return self._launches(inputs, constants, {**epilogue.arguments, "bias": bias})

    def unfused(self, inputs: Inputs, shares: Buffer, column_stride: int = 0, split_stride: int = 0) -> list[Launch]:
        """Leaves the splits' sums in `shares`, without the bias. By default the splits lie one after another."""
        strides = {"output_width": column_stride or self.matrix.rows, "split_stride": split_stride or self.share_floats}
        arguments: dict[str, Argument] = {"outputs": shares, **strides}
        return self._launches(inputs, {"epilogue": EPILOGUES.index("store"), "biased": False}, arguments)

    def _launches(
        self, inputs: Inputs, constants: Mapping[str, Any], arguments: Mapping[str, Argument]
    ) -> list[Launch]:
        depth, launches = self.matrix.depth, []
        common = {"splits": self.splits, **arguments, **inputs.norm_arguments(depth)}
        for op, segment, narrowed in self.parts():
            first_column = 0
            for chunk, dispatch in enumerate(self._planner.plan(op).dispatches):
                implied = {**tile_layout(op.type, depth), **constants, "ends_norm": inputs.squares is not None}
                variant = self._planner.variant(op, chunk, **implied, **narrowed)
                own: dict[str, Argument] = {
                    "weights": segment.buffer,
                    "inputs": inputs.by_form[variant.kernel.input],
                    "rows": segment.rows,
                    "first_row": segment.first_row,
                    "columns": dispatch.columns,
                    "first_column": first_column,
                }
                groups = matmul_groups(variant, segment.rows, dispatch.columns, self.splits)
                flops = 2 * segment.rows * dispatch.columns * depth
                launches.append(Launch(variant, groups, common | own, self.label, True, segment.buffer.size, flops))
                first_column += dispatch.columns
        launches[-1].overlaps = False
        return launches
