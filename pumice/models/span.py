"""What the scheduler asks of a model in one step. Integers only."""

from collections.abc import Sequence
from dataclasses import dataclass

# Stands for the token that the slot sampled last, which may still be on the device.
LAST_SAMPLED = -1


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
