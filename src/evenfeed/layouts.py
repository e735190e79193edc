"""The order and the batching that each kind of dataset calls for."""

from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import FixedBatches
from evenfeed.plan.draws import WeightedOrder
from evenfeed.plan.lanes import LaneBatches, LaneOrder
from evenfeed.plan.order import Order
from evenfeed.plan.shares import ShareBatches, ShareOrder, Shares
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit, find_sizes
from evenfeed.sources.weighted import Weighted
from evenfeed.world import World


def lay_out(source: Any, length: int, world: World) -> tuple[Order, FixedBatches]:
    """`length` is that of the dataset inside a `Presplit` or `Weighted`."""
    intent, split, last_batch = world.intent, world.split, world.intent.sizes.last_batch
    if isinstance(source, Presplit):
        shares = Shares(find_sizes(source, world.ranks, length))
        total, size = sum(shares.sizes), intent.sizes.global_size(split, evenly_for="Presplit")
        return (
            ShareOrder(total, world.seed, intent.shuffle, shares),
            ShareBatches(total, size, last_batch, shares),
        )

    if length == 0:
        raise ConfigError("The dataset is empty. Check its path, split or filter.")
    size = intent.sizes.global_size(split)
    if isinstance(source, Weighted):
        if len(source.weights) != length:
            raise ConfigError(
                f"There are {len(source.weights)} weights for {length} samples. Give one for each "
                "sample, not for each class: class_weights[labels]."
            )
        draws = source.weights, source.num_samples, source.replacement
        order = WeightedOrder(length, world.seed, True, *draws)
        return order, FixedBatches(source.num_samples, size, last_batch)

    samples = length - length % split.world_size if intent.equal_shares else length
    if isinstance(source, Partitioned):
        lanes = LaneOrder(length, world.seed, intent.shuffle, source.group_sizes, size, split)
        return lanes, LaneBatches(samples, size, last_batch, length)
    return Order(length, world.seed, intent.shuffle), FixedBatches(samples, size, last_batch)
