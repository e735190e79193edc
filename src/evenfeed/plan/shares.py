"""The order and sharding of a dataset that comes split: each rank has a share of its own.

Positions number the shares end to end. A span counts as if all shares were equally long.
"""

from dataclasses import dataclass

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Span
from evenfeed.plan.order import Order, draw_in_block
from evenfeed.plan.permutation import permute_within
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import RankRows, Sharding, Split
from evenfeed.util.arrays import Array, Ids, starts_of


@dataclass(frozen=True, eq=False)
class ShareOrder(Order):
    """Shuffles each share within itself. Ids number the shares end to end too."""

    sizes: Ids
    start: int  # This rank's share begins at this position.

    has_neighbours = True

    @property
    def name(self) -> str:
        return f"presplit in {len(self.sizes)} shares ({derive_key(*self.sizes.tolist()):016x})"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.shuffle:
            return positions
        return permute_within(positions, self.sizes, self.seed, epoch, Label.SHARE)

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        return draw_in_block(starts_of(self.sizes), self.sizes, ids, words)

    def local_ids(self, ids: Ids) -> Ids:
        return ids - self.start


@dataclass(frozen=True, eq=False)
class NestedShareOrder(ShareOrder):
    """Each share has an order of its own, such as weighted draws, which only its rank knows.

    No rank knows how many ids the others have, so id i of rank r is `i * world_size + r`.
    """

    rank: int
    local: Order

    @property
    def name(self) -> str:
        return f"{super().name}, each in its own order"

    @property
    def is_costly(self) -> bool:
        return self.local.is_costly

    def ids(self, epoch: int, positions: Ids) -> Ids:
        local_positions = positions - self.start
        if ((local_positions < 0) | (local_positions >= self.sizes[self.rank])).any():
            raise ConfigError(
                "Each rank orders its own share, so this one does not know the others' ids. Read "
                "step.ids on each rank."
            )
        return self.local.ids(epoch, local_positions) * len(self.sizes) + self.rank

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        local_draws = self.local.draws(positions - self.start, self.local_ids(ids))
        return local_draws * len(self.sizes) + self.rank

    @property
    def has_neighbours(self) -> bool:  # type: ignore[override]
        return self.local.has_neighbours

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        return self.local.neighbours(self.local_ids(ids), words) * len(self.sizes) + self.rank

    def local_ids(self, ids: Ids) -> Ids:
        return ids // len(self.sizes)


class ShareSharding(Sharding):
    """Each step takes equally many samples from every share, and filler once one is used up."""

    def __init__(self, sizes: Ids) -> None:
        self._sizes = sizes
        self._starts = starts_of(sizes)

    def positions_to_cut(self, samples: int, *, drops: bool) -> int:
        decisive = self._sizes.min() if drops else self._sizes.max()
        return int(decisive) * len(self._sizes)

    def rows(self, span: Span, split: Split) -> RankRows:
        real = self._real_rows(span)
        per_batch = super().rows(span, split).per_batch
        return RankRows(int(real.sum()), per_batch, int(real[split.rank]))

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        taken = span.start // split.world_size
        return int(self._starts[split.rank]) + (taken + rows) % int(self._sizes[split.rank])

    def step_positions(self, span: Span) -> Ids:
        starts = self._starts + span.start // len(self._sizes)
        return np.concatenate(list(map(np.arange, starts, starts + self._real_rows(span))))

    def _real_rows(self, span: Span) -> Ids:
        """How many real rows each rank has in the step."""
        ranks = len(self._sizes)
        return np.minimum(np.maximum(self._sizes - span.start // ranks, 0), span.size // ranks)
