"""Builds the plan for a source and a `Config`."""

from evenfeed.config import Config
from evenfeed.errors import ConfigError, EmptyError
from evenfeed.plan.balance import BalancedSharding
from evenfeed.plan.batching import Batching, FixedBatches
from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.plan import Layout, Plan
from evenfeed.plan.ramp import RampPlan
from evenfeed.plan.repeats import RepeatedOrder, RepeatedSharding
from evenfeed.plan.sharding import SamplerSharding, Sharding
from evenfeed.plan.shares import ShareOrder
from evenfeed.sources.base import LayoutRequest, Source


def build_plan(source: Source, config: Config, request: LayoutRequest) -> Plan:
    split = request.split
    sizes = request.step_sizes
    drops = request.drops_last
    if source.splits_ranks:
        config.refuse_ramp("each rank can read only its own share of a Partitioned or a Presplit")
    layout = source.layout(request)
    if layout.samples == 0:
        raise EmptyError("The dataset is empty. Check its path, split or filter.")
    if layout.order.has_scans:
        _refuse_what_a_scan_lacks(layout, config)
    if source.splits_ranks and not isinstance(layout.order, LaneOrder | ShareOrder):
        cause = f"only this {type(source).__name__} knows which samples each rank can read"
        config.refuse_replacing(cause, "make it a Partitioned or a Presplit")
    rules = config.sampler_rules
    if rules is not None and rules.equal_shares:
        layout = layout._replace(samples=layout.samples - layout.samples % split.world_size)
    if config.repeats > 1:
        layout = _with_repeats(layout, config)
    # A source with a sharding of its own can read only the samples that this gives it.
    if rules is not None and config.batching is None and type(layout.sharding) is Sharding:
        sharding = SamplerSharding(layout.samples, split.world_size, strided=rules.strided)
        layout = layout._replace(sharding=sharding)

    config.check_split(split)
    positions = layout.sharding.positions_to_cut(layout.samples, drops=drops)
    order = layout.order
    batching: Batching = FixedBatches(positions, max(sizes), config.last_batch)
    if config.batching is not None and positions:
        order, batching = config.batching.lay_out(order, positions, config.last_batch)
    if not batching.steps_after(0):
        raise EmptyError(
            f"Dropping the last batch leaves nothing: there are {source.data_length()} sample(s) "
            f"here and a step takes {batching.global_size}. Keep the last batch, or use a smaller "
            "one."
        )
    if config.balance is not None:
        config.balance.require_length(source.count_ids())
        layout = layout._replace(sharding=BalancedSharding(layout.sharding, order, config.balance))
    layout = layout._replace(order=order)
    if config.ramp:
        return RampPlan(layout, batching, split, config.ramp, config.micro_batches_by_stage(split))
    return Plan(layout, batching, split)


def _refuse_what_a_scan_lacks(layout: Layout, config: Config) -> None:
    config.refuse_balance("a Scan's samples are not known ahead")
    config.refuse_repeats("a Scan is read in sequence")
    config.refuse_replacing("a Scan is read in sequence", "read the files without Scan")
    if layout.order.is_endless and config.batching is not None:
        raise ConfigError(
            "A batching plans a whole epoch, and a Scan has no end. Use global_batch_size, which "
            "may be a ramp, or bound the Scan with a Mix for a Schedule."
        )


def _with_repeats(layout: Layout, config: Config) -> Layout:
    if not layout.order.shuffle:
        config.refuse_repeats("without shuffle the others would never come")
    if layout.order.settings:
        config.refuse_repeats("a Mix counts the samples of its sources")
    order = RepeatedOrder(
        layout.order.length, layout.order.seed, True, layout.order, config.repeats
    )
    return layout._replace(order=order, sharding=RepeatedSharding(order))
