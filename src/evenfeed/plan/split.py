"""How a step is shared out among ranks and micro-batches."""

from typing import NamedTuple


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def clamp(value: int, most: int) -> int:
    return min(max(value, 0), most)


class Split(NamedTuple):
    """A step is cut into equal blocks of rows. Rank r takes blocks r * micro_batches onward."""

    rank: int
    world_size: int
    micro_batches: int
    # For collators that merge rows: a batch keeps its real rows, or one of filler if it has none.
    trims_filler: bool = False

    @property
    def blocks(self) -> int:
        return self.world_size * self.micro_batches

    def rows_kept(self, rows: int, real: int) -> int:
        return max(real, 1) if self.trims_filler else rows
