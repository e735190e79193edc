"""`loader.sampler` and `loader.batch_sampler`, where the loader decides the order itself."""

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from evenfeed import callers
from evenfeed.cursor import Cursor
from evenfeed.handle import Handle, attached_to
from evenfeed.indexed.listing import is_listing
from evenfeed.indexed.planned import PlannedFeed
from evenfeed.indexed.sampled import SampledFeed
from evenfeed.loader import Loader
from evenfeed.preparable import follow_lightning
from evenfeed.util import checks
from evenfeed.util.arrays import ceil_div


class SamplerView:
    """Acts as the caller's sampler, but yields the ids of this rank's rows in the loader's epoch.

    Once it serves something other than its loader, it simply is the caller's sampler.
    """

    _sampler: Any

    def __init__(self, sampler: Any) -> None:
        vars(self).update(_sampler=sampler, _loader=None, _shown_epoch=None, _is_changed=False)

    def bind(self, loader: Loader) -> None:
        # A strong reference would keep the loader's workers until the next garbage collection.
        stand_in = Loader.__new__(Loader)
        vars(stand_in)["_position"] = Handle(loader).position
        vars(self).update(_loader=weakref.ref(loader), _detached=Handle(stand_in))

    @property
    def loader(self) -> Any:
        return None if self._loader is None else self._loader()

    @property
    def handle(self) -> Handle:
        loader = self.loader
        return self._detached if loader is None else Handle(loader)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Lightning splits the data itself unless it finds a DistributedSampler here."""
        kind: Any = type(self._sampler)
        if (
            self.loader is None
            or self.handle.config.reads_all
            or not callers.is_called_by_lightning()
        ):
            return kind
        follow_lightning(self.handle)
        return _distributed(kind)

    def __getattr__(self, name: str) -> Any:
        if name == "_sampler":
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)
        vars(self)["_is_changed"] = True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return SamplerView, (self._sampler,)

    @property
    def epoch(self) -> int:
        return self.handle.current.cursor.epoch if self._shows_plan() else self._sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        # A count that starts at 0 in each run would undo a loaded state.
        if callers.is_called_by_counting_loader() and _is_past(self.handle.current.cursor, epoch):
            return
        if callable(getattr(self._sampler, "set_epoch", None)):
            self._sampler.set_epoch(epoch)
        if self.loader is not None and not is_listing.get():
            self.handle.position.sampler.note_change(checks.integer("epoch", epoch, 0))

    def __len__(self) -> int:
        """A rank's share of an epoch, as PyTorch's samplers count it."""
        if not self._shows_plan() or self.handle.config.reads_all:
            return len(self._sampler)
        if self.handle.current.feed.is_endless:
            raise TypeError("A Scan has no length, and so its sampler has none.")
        plan = self.handle.plan()
        return ceil_div(plan.layout.samples, plan.split.world_size)

    def __iter__(self) -> Any:
        if not self._shows_plan():
            return iter(self._sampler)
        handle = self.handle
        if handle.config.reads_all:
            # Another loader that is built on this sampler needs a new order for each pass.
            is_shown = self._shown_epoch == handle.current.cursor.epoch
            vars(self)["_shown_epoch"] = handle.current.cursor.epoch
            if is_shown or self._is_changed or not handle.config.shuffle:
                return iter(self._sampler)
        batches = _batches(handle, self._epoch_to_show(), keeps_last=True)
        return (id for ids in batches for id in ids)

    def _epoch_to_show(self) -> int:
        """After a pass, a script that sets the epochs expects the keys of that pass."""
        cursor = self.handle.current.cursor
        epochs = self.handle.position.sampler
        was_set = hasattr(self._sampler, "set_epoch") and epochs.count_changes() > 0
        if was_set and cursor[:2] == (epochs.scripts_epoch + 1, 0):
            return epochs.scripts_epoch
        return cursor.epoch

    def _shows_plan(self) -> bool:
        if self._loader is None or is_listing.get():
            return False
        feed = self.handle.current.feed
        return feed.is_endless or (
            isinstance(feed, PlannedFeed) and self.handle.count_batches() > 0
        )


class BatchView(BatchSampler):
    """The ids of this rank's batches in the current epoch, where PyTorch would cut other ones."""

    sampler: SamplerView
    # Accelerate's join_uneven_inputs reads and sets this.
    even_batches = True

    def __init__(self, sampler: Any, batch_size: Any = None, drop_last: Any = None) -> None:
        self.sampler = sampler

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.sampler.handle.current.feed.rows()

    @property
    def num_processes(self) -> int:
        """Accelerate needs this to know how many rows of a last step are real."""
        return self.sampler.handle.current.feed.split.world_size

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return self.sampler.handle.config.last_batch == "drop"

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return self.sampler.handle.count_batches()

    def __iter__(self) -> Iterator[list[Any]]:
        handle = self.sampler.handle
        skipped = callers.batches_skipped_by_caller()
        attached = attached_to(self.sampler.loader)
        if skipped is not None and attached is not None:
            attached.lend_epoch(skipped)
        epoch = handle.current.cursor.epoch
        own = handle.current
        if isinstance(own.feed, SampledFeed):
            yield from own.feed.batches_of_keys(own.cursor)
        elif isinstance(own.feed, PlannedFeed):
            yield from _batches(handle, epoch)
        if skipped is not None and attached is None:
            # The loader that was built on this has made the epoch's pass.
            handle.move_to(epoch + 1)


def real_sampler(sampler: Any) -> Any:
    while type(sampler) is SamplerView:
        sampler = vars(sampler)["_sampler"]
    return sampler


def _is_past(cursor: Cursor, passes: int) -> bool:
    """Whether a count of earlier passes lags, so that it names an epoch which they have left."""
    was_left = passes > 0 and cursor.index > 0
    return passes < cursor.epoch + was_left


def _batches(handle: Handle, epoch: int, *, keeps_last: bool = False) -> Iterator[list[int]]:
    plan = handle.plan().from_start()
    if keeps_last and handle.config.last_batch == "drop" and handle.config.batching is None:
        plan = plan.keeping_last()
    # A ramp's plan refuses to give one number for all epochs, and so to be listed.
    batches = plan.batches if handle.config.ramp else plan.batches_in(epoch)
    return (plan.ids_and_draws(epoch, index)[0].tolist() for index in range(batches))


@cache
def _distributed(kind: type) -> type:
    if issubclass(kind, DistributedSampler):
        return kind
    try:
        return type(kind.__name__, (DistributedSampler, kind), {})
    except TypeError:
        return DistributedSampler
