"""What a model's blocks see of the step that is being traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pumice.dispatcher.attention import Cache, Heads, WorkList
from pumice.dispatcher.ops import Ops
from pumice.dispatcher.recurrence import StateWork
from pumice.gpu.memory import Buffer
from pumice.models.rope import Rope


@dataclass(frozen=True)
class Step:
    ops: Ops
    caches: Sequence[Cache]
    rotations: Mapping[Rope, Buffer]
    work: Mapping[Heads, Sequence[WorkList]]
    places: Buffer  # of each token in the caches
    pages: Buffer
    window_places: Buffer  # the same for layers with a sliding window
    positions: Buffer
    tokens: Buffer  # with `last_sampled`, as Ops.embed takes them
    last_sampled: Buffer
    states: Sequence[Buffer]  # the cells of each recurrent layer
    state_work: StateWork
