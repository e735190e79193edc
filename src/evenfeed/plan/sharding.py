"""Which rows of a step each rank and micro-batch takes."""

from typing import NamedTuple

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Span
from evenfeed.util.arrays import Ids, ceil_div, clamp


class Split(NamedTuple):
    """Who shares a step. Every rank takes `micro_batches` batches of it, all of one size."""

    rank: int = 0
    world_size: int = 1
    micro_batches: int = 1
    # A collator that merges rows cannot have filler masked. A batch then keeps only its real
    # rows, or one row of filler if it has none.
    trims_filler: bool = False
    # JAX cuts each batch into this many slices for its devices, and this host reads those `held`.
    slices: int = 1
    held: tuple[int, ...] = (0,)
    host: int | None = None

    @property
    def batches(self) -> int:
        """How many batches all ranks together take of one step."""
        return self.world_size * self.micro_batches

    @property
    def divisor(self) -> int:
        """What must divide a step for it to need no filler."""
        return self.batches * self.slices

    @property
    def process_name(self) -> str:
        return f"rank {self.rank}" if self.host is None else f"host {self.host}"

    def batch_rows(self, size: int) -> int:
        """The fewest rows a batch with which all batches hold a step of `size` samples."""
        return ceil_div(size, self.divisor) * self.slices

    def count_held(self, rows: int, real: int) -> tuple[int, int]:
        """How many of a batch's rows, and of the real ones that come first, this host reads."""
        if self.slices == 1:
            return rows, real
        size = rows // self.slices
        return size * len(self.held), sum(clamp(real - i * size, size) for i in self.held)

    def held_rows(self, rows: int) -> Ids:
        """Those that this host reads, if the rank's batches of `rows` rows lie end to end."""
        numbers = np.arange(self.micro_batches * rows, dtype=np.int64)
        return numbers.reshape(self.micro_batches, self.slices, -1)[:, list(self.held)].reshape(-1)

    def rows_kept(self, rows: int, real: int) -> int:
        return max(real, 1) if self.trims_filler else rows

    def describe(self) -> str:
        text = f"{self.world_size} rank(s)"
        if self.slices > 1:
            text = f"{self.world_size * self.slices} devices"
        if self.micro_batches > 1:
            text += f" with micro_batches={self.micro_batches}"
        return text

    def require_divisible(self, name: str, size: int, even_source: str | None = None) -> None:
        """`even_source` names a source for which `uneven=True` would be no remedy."""
        if size % self.divisor == 0:
            return
        below = size - size % self.divisor
        sizes = " or ".join(str(n) for n in (below, below + self.divisor) if n)
        otherwise = ", or pass uneven=True and weight the loss with step.weights"
        if even_source is not None:
            otherwise = f": a {even_source} cannot be uneven"
        raise ConfigError(
            f"{name}={size} does not divide among {self.describe()}, so every step would carry "
            f"filler. Use {sizes}{otherwise}."
        )


class RankRows(NamedTuple):
    """How many rows of a step one rank has. Its real rows come before its filler."""

    global_size: int
    per_batch: int
    real: int


class Sharding:
    """Deals a step's positions to the ranks. This one gives each rank a contiguous part.

    A source whose ranks can read only some samples brings a subclass. Every sharding must give
    each position to exactly one rank, and all ranks the same `per_batch`.
    """

    # If the step size decides the order, it cannot change within an epoch.
    fixes_step_size = False

    def positions_to_cut(self, samples: int, *, drops: bool) -> int:
        """How many positions the batching cuts into steps, for an epoch of `samples`."""
        return samples

    def rows(self, span: Span, split: Split) -> RankRows:
        per_batch = split.batch_rows(span.full_size if span.padded else span.size)
        share = per_batch * split.micro_batches
        return RankRows(span.size, per_batch, clamp(span.size - split.rank * share, share))

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        """The positions of these of the rank's rows. Filler repeats the start of the step."""
        before = split.rank * per_batch * split.micro_batches
        return span.start + (before + rows) % span.size

    def step_positions(self, span: Span) -> Ids:
        """The positions of all real rows, in the order of the ranks."""
        return np.arange(span.start, span.start + span.size, dtype=np.int64)


class SamplerSharding(Sharding):
    """Deals positions as PyTorch's DistributedSampler does.

    That pads the epoch to a multiple of the ranks before a short last batch is dropped. If
    `strided`, rank r has the rows r, r + world_size and so on, and filler is the epoch's start.
    """

    def __init__(self, samples: int, world_size: int, *, strided: bool) -> None:
        self._samples = samples
        self._world_size = world_size
        self._strided = strided

    def positions_to_cut(self, samples: int, *, drops: bool) -> int:
        return ceil_div(samples, self._world_size) * self._world_size if drops else samples

    def rows(self, span: Span, split: Split) -> RankRows:
        rows = super().rows(self._without_padding(span), split)
        if not self._strided:
            return rows
        return rows._replace(real=ceil_div(rows.global_size - split.rank, split.world_size))

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        if self._strided:
            return (span.start + rows * split.world_size + split.rank) % self._samples
        return super().positions(self._without_padding(span), split, per_batch, rows)

    def step_positions(self, span: Span) -> Ids:
        return super().step_positions(self._without_padding(span))

    def _without_padding(self, span: Span) -> Span:
        left = self._samples - span.start
        return span if span.size <= left else span._replace(size=left)
