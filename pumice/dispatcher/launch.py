"""One dispatch, described in full before anything is built or recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from pumice.device_facts import DeviceFacts
from pumice.gpu.commands import Argument
from pumice.heuristics import Overrides, Plan, select
from pumice.kernels.binaries import binary_name
from pumice.kernels.kernel import Kernel
from pumice.kernels.ops import Op, RowOp

# The host reads these, and pipelines that differ only in them are the same.
HOST_CONSTANTS = {"split_k", "groups_per_core", "split_keys", "least_rows", "tail_rows"}


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel as one plan uses it. `constants` has those that rules chose and those that the op implies."""

    op: Op
    plan: Plan
    kernel: Kernel
    chosen: Mapping[str, Any]
    constants: Mapping[str, Any]
    key: tuple[str, tuple[tuple[str, Any], ...]]  # equal for variants that share a pipeline


@dataclass(slots=True)
class Launch:
    variant: Variant
    groups: Sequence[int]
    arguments: Mapping[str, Argument]
    label: str = ""
    overlaps: bool = False  # the next launch does not wait for this one
    bytes: int = 0  # that it must read, and the arithmetic it must do, for reports
    flops: int = 0
    # Runs this launch's pipeline on small inputs and returns its error as a multiple of what is allowed.
    # Left out, the check for the op is used.
    check: Callable[[Any, "Launch"], float] | None = field(default=None, repr=False)


def side_by_side(*chains: Sequence[Launch]) -> list[Launch]:
    """Chains that share their waits. None may write a buffer that another uses."""
    staged: list[tuple[int, Launch]] = []
    for chain in chains:
        waits = accumulate((not launch.overlaps for launch in chain), initial=0)
        staged += zip(waits, chain, strict=False)
    staged.sort(key=lambda each: each[0])
    for (stage, launch), (next_stage, _) in pairwise(staged):
        launch.overlaps = stage == next_stage
    return [launch for _, launch in staged]


class Planner:
    """Remembers the selector's answers. Needs no device, so it also plans for an absent one."""

    def __init__(self, facts: DeviceFacts, overrides: Overrides) -> None:
        self.facts, self.overrides = facts, overrides
        self.plans: dict[Op, Plan] = {}
        self._variants: dict[Any, Variant] = {}

    def plan(self, op: Op) -> Plan:
        if op not in self.plans:
            self.plans[op] = select(self.facts, op, self.overrides)
        return self.plans[op]

    def variant(self, op: Op, chunk: int = 0, **implied: Any) -> Variant:
        memo = (op, chunk, *implied.items())
        if memo not in self._variants:
            plan = self.plan(op)
            dispatch = plan.dispatches[chunk]
            constants = {**dispatch.constants, **implied}
            built_in = sorted(item for item in constants.items() if item[0] not in HOST_CONSTANTS)
            key = (binary_name(dispatch.kernel, constants), tuple(built_in))
            self._variants[memo] = Variant(op, plan, dispatch.kernel, dispatch.constants, constants, key)
        return self._variants[memo]

    def row_variant(self, name: str, n: int, k: int, **implied: Any) -> Variant:
        return self.variant(RowOp(name, n, k), **implied)
