"""The order and batching of a dataset in groups, of which each rank opens only some.

The groups are laid end to end, in a seeded order, and that **line** is cut into as many lanes as
the global batch has rows. Row j of every step draws from lane j, so a rank needs only the groups
that its rows' lanes touch, and a step is the same on any number of ranks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenfeed.plan.batching import Cut, FixedBatches
from evenfeed.plan.hashing import Ids, derive_key, digest, hash_counters
from evenfeed.plan.order import Order
from evenfeed.plan.permutation import permute, permute_each
from evenfeed.plan.runs import run_of, starts_of
from evenfeed.plan.split import Split, clamp


def own_lanes(lanes: int, samples: int, split: Split) -> range:
    """The lanes of a rank's rows that hold any sample; else the first, to make filler of."""
    share = split.block_rows(lanes) * split.micro_batches
    first = split.rank * share
    return range(first, min(first + share, lanes, samples)) or range(1)


@dataclass(frozen=True, eq=False)
class LaneOrder(Order):
    group_sizes: Ids
    lanes: int
    split: Split

    @cached_property
    def source(self) -> str:
        return f"partitioned in {len(self.group_sizes)} groups ({digest(self.group_sizes)})"

    @cached_property
    def groups(self) -> Ids:
        """Those that this rank opens, in their numbered order."""
        own = own_lanes(self.lanes, self.length, self.split)
        start, stop = self._lane_starts(np.array([own.start, own.stop]))
        first, last = run_of(self._line_starts, np.array([start, stop - 1]))
        touched = np.sort(self._line[first : last + 1])
        groups: Ids = touched[self.group_sizes[touched] > 0]
        return groups

    def ids(self, epoch: int, positions: Ids) -> Ids:
        depths, lanes = np.divmod(positions, self.lanes)
        if self.shuffle:
            keys = hash_counters(derive_key(self.seed, epoch, "lane"), lanes)
            size, longer = divmod(self.length, self.lanes)
            for chosen, lane_size in ((lanes < longer, size + 1), (lanes >= longer, size)):
                depths[chosen] = permute_each(depths[chosen], lane_size, keys[chosen])
        places = self._lane_starts(lanes) + depths
        at = run_of(self._line_starts, places)
        ids: Ids = self._first_ids[self._line[at]] + places - self._line_starts[at]
        return ids

    def indices(self, ids: Ids) -> Ids:
        first_ids, first_indices = self._opened
        at = run_of(first_ids, ids)
        indices: Ids = first_indices[at] + ids - first_ids[at]
        return indices

    def _lane_starts(self, lanes: Ids) -> Ids:
        size, longer = divmod(self.length, self.lanes)
        return lanes * size + np.minimum(lanes, longer)

    @cached_property
    def _line(self) -> Ids:
        """The same in every epoch, so that groups are opened once."""
        groups = np.arange(len(self.group_sizes))
        return (
            permute(groups, len(groups), derive_key(self.seed, "line")) if self.shuffle else groups
        )

    @cached_property
    def _line_starts(self) -> Ids:
        return starts_of(self.group_sizes[self._line])

    @cached_property
    def _first_ids(self) -> Ids:
        return starts_of(self.group_sizes)

    @cached_property
    def _opened(self) -> tuple[Ids, Ids]:
        return self._first_ids[self.groups], starts_of(self.group_sizes[self.groups])


@dataclass(frozen=True)
class LaneBatches(FixedBatches):
    """Every step has the full shape, so that a row stays with its rank."""

    length: int  # of the line; `samples` is less if a sampler drops some

    def cut(self, epoch: int, offset: int, split: Split) -> Cut:
        size, rows = (
            min(self.global_size, self.samples - offset),
            split.block_rows(self.global_size),
        )
        share = rows * split.micro_batches
        real = clamp(size - split.rank * share, share)
        # Filler repeats the rank's own rows, or those of the first step: it has no others open.
        own = own_lanes(self.global_size, self.length, split)
        return Cut(size, rows, real, own.start + (offset if real else 0), 0, real or len(own))
