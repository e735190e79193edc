"""The order and sharding of a dataset in groups, of which each rank opens only some.

The groups are laid end to end in a seeded order, and that **line** is cut into equal **lanes**.
Position p draws from lane `p % lanes`, and a step's rows are sorted by lane before they are dealt
to the ranks. A rank therefore needs only the groups that its lanes touch, and a step is the same
on any number of ranks.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evenfeed.plan.batching import Span
from evenfeed.plan.filing import sorted_by_file
from evenfeed.plan.order import Order, Settled, WeightedOrder, draw_in_block
from evenfeed.plan.permutation import permute, permute_each
from evenfeed.plan.seeds import Label, derive_key, digest, hash_counters
from evenfeed.plan.sharding import RankRows, Sharding, Split
from evenfeed.plan.weights import CumulativeShares
from evenfeed.util.arrays import Array, Ids, SegmentMap, ceil_div, clamp, segment_of, starts_of


class Lanes(Sharding):
    """Every step has its full shape, so that a lane stays with its rank."""

    fixes_step_size = True

    def __init__(self, length: int, step_sizes: tuple[int, ...], split: Split) -> None:
        """`length` is how many positions the lanes have between them."""
        self.length = length
        self.split = split
        # With this many lanes, a full step of any size takes equally many rows from each.
        self.count = math.gcd(*step_sizes)
        touched = []
        for size in step_sizes:
            rows = _own_rows(size, split)
            depth = size // self.count
            if rows:
                touched += [rows.start // depth, ceil_div(rows.stop, depth)]
        own = range(min(touched, default=0), min(max(touched, default=0), length))
        # A rank with no sample of its own makes its filler from the first lane.
        self.own = own or range(1)

    def starts(self, lanes: Ids) -> Ids:
        """Where lanes begin on the line. The first lanes are one longer than the rest."""
        size, longer = divmod(self.length, self.count)
        return lanes * size + np.minimum(lanes, longer)

    def rows(self, span: Span, split: Split) -> RankRows:
        own = _own_rows(span.full_size, split)
        real = len(own) if span.size == span.full_size else len(self._real_positions(span, own))
        return RankRows(span.size, split.batch_rows(span.full_size), real)

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        # Filler repeats the rank's own rows, or else the start of its lanes. Nothing else is open.
        real = self._real_positions(span, _own_rows(span.full_size, split))
        if len(real):
            return real[rows % len(real)]
        return self.own.start + rows % len(self.own)

    def step_positions(self, span: Span) -> Ids:
        return self._real_positions(span, range(span.full_size))

    def _real_positions(self, span: Span, rows: range) -> Ids:
        lanes, depths = np.divmod(np.arange(rows.start, rows.stop), span.full_size // self.count)
        offsets: Ids = depths * self.count + lanes
        return span.start + offsets[offsets < span.size]


def _own_rows(size: int, split: Split) -> range:
    """The rank's real rows in a full step."""
    share = split.batch_rows(size) * split.micro_batches
    first = split.rank * share
    return range(first, first + clamp(size - first, share))


@dataclass(frozen=True, eq=False)
class LaneOrder(Order):
    """Every id once. The line is the same in each epoch, so that groups are opened only once."""

    group_sizes: Ids
    lanes: Lanes
    # If groups share files, this has a row of file numbers for each, and the line keeps to those.
    files: Ids | None = field(default=None, kw_only=True)

    has_each_id_once = True
    has_neighbours = True

    @cached_property
    def name(self) -> str:
        return _describe_groups(self.group_sizes, self.files)

    @property
    def settled(self) -> Settled:
        return {} if self.files is None else {"by_file": True}

    @cached_property
    def groups(self) -> Ids:
        """The groups that this rank opens, in ascending order."""
        first, last = segment_of(self._line_to_ids.starts, self._own_ends())
        touched = np.sort(self._line[first : last + 1])
        return touched[self.group_sizes[touched] > 0]

    def ids(self, epoch: int, positions: Ids) -> Ids:
        depths, lanes = np.divmod(positions, self.lanes.count)
        if self.shuffle:
            keys = hash_counters(derive_key(self.seed, epoch, Label.LANE), lanes)
            size, longer = divmod(self.length, self.lanes.count)
            for chosen, lane_size in ((lanes < longer, size + 1), (lanes >= longer, size)):
                depths[chosen] = permute_each(depths[chosen], lane_size, keys[chosen])
        return self._line_to_ids(self.lanes.starts(lanes) + depths)

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        return draw_in_block(self._first_ids, self.group_sizes, ids, words)

    def _own_ends(self) -> Ids:
        """The first and the last place on the line that this rank can reach."""
        own = self.lanes.own
        first, stop = self.lanes.starts(np.array([own.start, own.stop]))
        return np.array([first, stop - 1])

    @cached_property
    def _line(self) -> Ids:
        groups = np.arange(len(self.group_sizes))
        if not self.shuffle:
            return groups
        line = permute(groups, len(groups), derive_key(self.seed, Label.LINE))
        return line if self.files is None else sorted_by_file(line, self.files)

    @cached_property
    def _first_ids(self) -> Ids:
        return starts_of(self.group_sizes)

    @cached_property
    def _line_to_ids(self) -> SegmentMap:
        return SegmentMap(starts_of(self.group_sizes[self._line]), self._first_ids[self._line])


@dataclass(frozen=True, eq=False)
class WeightedLaneOrder(LaneOrder):
    """Weighted draws with replacement, by stratified sampling.

    The line is cut by weight, not by samples. Each lane holds as large a share of the weight as it
    has of the draws, so every sample is drawn as often as without lanes, on average.
    """

    weighted: WeightedOrder

    has_each_id_once = False

    @cached_property
    def name(self) -> str:
        return f"{self.weighted.name}, {_describe_groups(self.group_sizes, self.files)}"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        lanes = positions % self.lanes.count
        low = self.lanes.starts(lanes)
        high = self.lanes.starts(lanes + 1)
        points = low + self.weighted.uniform(epoch, positions) * (high - low)
        # Rounding must not carry a draw into the next lane, whose group may be on another rank.
        places = np.minimum(self._first_place(points), self._last_place(high))
        return self._line_to_ids(places)

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        return positions

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        others = super().neighbours(ids, words)
        return np.where(self.weighted.weights[others] > 0, others, ids)

    def _own_ends(self) -> Ids:
        first, last = super()._own_ends()
        return np.array([self._first_place(first), self._last_place(last + 1)])

    def _first_place(self, draws: Array) -> Ids:
        """The place on the line that has the weight just after that many draws."""
        return self._cumulative.search(draws / self.lanes.length, inclusive=True)

    def _last_place(self, draws: Array) -> Ids:
        """The place on the line where the weight of that many draws is used up."""
        return self._cumulative.search(draws / self.lanes.length, inclusive=False)

    @cached_property
    def _cumulative(self) -> CumulativeShares:
        return CumulativeShares(self.weighted.weights, self._line_to_ids)


def _describe_groups(sizes: Ids, files: Ids | None) -> str:
    by_file = "" if files is None else f" by file ({digest(files.ravel())})"
    return f"partitioned in {len(sizes)} groups ({digest(sizes)}){by_file}"
