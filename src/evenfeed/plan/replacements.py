"""Which samples may take the place of one that fails.

No rank knows what has failed on another. So spare samples are dealt to every row of the step, in
rounds, and no id is dealt twice or is in the step. All ranks work out the same deal.

The first rounds offer each row samples of its own **block**, which is open already. The later ones
are for a block that is damaged or used up. They offer what the source's order has at other
positions, which is sure to be selected and to have a weight, whatever that order is.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from evenfeed.plan.blocks import BlockOrder
from evenfeed.plan.lanes import LaneOrder, WeightedLaneOrder
from evenfeed.plan.order import IndexOrder, Order
from evenfeed.plan.permutation import permute_ragged
from evenfeed.plan.plan import Plan
from evenfeed.plan.seeds import derive_key, hash_counters
from evenfeed.plan.shares import NestedShareOrder, ShareOrder
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of

# Other values here would give a resumed run other replacements.
_LABEL = "replacement"
_ROUNDS_IN_BLOCK = 8
_ROUNDS_ELSEWHERE = 16
_OFFERS_A_ROUND = 32
# Few samples are in any one bucket, so an offer looks at this many for each row.
_LOOKS_FOR_A_BUCKET = 64
_FEWEST_POSITIONS = 256

_NOTHING = -1

# Given the rows that wait and the sorted ids that are taken, this returns some of those rows, and a
# spare id for each.
_Offer = Callable[[Ids, Ids], tuple[Ids, Ids]]
# Given ids, turns and keys, this returns the id at that turn of a shuffle of each one's block.
_Beside = Callable[[Ids, Ids, Array], Ids]


class _Rows(NamedTuple):
    """Samples of an epoch. One can be replaced only by another of its kind."""

    ids: Ids
    draws: Ids
    kinds: Ids


class Replacements:
    """Those of one plan. `buckets_of` gives the bucket of each id, if each belongs to one."""

    def __init__(self, plan: Plan, buckets_of: Callable[[Ids], Array] | None) -> None:
        order = plan.layout.source_order
        assert order is not None
        self._plan = plan
        self._order = order
        self._buckets_of = buckets_of
        self._looks = 1 if buckets_of is None else _LOOKS_FOR_A_BUCKET
        self._key = derive_key(order.seed, _LABEL)
        self._sources = sorted(order.leaves(0, 0), key=lambda leaf: leaf.first_id)
        self._first_ids = np.array([leaf.first_id for leaf in self._sources])

    def in_step(self, epoch: int, step: int) -> Callable[[int, int], Iterator[int]]:
        """Return a function from a row's id and draw to the ids that it may try, in order."""
        positions = self._plan.sharding.step_positions(self._plan.span(epoch, step))
        if self._share is not None:
            positions = positions[(self._share.start <= positions) & (positions < self._share.stop)]
        rows = self._rows_at(self._plan.order, epoch, positions)
        dealing = self._deal(epoch, step, rows)
        rounds: list[Ids] = []

        def of_row(id: int, draw: int) -> Iterator[int]:
            row = np.flatnonzero((rows.ids == id) & (rows.draws == draw))[0]
            for number in itertools.count():
                if number == len(rounds):
                    # A round is dealt only when some row has come to it.
                    if (dealt := next(dealing, None)) is None:
                        return
                    rounds.append(dealt)
                if rounds[number][row] != _NOTHING:
                    yield int(rounds[number][row])

        return of_row

    @cached_property
    def _share(self) -> range | None:
        """The positions of this rank's part of a `Presplit`, in which no other rank has a say."""
        order = self._order
        if not isinstance(order, ShareOrder):
            return None
        return range(order.start, order.start + order.sizes[self._plan.split.rank])

    def _rows_at(self, order: Order, epoch: int, positions: Ids) -> _Rows:
        ids, draws = order.ids_and_draws(epoch, positions)
        if isinstance(order, LaneOrder):
            # A rank has only its own lanes open.
            return _Rows(ids, draws, positions % order.lanes.count)
        return _Rows(ids, draws, segment_of(self._first_ids, ids))

    def _is_spare(self, ids: Ids, taken: Ids, step: _Rows) -> Array:
        is_spare: Array = taken.take(taken.searchsorted(ids), mode="clip") != ids
        if self._buckets_of is not None:
            is_spare &= self._buckets_of(ids) == self._buckets_of(step.ids[:1])
        return is_spare

    def _deal(self, epoch: int, number: int, step: _Rows) -> Iterator[Ids]:
        """Yield an id or `_NOTHING` for each row, round after round."""
        count = len(step.ids)
        samples = sum(leaf.order.length for leaf in self._sources)
        if self._share is not None:
            samples = len(self._share)
        # Half of a small dataset is kept for the rows whose whole block fails.
        in_block = min(max((samples - count) // count // 2, 1), _ROUNDS_IN_BLOCK)
        sources = segment_of(self._first_ids, step.ids)
        has_block = np.isin(sources, list(self._blocks))
        stages = [(self._from_blocks(step, sources), np.flatnonzero(has_block), in_block)]
        # Under buckets, a rank has other groups open than the lanes of the source's order say.
        if self._buckets_of is None or not isinstance(self._order, LaneOrder):
            elsewhere = self._from_elsewhere(epoch, number, step)
            stages.append((elsewhere, np.arange(count), _ROUNDS_ELSEWHERE))

        taken = np.sort(step.ids)
        for offer, served, rounds in stages:
            for _ in range(rounds):
                dealt = np.full(count, _NOTHING)
                waiting = served
                for _ in range(_OFFERS_A_ROUND):
                    if not len(waiting):
                        break
                    takers, ids = offer(waiting, taken)
                    ids, firsts = np.unique(ids, return_index=True)
                    dealt[takers[firsts]] = ids
                    taken = np.sort(np.concatenate([taken, ids]), kind="stable")
                    waiting = waiting[dealt[waiting] == _NOTHING]
                # A row that has got nothing from so many offers leaves this stage.
                served = np.flatnonzero(dealt != _NOTHING)
                yield dealt

    @cached_property
    def _blocks(self) -> dict[int, _Beside]:
        """Those of each source that has some, by its number."""
        found = (_blocks_of(leaf.order) for leaf in self._sources)
        return {source: blocks for source, blocks in enumerate(found) if blocks is not None}

    def _from_blocks(self, step: _Rows, sources: Ids) -> _Offer:
        """Each row goes through a shuffle of its block, which the seed and its id choose."""
        keys = hash_counters(self._key, step.ids)
        turns = np.zeros_like(step.ids)

        def offer(waiting: Ids, taken: Ids) -> tuple[Ids, Ids]:
            rows = np.repeat(waiting, self._looks)
            own_turns = turns[rows] + np.tile(np.arange(self._looks), len(waiting))
            turns[waiting] += self._looks
            ids = step.ids[rows]
            for source in np.unique(sources[waiting]).tolist():
                beside = self._blocks[source]
                its = sources[rows] == source
                first = self._first_ids[source]
                ids[its] = first + beside(ids[its] - first, own_turns[its], keys[rows[its]])
            is_spare = self._is_spare(ids, taken, step)
            takers, firsts = np.unique(rows[is_spare], return_index=True)
            return takers, ids[is_spare][firsts]

        return offer

    def _from_elsewhere(self, epoch: int, number: int, step: _Rows) -> _Offer:
        """Each step looks just after where the last did, so that few more blocks are opened."""
        within = self._share or range(self._plan.layout.samples)
        width = min(max(len(step.ids) * self._looks, _FEWEST_POSITIONS), len(within))
        turns = itertools.count()

        def offer(waiting: Ids, taken: Ids) -> tuple[Ids, Ids]:
            turn = next(turns)
            start = derive_key(self._key, turn) + number * len(step.ids) * self._looks
            positions = within.start + (start % len(within) + np.arange(width)) % len(within)
            # An epoch of a few draws leaves most samples to later ones.
            later = 0 if self._order.is_costly else turn * width // len(within)
            others = self._rows_at(self._order, epoch + later, positions)
            is_spare = self._is_spare(others.ids, taken, step)
            takers = []
            offered = []
            for kind in np.unique(step.kinds[waiting]).tolist():
                rows = waiting[step.kinds[waiting] == kind]
                ids = others.ids[is_spare & (others.kinds == kind)]
                takers.append(rows[: len(ids)])
                offered.append(ids[: len(rows)])
            return np.concatenate(takers), np.concatenate(offered)

        return offer


def _blocks_of(order: Order) -> _Beside | None:
    """Any other order has no blocks, or does not say which samples of them it may give."""
    match order:
        case IndexOrder():
            return _Blocks(np.array([order.length]))
        case BlockOrder():
            return _Blocks(order.blocks.sizes, to_ids=order.blocks.to_ids)
        case WeightedLaneOrder():
            return _Blocks(order.group_sizes, weights=order.weighted.weights)
        case LaneOrder():
            return _Blocks(order.group_sizes)
        case NestedShareOrder():
            local = _blocks_of(order.local)
            return None if local is None else partial(_beside_in_share, local, order)
        case ShareOrder():
            return _Blocks(order.sizes)
    return None


class _Blocks:
    """`to_ids` gives the id at each place, if the ids are not in the order of the blocks."""

    def __init__(
        self, sizes: Ids, to_ids: Callable[[Ids], Array] | None = None, weights: Array | None = None
    ) -> None:
        self._sizes = sizes
        self._starts = starts_of(sizes)
        self._to_ids = to_ids
        self._places = None if to_ids is None else np.argsort(to_ids(np.arange(sizes.sum())))
        self._weights = weights

    def __call__(self, ids: Ids, turns: Ids, keys: Array) -> Ids:
        blocks = segment_of(self._starts, ids if self._places is None else self._places[ids])
        sizes = self._sizes[blocks]
        others = self._starts[blocks] + permute_ragged(turns % sizes, sizes, keys)
        if self._to_ids is not None:
            others = self._to_ids(others).astype(np.int64)
        if self._weights is not None:
            # A row's own id is never spare.
            others = np.where(self._weights[others] > 0, others, ids)
        return others


def _beside_in_share(
    local: _Beside, order: NestedShareOrder, ids: Ids, turns: Ids, keys: Array
) -> Ids:
    return local(order.local_ids(ids), turns, keys) * len(order.sizes) + order.rank
