"""The loader: a plan, an engine that makes its batches, and a position in it."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from evenfeed import options
from evenfeed.engine.base import Engine, Workers
from evenfeed.engine.choose import choose_engine
from evenfeed.errors import ConfigError, warn
from evenfeed.fetch.context import Context
from evenfeed.fetch.fetcher import Fetcher, Recipe
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.reader import Reader
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan
from evenfeed.plan.step import MaskWatch, Step, StepStyle
from evenfeed.planner import Intent, Planner
from evenfeed.position import Pass, Position
from evenfeed.state import State, write_state


@dataclass(frozen=True)
class Settings:
    """A loader's checked arguments, in the form in which an adapter amends them."""

    intent: Intent
    recipe: Recipe
    workers: Workers
    framework: Framework


@dataclass(frozen=True)
class _Running:
    """What a loader makes when first asked for a batch. It serves one plan in one process."""

    fetcher: Fetcher
    engine: Engine
    style: StepStyle
    pid: int


class Loader:
    """Batches of a dataset for this rank.

    What a step holds depends on the arguments, the epoch and the step alone: not on the number
    of ranks or workers, on timing, or on any global random generator.

    Args:
        dataset: An object with `__len__` and `__getitem__`, an array, or a dict of arrays.
        batch_size: Rows per rank and batch.
        global_batch_size: Rows per update over all ranks. Pass this or `batch_size`.
        batching: Reserved for batches of varying size.
        micro_batches: Hand each step out in this many parts, for gradient accumulation.
        shuffle: Give each epoch a new order.
        seed: Decides order and augmentation. It must be equal on all ranks.
        last_batch: Make a partial step `"short"`, `"pad"` it to the full shape, or `"drop"` it.
        uneven: Allow a global batch that the ranks do not divide; each step then has filler.
        transform: `transform(sample, context)`, applied to each sample.
        collate_fn: Makes a batch from a list of samples, in place of stacking them.
        batch_transform: `batch_transform(batch, step)`, applied in the worker.
        mask_key: Put `step.mask` into every batch under this key.
        num_workers: How many workers make batches ahead. With 0, the caller makes them.
        worker_type: `"process"` or `"thread"`.
        persistent_workers: Keep the workers, and their copy of the dataset, between epochs.
        on_error: What a failing sample does: `"raise"`.
        timeout: Seconds to wait for a worker's batch.
        distributed: True to split among the ranks found, False to read everything here.
        rank: This process's place in the data-parallel group, if it is not to be detected.
        world_size: The size of that group.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        batching: None = None,
        micro_batches: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        last_batch: LastBatch = "short",
        uneven: bool = False,
        transform: Callable[[Any, Context], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any, Step], Any] | None = None,
        mask_key: str | None = None,
        num_workers: int = 0,
        worker_type: Literal["process", "thread"] = "process",
        persistent_workers: bool = True,
        on_error: Literal["raise"] = "raise",
        timeout: float | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options.one_of("on_error", on_error, ("raise",))
        sizes = options.check_sizes(
            batch_size, global_batch_size, batching, micro_batches, last_batch, uneven
        )
        ranks = options.check_ranks(distributed, rank, world_size)
        intent = Intent(
            sizes,
            options.flag("shuffle", shuffle),
            options.integer("seed", seed),
            ranks,
            may_split=ranks is not None or bool(distributed) or batch_size is None,
        )
        recipe = options.check_recipe(transform, collate_fn, batch_transform, mask_key)
        workers = options.check_workers(num_workers, worker_type, persistent_workers, timeout)
        self._settings = self._adapt(Settings(intent, recipe, workers, Framework()))

        self._reader = Reader(dataset, self._settings.framework)
        self._planner = Planner(self._reader, self._settings.intent)
        self._position = Position()
        self._running: _Running | None = None
        self._step: Step | None = None
        self._watch = MaskWatch(seen=mask_key is not None)
        self._filler_is_out = self._warned_of_abandoning = False

    # Batches

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        return _Iterator(self, 1, with_steps=False)

    def steps(self, epochs: int | None = 1) -> Iterator[tuple[Any, Step]]:
        """`(batch, step)` until `epochs` epochs have ended, the current one included."""
        count = None if epochs is None else options.integer("epochs", epochs, 0)
        return _Iterator(self, count, with_steps=True)

    def forever(self) -> Iterator[Any]:
        """Batches across epochs, without end."""
        return _Iterator(self, None, with_steps=False)

    def peek(self) -> Any:
        """The next batch. The position stays where it is."""
        plan = self._plan()
        self._planner.check()
        try:
            return self._run(plan).engine.get(self.epoch * plan.batches + self.index)
        finally:
            if self._position.current is None or not self._position.current.open:
                self._rest()

    @property
    def step(self) -> Step | None:
        """The step of the batch last handed out. A wrapper that reads ahead makes this wrong."""
        return self._step

    # Position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        self._catch_up()
        return self._position.epoch

    @property
    def index(self) -> int:
        """The next batch's index within its epoch."""
        self._catch_up()
        return self._position.index

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless the loader is in it already."""
        epoch = options.integer("epoch", epoch, 0)
        self._catch_up()
        if self._position.set_epoch(epoch):
            self._planner.enter(epoch)

    def seek(self, update: int) -> None:
        """Move to the start of an update."""
        self._plan()
        self._position.move(*self._planner.place(options.integer("update", update, 0)))

    def state_dict(self, after: Step | None = None) -> State:
        """The position after the last whole update handed out, or after the batch of `after`."""
        plan = self._plan()
        epoch, index = self._position.epoch, self._position.index
        if after is not None:
            if not isinstance(after, Step):
                raise ConfigError(f"after must be a Step from loader.steps(), not {after!r}.")
            plan = after._plan
            epoch, index = divmod(after.epoch * plan.batches + after.index + 1, plan.batches)
        return write_state(plan, plan.mark(epoch, index))

    def load_state_dict(self, state: Mapping[str, Any], resize: bool = False) -> None:
        """Go on from a saved position. `resize=True` accepts another global batch size."""
        self._plan()
        self._position.move(*self._planner.load(state, resize=resize), restored=True)

    def ids_at(self, update: int) -> Ids:
        """The real ids of all ranks in an update, in row order. No data is read."""
        plan = self._plan()
        return plan.step_ids(*plan.find(options.integer("update", update, 0)))

    # Shape and life

    @property
    def dataset(self) -> Any:
        return self._reader.dataset

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return self._plan().batches

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays, and use starts them anew."""
        running, self._running = self._running, None
        if running is not None:
            running.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    def __repr__(self) -> str:
        plan, position = self._planner.plan, self._position
        return (
            f"<{type(self).__name__} of {plan.order.length:,} samples, "
            f"{'shuffled' if plan.order.shuffle else 'in order'}, seed {plan.order.seed}, "
            f"global batch {plan.batching.global_size}, "
            f"rank {plan.split.rank} of {plan.split.world_size}, "
            f"{self._settings.workers.count} workers, "
            f"at epoch {position.epoch}, batch {position.index} of {plan.batches}>"
        )

    # What an adapter overrides

    def _adapt(self, settings: Settings) -> Settings:
        return settings

    def _catch_up(self) -> None:
        """Follow whatever else the caller may have used to set the position."""

    def _deliver(self, engine: Engine, style: StepStyle) -> tuple[Engine, StepStyle]:
        """Turn the batches and steps that workers see into those that the caller gets."""
        return engine, style

    # What an iterator does

    def _begin(self) -> Pass:
        self._catch_up()
        gave_up = self._position.settle()
        plan = self._plan()
        self._planner.check()
        self._rest()
        if self._running is not None:
            self._running.fetcher.start_pass()
        shared_order = plan.split.world_size > 1 and plan.order.shuffle
        if gave_up and shared_order and not self._warned_of_abandoning:
            self._warned_of_abandoning = True
            warn(
                f"The last pass was left unfinished, so this one starts epoch {self.epoch}. All "
                "ranks must do the same, or their samples will overlap. To be explicit, call "
                "set_epoch on every rank; to go on with the old pass, keep its iterator."
            )
        return self._position.begin()

    def _hand_out(self, run: Pass) -> tuple[Any, Step]:
        position = self._position
        position.require_current(run)
        try:
            fresh = position.index == 0 or self._planner.group_appeared
            plan = self._planner.current(position) if fresh else self._planner.plan
            running, epoch, index = self._run(plan), position.epoch, position.index
            batch = running.engine.get(epoch * plan.batches + index)
        except BaseException:
            position.keep(run)
            raise
        step = self._step = Step(epoch, index, plan, running.style)
        is_last = index + 1 == plan.batches
        position.advance(run, ends_epoch=is_last)
        if not self._watch.seen and plan.has_filler(epoch, index):
            self._filler_is_out = True
        if is_last:
            self._rest()
        return batch, step

    def _check_filler(self) -> None:
        """Called when the caller comes back for more, and so is done with the last batch."""
        if self._filler_is_out and not self._watch.seen:
            self._watch.seen = True
            warn(
                "A batch held filler (repeated samples that keep the ranks in step), but nothing "
                "has read step.mask or step.weights, so those rows count twice in losses and "
                "metrics. Iterate over loader.steps() and weight the loss, pass mask_key, or drop "
                "the last batch."
            )

    def _plan(self) -> Plan:
        self._catch_up()
        return self._planner.current(self._position)

    def _run(self, plan: Plan) -> _Running:
        running = self._running
        if running is None or running.fetcher.plan is not plan or running.pid != os.getpid():
            self.close()
            settings, workers = self._settings, self._settings.workers
            style = StepStyle(settings.framework.convert, plan.split.world_size, self._watch)
            seeded = workers.count == 0 or workers.type == "process"
            fetcher = Fetcher(
                self._reader, settings.recipe, settings.framework, plan, style, seeded=seeded
            )
            delivery = self._deliver(choose_engine(fetcher, workers), style)
            running = self._running = _Running(fetcher, *delivery, os.getpid())
        return running

    def _rest(self) -> None:
        """Between passes, workers that are not persistent go, and their copy of the dataset."""
        if self._settings.workers.count and not self._settings.workers.persistent:
            self.close()


class _Iterator:
    """Not a generator, which an error would end: here the next call tries the batch again."""

    def __init__(self, loader: Loader, epochs: int | None, *, with_steps: bool) -> None:
        self._loader, self._with_steps = loader, with_steps
        self._epochs = self._epochs_left = epochs
        self._pass: Pass | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if self._epochs_left == 0:
            if self._pass is not None:
                loader._position.keep(self._pass)
                loader._check_filler()
            raise StopIteration
        if self._pass is None:
            self._pass = loader._begin()
        else:
            loader._check_filler()
        batch, step = loader._hand_out(self._pass)
        if self._epochs_left is not None and step.is_last:
            self._epochs_left -= 1
        return (batch, step) if self._with_steps else batch

    def __len__(self) -> int:
        """The batches in as many whole epochs, for progress bars."""
        if self._epochs is None:
            raise TypeError("an endless iterator has no length")
        return self._epochs * len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        if self._pass is not None and self._pass is self._loader._position.current:
            self._loader._rest()
