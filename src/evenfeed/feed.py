"""What a loader draws its batches from. The loader owns the position; a feed reads it."""

import os
from dataclasses import dataclass, replace
from typing import Any, Protocol

from evenfeed.engine.auto import Tuner
from evenfeed.engine.base import Engine
from evenfeed.engine.choose import choose_engine
from evenfeed.engine.delivering import Delivering
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.mending import Mended, MendedPlan
from evenfeed.fetch.reader import Reader
from evenfeed.plan.batching import FIXED
from evenfeed.plan.hashing import Ids
from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.plan import Plan
from evenfeed.plan.step import MaskWatch, Step, StepStyle
from evenfeed.planner import Planner
from evenfeed.position import Position
from evenfeed.settings import Settings
from evenfeed.skips import Skips
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit
from evenfeed.sources.weighted import Weighted
from evenfeed.state import write_state
from evenfeed.stats import Meter
from evenfeed.world import World


class Feed(Protocol):
    settings: Settings
    world: World
    meter: Meter

    def batches(self) -> int:
        """In a whole epoch."""

    def rows(self) -> int:
        """In the largest batch."""

    def begin(self) -> None:
        """A pass starts."""

    def get(self) -> tuple[Any, Step]:
        """The batch at the position."""

    def peek(self) -> Any: ...

    def state(self, after: Step | None) -> dict[str, Any]: ...

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        """Take up a saved state, and return its epoch and index."""

    def find(self, update: int) -> tuple[int, int]:
        """The epoch and index at which an update starts."""

    def ids_at(self, update: int) -> Ids: ...

    def enter(self, epoch: int) -> None:
        """The position has been moved to the start of `epoch`."""

    def rest(self) -> None:
        """No pass is running."""

    def close(self) -> None: ...

    def describe(self) -> str: ...


@dataclass(frozen=True)
class _Running:
    """What is made for the first batch. It serves one plan in one process."""

    fetcher: Fetcher
    engine: Engine
    style: StepStyle
    pid: int


class PlannedFeed:
    """For datasets that are read by id: a plan, and an engine that makes its batches."""

    def __init__(
        self, dataset: Any, settings: Settings, position: Position, watch: MaskWatch
    ) -> None:
        asks = isinstance(dataset, Presplit | Partitioned)
        if asks:
            reason = "has only some of the samples on each rank"
            settings.intent.sizes.require_fixed(type(dataset).__name__, reason)
        intent = replace(settings.intent, may_split=settings.intent.may_split or asks)
        self.settings, self.world = replace(settings, intent=intent), World(intent)
        self._position, self._watch = position, watch
        inner = dataset.dataset if isinstance(dataset, Presplit | Weighted) else dataset
        self._data: Partitioned | Reader = (
            inner if isinstance(dataset, Partitioned) else Reader(inner, settings.framework)
        )
        self._planner = Planner(dataset, self._data, self.world)
        self._running: _Running | None = None
        self.meter, most, workers = Meter(), settings.max_skipped, settings.workers
        self._skips = None if most is None else Skips(most, self.meter.skipped)
        # Only a worker can time out or be set up, so then there must be some from the start.
        needs_workers = workers.timeout is not None or settings.framework.sets_up_workers
        self._tuner = Tuner(workers.count) if workers.auto and not needs_workers else None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    def plan(self) -> Plan:
        return self._planner.current(self._position)

    def batches(self) -> int:
        return self.plan().batches

    def rows(self) -> int:
        return self.plan().full_rows if self.world.intent.sizes.batching else self.world.rows

    def begin(self) -> None:
        self.plan()
        self._planner.check()
        self._planner.compare(self._position)
        if self._running is not None:
            self._running.fetcher.start_pass()

    def get(self) -> tuple[Any, Step]:
        batch, step, skipped = self._fetch()
        if self._skips is not None:
            self._skips.note(step._rows[1], skipped)
        return batch, step

    def peek(self) -> Any:
        self.plan()
        self._planner.check()
        return self._fetch()[0]

    def state(self, after: Step | None) -> dict[str, Any]:
        plan, epoch, index = self.plan(), self._position.epoch, self._position.index
        if after is not None:
            plan = after._plan if isinstance(after._plan, Plan) else plan
            epoch, index = divmod(after.epoch * plan.batches + after.index + 1, plan.batches)
        return write_state(plan, plan.mark(epoch, index))

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        plan, mark = self._planner.load(self._position, state, resize=resize)
        return _start_of(plan, mark.update)

    def find(self, update: int) -> tuple[int, int]:
        return _start_of(self.plan(), update)

    def ids_at(self, update: int) -> Ids:
        plan = self.plan()
        return plan.step_ids(*plan.find(update))

    def enter(self, epoch: int) -> None:
        self._planner.enter(epoch)

    def rest(self) -> None:
        # Workers that are not persistent go, and with them their copy of the dataset.
        if self.settings.workers.count and not self.settings.workers.persistent:
            self.close()

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.engine.close()

    def describe(self) -> str:
        plan = self._planner.plan
        if plan is None:
            return f"a share of {len(self._data):,} samples"
        most = "" if plan.batching.name == FIXED else "up to "
        return (
            f"{plan.order.length:,} samples in {plan.batches:,} batches, "
            f"global batch {most}{plan.batching.global_size}"
        )

    def _fetch(self) -> tuple[Any, Step, dict[int, str]]:
        plan, epoch, index = self._planner.plan, self._position.epoch, self._position.index
        if plan is None or index == 0 or self.world.group_appeared:
            plan = self.plan()
        running = self._run(plan)
        batch = running.engine.get(epoch * plan.batches + index)
        step, skipped = Step(epoch, index, plan, running.style), {}
        if type(batch) is Mended:
            step = Step(epoch, index, MendedPlan(plan, batch.mend), running.style)
            batch, skipped = batch.batch, batch.mend.skipped
        finish = self.settings.finish
        return (batch if finish is None else finish(batch, step)), step, skipped

    def _reader(self, plan: Plan) -> Reader:
        if isinstance(self._data, Reader):
            return self._data
        assert isinstance(plan.order, LaneOrder)
        return self._data._read(plan.order.groups.tolist(), self.settings.framework)

    def _run(self, plan: Plan) -> _Running:
        running = self._running
        if running is None or running.fetcher.plan is not plan or running.pid != os.getpid():
            self.close()
            settings = self.settings
            workers = replace(settings.workers, on_memory=settings.destination.memory_hook())
            made, delivered = settings.styles(plan.split.world_size, self._watch)
            seeded = workers.count == 0 or workers.type == "process"
            fetcher = Fetcher(
                self._reader(plan), settings.recipe, settings.framework, plan, made, seeded=seeded
            )
            engine = choose_engine(fetcher, workers, self.meter.costs, self._tuner)
            if transfer := settings.destination.open():
                engine = Delivering(engine, transfer, self.meter.costs)
            running = self._running = _Running(fetcher, engine, delivered, os.getpid())
        return running


def _start_of(plan: Plan, update: int) -> tuple[int, int]:
    epoch, step = plan.find(update)
    return epoch, step * plan.split.micro_batches
