"""Takes batches from a rank's tracks in turn, in the caller or through PyTorch's workers."""

import io
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from evenfeed.engine.base import Workers
from evenfeed.engine.forking import Inheritance, note_inheritance, settle_in
from evenfeed.engine.starting import choose_start
from evenfeed.engine.tensors import reduce_tensor
from evenfeed.engine.worker import put_traceback_in_message, worker_failure
from evenfeed.errors import EvenfeedError, WorkerError
from evenfeed.fetch.framework import Worker
from evenfeed.plan.hashing import derive_key
from evenfeed.torch.stream.blocks import Cursor
from evenfeed.torch.stream.track import Made, Tracks


class Place(NamedTuple):
    """Where a rank is between two updates."""

    epoch: int
    step: int
    update: int
    turn: int = 0  # the track that gives the next batch
    cursors: tuple[Cursor, ...] = ()  # none at the start of an epoch


class Turns:
    def __init__(self, tracks: Tracks, workers: Workers, place: Place) -> None:
        self.place = place
        self._cursors = list(place.cursors or [Cursor()] * tracks.count)
        self._ahead: deque[Made | EvenfeedError] = deque()
        self._batches: Iterator[Made | EvenfeedError]
        if workers.count == 0:
            self._batches = _with_errors(tracks.read(0, place.epoch, self._cursors[0]))
            return
        context = choose_start(workers.context).context
        inheritance = note_inheritance(context.get_start_method())
        loader: DataLoader[Any] = DataLoader(
            _TrackDataset(tracks, place, self._cursors, inheritance),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers.count,
            timeout=workers.timeout or 0,
            prefetch_factor=workers.prefetch_factor,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        self._batches = map(pickle.loads, iter(loader))

    def look(self, count: int) -> list[Made | EvenfeedError]:
        """The next `count` batches, or as many as remain. An error is the last that is given."""
        while len(self._ahead) < count and (not self._ahead or isinstance(self._ahead[-1], Made)):
            try:
                self._ahead.append(next(self._batches))
            except StopIteration:
                break
            except RuntimeError as error:  # how PyTorch reports a death or a timeout
                self._ahead.append(
                    WorkerError(f"{error}. The loader keeps its position; iterate again to retry.")
                )
        return list(self._ahead)[:count]

    def following(self, taken: list[Made], *, ends_epoch: bool) -> Place:
        place = self.place
        if ends_epoch:
            return Place(place.epoch + 1, 0, place.update + 1)
        cursors, turn = list(place.cursors or self._cursors), place.turn
        for made in taken:
            cursors[made.track], turn = made.cursor, (made.track + 1) % len(cursors)
        return Place(place.epoch, place.step + 1, place.update + 1, turn, tuple(cursors))

    def advance(self, count: int, place: Place) -> None:
        for _ in range(min(count, len(self._ahead))):
            self._ahead.popleft()
        self.place = place


class _TrackDataset(IterableDataset[Any]):
    def __init__(
        self, tracks: Tracks, place: Place, cursors: list[Cursor], inheritance: Inheritance
    ) -> None:
        self._tracks, self._place, self._cursors = tracks, place, cursors
        self._inheritance = inheritance

    def __iter__(self) -> Iterator[Any]:
        info, tracks, epoch = get_worker_info(), self._tracks, self._place.epoch
        assert info is not None
        settle_in(self._inheritance)
        # PyTorch starts with its worker 0, so give that the track whose turn it is.
        track = (self._place.turn + info.id) % tracks.count
        seed = derive_key(tracks.seed, epoch, tracks.split.rank, track, "worker") >> 2
        worker = Worker(track, tracks.count, seed)
        try:
            # A dataset that is not to split itself is told that it is the only worker.
            shown = worker if tracks.source.splits_workers else Worker(0, 1, seed)
            tracks.framework.enter_process(shown, tracks.source.stream.dataset)
            tracks.framework.init_worker(worker)
            batches = _with_errors(tracks.read(track, epoch, self._cursors[track]))
        except Exception as error:
            batches = iter([worker_failure(track, "could not start", error)])
        for made in batches:
            yield _pickled(made, track)


def _pickled(made: Made | EvenfeedError, track: int) -> bytes:
    """Left to PyTorch, a batch that cannot be pickled would hang, and tensors fill /dev/shm."""
    if isinstance(made, EvenfeedError):
        put_traceback_in_message(made)
    file = io.BytesIO()
    try:
        _Pickler(file, 5).dump(made)
    except Exception as error:
        return pickle.dumps(worker_failure(track, "could not pickle a batch", error))
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_tensor(value) if type(value) is torch.Tensor else NotImplemented


def _with_errors(batches: Iterator[Made]) -> Iterator[Made | EvenfeedError]:
    """Batches are read ahead, so an error has to wait for its turn."""
    try:
        yield from batches
    except EvenfeedError as error:
        yield error


def _unchanged(pickled: Any) -> Any:
    return pickled
