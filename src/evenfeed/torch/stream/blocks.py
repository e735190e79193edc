"""Reads one track of a stream block by block, from any saved place."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from evenfeed.errors import SampleError
from evenfeed.fetch.seeding import Seeding
from evenfeed.torch.stream.likeness import fingerprint
from evenfeed.torch.stream.source import Open, SourceState

if TYPE_CHECKING:
    from evenfeed.torch.stream.track import Tracks

T = TypeVar("T")


class Cursor(NamedTuple):
    """A place in a track."""

    block: int = 0
    batches: int = 0  # already taken from the block
    source: SourceState | None = None  # at the start of the block
    ended: bool = False

    @property
    def needs_replay(self) -> bool:
        return self.block > 0 and self.source is None and not self.ended


class BlockReader:
    """Seeds the global generators for each block, so that a resume draws the same numbers."""

    def __init__(self, tracks: "Tracks", track: int, epoch: int, seeding: Seeding) -> None:
        self._tracks, self._track, self._epoch, self._seeding = tracks, track, epoch, seeding
        self._first, self._step = tracks.source.stride(tracks.ranks, track, tracks.count)
        # Tracks that pick from the same samples must draw alike, or they would see other orders.
        source, rank = tracks.source, tracks.split.rank
        self._name = (
            f"{rank if source.splits_ranks else 'any'} {track if source.splits_workers else 'any'}"
        )
        self._opened: Open | None = None
        self._ahead: list[Any] = []
        self.first = 0  # the fingerprint of the epoch's first sample

    def open(self, open_stream: Callable[[], Open], cursor: Cursor) -> None:
        self._guarded(partial(self._open, open_stream, cursor), "open", cursor.block)
        if cursor.needs_replay:
            for block in range(cursor.block):
                self.read(block)
                if self._track == self._tracks.split.rank == 0:
                    _show_progress(block + 1, cursor.block)

    def read(self, block: int) -> tuple[list[Any], Cursor]:
        """The track's samples in a block, and the place after it."""
        return self._guarded(partial(self._read, block), f"block {block} of {self._name}", block)

    def _open(self, open_stream: Callable[[], Open], cursor: Cursor) -> None:
        self._opened = open_stream()
        if cursor.source is None:
            # A generator shuffles its files before its first sample: alike everywhere, this way.
            self._ahead = list(self._opened.take(1))
            # Only tracks that pick from the same samples have anything to compare.
            if self._step > 1 and (self._track == 0 or not self._tracks.source.splits_workers):
                self.first = fingerprint(self._ahead)

    def _read(self, block: int) -> tuple[list[Any], Cursor]:
        assert self._opened is not None
        wanted = self._tracks.block_size * self._step
        ahead, self._ahead = self._ahead, []
        samples, count = [], 0
        for count, sample in enumerate(
            itertools.chain(ahead, self._opened.take(wanted - len(ahead))), 1
        ):
            if (count - 1) // self._tracks.rows % self._step == self._first:
                samples.append(sample)
        if count < wanted:
            return samples, Cursor(ended=True)
        return samples, Cursor(block + 1, 0, self._opened.state())

    def _guarded(self, work: Callable[[], T], stage: str, block: int) -> T:
        try:
            return self._seeding.run_seeded(work, stage, self._epoch)
        except Exception as error:
            raise SampleError(
                f"The stream raised {type(error).__name__}: {error}\nThat was on rank "
                f"{self._tracks.split.rank}, after {block * self._tracks.block_size} samples or so "
                f"of worker {self._track}. The loader stays at this batch; iterate again to retry."
            ) from error


def _show_progress(done: int, total: int) -> None:
    if done == total or done * 100 // total > (done - 1) * 100 // total:
        bar = "#" * (30 * done // total)
        end = "\n" if done == total else ""
        print(f"\rReplaying the stream [{bar:30}] {done / total:4.0%}", end=end, file=sys.stderr)
