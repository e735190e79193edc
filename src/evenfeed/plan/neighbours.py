"""The samples that are stored beside one, and so cost little more to read."""

from collections.abc import Callable
from functools import partial

import numpy as np

from evenfeed.plan.blocks import BlockOrder
from evenfeed.plan.lanes import LaneOrder, WeightedLaneOrder
from evenfeed.plan.order import IndexOrder, Order
from evenfeed.plan.shares import NestedShareOrder, ShareOrder
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of

# Given ids and a random word for each, this returns an id of each one's block. It may be that id.
Neighbours = Callable[[Ids, Array], Ids]


def neighbours_in(order: Order) -> Neighbours | None:
    """Any other order has no blocks, or does not say which samples of them it may give."""
    match order:
        case IndexOrder():
            return _in_blocks(np.array([order.length]))
        case BlockOrder() if order.blocks.to_ids is not None:
            ids = order.blocks.to_ids(np.arange(order.length)).astype(np.int64)
            return partial(_renumbered, _in_blocks(order.blocks.sizes), ids, np.argsort(ids))
        case BlockOrder():
            return _in_blocks(order.blocks.sizes)
        case WeightedLaneOrder():
            return partial(_with_weight, _in_blocks(order.group_sizes), order.weighted.weights)
        case LaneOrder():
            return _in_blocks(order.group_sizes)
        case NestedShareOrder():
            local = neighbours_in(order.local)
            return None if local is None else partial(_in_share, local, order)
        case ShareOrder():
            return _in_blocks(order.sizes)
    return None


def _in_blocks(sizes: Ids) -> Neighbours:
    return partial(_in_block, starts_of(sizes), sizes)


def _in_block(starts: Ids, sizes: Ids, ids: Ids, words: Array) -> Ids:
    blocks = segment_of(starts, ids)
    others: Ids = starts[blocks] + (words % sizes[blocks].astype(np.uint64)).astype(np.int64)
    return others


def _renumbered(by_place: Neighbours, id_at: Ids, place_of: Ids, ids: Ids, words: Array) -> Ids:
    return id_at[by_place(place_of[ids], words)]


def _with_weight(of_any_weight: Neighbours, weights: Array, ids: Ids, words: Array) -> Ids:
    others = of_any_weight(ids, words)
    return np.where(weights[others] > 0, others, ids)


def _in_share(local: Neighbours, order: NestedShareOrder, ids: Ids, words: Array) -> Ids:
    return local(order.local_ids(ids), words) * len(order.sizes) + order.rank
