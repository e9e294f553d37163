"""The operations that kernels implement, by the properties that a rule may look at."""

from dataclasses import dataclass, field
from typing import ClassVar

PAGE_TOKENS = 64


@dataclass(frozen=True)
class MatMul:
    name: ClassVar[str] = "mul_mat"
    type: str  # of the weights: "q4_k", "f16", ...
    m: int  # weight rows, after fusion
    n: int  # columns (tokens)
    k: int
    epilogue: str = "store"  # or "residual", "gated", "rope"
    mixed: bool = field(default=False, kw_only=True)  # some of the m rows are of another type, and run beside these


@dataclass(frozen=True)
class ExpertMatMul(MatMul):
    """`m` counts the rows of all the experts, and `n` is the columns that a busy one is expected to get."""

    experts: int = 1
    merged: int = 1  # picks that a workgroup adds up: all of a token's with the residual epilogue
    tokens: int = 1  # whose picks are merged so


@dataclass(frozen=True)
class Attention:
    name: ClassVar[str] = "flash_attn"
    type: str  # of the cached keys: "f16", "q8_0" or "q4_0"
    head_size: int
    group: int  # query heads per KV head
    n: int  # query tokens of one sequence: 1 for decode, more for a prompt


@dataclass(frozen=True)
class Copy:
    name: ClassVar[str] = "copy"
    type: str
    swap: str  # "none", "0-1", "0-2" or "other": the axis that is contiguous in the source, counted from the innermost
    source_contiguous: bool
    destination_contiguous: bool


@dataclass(frozen=True)
class RowOp:
    """An operation on whole rows, whose kernels differ in little but workgroup size."""

    name: str  # "norm", "finish", "embed", "head_stage", "repack", "sample", ...
    n: int  # rows
    k: int  # their length


Op = MatMul | ExpertMatMul | Attention | Copy | RowOp
