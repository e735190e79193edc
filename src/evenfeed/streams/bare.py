"""An `IterableDataset` that is read as PyTorch reads it: whole, by each worker of each rank.

It is neither split nor rewound, and it goes into an epoch with the state in which it left the last.
"""

import sys
from collections.abc import Callable
from typing import Any

from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.errors import ConfigError
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.stream import BareStream, Stream
from evenfeed.streams import hugging_face, traces
from evenfeed.streams.open_stream import OpenStream, StreamState, unopened_state_of
from evenfeed.streams.opener import Opening, StreamOpener
from evenfeed.streams.reader import ShardPlace, ShardReader, T


def opener_of(stream: Stream, calls_set_epoch: bool | None = None) -> StreamOpener:
    """With `calls_set_epoch` None, a `Stream` is told the epoch and a bare dataset is not."""
    if isinstance(stream, BareStream):
        return BareOpener(stream, bool(calls_set_epoch))
    return StreamOpener(stream, calls_set_epoch)


class BareOpener(StreamOpener):
    name = "stream, read whole"
    is_bare = True
    needs_worker_info = True

    def __init__(self, stream: BareStream, calls_set_epoch: bool) -> None:
        self.dataset = stream.dataset
        self.shuffle_buffer = 1
        self.is_compared = stream.compare
        self.is_replayed = False
        # Any split is the dataset's own affair, so the loader neither makes nor checks one.
        self.is_presplit = False
        self.splits_ranks = True
        self.splits_workers = True
        self._is_split_by_hand = True
        self._may_choose = False
        self._has_length = True
        self._is_hugging_face = False
        self._calls_set_epoch = calls_set_epoch
        self._was_opened = False

    def notes(self) -> dict[str, Any]:
        """If they say how it was split, a `Stream` on any ranks can go on from the state."""
        if process_ranks().world_size == 1 and hugging_face.is_read_as_given(self.dataset):
            return super().notes()
        return {"shards": self._shards}

    def unread_state(self) -> StreamState | None:
        state = None if self._was_opened else unopened_state_of(self.dataset)
        return None if state is None else (state, None)

    def check_ranks(self, ranks: Ranks) -> None:
        if ranks.world_size > 1:
            raise ConfigError(
                "This loader splits its data among ranks, so it takes no Stream.unsplit. Use "
                "Stream(dataset), or pass distributed=False."
            )

    def open(self, opening: Opening) -> OpenStream:
        self._was_opened = True
        dataset = self.dataset
        epoch = self._epoch_to_tell(opening.epoch)
        if hugging_face.is_hugging_face(dataset) and (opening.state or epoch is not None):
            # It would begin every later epoch at a loaded state, and all workers share its epoch.
            dataset = hugging_face.copy_of(dataset)
            dataset = hugging_face.share_of_worker(dataset, opening.workers)
        stream = OpenStream(dataset, epoch)
        if epoch is not None:
            dataset.set_epoch(epoch)
        if opening.is_within_epoch:
            hugging_face.return_to_epoch(dataset, opening.state)
        _prepare_data_pipe(dataset, opening)
        stream.begin(opening.state)
        return stream


class BareReader(ShardReader):
    def _begin(self) -> None:
        self._open_stream()
        if self.end.state is not None and self.end.block == 0 and not self._stream.peek():
            # The state is from the end of the last epoch, and some datasets go back to that end.
            self.end = ShardPlace()
            self._open_stream()
        if self.end.state is None and self.shard.source.is_compared:
            order = hugging_face.shuffled_order(self._stream.dataset)
            self.end = ShardPlace(checksum=order, trace=())

    def _read_block(self) -> ShardPlace:
        self.samples = self._stream.take(self.shard.rows)
        if len(self.samples) < self.shard.rows:
            return ShardPlace(state=self._stream.state(with_iterator=False), ended=True)
        state = self._stream.state()
        trace = None
        if state is None:
            trace = traces.add_batch(self.start.trace, self.samples)
        return ShardPlace(self.start.block + 1, 0, state, checksum=self.start.checksum, trace=trace)

    def _run_seeded(self, work: Callable[[], T], seed: int, stage: str) -> T:
        """The dataset may seed the global generators itself, so they go on until it has a state."""
        if self.end.block == 0 or self.end.state is None:
            result: T = self._run_unseeded(work)
            return result
        return super()._run_seeded(work, seed, stage)


def _prepare_data_pipe(dataset: Any, opening: Opening) -> None:
    """A DataPipe relies on the loader to say which share it has, and to seed its shuffles."""
    torch = sys.modules["torch"]
    data = torch.utils.data
    if not isinstance(dataset, data.IterDataPipe):
        return
    rank, world_size = process_ranks()
    worker, workers = opening.workers
    data.graph_settings.apply_sharding(dataset, workers * world_size, worker * world_size + rank)
    seed = derive_key(opening.seed, opening.epoch, Label.STREAM_OPEN) >> 1
    data.graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))
