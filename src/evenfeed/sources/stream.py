"""A dataset that can only be iterated, and how it is opened: split once, by whoever can best."""

import contextlib
import copy
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from evenfeed import checks
from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.encoding import has_state
from evenfeed.errors import ConfigError, warn
from evenfeed.fetch.generators import keeping_global_generators
from evenfeed.fetch.stream_reader import OpenStream
from evenfeed.fetch.threads import is_background
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources import hugging_face
from evenfeed.sources.base import Source, Wrapper


class Stream(Wrapper):
    """An iterable dataset of unknown length.

    Args:
        dataset: A Hugging Face `IterableDataset`, or any iterable. With `state_dict` and
            `load_state_dict` it resumes at once; without, it is read again up to the position.
        presplit: Whether it yields only this rank's samples already. That is detected for
            `split_dataset_by_node`; anything else is taken to be the same on all ranks.
        splits_workers: Whether it shares its samples out by `get_worker_info()`. If not, every
            worker reads all of them and keeps its part. Hugging Face datasets always do.
        shuffle_buffer: With `shuffle=True`, how many samples each worker shuffles at a time.
    """

    # Predictions are matched to samples by position, so evaluation must not split by files.
    keeps_order = False
    # A trainer that counts its steps itself has no use for the dataset's length.
    uses_length = True

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        presplit: bool = False,
        splits_workers: bool = False,
        shuffle_buffer: int = 1000,
    ) -> None:
        if not isinstance(dataset, Iterable) or isinstance(dataset, str | bytes | dict):
            raise ConfigError(
                f"Stream needs an iterable of samples, not a {type(dataset).__name__}. Pass one "
                "split of a dataset, or give a dataset with a length to the loader as it is."
            )
        # A class that is written in Python may well rewind in its __iter__.
        may_rewind = inspect.isfunction(type(dataset).__iter__) or has_state(dataset)
        if isinstance(dataset, Iterator) and not may_rewind:
            raise ConfigError(
                f"A {type(dataset).__name__} can be read only once, so it can give no second epoch "
                "and no resume. Pass an object whose __iter__ starts from the beginning."
            )
        self.dataset = dataset
        self.presplit = checks.flag("presplit", presplit)
        self.splits_workers = checks.flag("splits_workers", splits_workers)
        self.shuffle_buffer = checks.integer("shuffle_buffer", shuffle_buffer, 1)

    def __repr__(self) -> str:
        return f"Stream({self.dataset!r})"


class BareStream(Stream):
    """An `IterableDataset` that is read as PyTorch reads it: whole, by each worker of each rank.

    `prepare(dataset, workers, seed)` runs before each iteration.
    """

    def __init__(self, dataset: Iterable[Any], prepare: Callable[[Any, Ranks, int], None]) -> None:
        self.dataset = dataset
        self.prepare = prepare
        self.presplit = False
        self.splits_workers = True
        self.shuffle_buffer = 1


def as_stream(dataset: Any, *, wraps_iterables: bool = False) -> Stream | None:
    """`dataset` if it is a stream. With `wraps_iterables`, so is whatever cannot be read by id."""
    if isinstance(dataset, Stream):
        return dataset
    if not wraps_iterables or isinstance(dataset, Source):
        return None
    if _is_torch_iterable(dataset) or not hasattr(dataset, "__getitem__"):
        return Stream(dataset)
    return None


def opener_of(stream: Stream) -> "StreamOpener":
    return BareOpener(stream) if isinstance(stream, BareStream) else StreamOpener(stream)


class StreamOpener:
    """One loader's access to a `Stream`. It remembers the dataset's state at the start."""

    is_bare = False

    def __init__(self, stream: Stream) -> None:
        dataset = self.dataset = stream.dataset
        self.shuffle_buffer = stream.shuffle_buffer
        self._is_hugging_face = hugging_face.is_hugging_face(dataset)
        self._declared_presplit = stream.presplit
        self._own_split = hugging_face.split_by_node(dataset)
        self.is_presplit = stream.presplit or self._own_split is not None
        splits_by_files = hugging_face.can_split(dataset) and not stream.keeps_order
        self.splits_ranks = self.is_presplit or splits_by_files
        self.splits_workers = stream.splits_workers or splits_by_files
        self.needs_worker_info = stream.splits_workers and not self._is_hugging_face

        self.state_is_exact = not hugging_face.has_shuffle_buffer(dataset)
        if not self.state_is_exact:
            warn(
                "This dataset has a shuffle buffer of its own, which its state forgets: a resume "
                "would lose and repeat samples. Remove its .shuffle() and give the loader "
                "shuffle=True, which resumes exactly."
            )
        # Not every dataset rewinds itself, and none does after a pass that was cut short.
        rewinds = has_state(dataset) and not self._is_hugging_face
        self._start = _state_before_opening(dataset) if rewinds else None
        self._openings = 0
        self._has_length = stream.uses_length and _is_torch_iterable(dataset)

    def length(self, ranks: Ranks) -> int | None:
        """The samples of all ranks, if an `IterableDataset` tells them."""
        is_known = self._has_length and not (self.splits_ranks and ranks.world_size > 1)
        return len(self.dataset) if is_known and isinstance(self.dataset, Sized) else None

    def identity(self) -> dict[str, str]:
        """What the dataset itself must have alike on all ranks."""
        if self._declared_presplit:
            return {}
        return {
            "the seed of the dataset's own .shuffle()": hugging_face.shuffle_seeds(self.dataset)
        }

    def unread_state(self) -> Any:
        """The state of a dataset that is still unread. None if the loader rewinds it anyway."""
        return None

    def check_ranks(self, ranks: Ranks) -> None:
        split = self._own_split
        if split is not None and split != ranks and ranks.world_size > 1:
            raise ConfigError(
                f"The dataset was split for rank {split.rank} of {split.world_size}, but this is "
                f"rank {ranks.rank} of {ranks.world_size}. Let evenfeed split it."
            )

    def check_workers(self, count: int, *, are_threads: bool) -> None:
        if not self.needs_worker_info or not count:
            return
        if (are_threads and count > 1) or importlib.util.find_spec("torch") is None:
            raise ConfigError(
                "splits_workers=True relies on get_worker_info(), which needs PyTorch and worker "
                "processes. Remove it, and each worker will keep its own part of the stream."
            )

    def for_thread(self) -> "StreamOpener":
        """An iterable keeps its place in itself, so each thread needs a copy of its own."""
        try:
            return copy.deepcopy(self)
        except Exception as error:
            raise ConfigError(
                f"Each worker thread needs its own copy of a Stream's dataset, which could not be "
                f'made: {error}. Open files and locks in __iter__, or use worker_type="process".'
            ) from error

    @contextlib.contextmanager
    def open(
        self, ranks: Ranks, workers: Ranks, epoch: int, seed: int | None, state: Any
    ) -> Iterator[OpenStream]:
        self._openings += 1
        opening = self._openings
        try:
            yield _open_at(self._prepare(ranks, workers, epoch, seed), state)
        finally:
            # The next loader over the dataset must find its start, unless a newer reader has it.
            if opening == self._openings:
                self._rewind()

    def _prepare(self, ranks: Ranks, workers: Ranks, epoch: int, seed: int | None) -> Any:
        if not self._is_hugging_face:
            self._rewind()
            if callable(getattr(self.dataset, "set_epoch", None)):
                self.dataset.set_epoch(epoch)
            return self.dataset
        splits = self.splits_ranks and not self.is_presplit
        dataset = hugging_face.share_of(self.dataset, ranks if splits else ALONE)
        if seed is not None:
            # The dataset shuffles its files in any epoch but 0.
            dataset.set_epoch(1 + derive_key(seed, epoch, Label.STREAM_FILES) % 2**31)
        elif not self.state_is_exact:
            dataset.set_epoch(epoch)
        return hugging_face.share_of_worker(dataset, workers)

    def _rewind(self) -> None:
        if self._start is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._start[0]))


class BareOpener(StreamOpener):
    """Neither rewinds the dataset nor tells it the epoch, since PyTorch does not."""

    is_bare = True

    def __init__(self, stream: BareStream) -> None:
        self.dataset = stream.dataset
        self.shuffle_buffer = 1
        self.is_presplit = False
        self.splits_ranks = self.splits_workers = self.needs_worker_info = True
        self.state_is_exact = not hugging_face.has_shuffle_buffer(self.dataset)
        self._before_iterating = stream.prepare
        self._has_length = True
        self._openings = 0

    def identity(self) -> dict[str, str]:
        return {}

    def unread_state(self) -> Any:
        return None if self._openings else _state_before_opening(self.dataset)

    def check_ranks(self, ranks: Ranks) -> None:
        pass

    @contextlib.contextmanager
    def open(
        self, ranks: Ranks, workers: Ranks, epoch: int, seed: int | None, state: Any
    ) -> Iterator[OpenStream]:
        dataset = self.dataset
        self._openings += 1
        self._before_iterating(dataset, workers, derive_key(seed or 0, epoch, Label.STREAM_OPEN))
        with hugging_face.resuming(dataset, workers, has_state=state is not None):
            yield _open_at(dataset, state)


def _is_torch_iterable(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))


def _open_at(dataset: Any, state: Any) -> OpenStream:
    dataset_state, iterator_state = state or (None, None)
    # A dataset that is its own iterator may rewind in __iter__, or only there make its cursor.
    is_own_iterator = isinstance(dataset, Iterator)
    if dataset_state is not None and not is_own_iterator:
        _load(dataset, dataset_state)
    iterator: Any = iter(dataset)
    if dataset_state is not None and is_own_iterator:
        _load(dataset, dataset_state)
    if iterator_state is not None:
        _load(iterator, iterator_state)
    # Only __next__ may be called from here on, because __iter__ may rewind.
    samples = map(next, itertools.repeat(iterator))
    return OpenStream(samples, lambda: _state_of(dataset, iterator), lambda: _state_of(dataset))


def _load(stateful: Any, state: Any) -> None:
    # A state may hold the global generators, but the loader seeds those itself.
    with contextlib.nullcontext() if is_background() else keeping_global_generators():
        stateful.load_state_dict(copy.deepcopy(state))


def _state_before_opening(dataset: Any) -> tuple[Any, Any] | None:
    # Some datasets have a state only once they have been opened.
    with contextlib.suppress(AttributeError):
        return _state_of(dataset)
    return None


def _state_of(dataset: Any, iterator: Any = None) -> tuple[Any, Any] | None:
    has_usable_state = has_state(dataset) and not hugging_face.state_fault(dataset)
    dataset_state = dataset.state_dict() if has_usable_state else None
    has_own_state = iterator is not dataset and has_state(iterator)
    iterator_state = iterator.state_dict() if has_own_state else None
    if dataset_state is None and iterator_state is None:
        return None
    return copy.deepcopy((dataset_state, iterator_state))
