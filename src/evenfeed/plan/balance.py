"""Deals a step's samples to the ranks and micro-batches so that their summed costs are near equal.

This is multiway number partitioning with a fixed count for each part. Every rank solves it alone
and must find the same answer, so all sorts are stable and all sums are in a fixed order.
"""

import heapq
import math
from abc import ABC, abstractmethod

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Span
from evenfeed.plan.order import Order
from evenfeed.plan.seeds import digest
from evenfeed.plan.sharding import RankRows, Sharding, Split
from evenfeed.util.arrays import Array, Ids

# Swapping stops this close to the mean, or once it has looked at this many rows in all.
_GOOD_ENOUGH = 1.001
_ROWS_TO_SEARCH = 1 << 14


class Dealer(ABC):
    """Decides which of a step's real rows each batch takes."""

    # Ranks whose dealers differ would lose and repeat samples, so they compare this.
    name: str
    # Whether each batch has as many rows as it would have had without the dealer.
    keeps_row_counts = True

    @abstractmethod
    def deal(self, ids: Ids, real: Ids, per_batch: int, split: Split) -> list[Ids]:
        """The places in `ids` for each of this rank's micro-batches. Rank r has `real[r]` rows."""

    @abstractmethod
    def require_length(self, samples: int) -> None:
        """Raise unless it knows each sample of a dataset of this length."""


class Balance(Dealer):
    """First evens out the devices, which wait for each other, and then each one's micro-batches."""

    def __init__(self, costs: Array) -> None:
        self.costs = costs
        self.name = digest(costs)

    def require_length(self, samples: int) -> None:
        if samples != len(self.costs):
            raise ConfigError(
                f"balance has {len(self.costs):,} costs, and the dataset has {samples:,} samples. "
                "Give one cost for each sample, in the order of their ids."
            )

    def deal(self, ids: Ids, real: Ids, per_batch: int, split: Split) -> list[Ids]:
        costs = self.costs[ids].astype(np.float64)
        # A rank's real rows fill its micro-batches, and within each its JAX devices, in order.
        shape = (split.world_size, split.micro_batches, split.slices)
        size = per_batch // split.slices
        firsts = size * np.arange(split.micro_batches * split.slices)
        counts = np.clip(real[:, None] - firsts, 0, size).reshape(shape)

        devices = partition(costs, counts.sum(axis=1).reshape(-1))
        pieces = []
        for device in range(split.slices):
            rows = np.flatnonzero(devices == split.rank * split.slices + device)
            parts = partition(costs[rows], counts[split.rank, :, device])
            pieces.append([rows[parts == part] for part in range(split.micro_batches)])
        return [np.concatenate(batch) for batch in zip(*pieces, strict=True)]

    def undo(self, ids: Ids, real: Ids) -> Ids:
        """Where each of `ids` is if the ranks' only batches of the step lie end to end."""
        ranks = partition(self.costs[ids].astype(np.float64), real)
        return ranks.argsort(kind="stable").argsort()


class BalancedSharding(Sharding):
    """Has the steps, row counts and filler of `inner`, whose ranks can all read every sample."""

    def __init__(self, inner: Sharding, order: Order, dealer: Dealer) -> None:
        self._inner = inner
        self._order = order
        self._dealer = dealer

    def positions_to_cut(self, samples: int, *, drops: bool) -> int:
        return self._inner.positions_to_cut(samples, drops=drops)

    def rows(self, span: Span, split: Split) -> RankRows:
        return self._inner.rows(span, split)

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        step = self.step_positions(span)
        ids = self._order.ids(span.epoch, step)
        places = self._dealer.deal(ids, real_rows(self._inner, span, split), per_batch, split)
        own = step[np.concatenate(places)]
        positions = self._inner.positions(span, split, per_batch, rows)
        is_real = rows < len(own)
        positions[is_real] = own[rows[is_real]]
        return positions

    def step_positions(self, span: Span) -> Ids:
        return self._inner.step_positions(span)


def real_rows(sharding: Sharding, span: Span, split: Split) -> Ids:
    """How many each rank has in the step."""
    size, per_batch, real = sharding.rows(span, split)
    if size == per_batch * split.batches:
        return np.full(split.world_size, real)
    ranks = (split._replace(rank=rank) for rank in range(split.world_size))
    return np.array([sharding.rows(span, each).real for each in ranks])


def partition(costs: Array, counts: Ids) -> Ids:
    """A part for each cost, so that part p has `counts[p]` and the largest sum is small."""
    if len(counts) == 1 or not len(costs):
        return np.zeros(len(costs), np.int64)
    order = np.argsort(-costs, kind="stable")
    descending = costs[order]
    parts = _largest_first(descending, counts)
    _improve_by_swaps(descending, parts, len(counts))
    result = np.empty_like(parts)
    result[order] = parts
    return result


def _largest_first(descending: Array, counts: Ids) -> Ids:
    """Each cost goes to the lightest part that has room: longest-processing-time scheduling."""
    # A free place will cost at least the smallest cost, so that much is counted from the start.
    least = float(descending[-1])
    room = counts.tolist()
    heap = sorted((count * least, part) for part, count in enumerate(room) if count)
    parts = []
    for extra in (descending - least).tolist():
        load, part = heap[0]
        parts.append(part)
        room[part] -= 1
        if room[part]:
            heapq.heapreplace(heap, (load + extra, part))
        else:
            heapq.heappop(heap)
    return np.array(parts, np.int64)


def _improve_by_swaps(descending: Array, parts: Ids, count: int) -> None:
    """Swap one cost of the heaviest part with another part's, for as long as that helps."""
    loads = np.bincount(parts, descending, count)
    target = math.fsum(loads.tolist()) / count * _GOOD_ENOUGH
    for _ in range(max(_ROWS_TO_SEARCH // len(parts), 1)):
        heavy = int(loads.argmax())
        if loads[heavy] <= target:
            return
        members = np.flatnonzero(parts == heavy)[::-1]
        ascending = descending[members]
        gaps = loads[heavy] - loads[parts]
        # The best partner for a cost is larger than it by half the gap between their parts.
        middles = (ascending[1:] + ascending[:-1]) / 2
        partners = np.searchsorted(middles, descending + gaps / 2)
        moved = ascending[partners] - descending
        gains = np.minimum(moved, gaps - moved)
        other = int(gains.argmax())
        if gains[other] <= 0:
            return
        light = parts[other]
        parts[other] = heavy
        parts[members[partners[other]]] = light
        loads[heavy] -= moved[other]
        loads[light] += moved[other]
