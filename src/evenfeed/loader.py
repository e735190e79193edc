"""The loader: a feed of batches, and a position in it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from evenfeed.batchings.base import VariableBatching
from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.engine.base import WorkerType
from evenfeed.errors import ConfigError, EmptyError, EvenfeedError, of_its_causes_type
from evenfeed.feeds.base import EpochEnded, Feed
from evenfeed.feeds.planned import PlannedFeed
from evenfeed.feeds.sampled import SampledFeed
from evenfeed.fetch.context import Context
from evenfeed.fetch.threads import note_builder
from evenfeed.passes import Passes, PassIterator
from evenfeed.plan.batching import LastBatch
from evenfeed.preparable import Preparable
from evenfeed.sources.base import as_source
from evenfeed.sources.sampled import Sampled
from evenfeed.sources.stream import as_stream
from evenfeed.state import SavedState
from evenfeed.stats import Stats
from evenfeed.step import Step, record_of
from evenfeed.streams.feed import StreamFeed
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
        on_error: What a failing sample does: `"raise"`, or `"skip"`, which makes it filler.
        max_skipped: The share of recent samples, or the count of samples, that may be skipped.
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
        global_batch_size: int | None = None,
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
        on_error: Literal["raise", "skip"] = "raise",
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
        self._passes = Passes(open_feed(data, config))

    @property
    def _feed(self) -> Feed:
        return self._passes.feed

    # Batches

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        return self._iterate(1, with_steps=False, is_plain=True)

    def steps(self, epochs: int | None = 1) -> Iterator[tuple[Any, Step]]:
        """`(batch, step)` until this many epochs have ended, counting the current one.

        With None, it never ends.
        """
        count = None if epochs is None else checks.integer("epochs", epochs, 0)
        return self._iterate(count, with_steps=True, is_plain=False)

    def forever(self) -> Iterator[Any]:
        """Batches across epochs, without end."""
        return self._iterate(None, with_steps=False, is_plain=False)

    def peek(self) -> Any:
        """The next batch. The position stays where it is."""
        try:
            return self._current_feed().peek()
        except EpochEnded:
            raise EmptyError("There is no batch to look at. Check the data.") from None
        except EvenfeedError as error:
            raise of_its_causes_type(error) from error.__cause__
        finally:
            if not self._feed.position.is_in_pass:
                self._feed.end_pass()

    @property
    def step(self) -> Step | None:
        """The step of the batch last handed out. A wrapper that reads ahead makes this wrong."""
        return self._feed.recent_steps.get()[-1]

    # Position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        self._follow_caller()
        return self._feed.position.epoch

    @property
    def index(self) -> int:
        """The next batch's index within its epoch."""
        self._follow_caller()
        return self._feed.position.index

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless the loader is in it already."""
        epoch = checks.integer("epoch", epoch, 0)
        self._follow_caller()
        self._set_epoch(epoch)

    def seek(self, update: int) -> None:
        """Move to the start of an update."""
        feed = self._current_feed()
        feed.position.move(*feed.find(checks.integer("update", update, 0)))

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        """The position after the last whole update handed out, or after the batch of `after`."""
        if after is not None and not isinstance(after, Step):
            raise ConfigError(f"after must be a Step from loader.steps(), not {after!r}.")
        return self._current_feed().state(None if after is None else record_of(after))

    def load_state_dict(self, state: SavedState, resize: bool = False) -> None:
        """Go on from a saved position, or from a list of those that all ranks saved.

        A stream needs that list on another world size. `resize=True` accepts another global batch.
        """
        self._prepare_for(state)
        feed = self._current_feed()
        if isinstance(state, list | tuple) and state and not isinstance(feed, StreamFeed):
            is_by_process = len(state) == process_ranks().world_size
            state = state[(process_ranks() if is_by_process else feed.ranks).rank % len(state)]
        feed.position.move(*feed.load(state, resize=resize), restored=True)

    def ids_at(self, update: int) -> Ids:
        """The real ids of all ranks in an update, in row order. No data is read."""
        return self._current_feed().ids_at(checks.integer("update", update, 0))

    # Shape and life

    @property
    def dataset(self) -> Any:
        """The dataset that the loader was given."""
        return self._dataset

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return self._current_feed().count_batches()

    def __bool__(self) -> bool:
        return True

    def stats(self) -> Stats:
        """Where the time went since the loader was built, and which samples were skipped."""
        return self._feed.meter.stats(persistent_workers=self._feed.config.persistent_workers)

    def close(self) -> None:
        """Stop the workers and free their memory. The position stays, and use starts them anew."""
        self._feed.close()

    def __copy__(self) -> Self:
        """The copy shares the dataset, and has a position and workers of its own."""
        loader = object.__new__(type(self))
        vars(loader).update(vars(self), _passes=copy.copy(self._passes), _attached=None)
        return loader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        feed = self._feed
        config = feed.config
        order = "shuffled" if config.shuffle else "in order"
        most = "up to " if config.num_workers == "auto" else ""
        return (
            f"<{type(self).__name__} of {feed.describe()}, {order}, seed {feed.seeds.order}, "
            f"rank {feed.ranks.rank} of {feed.ranks.world_size}, "
            f"{most}{config.most_workers} workers, "
            f"at epoch {feed.position.epoch}, batch {feed.position.index}>"
        )

    # A subclass may give the public names other meanings, so the loader itself uses these.

    _state_dict = state_dict
    _load_state_dict = load_state_dict

    def _detached(self) -> "Loader":
        stand_in = Loader.__new__(Loader)
        vars(stand_in)["_passes"] = self._passes
        return stand_in

    def _follow_caller(self) -> None:
        """Take up what the caller has changed behind the loader's back, such as a sampler."""

    def _prepare_for(self, state: SavedState) -> None:
        """Take up a way of reading the dataset that this state needs."""

    def _current_feed(self) -> Feed:
        self._follow_caller()
        self._feed.refresh()
        return self._feed

    def _set_epoch(self, epoch: int) -> None:
        if self._feed.position.set_epoch(epoch):
            self._feed.start_epoch(epoch)

    def _split_among(self, ranks: Ranks | None) -> None:
        self._feed.reconfigure(self._feed.config.split_among(ranks))

    def _prepare_pass(self) -> None:
        self._current_feed()
        self._passes.resolve_abandoned()

    def _iterate(self, epochs: int | None, *, with_steps: bool, is_plain: bool) -> Iterator[Any]:
        iterate = self._open_pass if self._attached is None else self._attached.iterate
        return iterate(epochs, with_steps=with_steps, is_plain=is_plain)

    def _open_pass(self, epochs: int | None, *, with_steps: bool, is_plain: bool) -> Iterator[Any]:
        return PassIterator(
            self._passes,
            self._prepare_pass,
            self.__len__,
            epochs,
            with_steps=with_steps,
            is_plain=is_plain,
        )


def open_feed(data: Any, config: Config) -> Feed:
    if isinstance(data, Sampled):
        return SampledFeed(data, config)
    stream = as_stream(data)
    return PlannedFeed(as_source(data), config) if stream is None else StreamFeed(stream, config)
