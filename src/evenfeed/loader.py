"""The loader: a feed of batches, and a position in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any, Literal, Self

from evenfeed import options
from evenfeed.engine.delivering import Destination
from evenfeed.errors import ConfigError, warn
from evenfeed.feed import Feed, PlannedFeed
from evenfeed.fetch.context import Context
from evenfeed.fetch.framework import Framework
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.buckets import VariableBatching
from evenfeed.plan.hashing import Ids
from evenfeed.plan.step import MaskWatch, Step
from evenfeed.position import Pass, Position
from evenfeed.ranks import Ranks
from evenfeed.settings import Intent, Settings
from evenfeed.stats import Stats

_PEEKS_BEFORE_WARNING = 10


class Loader:
    """Batches of a dataset for this rank.

    What a step holds depends on the arguments, the epoch and the step alone: not on the number
    of ranks or workers, on timing, or on any global random generator.

    Args:
        dataset: An object with `__len__` and `__getitem__`, an array, a dict of arrays, or a
            `Presplit`, `Partitioned` or `Weighted`.
        batch_size: Rows per rank and batch.
        global_batch_size: Rows per update over all ranks. Pass this, `batch_size` or `batching`.
        batching: A `Schedule`, `TokenBudget` or `Buckets`, for steps that vary in size.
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
            `"auto"` finds the count by measuring.
        worker_type: `"process"` or `"thread"`.
        persistent_workers: Keep the workers, and their copy of the dataset, between epochs.
        on_error: What a failing sample does: `"raise"`, or `"skip"`, which makes it filler.
        max_skipped: The share of recent samples, or the count of samples, that may be skipped.
        prefetch_bytes: The most memory for batches that are made ahead.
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
        batching: VariableBatching | None = None,
        micro_batches: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        last_batch: LastBatch = "short",
        uneven: bool = False,
        transform: Callable[[Any, Context], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any, Step], Any] | None = None,
        mask_key: str | None = None,
        num_workers: int | Literal["auto"] = 0,
        worker_type: Literal["process", "thread"] = "process",
        persistent_workers: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: float = 0.5,
        prefetch_bytes: int | None = None,
        timeout: float | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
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
        workers = options.check_workers(
            num_workers, worker_type, persistent_workers, timeout, prefetch_bytes
        )
        most_skipped = options.check_skipping(on_error, max_skipped)
        settings = Settings(intent, recipe, workers, Framework(), Destination(), most_skipped)

        self._dataset, self._position = dataset, Position()
        self._watch = MaskWatch(seen=mask_key is not None)
        self._feed = self._open(dataset, settings)
        self._step: Step | None = None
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
        try:
            return self._current().peek()
        finally:
            if self._position.current is None or not self._position.current.open:
                self._feed.rest()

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
            self._feed.enter(epoch)

    def seek(self, update: int) -> None:
        """Move to the start of an update."""
        self._position.move(*self._current().find(options.integer("update", update, 0)))

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        """The position after the last whole update handed out, or after the batch of `after`."""
        if after is not None and not isinstance(after, Step):
            raise ConfigError(f"after must be a Step from loader.steps(), not {after!r}.")
        return self._current().state(after)

    def load_state_dict(self, state: Mapping[str, Any], resize: bool = False) -> None:
        """Go on from a saved position. `resize=True` accepts another global batch size."""
        self._position.move(*self._current().load(state, resize=resize), restored=True)

    def ids_at(self, update: int) -> Ids:
        """The real ids of all ranks in an update, in row order. No data is read."""
        return self._current().ids_at(options.integer("update", update, 0))

    # Shape and life

    @property
    def dataset(self) -> Any:
        return self._dataset

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return self._current().batches()

    def __bool__(self) -> bool:
        return True

    def stats(self) -> Stats:
        """Where the time went since the loader was built, and which samples were skipped."""
        return self._feed.meter.stats()

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays, and use starts them anew."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        feed, world, position = self._feed, self._feed.world, self._position
        workers = feed.settings.workers
        return (
            f"<{type(self).__name__} of {feed.describe()}, "
            f"{'shuffled' if world.intent.shuffle else 'in order'}, seed {world.seed}, "
            f"rank {world.ranks.rank} of {world.ranks.world_size}, "
            f"{'up to ' if workers.auto else ''}{workers.count} workers, "
            f"at epoch {position.epoch}, batch {position.index}>"
        )

    # For adapters

    def _open(self, dataset: Any, settings: Settings) -> Feed:
        return PlannedFeed(dataset, settings, self._position, self._watch)

    def _catch_up(self) -> None:
        """Follow whatever else the caller may have used to set the position."""

    def _current(self) -> Feed:
        self._catch_up()
        self._feed.world.refresh()
        return self._feed

    def _amend(self, ranks: Ranks | None, *, trims_filler: bool = False, **changes: Any) -> None:
        """Ask for the split, among `ranks` unless the caller named them, and change `Settings`."""
        feed, intent = self._feed, self._feed.settings.intent
        intent = replace(
            intent, ranks=intent.ranks or ranks, may_split=True, trims_filler=trims_filler
        )
        feed.close()
        feed.settings = replace(feed.settings, intent=intent, **changes)
        feed.world.amend(intent)
        self._watch.seen |= trims_filler

    # For iterators

    def _begin(self) -> Pass:
        feed = self._current()
        gave_up = self._position.settle()
        feed.rest()
        feed.begin()
        shared_order = feed.world.ranks.world_size > 1 and feed.world.intent.shuffle
        if gave_up and shared_order and not self._warned_of_abandoning:
            self._warned_of_abandoning = True
            warn(
                f"The last pass was left unfinished, so this one starts epoch {self.epoch}. All "
                "ranks must do the same, or their samples will overlap. To be explicit, call "
                "set_epoch on every rank; to go on with the old pass, keep its iterator."
            )
        if self._position.peeks == _PEEKS_BEFORE_WARNING and feed.world.intent.shuffle:
            warn(
                "next(iter(loader)) is taken for a look at the next batch, so it keeps giving the "
                "same one. To draw batches one by one, keep one iterator: it = loader.forever()."
            )
        return self._position.begin()

    def _hand_out(self, run: Pass) -> tuple[Any, Step]:
        self._position.require_current(run)
        asked = perf_counter()
        try:
            batch, step = self._feed.get()
        except BaseException:
            self._position.keep(run)
            raise
        self._step, is_last = step, step.is_last
        self._position.advance(run, ends_epoch=is_last)
        if not self._watch.seen:
            rows, real = step._rows
            self._filler_is_out |= real < rows
        if is_last:
            self._feed.rest()
        self._feed.meter.note_batch(asked, first=run.handed_out == 1)
        return batch, step

    def _check_filler(self) -> None:
        """Called when the caller comes back for more, and so is done with the last batch."""
        if self._filler_is_out and not self._watch.seen:
            self._watch.seen = True
            warn(
                "A batch held filler (repeated samples that keep the ranks in step), but nothing "
                "has read step.mask or step.weights, so those rows count twice in losses and "
                "metrics. Iterate over loader.steps() and weight the loss, or pass mask_key. A "
                "partial step of fixed batches can also be dropped."
            )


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
            self._loader._feed.rest()
