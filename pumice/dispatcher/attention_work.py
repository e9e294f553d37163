"""Cuts a step's attention into the items that glsl/attention.glsl reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.kernels.kernel import ceil_div, round_up
from pumice.kernels.ops import PAGE_TOKENS

MAX_SPLITS = 64
MERGED_SPLITS = 16  # in one trip to memory, as in the shader
WRITING_TRIPS = 0.25  # to write as many rows as one trip merges
ASSUMED_CORES = 16  # where the driver does not say


class Queries(NamedTuple):
    """Consecutive tokens of one sequence."""

    first_column: int
    tokens: int
    position: int
    pages: Sequence[int]
    pages_at: int  # where the step's page list has them
    keys: int = 0  # if set, there are so many and none is hidden by causality
    # The keys that an earlier dispatch has taken, where its results for these rows are, and how many each row has.
    prefix_keys: int = 0
    prefix_at: int = 0
    prefix_splits: int = 0


class Prefix(NamedTuple):
    """Neighbouring sequences, of one token each, whose first keys are on the same pages."""

    sequences: range
    keys: int


class Item(NamedTuple):
    """As in the shader."""

    first_row: int
    rows: int
    position_offset: int
    first_key: int
    end_key: int
    pages_at: int
    first_page: int
    results_at: int
    split: int
    splits: int
    prefix_at: int
    prefix_splits: int


ITEM_WORDS = len(Item._fields)


@dataclass(frozen=True)
class WorkPlan:
    """How one kernel's work is cut."""

    group: int
    window: int
    block_rows: int
    split_keys: int  # up to so many are never split
    wanted_items: int  # enough to fill the device
    # What a workgroup gets done in one trip to memory: the keys that it reads, or the rows that it merges.
    block_keys: int
    merged_rows: float
    least_rows: int  # of an item, where cores would otherwise be idle

    @staticmethod
    def of(constants: Mapping[str, Any], cores: int) -> "WorkPlan":
        wanted = (cores or ASSUMED_CORES) * constants["groups_per_core"] // constants["kv_heads"]
        return WorkPlan(
            group=constants["group"],
            window=constants["window"],
            block_rows=constants["block_rows"],
            split_keys=round_up(max(1, constants["split_keys"]), PAGE_TOKENS),
            wanted_items=wanted,
            block_keys=constants["block_keys"],
            merged_rows=2 * constants["workgroup"] / constants["head_size"],
            least_rows=constants.get("least_rows", constants["block_rows"]),
        )

    def capacity(self, tokens: int, sequences: int) -> int:
        """The most items that so many tokens make."""
        blocks = (tokens * self.group + sequences * (self.block_rows - 1)) // self.block_rows
        return min(blocks, tokens * ceil_div(self.group, self.block_rows)) + self.wanted_items

    def items(self, sequences: Sequence[Queries], always_partial: bool = False) -> list[Item]:
        """Longest first, so that short ones fill the tail."""
        group, item_rows, blocks = self.group, self._item_rows(sequences), []
        for each in sequences:
            for row in range(0, each.tokens * group, item_rows):
                rows = min(item_rows, each.tokens * group - row)
                seen = self._keys(each, row // group, (row + rows - 1) // group)
                blocks.append((len(seen), seen.stop, row, rows, each))
        blocks.sort(key=lambda block: -block[0])
        fair_share = ceil_div(sum(block[0] for block in blocks), max(self.wanted_items, 1))
        items, results_at = [], 0
        for keys, end, row, rows, each in blocks:
            starts = range(end - keys, end, self._split_length(keys, fair_share))
            place = each.first_column * group + row, rows, (each.position - each.first_column) & 0xFFFFFFFF
            prefix = each.prefix_at + row * each.prefix_splits, each.prefix_splits
            for split, start in enumerate(starts):
                own_keys = start, min(end, start + starts.step), each.pages_at, each.pages[start // PAGE_TOKENS]
                items.append(Item(*place, *own_keys, results_at, split, len(starts), *prefix))
            if always_partial or each.prefix_splits or len(starts) > 1:
                results_at += rows * len(starts)
        return items

    def prefix_items(
        self, sequences: Sequence[Queries], prefixes: Sequence[Prefix]
    ) -> tuple[list[Item], list[Queries]]:
        """Reads each prefix once, as if its sequences were one prompt. Also returns the sequences, told of that."""
        joined = [sequences[run.start]._replace(tokens=len(run), position=keys, keys=keys) for run, keys in prefixes]
        items, told = self.items(joined, always_partial=True), list(sequences)
        by_row = {item.first_row: item for item in items}
        for run, keys in prefixes:
            first = by_row[sequences[run.start].first_column * self.group]
            for index in run:
                at = first.results_at + (index - run.start) * self.group * first.splits
                told[index] = told[index]._replace(prefix_keys=keys, prefix_at=at, prefix_splits=first.splits)
        return items, told

    def _keys(self, sequence: Queries, first_token: int, last_token: int) -> range:
        """Those that these tokens see, from the start of a page."""
        position = sequence.position + 1
        first = max(0, position + first_token - self.window) if self.window else sequence.prefix_keys
        return range(first & -PAGE_TOKENS, sequence.keys or position + last_token)

    def _item_rows(self, sequences: Sequence[Queries]) -> int:
        """One workgroup merges all of an item's rows. So where lone tokens leave cores idle, fewer can be faster."""
        can_gain = self.block_rows > max(self.merged_rows, self.least_rows)
        few = 0 < 2 * len(sequences) <= self.wanted_items
        if not (can_gain and few and all(each.tokens == 1 for each in sequences)):
            return self.block_rows
        lengths = [len(self._keys(each, 0, 0)) for each in sequences]
        even_shares = {ceil_div(self.group, blocks) for blocks in range(1, self.group + 1)}
        fewer = sorted((rows for rows in even_shares if self.least_rows <= rows < self.block_rows), reverse=True)
        return min([self.block_rows, *fewer], key=lambda rows: self._trips(lengths, rows))

    def _trips(self, lengths: Sequence[int], rows: int) -> float:
        """Of the slowest item, if each has so many rows. Items that do not all run at once are ruled out."""
        blocks, longest = ceil_div(self.group, rows), max(lengths)
        if blocks * len(lengths) > self.wanted_items:
            return math.inf
        fair_share = ceil_div(blocks * sum(lengths), self.wanted_items)
        splits = [ceil_div(keys, self._split_length(keys, fair_share)) for keys in lengths]
        if blocks * sum(splits) > self.wanted_items and rows < self.block_rows:
            return math.inf
        merging = ceil_div(max(splits), MERGED_SPLITS) * (max(splits) > 1)
        reading = ceil_div(self._split_length(longest, fair_share), self.block_keys)
        return reading + math.ceil(rows / self.merged_rows) * (merging + WRITING_TRIPS)

    def _split_length(self, keys: int, fair_share: int) -> int:
        """A merge costs about the same for few splits as for many, so what is cut at all is cut finely."""
        if keys <= self.split_keys:
            return keys
        # Mostly rounded down, since one item past what fills the device would wait for a wave of its own.
        splits = min(int(keys / fair_share + 0.2), ceil_div(4 * keys, self.split_keys), MAX_SPLITS)
        return round_up(ceil_div(keys, max(splits, 1)), PAGE_TOKENS)
