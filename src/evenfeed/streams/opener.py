"""How a `Stream` is opened: split once, by whoever can best."""

import copy
import importlib.util
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.stream import Stream, is_torch_iterable
from evenfeed.streams import hugging_face, web_dataset
from evenfeed.streams.open_stream import OpenStream, StreamState, load, moves_of, start_of
from evenfeed.util.encoding import has_state


class Alike(NamedTuple):
    """What the readers of a stream must have in common for their parts to fit together."""

    shards: int  # This identifies the shards, and the seeds by which they are interleaved.
    shuffles: int  # This identifies the seeds of the dataset's own shuffles.
    # These say whether each rank, and each worker, reads all samples and keeps a part.
    ranks: bool
    workers: bool


class Opening(NamedTuple):
    """For whom a stream is opened, and where. Without a state, that is at the epoch's start."""

    ranks: Ranks = ALONE
    workers: Ranks = ALONE
    epoch: int = 0
    seed: int = 0
    shuffle: bool = False
    state: StreamState | None = None
    is_within_epoch: bool = False


class StreamOpener:
    """One loader's access to a `Stream`. It remembers the dataset's state at the start."""

    name = "stream"
    # Such a dataset is read as PyTorch reads it, so it may split, seed and augment itself.
    is_bare = False

    def __init__(self, stream: Stream, calls_set_epoch: bool | None) -> None:
        dataset = stream.dataset
        self.dataset: Any = dataset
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
        self._calls_set_epoch = calls_set_epoch
        self._as_worker = False

        # Not every dataset rewinds itself, and none does after a pass that was cut short.
        self._moves = None
        if has_state(dataset) and not self._is_hugging_face:
            self._moves = moves_of(dataset)
            self._start = start_of(dataset, self._moves)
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
        if not self._has_length or (self.splits_ranks and ranks.world_size > 1):
            return None
        try:
            return len(self.dataset)
        except Exception:
            return None

    def shuffles(self) -> int:
        """Identifies the seeds of the dataset's own shuffles, if all ranks must have them alike."""
        if self._is_split_by_hand:
            return 0
        return derive_key(hugging_face.seeds_of(self.dataset, "BufferShuffled"))

    def alike(self, ranks: Ranks) -> Alike:
        skips = self._skips_other_ranks(ranks)
        shards = 0
        if self.is_compared and not self._is_split_by_hand and ranks.world_size > 1:
            kind = "RandomlyCyclingMultiSources"
            shards = derive_key(self._shards, skips and hugging_face.seeds_of(self.dataset, kind))
        return Alike(
            shards, self.shuffles(), skips or not self.splits_ranks, not self.splits_workers
        )

    def ranks_draw_alike(self, ranks: Ranks) -> bool:
        """Ranks that pick from the same samples must draw alike, or they would see other ones."""
        return not self.splits_ranks or self._skips_other_ranks(ranks)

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
        return {"shards": self._shards, "splits": [self.splits_ranks, self.splits_workers]}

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

    def restore_split(self, notes: Mapping[str, Any], *, is_within_epoch: bool) -> None:
        """Splits among workers as the saved run did. One of version 1 left that to the loader."""
        is_version_1 = "splits" not in notes
        if self._may_choose and (is_within_epoch or is_version_1):
            self.splits_workers = not is_version_1 and notes["splits"][1]

    # Ranks and workers

    def stays_with_rank(self, ranks: Ranks) -> bool:
        """Whether no other rank could read this one's samples."""
        return self._is_split_by_hand or self._own_split not in (None, ranks)

    def unread_state(self) -> StreamState | None:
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

    @property
    def takes_epoch(self) -> bool:
        """The workers' copies of a Hugging Face dataset share its epoch."""
        has_method = callable(getattr(self.dataset, "set_epoch", None))
        return has_method and not hugging_face.is_hugging_face(self.dataset)

    def let_loader_set_epoch(self, is_loaders: bool) -> None:
        if not self._is_hugging_face:
            self._calls_set_epoch = is_loaders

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
        """An opener with which a worker of `ranks` can read as another reader did."""
        if not self._is_hugging_face:
            return self
        opener = copy.copy(self)
        opener._as_worker = as_worker  # noqa: SLF001
        if self._own_split == ranks and not self._is_split_by_hand:
            # The caller has split the dataset for today's ranks, and not for the part's.
            opener.dataset = hugging_face.without_split(self.dataset)
            opener.is_presplit = False
        return opener

    def open(self, opening: Opening) -> OpenStream:
        if self._is_hugging_face:
            return self._open_hugging_face(opening)
        is_idle = web_dataset.leaves_idle(self.dataset, opening.workers.rank)
        epoch = self._epoch_to_tell(opening.epoch)
        stream = OpenStream(() if is_idle else self.dataset, epoch)
        self._rewind(opening.state)
        if epoch is not None:
            self.dataset.set_epoch(epoch)
        stream.begin(opening.state)
        return stream

    def _rewind(self, state: StreamState | None) -> None:
        if self._moves is None:
            return
        moves = moves_of(self.dataset, self._moves)
        if self._calls_set_epoch is False and hasattr(self.dataset, "set_epoch"):
            # The dataset's state may hold the epoch that the script has just set.
            self._start = start_of(self.dataset, moves)
        moves.start = self._start
        if state is None or state[0] is None:
            load(self.dataset, self._start)

    def _epoch_to_tell(self, epoch: int) -> int | None:
        can_be_told = callable(getattr(self.dataset, "set_epoch", None))
        return epoch if can_be_told and self._calls_set_epoch is not False else None

    def _open_hugging_face(self, opening: Opening) -> OpenStream:
        splits = self.splits_ranks and not self.is_presplit
        share = hugging_face.share_of(self.dataset, opening.ranks if splits else ALONE)
        share.set_epoch(self._hugging_face_epoch(opening))
        hugging_face.return_to_epoch(share, opening.state)
        reading = None
        if self.is_compared and self._skips_other_ranks(opening.ranks):
            reading = hugging_face.watch_generators(share)
        share = hugging_face.share_of_worker(share, opening.workers, as_worker=self._as_worker)
        stream = OpenStream(share)
        stream.reading = reading
        stream.begin(opening.state)
        return stream

    def _hugging_face_epoch(self, opening: Opening) -> int:
        """Such a dataset shuffles its files in any epoch but 0."""
        epoch = opening.epoch
        if self._calls_set_epoch is False or (self._calls_set_epoch is None and self.dataset.epoch):
            epoch = self.dataset.epoch
        if opening.shuffle:
            return 1 + derive_key(opening.seed, epoch, Label.STREAM_FILES) % 2**31
        if self._calls_set_epoch is None and not hugging_face.has_shuffle_buffer(self.dataset):
            return int(self.dataset.epoch)
        return epoch
