"""The loader: a feed of batches, and a position in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from evenfeed import iterator
from evenfeed.batchings.base import VariableBatching
from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.distributed.ranks import Ranks
from evenfeed.engine.base import WorkerType
from evenfeed.fetch.context import Context
from evenfeed.fetch.threads import note_builder
from evenfeed.handle import Handle
from evenfeed.iterator import PassIterator, Request
from evenfeed.plan.batching import LastBatch, Ramp
from evenfeed.position import Place, Position
from evenfeed.preparable import (
    Preparable,
    follow_lightning,
    length_for_lightning,
    refuse_scans_that_begin_again,
)
from evenfeed.state import SavedState
from evenfeed.stats import Stats
from evenfeed.step import Step
from evenfeed.supply import Supply
from evenfeed.util import checks
from evenfeed.util.arrays import Ids


class Loader(Preparable):
    """Batches of a dataset for this rank.

    What a step holds depends on the arguments, the epoch and the step alone: not on the number
    of ranks or workers, on timing, or on any global random generator.

    Args:
        dataset: An object with `__len__` and `__getitem__`, an array, a dict of arrays and lists,
            or one of evenfeed's sources. A dataset's `__getitems__` is used if it has one.
        batch_size: Rows per rank and batch.
        global_batch_size: Rows per update over all ranks. Pass this, `batch_size` or `batching`.
            A list of `(first_update, size)`, such as `[(0, 256), (1000, 512)]`, is a ramp.
            With `batch_size` beside a ramp, the micro-batches of an update follow from the two.
        batching: A `Schedule`, `TokenBudget` or `Buckets`, for steps that vary in size.
        micro_batches: Hand each step out in this many parts, for gradient accumulation.
        shuffle: Give each epoch a new order.
        seed: Decides the order. It must be equal on all ranks.
        augmentation_seed: Decides the random numbers of datasets and transforms. None means `seed`.
        last_batch: Make a partial step `"short"`, `"pad"` it to the full shape, or `"drop"` it.
        uneven: Allow a global batch that the ranks do not divide; each step then has filler.
        balance: A cost for each sample. A step's samples are then dealt to the ranks and
            micro-batches so that their summed costs are near equal.
        transform: `transform(sample, context)`, applied to each sample in the worker.
        collate_fn: Makes a batch from a list of samples, in place of stacking them.
        batch_transform: `batch_transform(batch, step)`, applied in the worker.
        mask_key: Put `step.mask` into every batch under this key.
        num_workers: How many workers make batches ahead. With 0, the caller makes them.
            `"auto"` finds the count by measuring.
        worker_type: `"process"`, `"thread"`, or `"ray"` for actors on a Ray cluster.
        worker_options: The options of each Ray actor, such as its resources.
        persistent_workers: Keep the workers, and their copy of the dataset, between epochs.
        calls_set_epoch: Whether the loader calls the `set_epoch` of the dataset and the sampler.
            With False, that is left to the script. None means True, except in a pass of one epoch
            over the PyTorch loader, where the script calls the dataset's.
        on_error: What a failing sample does: `"raise"`; `"skip"`, which makes it filler; or
            `"replace"`, which gives its row to a sample that is not in the step.
        max_skipped: The share of recent samples, or the count of samples, that may fail.
        prefetch_bytes: The most shared and page-locked memory for batches that are made ahead.
        timeout: Seconds to wait for a worker's batch, before the worker counts as hung.
        distributed: True to split among the ranks found, False to read everything here.
        rank: This process's place in the data-parallel group, if it is not to be detected.
        world_size: The size of that group.

    Examples:
        >>> import evenfeed
        >>> loader = evenfeed.Loader(range(6), global_batch_size=4, rank=0, world_size=2)
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | Ramp | None = None,
        batching: VariableBatching | None = None,
        micro_batches: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        augmentation_seed: int | None = None,
        last_batch: LastBatch = "short",
        uneven: bool = False,
        balance: Iterable[float] | None = None,
        transform: Callable[[Any, Context], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any, Step], Any] | None = None,
        mask_key: str | None = None,
        num_workers: int | Literal["auto"] = 0,
        worker_type: WorkerType = "process",
        worker_options: Mapping[str, Any] | None = None,
        persistent_workers: bool = True,
        calls_set_epoch: bool | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_skipped: float = 0.5,
        prefetch_bytes: int | None = None,
        timeout: float | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        config = Config(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            batching=batching,
            micro_batches=micro_batches,
            shuffle=shuffle,
            seed=seed,
            augmentation_seed=augmentation_seed,
            last_batch=last_batch,
            uneven=uneven,
            balance=balance,
            transform=transform,
            collate_fn=collate_fn,
            batch_transform=batch_transform,
            mask_key=mask_key,
            num_workers=num_workers,
            worker_type=worker_type,
            worker_options=worker_options,
            persistent_workers=persistent_workers,
            calls_set_epoch=calls_set_epoch,
            on_error=on_error,
            max_skipped=max_skipped,
            prefetch_bytes=prefetch_bytes,
            timeout=timeout,
            distributed=distributed,
            rank=rank,
            world_size=world_size,
        )
        self._set_up(dataset, config.checked(), dataset)

    def _set_up(self, dataset: Any, config: Config, data: Any) -> None:
        """Every loader class's constructor ends here. `data` is what is read for `dataset`."""
        note_builder()
        self._dataset = dataset
        supply = Supply(dataset, data, config)
        self._position = Position(supply, Place(supply.feed, Cursor()))

    # Batches

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        return self._iterate(Request())

    def steps(self, epochs: int | None = 1) -> Iterator[tuple[Any, Step]]:
        """`(batch, step)` until this many epochs have ended, counting the current one.

        With None, it never ends.
        """
        count = None if epochs is None else checks.integer("epochs", epochs, 0)
        return self._iterate(Request(count, with_steps=True))

    def forever(self) -> Iterator[Any]:
        """Batches across epochs, without end."""
        return self._iterate(Request(None))

    def peek(self) -> Any:
        """The next batch. The position stays where it is."""
        self._follow_caller()
        return iterator.peek(self._position, self._as_asked(Request()))

    @property
    def step(self) -> Step | None:
        """The step of the batch last handed out. A wrapper that reads ahead makes this wrong."""
        return self._position.steps[-1]

    # Position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        self._follow_caller()
        return self._position.current.cursor.epoch

    @property
    def index(self) -> int:
        """The next batch's index within its epoch."""
        self._follow_caller()
        return self._position.current.cursor.index

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless the loader is in it already."""
        Handle(self).set_epoch(checks.integer("epoch", epoch, 0))

    def seek(self, update: int) -> None:
        """Move to the start of an update. A loop over the loader goes on from there."""
        update = checks.integer("update", update, 0)
        own = Handle(self).current
        self._position.move(Place(own.feed, own.feed.find(update, own.cursor)))

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        """The position after the last whole update handed out, or after the batch of `after`."""
        return Handle(self).state(after)

    def load_state_dict(
        self, state: SavedState, resize: bool = False, *, compare: bool = True
    ) -> None:
        """Go on from a saved position, or from a list of those that all ranks saved.

        A stream needs that list on another world size. `resize=True` accepts another global batch,
        and `compare=False` a sampler that gives other keys than it would have given.
        """
        Handle(self).load(state, resize=resize, compare=compare)

    def ids_at(self, update: int) -> Ids:
        """The real ids of all ranks in an update, in row order. No data is read."""
        update = checks.integer("update", update, 0)
        own = Handle(self).current
        own.cursor = own.feed.enter(own.cursor)
        return own.feed.ids_at(update, own.cursor)

    def origins_at(self, update: int) -> dict[int, list[tuple[str, int]]]:
        """For each id of an update that is a `Scan`'s, the file and row of each of its samples.

        This reads them again, which is quick near a loaded state or where this cache has seen them.
        """
        update = checks.integer("update", update, 0)
        own = Handle(self).current
        return own.feed.origins_at(update, own.cursor)

    # Shape and life

    @property
    def dataset(self) -> Any:
        """The dataset that the loader was given."""
        return self._dataset

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank. Under a ramp, that is the next batch's epoch."""
        return length_for_lightning(Handle(self)) or Handle(self).count_batches()

    def __bool__(self) -> bool:
        return True

    def stats(self) -> Stats:
        """Where the time went since the loader was built, and which samples were skipped."""
        supply = self._position.supply
        persists = supply.config.persistent_workers
        return supply.ledger.meter.stats(persistent_workers=persists, scanned=supply.feed.scanned())

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays, and use starts them anew."""
        self._position.supply.close()

    def __copy__(self) -> Self:
        """The copy shares the dataset, and has a position and workers of its own."""
        loader = object.__new__(type(self))
        vars(loader).update(vars(self), _position=self._position.for_copy(), _attached=None)
        return loader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        feed = self._position.supply.feed
        cursor = self._position.current.cursor
        config = feed.config
        order = "shuffled" if config.shuffle else "in order"
        most = "up to " if config.num_workers == "auto" else ""
        return (
            f"<{type(self).__name__} of {feed.describe()}, {order}, seed {feed.seed}, "
            f"rank {feed.ranks.rank} of {feed.ranks.world_size}, "
            f"{most}{config.most_workers} workers, "
            f"at epoch {cursor.epoch}, batch {cursor.index}>"
        )

    # A subclass may give the public names other meanings, so the loader itself uses these.

    def _follow_caller(self) -> None:
        """Take up what the caller has changed behind the loader's back, such as a sampler."""

    def _prepare_for(self, state: SavedState) -> None:
        """Take up a way of reading the dataset that this state needs."""

    def _as_asked(self, request: Request) -> Request:
        """Return the request with this class's own defaults."""
        return request

    def _split_among(self, ranks: Ranks | None) -> None:
        self._position.split_among(ranks)

    def _prepare_pass(self) -> None:
        follow_lightning(Handle(self))
        refuse_scans_that_begin_again(Handle(self))
        self._follow_caller()

    def _iterate(self, request: Request) -> Iterator[Any]:
        if self._attached is not None:
            batches: Iterator[Any] = self._attached.iterate(request)
            return batches
        return PassIterator(self._position, self._as_asked(request), self._prepare_pass)
