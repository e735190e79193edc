"""The order and the batching that each kind of dataset calls for."""

from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Batching, FixedBatches
from evenfeed.plan.draws import WeightedOrder
from evenfeed.plan.lanes import LaneBatches, LaneOrder
from evenfeed.plan.order import Order
from evenfeed.plan.shares import ShareBatches, ShareOrder, Shares
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit, find_sizes
from evenfeed.sources.weighted import Weighted
from evenfeed.world import World


def lay_out(source: Any, length: int, world: World) -> tuple[Order, Batching]:
    """`length` is that of the dataset inside a `Presplit` or `Weighted`."""
    intent, sizes, split = world.intent, world.intent.sizes, world.split
    if isinstance(source, Presplit):
        shares = Shares(find_sizes(source, world.ranks, length))
        total, size = sum(shares.sizes), sizes.global_size(split, evenly_for="Presplit")
        return (
            ShareOrder(total, world.seed, intent.shuffle, shares),
            ShareBatches(total, size, sizes.last_batch, shares),
        )

    if length == 0:
        raise ConfigError("The dataset is empty. Check its path, split or filter.")
    samples = length - length % split.world_size if intent.equal_shares else length
    if isinstance(source, Partitioned):
        size = sizes.global_size(split)
        lanes = LaneOrder(length, world.seed, intent.shuffle, source.group_sizes, size, split)
        return lanes, LaneBatches(samples, size, sizes.last_batch, length)

    order = Order(length, world.seed, intent.shuffle)
    if isinstance(source, Weighted):
        order, samples = _weighted_order(source, length, world.seed), source.num_samples
    if sizes.batching is None or samples == 0:
        return order, FixedBatches(samples, sizes.global_size(split), sizes.last_batch)
    sizes.batching._check_split(split, uneven=sizes.uneven)
    return sizes.batching._lay_out(order, samples, sizes.last_batch)


def _weighted_order(source: Weighted, length: int, seed: int) -> Order:
    if len(source.weights) != length:
        raise ConfigError(
            f"There are {len(source.weights)} weights for {length} samples. Give one for each "
            "sample, not for each class: class_weights[labels]."
        )
    return WeightedOrder(length, seed, True, source.weights, source.num_samples, source.replacement)
