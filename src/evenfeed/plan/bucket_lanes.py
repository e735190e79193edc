"""Buckets over a dataset in groups, of which each rank opens only some.

Each bucket is laid out as a dataset of its own, on the same line of groups. So its steps are full,
and a rank has about the same part of the line in every bucket.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenfeed.plan.batching import Bucket, Span
from evenfeed.plan.lanes import LaneOrder, Lanes, WeightedLaneOrder
from evenfeed.plan.order import Order, Settled
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import RankRows, Sharding, Split
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of


@dataclass(frozen=True, eq=False)
class BucketLaneOrder(Order):
    """The buckets lie end to end. Each has an order, whose ids are places among its members."""

    whole: LaneOrder
    buckets: list[Bucket]
    orders: list[LaneOrder]
    members: list[Array]

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def settled(self) -> Settled:
        return self.whole.settled

    @cached_property
    def groups(self) -> Ids:
        return np.unique(np.concatenate([order.groups for order in self.orders]))

    @cached_property
    def starts(self) -> Ids:
        return starts_of(np.array([bucket.samples for bucket in self.buckets]))

    def ids(self, epoch: int, positions: Ids) -> Ids:
        ids = np.empty_like(positions)
        numbers = segment_of(self.starts, positions)
        for number in np.unique(numbers).tolist():
            rows = numbers == number
            own = self.orders[number].ids(epoch, positions[rows] - self.starts[number])
            ids[rows] = self.members[number][own]
        return ids

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        return self.whole.draws(positions, ids)


class BucketLanes(Sharding):
    """Hands each step to the lanes of its bucket."""

    fixes_step_size = True

    def __init__(self, order: BucketLaneOrder) -> None:
        columns = zip(order.buckets, order.orders, order.starts.tolist(), strict=True)
        self._by_spec = {bucket.spec: (own.lanes, start) for bucket, own, start in columns}

    def rows(self, span: Span, split: Split) -> RankRows:
        return self._by_spec[span.spec][0].rows(span, split)

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        lanes, start = self._by_spec[span.spec]
        own = lanes.positions(span._replace(start=span.start - start), split, per_batch, rows)
        return np.asarray(start + own)

    def step_positions(self, span: Span) -> Ids:
        return self._by_spec[span.spec][0].step_positions(span)


def in_buckets(
    whole: LaneOrder, buckets: Sequence[Bucket], by_bucket: Array, *, drops: bool
) -> BucketLaneOrder:
    """`by_bucket` lists the ids bucket by bucket, ascending in each."""
    counts = [bucket.samples for bucket in buckets]
    members = np.split(by_bucket, np.cumsum(counts)[:-1])
    if isinstance(whole, WeightedLaneOrder):
        weights = whole.weighted.weights
        totals = np.cumsum([(weights[ids] / weights.max()).sum() for ids in members])
        counts = np.diff(np.round(totals / totals[-1] * whole.weighted.count), prepend=0).tolist()

    kept = BucketLaneOrder(whole.length, whole.seed, whole.shuffle, whole, [], [], [])
    for number, (bucket, ids) in enumerate(zip(buckets, members, strict=True)):
        count = int(counts[number])
        if drops and isinstance(whole, WeightedLaneOrder):
            # The dropped draws would all come from the first lanes, and so bias the rest.
            count -= count % bucket.global_size
        if not count:
            continue
        sizes = np.diff(ids.searchsorted(whole.group_sizes.cumsum()), prepend=0)
        lanes = Lanes(count, (bucket.global_size,), whole.lanes.split)
        order = replace(whole, length=len(ids), group_sizes=sizes, lanes=lanes)
        if isinstance(order, WeightedLaneOrder):
            seed = derive_key(whole.seed, Label.BUCKET, number)
            draws = replace(order.weighted, seed=seed, weights=order.weighted.weights[ids])
            order = replace(order, weighted=draws)
        kept.buckets.append(bucket._replace(samples=count))
        kept.orders.append(order)
        kept.members.append(ids)
    return kept
