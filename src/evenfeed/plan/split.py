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
    # For JAX: devices share each block in this many shards, of which this process reads some.
    shards: int = 1
    held: tuple[int, ...] = (0,)
    host: int | None = None  # which then names this process, since all are one rank

    @property
    def blocks(self) -> int:
        return self.world_size * self.micro_batches

    @property
    def name(self) -> str:
        return f"rank {self.rank}" if self.host is None else f"host {self.host}"

    @property
    def pieces(self) -> int:
        """What must divide a step for it to need no filler."""
        return self.blocks * self.shards

    def block_rows(self, size: int) -> int:
        """The fewest that hold a step of `size` samples."""
        return ceil_div(size, self.pieces) * self.shards

    def rows_held(self, rows: int, real: int) -> tuple[int, int]:
        """How many of a block's rows, and of the real ones that they begin with, are read here."""
        shard = rows // self.shards
        own = shard * len(self.held)
        return own, own if real == rows else sum(
            clamp(real - at * shard, shard) for at in self.held
        )

    def describe(self) -> str:
        among = f"{self.world_size} rank(s)"
        if self.shards > 1:
            among = f"{self.world_size * self.shards} devices"
        return (
            among if self.micro_batches == 1 else f"{among} with micro_batches={self.micro_batches}"
        )

    def rows_kept(self, rows: int, real: int) -> int:
        return max(real, 1) if self.trims_filler else rows
