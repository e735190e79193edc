"""The feed for data that is read by id: a plan, and an engine that makes its batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

from evenfeed.config import Config
from evenfeed.distributed.consistency import PassFacts, Place
from evenfeed.errors import ConfigError, EmptyError, StateError
from evenfeed.feeds.base import EpochEnded
from evenfeed.feeds.indexed import IndexedFeed
from evenfeed.feeds.shortcut import LARGEST_BATCH_BYTES, Shortcut
from evenfeed.fetch.fetcher import PlanFetcher
from evenfeed.fetch.reader import Reader
from evenfeed.plan.balance import BalancedSharding
from evenfeed.plan.batching import FIXED, Batching, FixedBatches
from evenfeed.plan.plan import BatchRecord, Layout, Plan, PlanPosition
from evenfeed.plan.repeats import RepeatedOrder, RepeatedSharding
from evenfeed.plan.sharding import SamplerSharding, Sharding
from evenfeed.sources.base import LayoutRequest, Source
from evenfeed.state import State, identity, read_notes, read_state, require_whole, write_state
from evenfeed.step import LaterStep, Step
from evenfeed.util.arrays import Ids


class PlannedFeed(IndexedFeed[PlanFetcher]):
    """Keeps its plan true to what can change after a loader is built: the ranks and the length."""

    def __init__(self, source: Source, config: Config) -> None:
        super().__init__(config.split_among(None) if source.splits_ranks else config)
        if source.splits_ranks:
            config.refuse_balance("each rank can read only its own share of this dataset")
            config.refuse_repeats("each rank can read only its own share of this dataset")
        self.source = source
        self._length = source.data_length()
        self._was_used = False
        self._plan: Plan | None = None
        # This is what the order has taken from a loaded state, such as a mixture's counts.
        self._history: Any = None
        self._shortcut: Shortcut | None = None
        if source.announce(self.ranks, are_given=config.ranks is not None) and not self._is_empty():
            self._plan = self._build_plan()
            self._consistency.announce(self.ranks, self._shared_by_ranks(self._plan))

    def reconfigure(self, config: Config) -> None:
        if _sizes_of(config) != _sizes_of(self.config) or (self.reads_all and config.may_split):
            # A loader that was used before an adapter split it starts its epoch again.
            self._plan = None
            self.position.move(self.position.epoch, 0)
        super().reconfigure(config)

    # The plan

    def plan(self) -> Plan:
        self.refresh()
        epoch = self.position.epoch
        plan = self._plan or self._build_plan()
        if (plan.split, plan.order.seed) != (self.split, self.seeds.order):
            plan = self._plan_for_other_ranks(plan)
        if self.position.index == 0 and self.source.data_length() != self._length:
            plan = self._build_plan().resume(PlanPosition(epoch, 0, plan.update(epoch, 0)))
        self._consistency.announce(self.ranks, self._shared_by_ranks(plan))
        self._plan = plan
        self._was_used = True
        return plan

    def _build_plan(self, *, keeps_length: bool = False, seed: int | None = None) -> Plan:
        config = self.config
        split = self.split
        length = self.source.data_length()
        sizes = config.step_sizes(split)
        drops = config.last_batch == "drop"
        seed = self.seeds.order if seed is None else seed
        request = LayoutRequest(seed, config.shuffle, split, sizes, drops, self._history)
        layout = self.source.layout(request)
        if layout.samples == 0:
            raise EmptyError("The dataset is empty. Check its path, split or filter.")
        if config.equal_shares:
            layout = layout._replace(samples=layout.samples - layout.samples % split.world_size)
        if config.repeats > 1:
            layout = _with_repeats(layout, config)
        # A source with a sharding of its own can read only the samples that this gives it.
        if config.pads_ranks and config.batching is None and type(layout.sharding) is Sharding:
            sharding = SamplerSharding(layout.samples, split.world_size, strided=config.strided)
            layout = layout._replace(sharding=sharding)

        config.check_split(split)
        positions = layout.sharding.positions_to_cut(layout.samples, drops=drops)
        order = layout.order
        batching: Batching = FixedBatches(positions, max(sizes), config.last_batch)
        if config.batching is not None and positions:
            order, batching = config.batching.lay_out(order, positions, config.last_batch)
        if not batching.steps_after(0):
            raise EmptyError(
                f"Dropping the last batch leaves nothing: there are {length} sample(s) here and a "
                f"step takes {batching.global_size}. Keep the last batch, or use a smaller one."
            )
        if config.balance is not None:
            config.balance.require_length(self.source.count_ids())
            layout = layout._replace(
                sharding=BalancedSharding(layout.sharding, order, config.balance)
            )
        if not keeps_length:
            self._length = length
        return Plan(layout._replace(order=order), batching, split)

    def _is_empty(self) -> bool:
        """Whether the epoch has no batches. Where that is an error, the plan raises it."""
        if not self.config.may_be_empty or self.position.index:
            return False
        if self._plan is None or self.source.data_length() != self._length:
            try:
                self._build_plan(keeps_length=True)
            except EmptyError:
                return True
        return False

    def count_batches(self) -> int:
        if self._is_empty():
            return 0
        plan = self.plan()
        if self.source.data_length() != self._length:
            # The dataset has changed since a pass was left, and the next one is planned anew.
            return self._build_plan(keeps_length=True).batches
        return plan.batches

    def ends_with_filler_alone(self) -> bool:
        count = self.count_batches()
        return count > 0 and self.plan().from_start().record(0, count - 1).real == 0

    def is_at_last_batch(self) -> bool:
        return self.position.index + 1 == self.count_batches()

    def _plan_for_other_ranks(self, old: Plan) -> Plan:
        new = self._build_plan()
        if self._was_used and _steps_of(new) != _steps_of(old):
            raise ConfigError(
                f"This loader was used with world size {old.split.world_size}, and there are now "
                f"{new.split.world_size} ranks, which changes its steps. Build it after "
                "init_process_group, or pass global_batch_size."
            )
        return new.resume(old.origin)

    def _check_plan(self) -> None:
        """Raise if batches made from the plan now would be wrong."""
        self.plan()
        self._consistency.check(self.ranks)
        length = self.source.data_length()
        if length != self._length:
            raise StateError(
                f"The dataset's length changed from {self._length} to {length} in the middle of "
                "an epoch. Change it only between epochs, or move on with set_epoch."
            )

    def _facts(self) -> PassFacts:
        epoch, index = self.position.epoch, self.position.index
        if self._is_empty():
            return PassFacts({"length": 0}, Place(epoch, index), epochs_differ=False)
        plan = self.plan()
        place = Place(epoch, index, plan.position_of(epoch, index).offset)
        order = plan.order
        epochs_differ = order.shuffle or bool(order.settings) or self._dataset_epochs.are_told
        return PassFacts(self._shared_by_ranks(plan), place, epochs_differ)

    def _shared_by_ranks(self, plan: Plan) -> dict[str, Any]:
        return identity(plan) | plan.order.settings | self.config.dealing

    def rows(self) -> int:
        if self.config.batching is not None:
            return self.plan().full_rows
        self.config.check_split(self.split)
        return super().rows()

    def describe(self) -> str:
        plan = self._plan
        if plan is None:
            return f"{'a share of ' * self.source.splits_ranks}{len(self.source):,} samples"
        most = "" if plan.batching.name == FIXED else "up to "
        return (
            f"{plan.order.length:,} samples in {plan.batches:,} batches, "
            f"global batch {most}{plan.batching.global_size}"
        )

    # Batches

    def begin_pass(self) -> None:
        if not self._is_empty():
            self._check_plan()
        super().begin_pass()

    def peek(self) -> Any:
        self._check_plan()
        return super().peek()

    def _fetch(self) -> tuple[Any, BatchRecord, dict[int, str]]:
        job = epoch, index = self.position.epoch, self.position.index
        plan = self._plan
        if plan is None or index == 0 or (self._resolver.group_appeared and not self.reads_all):
            if self._is_empty():
                raise EpochEnded
            plan = self.plan()
        fetcher = self._usable_fetcher()
        if fetcher is None or fetcher.plan is not plan:
            reader = self.source.open(plan.order.as_laid_out, self.config.backend.on_host())
            fetcher = PlanFetcher(self._fetcher_config(), plan, reader, self._dataset_epochs)
            self._start(fetcher, plan.batches)
        fetcher.last_epoch = epoch + self.reads_next_epoch
        if fetcher.plain_reader is not None:
            self._open_shortcut(plan, fetcher.plain_reader)
        return self._make(job, plan.record(epoch, index, self.seeds.augmentation()))

    def get_quickly(self) -> tuple[Any, LaterStep] | None:
        shortcut = self._shortcut
        if shortcut is None or shortcut.plan is not self._plan:
            return None
        position = self.position
        index = position.index
        # These are the moments at which `_fetch` checks the plan.
        if not index or position.epoch != shortcut.epoch or self._resolver.group_appeared:
            return None
        batch = shortcut.gather(index)
        return None if batch is None else (batch, (shortcut.step_at, index))

    def _open_shortcut(self, plan: Plan, reader: Reader) -> None:
        config = self.config
        epoch = self.position.epoch
        old = self._shortcut
        if old is not None and old.plan is plan and old.epoch == epoch:
            return
        if config.num_workers or config.finish or config.skips or self._has_transfer:
            return
        if reader.row_bytes() * plan.full_rows < LARGEST_BATCH_BYTES:
            record_at = partial(plan.record, epoch, seed=self.seeds.augmentation())
            rest = config.backend.convert, config.loss_scale(plan.split), self.watch
            step_at = partial(_step_at, record_at, rest)
            self._shortcut = Shortcut(plan, epoch, reader, self.meter.costs, step_at)

    def close(self) -> None:
        self._shortcut = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shortcut": None}

    # The position

    def state(self, after: BatchRecord | None) -> State:
        if self._is_empty():
            return {}
        plan = self.plan()
        epoch = self.position.epoch
        index = self.position.index
        if after is not None:
            if isinstance(after.bookmark, Plan):
                plan = after.bookmark
            epochs, index = divmod(after.batch_index + 1, plan.batches)
            epoch = after.epoch + epochs
        notes = self._notes_in(epoch)
        if self.source.builds_batches and not self.config.seeds_batches_by_row:
            notes["whole_batches"] = True
        position = plan.position_of(epoch, index)
        if saved := plan.order.save(epoch, plan.samples_before(position)):
            notes["order"] = saved
        return write_state(plan, position, notes)

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        notes = read_notes(state)
        self.seeds.check(notes)
        if "dataset" in notes:
            # The dataset's state may decide its length, so it comes before the comparison.
            require_whole(state, self.plan())
            self._restore_dataset(notes)
            self._plan = self._build_plan()
        plan = self.plan()
        any_seed = self.config.choose_seed is not None
        position, seed = read_state(state, plan, resize=resize, any_seed=any_seed)

        history = None
        if "order" in notes:
            history = self._restore_order(notes["order"], position, seed)

        if self._is_another_processes(notes):
            seed = self.seeds.order
        else:
            by_row = self.source.builds_batches and "whole_batches" not in notes
            self._adopt_seeds(seed, notes, by_row=by_row)
        if (seed, history) != (plan.order.seed, self._history):
            self._history = history
            plan = self._build_plan()
        self._plan = plan.resume(position)
        self._restore_epochs(notes, position.epoch)
        return _start_of(self._plan, position.update)

    def _restore_order(self, saved: Any, position: PlanPosition, seed: int) -> Any:
        # The seed may be new to this loader, and it decides the sizes of a Schedule's steps.
        plan = self._build_plan(keeps_length=True, seed=seed)
        return plan.order.restore(saved, position.epoch, plan.samples_before(position))

    def find(self, update: int) -> tuple[int, int]:
        plan = self.plan()
        epoch, index = _start_of(plan, update)
        if not plan.order.knows(epoch, plan.samples_before(plan.position_of(epoch, index))):
            raise ConfigError(
                f"Update {update} lies before the mixture's weights last changed, or before a "
                "resume from version 0.2.0, and a state keeps no earlier order. Load a state from "
                "before then, into a loader that has the sources and weights of that time."
            )
        return epoch, index

    def ids_at(self, update: int) -> Ids:
        epoch, index = self.find(update)
        return self.plan().step_ids(epoch, index // self.split.micro_batches)

    def start_epoch(self, epoch: int) -> None:
        # The epoch must be whole, even if a resize cut into it or came after it.
        plan = self._plan
        if plan is not None and not plan.order.knows(epoch, 0):
            self._history = None
            self._plan = self._build_plan(keeps_length=True)
        elif plan is not None and (epoch, 0) < (plan.origin.epoch, plan.origin.offset):
            self._plan = plan.from_start()


def _step_at(record_at: Callable[[int], BatchRecord], rest: tuple[Any, ...], index: int) -> Step:
    return Step(record_at(index), *rest)


def _with_repeats(layout: Layout, config: Config) -> Layout:
    if not layout.order.shuffle:
        config.refuse_repeats("without shuffle the others would never come")
    if layout.order.settings:
        config.refuse_repeats("a Mix counts the samples of its sources")
    order = RepeatedOrder(
        layout.order.length, layout.order.seed, True, layout.order, config.repeats
    )
    return layout._replace(order=order, sharding=RepeatedSharding(order))


def _start_of(plan: Plan, update: int) -> tuple[int, int]:
    epoch, step = plan.find(update)
    return epoch, step * plan.split.micro_batches


def _sizes_of(config: Config) -> tuple[object, ...]:
    return config.batch_size, config.global_batch_size, config.last_batch, config.strided


def _steps_of(plan: Plan) -> tuple[object, ...]:
    return plan.order.name, plan.batching.name, plan.batching.samples, plan.batching.global_size
