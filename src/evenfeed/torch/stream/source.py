"""Opens one track's part of a stream: split once, by whoever can do it best."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from evenfeed.plan.hashing import derive_key
from evenfeed.ranks import ALONE, Ranks
from evenfeed.sources.stream import Stream, has_state
from evenfeed.torch.stream import hugging_face

SourceState = tuple[Any, Any]  # of the dataset and of its iterator


class Source:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.is_hugging_face = hugging_face.is_hugging_face(stream.dataset)
        self.is_presplit = stream.presplit or hugging_face.split_by_node(stream.dataset) is not None
        by_shards = hugging_face.can_split(stream.dataset) and not stream._keeps_order
        self.splits_ranks = self.is_presplit or by_shards
        self.splits_workers = stream.splits_workers or by_shards
        # Not every dataset rewinds itself, and none does after a pass that was cut short.
        rewinds = has_state(stream.dataset) and not self.is_hugging_face
        self._start = copy.deepcopy(stream.dataset.state_dict()) if rewinds else None
        self._openings = 0

    def stride(self, ranks: Ranks, track: int, tracks: int) -> tuple[int, int]:
        """A track's first batch and its stride, in what the dataset has not split itself."""
        rank, world_size = ALONE if self.splits_ranks else ranks
        track, tracks = (0, 1) if self.splits_workers else (track, tracks)
        return track * world_size + rank, tracks * world_size

    @contextlib.contextmanager
    def opened(
        self, ranks: Ranks, epoch: int, seed: int | None, state: SourceState | None
    ) -> Iterator[Callable[[], "Open"]]:
        """Gives a function that opens the stream. `seed` is None unless the loader shuffles."""
        self._openings += 1
        mine = self._openings
        try:
            yield partial(self._open, ranks, epoch, seed, state)
        finally:
            if mine == self._openings:  # else a newer reader has the dataset
                self._rewind()  # so that the next loader over it finds its start

    def _rewind(self) -> None:
        if self._start is not None:
            self.stream.dataset.load_state_dict(copy.deepcopy(self._start))

    def _open(
        self, ranks: Ranks, epoch: int, seed: int | None, state: SourceState | None
    ) -> "Open":
        dataset = self.stream.dataset
        if self.is_hugging_face:
            varies = hugging_face.has_shuffle_buffer(dataset)
            splits = self.splits_ranks and not self.is_presplit
            dataset = hugging_face.share_of(dataset, ranks if splits else ALONE)
            if seed is not None:  # it orders its shards by any epoch but 0
                dataset.set_epoch(1 + derive_key(seed, epoch, "shards") % 2**31)
            elif varies:
                dataset.set_epoch(epoch)
        else:
            self._rewind()
            if callable(getattr(dataset, "set_epoch", None)):
                dataset.set_epoch(epoch)

        of_dataset, of_iterator = copy.deepcopy(state or (None, None))
        if of_dataset is not None:
            dataset.load_state_dict(of_dataset)
        iterator: Any = iter(dataset)
        if of_iterator is not None:
            iterator.load_state_dict(of_iterator)
        return Open(dataset, iterator)


class Open:
    def __init__(self, dataset: Any, iterator: Iterator[Any]) -> None:
        self._dataset, self._iterator = dataset, iterator

    def take(self, count: int) -> Iterator[Any]:
        return itertools.islice(self._iterator, count)

    def state(self) -> SourceState | None:
        holders: list[Any] = [self._dataset, self._iterator is not self._dataset and self._iterator]
        states = tuple(holder.state_dict() if has_state(holder) else None for holder in holders)
        return copy.deepcopy((states[0], states[1])) if any(s is not None for s in states) else None
