"""What the scheduler asks of a model in one step. Integers only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Stands for the token that the slot sampled last, which may still be on the device.
LAST_SAMPLED = -1


class StateUse(NamedTuple):
    """The cells that a span's recurrent layers read and write. Cell 0 is the empty state."""

    source: int
    saves: Mapping[int, int]  # the cell that takes the state, by the position that the state has reached


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence."""

    slot: int
    tokens: Sequence[int]
    position: int  # of the first token
    pages: Sequence[int]  # the sequence's KV pages in order, up to the one that takes the last token
    logit_rows: int  # how many of the last tokens need logits
    # The same pages in the pool of sliding-window layers, if the model has one. A lone sequence may leave them out.
    twins: Sequence[int] = ()
    states: StateUse | None = None  # if left out, the slot keeps its recurrent state in the cell after its number

    def state_use(self) -> StateUse:
        own = self.slot + 1
        return self.states or StateUse(own if self.position else 0, {self.position + len(self.tokens): own})
