"""Builds the plan for a source and a `Config`."""

from evenfeed.config import Config
from evenfeed.errors import ConfigError, EmptyError
from evenfeed.plan.balance import BalancedSharding
from evenfeed.plan.batching import Batching, FixedBatches
from evenfeed.plan.cut import Cut
from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.plan import Layout, Plan
from evenfeed.plan.ramp import RampPlan
from evenfeed.plan.repeats import RepeatedOrder, RepeatedSharding
from evenfeed.plan.sharding import SamplerSharding, Sharding
from evenfeed.plan.shares import ShareOrder
from evenfeed.plan.varying import VaryingPlan
from evenfeed.sources.base import LayoutRequest, Source


def build_plan(source: Source, config: Config, request: LayoutRequest, cut: Cut | None) -> Plan:
    split = request.split
    sizes = request.step_sizes
    drops = request.drops_last
    if source.splits_ranks:
        config.refuse_ramp("each rank can read only its own share of a Partitioned or a Presplit")
    layout = source.layout(request)
    layout = layout._replace(source_order=layout.order, cut=cut)
    if layout.samples == 0:
        raise EmptyError("The dataset is empty. Check its path, split or filter.")
    if layout.order.has_scans:
        _refuse_what_a_scan_lacks(layout, config)
    if config.keyed:
        _refuse_what_buckets_lack(layout, config, split.world_size)
        config.keyed.require_length(source.count_ids())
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
    batching: Batching = FixedBatches(positions, max(sizes), config.last_batch)
    if config.batching is not None and positions:
        layout, batching = config.batching.lay_out(layout, positions, config.last_batch)
    if config.balance is not None:
        config.balance.require_length(source.count_ids())
        balanced = BalancedSharding(layout.sharding, layout.order, config.balance)
        layout = layout._replace(sharding=balanced)

    plan_type = VaryingPlan if batching.epochs_differ else Plan
    plan = plan_type(layout, batching, split)
    if not plan.has_step(0, 0):
        raise EmptyError(
            f"Dropping the last batch leaves nothing: there are {source.data_length()} sample(s) "
            f"here and a step takes {max(sizes)}. Keep the last batch, or use a smaller "
            "one."
        )
    if config.ramp:
        return RampPlan(layout, batching, split, config.ramp, config.micro_batches_by_stage(split))
    return plan


def _refuse_what_buckets_lack(layout: Layout, config: Config, ranks: int) -> None:
    config.refuse_repeats("TokenBudget and Buckets fill each step with other samples")
    if layout.order.has_scans:
        raise ConfigError(
            "TokenBudget and Buckets must know each sample ahead, and a Scan does not. Use a "
            "Schedule or global_batch_size, or mix the files without the Scan."
        )
    rules = config.sampler_rules
    if rules is not None and rules.equal_shares and layout.samples % ranks:
        raise ConfigError(
            "The sampler's drop_last cuts the data to a multiple of the ranks, which TokenBudget "
            'and Buckets do not need. Remove it. The loader\'s last_batch="drop" leaves out the '
            "partial steps."
        )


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
