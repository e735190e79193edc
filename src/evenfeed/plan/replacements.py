"""Which samples may take the place of one that fails.

No rank knows what has failed on another. So spare samples are dealt to every row of the step, in
rounds, and no id is dealt twice or is in the step. All ranks work out the same deal.

The first rounds offer each row samples of its own **block**, which is open already. The later ones
are for a block that is damaged or used up. They offer what the source's order has at other
positions, which is sure to be selected and to have a weight, whatever that order is.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.order import Order
from evenfeed.plan.plan import Plan
from evenfeed.plan.seeds import derive_key, hash_counters
from evenfeed.plan.shares import ShareOrder
from evenfeed.util.arrays import Array, Ids, segment_of

# Other values here would give a resumed run other replacements.
_LABEL = "replacement"
_ROUNDS_IN_BLOCK = 8
_ROUNDS_ELSEWHERE = 16
_OFFERS_A_ROUND = 32
# Few samples are in any one bucket, so an offer looks at this many for each row.
_LOOKS_FOR_A_BUCKET = 64
_FEWEST_POSITIONS = 256

_NOTHING = -1

# Given a turn and the rows that wait, this returns some of those rows, and a spare id for each.
_Offer = Callable[[int, Ids], tuple[Ids, Ids]]


class _Rows(NamedTuple):
    """Samples of an epoch. One can be replaced only by another of its kind."""

    ids: Ids
    draws: Ids
    kinds: Ids


class Replacements:
    """Those of one plan."""

    def __init__(self, plan: Plan) -> None:
        order = plan.layout.source_order
        assert order is not None
        self.plan = plan
        self.order = order
        self.assigned = plan.batching.assigned
        leaves = sorted(order.leaves(0, 0), key=lambda leaf: leaf.first_id)
        self.sources = [leaf.order for leaf in leaves]
        self.first_ids = np.array([leaf.first_id for leaf in leaves])
        self.samples = sum(source.length for source in self.sources)
        # In this rank's part of a `Presplit`, no other rank has a say.
        self.share: range | None = None
        if isinstance(order, ShareOrder):
            self.samples = int(order.sizes[plan.split.rank])
            self.share = range(order.start, order.start + self.samples)

    def in_step(self, epoch: int, step: int) -> Callable[[int, int], Iterator[int]]:
        """Return a function from a row's id and draw to the ids that it may try, in order."""
        positions = self.plan.sharding.step_positions(self.plan.span(epoch, step))
        if self.share is not None:
            positions = positions[(self.share.start <= positions) & (positions < self.share.stop)]
        return _Deal(self, epoch, step, self.rows_at(self.plan.order, epoch, positions)).of_row

    def rows_at(self, order: Order, epoch: int, positions: Ids) -> _Rows:
        ids, draws = order.ids_and_draws(epoch, positions)
        if isinstance(order, LaneOrder):
            # A rank has only its own lanes open.
            return _Rows(ids, draws, positions % order.lanes.count)
        return _Rows(ids, draws, segment_of(self.first_ids, ids))


class _Deal:
    """The spare samples of one step. A round is dealt only when some row has come to it."""

    def __init__(self, data: Replacements, epoch: int, step: int, rows: _Rows) -> None:
        self._data = data
        self._epoch = epoch
        self._step = step
        self._rows = rows
        self._key = derive_key(data.order.seed, _LABEL)
        self._looks = 1 if data.assigned is None else _LOOKS_FOR_A_BUCKET
        self._sources = segment_of(data.first_ids, rows.ids)
        self._taken = np.sort(rows.ids)
        self._rounds: list[Ids] = []
        self._later_rounds = self._all_rounds()

    def of_row(self, id: int, draw: int) -> Iterator[int]:
        row = np.flatnonzero((self._rows.ids == id) & (self._rows.draws == draw))[0]
        for dealt in itertools.chain(self._rounds, self._later_rounds):
            if dealt[row] != _NOTHING:
                yield int(dealt[row])

    def _all_rounds(self) -> Iterator[Ids]:
        data = self._data
        count = len(self._rows.ids)
        # Half of a small dataset is kept for the rows whose whole block fails.
        rounds = min(max((data.samples - count) // count // 2, 1), _ROUNDS_IN_BLOCK)
        has_block = np.array([source.has_neighbours for source in data.sources])[self._sources]
        yield from self._deal(self._from_blocks, np.flatnonzero(has_block), rounds)
        # Under buckets, a rank has other groups open than the lanes of the source's order say.
        if data.assigned is None or not isinstance(data.order, LaneOrder):
            yield from self._deal(self._from_elsewhere, np.arange(count), _ROUNDS_ELSEWHERE)

    def _deal(self, offer: _Offer, served: Ids, rounds: int) -> Iterator[Ids]:
        """Yield an id or `_NOTHING` for each row, round after round."""
        turns = itertools.count()
        for _ in range(rounds):
            dealt = np.full(len(self._rows.ids), _NOTHING)
            waiting = served
            for _ in range(_OFFERS_A_ROUND):
                if not len(waiting):
                    break
                takers, ids = offer(next(turns), waiting)
                ids, firsts = np.unique(ids, return_index=True)
                dealt[takers[firsts]] = ids
                self._taken = np.sort(np.concatenate([self._taken, ids]), kind="stable")
                waiting = waiting[dealt[waiting] == _NOTHING]
            # A row that has got nothing from so many offers gets no more of this sort.
            served = np.flatnonzero(dealt != _NOTHING)
            self._rounds.append(dealt)
            yield dealt

    def _is_spare(self, ids: Ids) -> Array:
        is_spare: Array = self._taken.take(self._taken.searchsorted(ids), mode="clip") != ids
        if (assigned := self._data.assigned) is not None:
            is_spare &= assigned[ids] == assigned[self._rows.ids[0]]
        return is_spare

    def _from_blocks(self, turn: int, waiting: Ids) -> tuple[Ids, Ids]:
        """Each row draws from its block, as the seed and its id choose."""
        rows = np.repeat(waiting, self._looks)
        ids = self._rows.ids[rows]
        looks = turn * self._looks + np.arange(len(rows)) % self._looks
        words = hash_counters(hash_counters(self._key, ids), looks)
        for source in np.unique(self._sources[waiting]).tolist():
            its = self._sources[rows] == source
            first = self._data.first_ids[source]
            ids[its] = first + self._data.sources[source].neighbours(ids[its] - first, words[its])
        is_spare = self._is_spare(ids)
        takers, firsts = np.unique(rows[is_spare], return_index=True)
        return takers, ids[is_spare][firsts]

    def _from_elsewhere(self, turn: int, waiting: Ids) -> tuple[Ids, Ids]:
        """Each step looks just after where the last did, so that few more blocks are opened."""
        data = self._data
        within = data.share or range(data.plan.layout.samples)
        stride = len(self._rows.ids) * self._looks
        width = min(max(stride, _FEWEST_POSITIONS), len(within))
        start = (derive_key(self._key, turn) + self._step * stride) % len(within)
        positions = within.start + (start + np.arange(width)) % len(within)
        # An epoch of a few draws leaves most samples to later ones.
        later = 0 if data.order.is_costly else turn * width // len(within)
        others = data.rows_at(data.order, self._epoch + later, positions)

        is_spare = self._is_spare(others.ids)
        kinds = self._rows.kinds[waiting]
        takers = []
        offered = []
        for kind in np.unique(kinds).tolist():
            rows = waiting[kinds == kind]
            ids = others.ids[is_spare & (others.kinds == kind)]
            takers.append(rows[: len(ids)])
            offered.append(ids[: len(rows)])
        return np.concatenate(takers), np.concatenate(offered)
