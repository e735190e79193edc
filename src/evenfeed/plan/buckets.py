"""Steps of varying size: an epoch is a few buckets, each with a batch size and a spec.

The buckets lie end to end in the order, and so do their steps. A keyed permutation of those
steps says whose turn it is. An offset counts steps here, since they differ in size.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenfeed.plan.batching import Cut, LastBatch, cut_step
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.order import Order
from evenfeed.plan.permutation import permute, permute_within
from evenfeed.plan.runs import run_of, starts_of
from evenfeed.plan.split import Split

_TURNS_AT_ONCE = 256


class Bucket(NamedTuple):
    samples: int
    global_size: int
    spec: Any


class VariableBatching(ABC):
    """What a loader takes as `batching=`."""

    @abstractmethod
    def _lay_out(
        self, order: Order, samples: int, last: LastBatch
    ) -> tuple[Order, "BucketBatches"]:
        """Buckets for the first `samples` positions, and the order in which they lie."""

    @abstractmethod
    def _check_split(self, split: Split, *, uneven: bool) -> None:
        """Raise unless these ranks and micro-batches can share the steps."""


@dataclass(frozen=True, eq=False)
class BucketOrder(Order):
    """Each sample has a bucket for good, and is shuffled within it."""

    members: Ids  # the ids, bucket by bucket
    counts: Ids

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if self.shuffle:
            positions = permute_within(positions, self.counts, self.seed, epoch, "bucket")
        return self.members[positions]


class BucketBatches:
    stride = 1

    def __init__(
        self,
        name: str,
        buckets: Sequence[Bucket],
        order: Order,
        last_batch: LastBatch,
        *,
        keeps_last: bool = False,
        lengths: NDArray[Any] | None = None,
    ) -> None:
        """With `keeps_last`, the last step is not shuffled with the others."""
        self.name, self.last_batch, self.lengths = name, last_batch, lengths
        self.buckets = buckets
        self.samples = sum(bucket.samples for bucket in buckets)
        self.global_size = max(bucket.global_size for bucket in buckets)
        self._counts = np.array([bucket.samples for bucket in buckets], np.int64)
        self._sizes = np.array([bucket.global_size for bucket in buckets], np.int64)
        steps = (
            self._counts // self._sizes if last_batch == "drop" else -(-self._counts // self._sizes)
        )
        self._starts, self._first_steps = starts_of(self._counts), starts_of(steps)
        self._steps = int(steps.sum())
        self._seed = order.seed
        self._shuffled = (
            int(steps[:-1].sum() if keeps_last else self._steps) if order.shuffle else 0
        )
        self._turns: dict[tuple[int, int], list[list[int]]] = {}

    def steps_after(self, offset: int) -> int:
        return max(self._steps - offset, 0)

    def cut(self, epoch: int, offset: int, split: Split) -> Cut:
        bucket, start, size = self._turn(epoch, offset)
        shape = self.buckets[bucket].global_size if self.last_batch == "pad" else size
        return cut_step(start, size, shape, split)

    def positions(self, epoch: int, offset: int) -> Ids:
        _, start, size = self._turn(epoch, offset)
        return np.arange(start, start + size, dtype=np.int64)

    def spec(self, epoch: int, offset: int) -> Any:
        return self.buckets[self._turn(epoch, offset)[0]].spec

    def _turn(self, epoch: int, offset: int) -> list[int]:
        """A step's bucket, its first position, and its real samples."""
        within = offset % _TURNS_AT_ONCE
        key, known = (epoch, offset - within), self._turns
        turns = known.get(key)
        if turns is None:
            turns = self._work_out_turns(*key)
            # A run of steps and the workers ahead of it straddle a few. Rebinding needs no lock.
            self._turns = dict([*list(known.items())[-3:], (key, turns)])
        return turns[within]

    def _work_out_turns(self, epoch: int, first: int) -> list[list[int]]:
        steps = np.arange(first, min(first + _TURNS_AT_ONCE, self._steps), dtype=np.int64)
        moves, key = steps < self._shuffled, derive_key(self._seed, epoch, "steps")
        steps[moves] = permute(steps[moves], self._shuffled, key)
        buckets = run_of(self._first_steps, steps)
        taken = (steps - self._first_steps[buckets]) * self._sizes[buckets]
        sizes = np.minimum(self._sizes[buckets], self._counts[buckets] - taken)
        turns: list[list[int]] = np.stack(
            [buckets, self._starts[buckets] + taken, sizes], 1
        ).tolist()
        return turns
