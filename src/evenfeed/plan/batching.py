"""How the positions of an epoch are cut into steps."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from evenfeed.plan.hashing import Ids
from evenfeed.plan.split import Split, ceil_div, clamp

LastBatch = Literal["short", "pad", "drop"]


class Cut(NamedTuple):
    """One step, as one rank sees it.

    The rank's row j is at position `base + (shift + j) % period`, so filler wraps around.
    """

    size: int  # real samples of all ranks
    rows: int  # in each block, filler included
    real: int  # of this rank's rows; they come first
    base: int
    shift: int
    period: int


@dataclass(frozen=True)
class FixedBatches:
    """Steps of `global_size` samples over the first `samples` positions of the order."""

    samples: int
    global_size: int
    last_batch: LastBatch

    def steps_after(self, offset: int) -> int:
        """How many steps remain once `offset` positions are consumed."""
        return self._steps_in(self.samples - offset)

    def cut(self, offset: int, split: Split) -> Cut:
        size = min(self.global_size, self.samples - offset)
        rows = ceil_div(self.global_size if self.last_batch == "pad" else size, split.blocks)
        share = rows * split.micro_batches
        before = split.rank * share
        return Cut(size, rows, clamp(size - before, share), offset, before, size)

    def positions(self, offset: int) -> Ids:
        """Those of the step's real samples, in the order of the ranks."""
        return np.arange(offset, min(offset + self.global_size, self.samples), dtype=np.int64)

    def _steps_in(self, positions: int) -> int:
        if self.last_batch == "drop":
            return max(positions, 0) // self.global_size
        return ceil_div(max(positions, 0), self.global_size)
