"""How a `Stream` is opened: split once, by whoever can best."""

import contextlib
import copy
import importlib.util
import itertools
import os
from collections.abc import Iterator, Mapping, Sized
from functools import cached_property
from typing import Any, NamedTuple

from evenfeed.distributed.ranks import ALONE, Ranks, process_ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.fetch.generators import keeping_global_generators
from evenfeed.fetch.threads import is_background
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.stream import BareStream, Stream, is_torch_iterable
from evenfeed.streams import hugging_face, web_dataset
from evenfeed.streams.reader import OpenStream
from evenfeed.util.encoding import has_state


class Alike(NamedTuple):
    """What the readers of a stream must have in common for their parts to fit together."""

    shards: int  # This identifies the shards, and the seeds by which they are interleaved.
    # These say whether each rank, and each worker, reads all samples and keeps a part.
    ranks: bool
    workers: bool


def opener_of(stream: Stream) -> "StreamOpener":
    return BareOpener(stream) if isinstance(stream, BareStream) else StreamOpener(stream)


class StreamOpener:
    """One loader's access to a `Stream`. It remembers the dataset's state at the start."""

    is_bare = False

    def __init__(self, stream: Stream) -> None:
        dataset = self.dataset = stream.dataset
        self.shuffle_buffer = stream.shuffle_buffer
        self._is_hugging_face = hugging_face.is_hugging_face(dataset)
        self.is_compared = stream.compare
        self.is_replayed = stream.is_replayed
        # Only the dataset itself knows which samples this rank has.
        self._is_split_by_hand = stream.presplit or web_dataset.splits_ranks(dataset)
        self._own_split = hugging_face.split_by_node(dataset)
        self.is_presplit = self._is_split_by_hand or self._own_split is not None
        splits_by_files = hugging_face.can_split(dataset) and not stream.keeps_order
        self.splits_ranks = self.is_presplit or splits_by_files
        self.splits_workers = stream.splits_workers or splits_by_files
        # A WebDataset can split itself among workers, or be told that it is the only one.
        self._may_choose = web_dataset.splits_workers(dataset) and not self.splits_workers
        self._may_choose &= not stream.keeps_order
        self._draws_by_rank = False
        self._as_worker = False

        # Not every dataset rewinds itself, and none does after a pass that was cut short.
        rewinds = has_state(dataset) and not self._is_hugging_face
        self._start = _state_before_opening(dataset) if rewinds else None
        self._openings = 0
        self._has_length = stream.uses_length and is_torch_iterable(dataset)

    @property
    def needs_worker_info(self) -> bool:
        return self.splits_workers and not self._is_hugging_face

    @property
    def opens_many_at_once(self) -> bool:
        """Any other iterable keeps its place in itself, and may be too large to copy."""
        return self._is_hugging_face

    def length(self, ranks: Ranks) -> int | None:
        """The samples of all ranks, if an `IterableDataset` tells them."""
        is_known = self._has_length and not (self.splits_ranks and ranks.world_size > 1)
        return len(self.dataset) if is_known and isinstance(self.dataset, Sized) else None

    def identity(self) -> dict[str, str]:
        """What the dataset itself must have alike on all ranks."""
        if self._is_split_by_hand:
            return {}
        seeds = hugging_face.seeds_of(self.dataset, "BufferShuffled")
        return {"the seed of the dataset's own .shuffle()": seeds}

    def alike(self, ranks: Ranks) -> Alike:
        skips = self._skips_other_ranks(ranks)
        shards = 0
        if self.is_compared and not self._is_split_by_hand and ranks.world_size > 1:
            kind = "RandomlyCyclingMultiSources"
            shards = derive_key(self._shards, skips and hugging_face.seeds_of(self.dataset, kind))
        return Alike(shards, skips or not self.splits_ranks, not self.splits_workers)

    def ranks_draw_alike(self, ranks: Ranks) -> bool:
        """Ranks that pick from the same samples must draw alike, or they would see other ones."""
        return not self.splits_ranks or (self._skips_other_ranks(ranks) and not self._draws_by_rank)

    def _skips_other_ranks(self, ranks: Ranks) -> bool:
        """Whether the dataset splits itself by reading all samples and skipping most."""
        is_split_by_dataset = self.splits_ranks and not self._is_split_by_hand
        return is_split_by_dataset and hugging_face.skips_other_ranks(self.dataset, ranks)

    # What a state says of the data

    @cached_property
    def _shards(self) -> str:
        """Names them without the folder that they share, so that the data may be moved."""
        shards = hugging_face.shards(self.dataset) or web_dataset.shards(self.dataset)
        names = [str(shard) for shard in shards if not isinstance(shard, int)]
        folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (names may be URLs)
        distinct = list(dict.fromkeys(name[folder:] for name in names)) or shards
        return f"{len(distinct)} ({derive_key(*distinct):016x})"

    def notes(self) -> dict[str, Any]:
        notes = {"shards": self._shards, "splits": [self.splits_ranks, self.splits_workers]}
        return notes | {"draws_by_rank": True} if self._draws_by_rank else notes

    def require_same_data(self, notes: Mapping[str, Any]) -> None:
        """For a state from within an epoch. One of version 1 has no notes."""
        if notes.get("shards", self._shards) != self._shards:
            raise StateError(
                f"The stream had other shards when this state was saved: {notes['shards']}, and "
                f"now {self._shards}. Within an epoch it needs the same ones, in the same order. "
                "To start an epoch on the new ones, use set_epoch."
            )
        if "splits" not in notes:
            return
        by_rank, by_worker = notes["splits"]
        workers_differ = by_worker != self.splits_workers and not self._may_choose
        if by_rank != self.splits_ranks or workers_differ:
            raise StateError(
                "The stream was split in another way when this state was saved. Within an epoch, "
                "give Stream the same presplit and splits_workers as then."
            )

    def go_on_as(self, notes: Mapping[str, Any], ranks: Ranks, *, is_within_epoch: bool) -> None:
        """A run from a state of version 1, which has no notes, keeps its order and its draws."""
        is_version_1 = "splits" not in notes
        self._draws_by_rank = "draws_by_rank" in notes
        if is_version_1:
            self._draws_by_rank = self._skips_other_ranks(ranks)
        if self._may_choose and (is_within_epoch or is_version_1):
            self.splits_workers = not is_version_1 and notes["splits"][1]

    # Ranks and workers

    def stays_with_rank(self, ranks: Ranks) -> bool:
        """Whether no other rank could read this one's samples."""
        return self._is_split_by_hand or self._own_split not in (None, ranks)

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

    def recognise_workers(self, *, are_threads: bool) -> None:
        """Leave the split among worker processes to a dataset that is known to make it."""
        if self._may_choose:
            self.splits_workers = not are_threads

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

    def for_part(self, ranks: Ranks, *, as_worker: bool) -> "StreamOpener":
        if not self._is_hugging_face:
            return self
        opener = copy.copy(self)
        vars(opener)["_as_worker"] = as_worker
        if self._own_split == ranks and not self._is_split_by_hand:
            # The caller has split the dataset for today's ranks, and not for the part's.
            opener.dataset = hugging_face.without_split(self.dataset)
            opener.is_presplit = False
        return opener

    @contextlib.contextmanager
    def open(
        self, ranks: Ranks, workers: Ranks, epoch: int, seed: int | None, state: Any
    ) -> Iterator[OpenStream]:
        self._openings += 1
        opening = self._openings
        try:
            dataset = self._prepare(ranks, epoch, seed)
            reading = None
            if self.is_compared and self.splits_ranks and self.ranks_draw_alike(ranks):
                reading = hugging_face.watch_generators(dataset)
            if self._is_hugging_face:
                dataset = hugging_face.share_of_worker(dataset, workers, as_worker=self._as_worker)
            elif web_dataset.leaves_idle(dataset, workers.rank):
                dataset = ()
            stream = _open_at(dataset, state)._replace(reading=reading)
            yield stream._replace(state=lambda: None) if self.is_replayed else stream
        finally:
            # The next loader over the dataset must find its start, unless a newer reader has it.
            if opening == self._openings:
                self._rewind()

    def _prepare(self, ranks: Ranks, epoch: int, seed: int | None) -> Any:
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
        elif hugging_face.has_shuffle_buffer(self.dataset):
            dataset.set_epoch(epoch)
        return dataset

    def _rewind(self) -> None:
        if self._start is not None:
            _load(self.dataset, self._start[0])


class BareOpener(StreamOpener):
    """Neither rewinds the dataset nor tells it the epoch, since PyTorch does not."""

    is_bare = True
    needs_worker_info = True

    def __init__(self, stream: BareStream) -> None:
        self.dataset = stream.dataset
        self.shuffle_buffer = 1
        # Any split is the dataset's own affair, so the loader neither makes nor checks one.
        self.is_presplit = False
        self.splits_ranks = True
        self.splits_workers = True
        self.is_compared = False
        self.is_replayed = False
        self._is_split_by_hand = True
        self._before_iterating = stream.prepare
        self._has_length = True
        self._openings = 0

    def notes(self) -> dict[str, Any]:
        """If they say how it was split, a `Stream` on any ranks can go on from the state."""
        if process_ranks().world_size == 1 and hugging_face.is_read_as_given(self.dataset):
            return {"shards": self._shards, "splits": [True, True]}
        return {"shards": self._shards}

    def go_on_as(self, notes: Mapping[str, Any], ranks: Ranks, *, is_within_epoch: bool) -> None:
        pass

    def recognise_workers(self, *, are_threads: bool) -> None:
        pass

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
            yield _open_at(dataset, state)._replace(order=hugging_face.shuffled_order(dataset))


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
