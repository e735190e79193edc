"""The order and batching of a dataset that comes split: each rank has a share of its own.

Ids and positions number the shares end to end. An offset counts as if all shares were equal.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenfeed.plan.batching import Cut, FixedBatches
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.order import Order
from evenfeed.plan.permutation import permute_within
from evenfeed.plan.runs import run_of, starts_of
from evenfeed.plan.split import Split


@dataclass(frozen=True)
class Shares:
    sizes: tuple[int, ...]

    @cached_property
    def lengths(self) -> Ids:
        return np.array(self.sizes, np.int64)

    @cached_property
    def starts(self) -> Ids:
        return starts_of(self.lengths)

    def owners(self, ids: Ids) -> Ids:
        return run_of(self.starts, ids)


@dataclass(frozen=True)
class ShareOrder(Order):
    """Shuffles each share within itself."""

    shares: Shares

    @property
    def source(self) -> str:
        sizes = self.shares.sizes
        return f"presplit in {len(sizes)} shares ({derive_key(*sizes):016x})"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.shuffle:
            return positions
        return permute_within(positions, self.shares.lengths, self.seed, epoch, "share")

    def indices(self, ids: Ids) -> Ids:
        indices: Ids = ids - self.shares.starts[self.shares.owners(ids)]
        return indices


@dataclass(frozen=True)
class ShareBatches(FixedBatches):
    """Each step takes as many samples from every share, and filler once a share is used up."""

    shares: Shares

    def steps_after(self, offset: int) -> int:
        sizes = self.shares.sizes
        decisive = min(sizes) if self.last_batch == "drop" else max(sizes)
        return self._steps_in(decisive * len(sizes) - offset)

    def cut(self, epoch: int, offset: int, split: Split) -> Cut:
        taken, real = self._real(offset)
        most = self.global_size // split.world_size if self.last_batch == "pad" else int(real.max())
        rank, rows = split.rank, split.block_rows(most * split.world_size)
        start, size = int(self.shares.starts[rank]), self.shares.sizes[rank]
        return Cut(int(real.sum()), rows, int(real[rank]), start, taken, size)

    def positions(self, epoch: int, offset: int) -> Ids:
        taken, real = self._real(offset)
        runs = zip(self.shares.starts + taken, real, strict=True)
        return np.concatenate([np.arange(start, start + count) for start, count in runs])

    def _real(self, offset: int) -> tuple[int, Ids]:
        """How far into its share each rank is, and how many real rows each has in this step."""
        ranks = len(self.shares.sizes)
        left = np.maximum(self.shares.lengths - offset // ranks, 0)
        return offset // ranks, np.minimum(left, self.global_size // ranks)
