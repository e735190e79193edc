"""How the positions of an epoch are cut into steps, and a step into blocks of rows."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

LastBatch = Literal["short", "pad", "drop"]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Cut(NamedTuple):
    """One step's stretch of the order."""

    start: int
    size: int  # real samples
    rows: int  # in each block, filler included


@dataclass(frozen=True)
class FixedBatches:
    """Steps of `global_size` samples over the first `samples` positions of the order."""

    samples: int
    global_size: int
    last_batch: LastBatch

    def steps_after(self, offset: int) -> int:
        """How many steps remain once `offset` positions are consumed."""
        left = max(self.samples - offset, 0)
        if self.last_batch == "drop":
            return left // self.global_size
        return ceil_div(left, self.global_size)

    def cut(self, start: int, blocks: int) -> Cut:
        size = min(self.global_size, self.samples - start)
        shape = self.global_size if self.last_batch == "pad" else size
        return Cut(start, size, ceil_div(shape, blocks))
