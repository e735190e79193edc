"""Which positions of an epoch make each step. A batching knows nothing of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from evenfeed.plan.order import Order
from evenfeed.plan.permutation import permute
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.util.arrays import Array, Ids, ceil_div, pieces, segment_of, starts_of
from evenfeed.util.recent import Recent

LastBatch = Literal["short", "pad", "drop"]
# Each stage is a first update and a global batch size. The first stage begins at update 0.
Ramp = Sequence[tuple[int, int]]
FIXED = "fixed"

_SPANS_AT_ONCE = 256
_CACHED_CHUNKS = 4  # The trainer and the workers ahead of it are in different chunks.


class Span(NamedTuple):
    """One step: `size` positions from `start`. Only a partial step is below its `full_size`."""

    start: int
    size: int
    full_size: int
    padded: bool
    epoch: int
    spec: Any = None
    # A step may list its positions instead. They are then all before `start`.
    listed: Ids | None = None


class Bucket(NamedTuple):
    samples: int
    global_size: int
    spec: Any


class Batching(ABC):
    """Cuts `samples` positions into steps.

    A step is named by its offset, which is how much of the epoch is consumed when it begins.
    """

    stride = 1  # Each step moves the offset this far.
    epochs_differ = False  # With this, only a `VaryingPlan` can count its steps.
    # A batching that sorts the ids into buckets has each id's bucket, and may have its tokens.
    assigned: Array | None = None
    lengths: Array | None = None

    def __init__(self, name: str, buckets: Sequence[Bucket], last_batch: LastBatch) -> None:
        self.name = name
        self.buckets = buckets
        self.last_batch = last_batch
        self.samples = sum(bucket.samples for bucket in buckets)
        self.global_size = max((bucket.global_size for bucket in buckets), default=1)

    @abstractmethod
    def steps_after(self, offset: int) -> int: ...

    @abstractmethod
    def span(self, epoch: int, offset: int) -> Span: ...

    def samples_before(self, epoch: int, offset: int) -> int:
        """How many positions of a sequential order the steps before this one depend on."""
        return self.span(epoch, offset).start if offset else 0

    def knows(self, order: Order, epoch: int, offset: int) -> bool:
        """Whether this step can still be worked out, after a resume with other weights."""
        return order.knows(epoch, self.samples_before(epoch, offset))

    def save(self, epoch: int, offset: int) -> dict[str, Any]:
        """What a state needs of the samples that wait in buckets there, if any can."""
        return {}


class FixedBatches(Batching):
    """Steps of one size. An offset counts positions, so it outlives a change of that size."""

    def __init__(self, samples: int, global_size: int, last_batch: LastBatch) -> None:
        super().__init__(FIXED, [Bucket(samples, global_size, None)], last_batch)
        self.stride = global_size

    def steps_after(self, offset: int) -> int:
        return _count_steps(max(self.samples - offset, 0), self.global_size, self.last_batch)

    def span(self, epoch: int, offset: int) -> Span:
        size = min(self.global_size, self.samples - offset)
        return Span(offset, size, self.global_size, self.last_batch == "pad", epoch)


class BucketBatches(Batching):
    """Steps of varying size. An offset counts steps.

    The buckets lie end to end in the order, and so do their steps. A keyed permutation shuffles
    those steps, so their number is known ahead and any of them is found at once. Under a
    sequential order only the sizes and specs are shuffled: each step begins where the last ended.
    """

    def __init__(
        self,
        name: str,
        buckets: Sequence[Bucket],
        order: Order,
        last_batch: LastBatch,
        *,
        keeps_last: bool = False,
        assigned: Array | None = None,
        lengths: Array | None = None,
    ) -> None:
        """With `keeps_last`, the last bucket is not shuffled with the others."""
        super().__init__(name, buckets, last_batch)
        self.assigned = assigned
        self.lengths = lengths

        steps = [_count_steps(bucket.samples, bucket.global_size, last_batch) for bucket in buckets]
        shuffled = steps[:-1] if keeps_last else steps
        self._steps = sum(steps)
        self._shuffled_steps = sum(shuffled) if order.shuffle else 0
        self._first_steps = starts_of(np.array(steps, np.int64))
        self._seed = order.seed
        self._is_sequential = order.is_sequential
        self._sizes = np.array([bucket.global_size for bucket in buckets], np.int64)
        self._samples = np.array([bucket.samples for bucket in buckets], np.int64)
        self._starts = starts_of(self._samples)
        self._chunks: Recent[list[list[int]]] = Recent(_CACHED_CHUNKS)
        # A worker gets a copy of these, and so need not add up an epoch's steps again.
        self._chunk_starts: dict[int, Ids] = {}

    def steps_after(self, offset: int) -> int:
        return max(self._steps - offset, 0)

    def span(self, epoch: int, offset: int) -> Span:
        within = offset % _SPANS_AT_ONCE
        key = (epoch, offset - within)
        chunk = self._chunks.recall(key, partial(self._find_steps, *key))
        number, start, size = chunk[within]
        _, full_size, spec = self.buckets[number]
        return Span(start, size, full_size, self.last_batch == "pad", epoch, spec)

    def _find_steps(self, epoch: int, first: int) -> list[list[int]]:
        """For the offsets from `first` on, each one's bucket, first position and size."""
        buckets, starts, sizes = self._locate(epoch, slice(first, first + _SPANS_AT_ONCE))
        if self._is_sequential:
            starts = self._starts_of_chunks(epoch)[first // _SPANS_AT_ONCE] + starts_of(sizes)
        return list(np.column_stack([buckets, starts, sizes]).tolist())

    def _locate(self, epoch: int, offsets: slice) -> tuple[Ids, Ids, Ids]:
        steps = np.arange(offsets.start, min(offsets.stop, self._steps), dtype=np.int64)
        moves = steps < self._shuffled_steps
        key = derive_key(self._seed, epoch, Label.STEPS)
        steps[moves] = permute(steps[moves], self._shuffled_steps, key)
        buckets = segment_of(self._first_steps, steps)
        taken = (steps - self._first_steps[buckets]) * self._sizes[buckets]
        sizes = np.minimum(self._sizes[buckets], self._samples[buckets] - taken)
        return buckets, self._starts[buckets] + taken, sizes

    def _starts_of_chunks(self, epoch: int) -> Ids:
        known = self._chunk_starts
        if epoch in known:
            return known[epoch]
        totals = []
        for piece in pieces(self._steps):
            sizes = self._locate(epoch, piece)[2]
            totals.append(np.add.reduceat(sizes, np.arange(0, len(sizes), _SPANS_AT_ONCE)))
        starts = starts_of(np.concatenate(totals))
        # Threads share this cache. Replacing the dict needs no lock, unlike editing it.
        self._chunk_starts = dict([*known.items(), (epoch, starts)][-_CACHED_CHUNKS:])
        return starts


def _count_steps(samples: int, size: int, last_batch: LastBatch) -> int:
    return samples // size if last_batch == "drop" else ceil_div(samples, size)
