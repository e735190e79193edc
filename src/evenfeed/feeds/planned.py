"""The feed for data that is read by id: a plan, and an engine that makes its batches."""

import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

from evenfeed.arrays import Ids
from evenfeed.config import Config
from evenfeed.engine import open_engine
from evenfeed.engine.autotune import AutoEngine, Tuner
from evenfeed.engine.base import Engine
from evenfeed.engine.transfer import DevicePrefetcher
from evenfeed.errors import ConfigError, StateError
from evenfeed.feeds.base import Feed
from evenfeed.fetch.fetcher import PlanFetcher
from evenfeed.plan.batching import FIXED, Batching, FixedBatches
from evenfeed.plan.plan import BatchRecord, Plan, PlanPosition
from evenfeed.sources.base import LayoutRequest, Source
from evenfeed.state import State, identity, read_notes, read_state, require_whole, write_state
from evenfeed.step import Step


class _Running(NamedTuple):
    """What is made for the first batch. It serves one plan in one process."""

    fetcher: PlanFetcher
    engine: Engine
    pid: int


class PlannedFeed(Feed):
    """Keeps its plan true to what can change after a loader is built: the ranks and the length."""

    def __init__(self, source: Source, config: Config) -> None:
        super().__init__(config.split_among(None) if source.splits_ranks else config)
        self.source = source
        self._length = source.data_length()
        self._running: _Running | None = None
        self._was_used = False
        # Only a worker can time out or be set up, so then there must be some from the start.
        needs_workers = config.timeout is not None or config.backend.sets_up_workers
        tunes = config.num_workers == "auto" and not needs_workers
        self._tuner = Tuner(config.most_workers) if tunes else None

        self._plan: Plan | None = None
        if source.announce(self.ranks, are_given=config.ranks is not None):
            self._plan = self._build_plan()
            self._consistency.announce(self.ranks, identity(self._plan))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    # The plan

    def plan(self) -> Plan:
        self.refresh()
        epoch = self.position.epoch
        plan = self._plan or self._build_plan()
        if (plan.split, plan.order.seed) != (self.split, self.seeds.order):
            plan = self._plan_for_other_ranks(plan)
        if self.position.index == 0 and self.source.data_length() != self._length:
            plan = self._build_plan().resume(PlanPosition(epoch, 0, plan.update(epoch, 0)))
        self._consistency.announce(self.ranks, identity(plan))
        self._plan = plan
        self._was_used = True
        return plan

    def _build_plan(self) -> Plan:
        config = self.config
        split = self.split
        length = self.source.data_length()
        sizes = config.step_sizes(split)
        drops = config.last_batch == "drop"
        request = LayoutRequest(self.seeds.order, config.shuffle, split, sizes, drops)
        layout = self.source.layout(request)
        if layout.samples == 0:
            raise ConfigError("The dataset is empty. Check its path, split or filter.")
        if config.equal_shares:
            layout = layout._replace(samples=layout.samples - layout.samples % split.world_size)

        config.check_split(split)
        positions = layout.sharding.positions_to_cut(layout.samples, drops=drops)
        order = layout.order
        batching: Batching = FixedBatches(positions, max(sizes), config.last_batch)
        if config.batching is not None and positions:
            order, batching = config.batching.lay_out(order, positions, config.last_batch)
        if not batching.steps_after(0):
            raise ConfigError(
                f"Dropping the last batch leaves nothing: there are {length} sample(s) here and a "
                f"step takes {batching.global_size}. Keep the last batch, or use a smaller one."
            )
        self._length = length
        return Plan(layout._replace(order=order), batching, split)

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

    def rows(self) -> int:
        if self.config.batching is not None:
            return self.plan().full_rows
        self.config.check_split(self.split)
        return super().rows()

    def describe(self) -> str:
        plan = self._plan
        if plan is None:
            return f"a share of {len(self.source):,} samples"
        most = "" if plan.batching.name == FIXED else "up to "
        return (
            f"{plan.order.length:,} samples in {plan.batches:,} batches, "
            f"global batch {most}{plan.batching.global_size}"
        )

    # Batches

    def begin_pass(self) -> None:
        self._check_plan()
        self._consistency.compare_position(self.ranks, self.position.epoch, self.position.index)
        if self._running is not None and not self._running.fetcher.start_pass():
            self.close()

    def get(self) -> tuple[Any, Step]:
        batch, record, errors = self._fetch()
        if self.config.skips:
            self._skip_limit.note(record.real, errors)
        return self._hand_out(batch, record)

    def peek(self) -> Any:
        self._check_plan()
        batch, record, _ = self._fetch()
        return self._hand_out(batch, record)[0]

    def end_pass(self) -> None:
        # Workers that are not persistent go, and with them their copy of the dataset.
        if self.config.num_workers and not self.config.persistent_workers:
            self.close()

    def close(self) -> None:
        running = self._running
        self._running = None
        if running is not None:
            running.engine.close()

    def _fetch(self) -> tuple[Any, BatchRecord, dict[int, str]]:
        job = epoch, index = self.position.epoch, self.position.index
        plan = self._plan
        if plan is None or index == 0 or self._resolver.group_appeared:
            plan = self.plan()
        fetcher, engine, _ = self._run(plan)
        fetcher.last_epoch = epoch + self.reads_next_epoch
        if self.config.uses_threads and not engine.ready(job):
            with self._draw_check.while_waiting():
                batch, notes = engine.get(job)
        else:
            batch, notes = engine.get(job)

        record = plan.record(epoch, index, self.seeds.augmentation())
        if notes is None:
            return batch, record, {}
        self.watch.seen |= notes.mask_seen
        if notes.skipped is None:
            return batch, record, {}
        ids, draws, real, errors = notes.skipped
        return batch, record.with_rows(ids, draws, real), errors

    def _run(self, plan: Plan) -> _Running:
        running = self._running
        if running is not None and running.fetcher.plan is plan and running.pid == os.getpid():
            return running
        self.close()
        config = self.config
        costs = self.meter.costs
        reader = self.source.open(plan.order, config.backend.on_host())
        fetcher = PlanFetcher(self._fetcher_config(), plan, reader)
        options = config.worker_options(range(config.most_workers))
        engine: Engine
        if self._tuner is None:
            engine = open_engine(fetcher, options, costs)
        else:
            life = math.inf if config.persistent_workers else plan.batches
            engine = AutoEngine(fetcher, options, costs, self._tuner, life)
        if transfer := config.backend.open_transfer():
            engine = DevicePrefetcher(engine, fetcher, transfer, costs)
        self._running = _Running(fetcher, engine, os.getpid())
        return self._running

    # The position

    def state(self, after: BatchRecord | None) -> State:
        plan = self.plan()
        epoch = self.position.epoch
        index = self.position.index
        if after is not None:
            if isinstance(after.bookmark, Plan):
                plan = after.bookmark
            epochs, index = divmod(after.batch_index + 1, plan.batches)
            epoch = after.epoch + epochs
        notes = self._notes()
        if self.source.builds_batches and not self.config.seeds_batches_by_row:
            notes["whole_batches"] = True
        return write_state(plan, plan.position_of(epoch, index), notes)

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

        before = self._fetcher_seeds()
        self.seeds.adopt(seed, notes)
        by_row = self.source.builds_batches and "whole_batches" not in notes
        self.config = replace(self.config, seeds_batches_by_row=by_row)
        if before != self._fetcher_seeds():
            self.close()
        if seed != plan.order.seed:
            plan = self._build_plan()
        self._plan = plan.resume(position)
        return _start_of(self._plan, position.update)

    def _fetcher_seeds(self) -> object:
        """What running workers would have to be told."""
        if self._running is None:
            return None
        return self.seeds.augmentation(), self.config.seeds_batches_by_row

    def find(self, update: int) -> tuple[int, int]:
        return _start_of(self.plan(), update)

    def ids_at(self, update: int) -> Ids:
        plan = self.plan()
        return plan.step_ids(*plan.find(update))

    def start_epoch(self, epoch: int) -> None:
        # The epoch must be whole, even if a resize cut into it or came after it.
        plan = self._plan
        if plan is not None and (epoch, 0) < (plan.origin.epoch, plan.origin.offset):
            self._plan = plan.from_start()


def _start_of(plan: Plan, update: int) -> tuple[int, int]:
    epoch, step = plan.find(update)
    return epoch, step * plan.split.micro_batches


def _steps_of(plan: Plan) -> tuple[object, ...]:
    return plan.order.name, plan.batching.name, plan.batching.samples, plan.batching.global_size
