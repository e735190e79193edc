"""How the positions of an epoch are cut into steps."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evenfeed.plan.hashing import Ids
from evenfeed.plan.split import Split, ceil_div, clamp

LastBatch = Literal["short", "pad", "drop"]
FIXED = "fixed"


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


def cut_step(start: int, size: int, shape: int, split: Split) -> Cut:
    """The one rule: `size` samples from position `start`, in blocks that hold `shape` rows."""
    rows = split.block_rows(shape)
    share = rows * split.micro_batches
    before = split.rank * share
    return Cut(size, rows, clamp(size - before, share), start, before, size)


class Batching(Protocol):
    """A step is named by its offset: how much of the epoch is consumed when it begins."""

    @property
    def name(self) -> str:
        """Identifies the batching in a state."""

    @property
    def samples(self) -> int: ...

    @property
    def global_size(self) -> int:
        """Of the largest step."""

    @property
    def last_batch(self) -> LastBatch: ...

    @property
    def stride(self) -> int:
        """How far a step moves the offset."""

    @property
    def lengths(self) -> NDArray[Any] | None:
        """The tokens in each sample, by id, if they are known."""

    def steps_after(self, offset: int) -> int: ...

    def cut(self, epoch: int, offset: int, split: Split) -> Cut: ...

    def positions(self, epoch: int, offset: int) -> Ids:
        """Those of the step's real samples, in the order of the ranks."""

    def spec(self, epoch: int, offset: int) -> Any: ...


@dataclass(frozen=True)
class FixedBatches:
    """Steps of `global_size` samples over the first `samples` positions of the order."""

    samples: int
    global_size: int
    last_batch: LastBatch

    name = FIXED
    lengths = None

    @property
    def stride(self) -> int:
        return self.global_size

    def steps_after(self, offset: int) -> int:
        return self._steps_in(self.samples - offset)

    def cut(self, epoch: int, offset: int, split: Split) -> Cut:
        size = min(self.global_size, self.samples - offset)
        return cut_step(offset, size, self.global_size if self.last_batch == "pad" else size, split)

    def positions(self, epoch: int, offset: int) -> Ids:
        return np.arange(offset, min(offset + self.global_size, self.samples), dtype=np.int64)

    def spec(self, epoch: int, offset: int) -> None:
        return None

    def _steps_in(self, positions: int) -> int:
        if self.last_batch == "drop":
            return max(positions, 0) // self.global_size
        return ceil_div(max(positions, 0), self.global_size)
