"""Reads one lane of a stream block by block, from any saved place."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from evenfeed.errors import SampleError
from evenfeed.fetch.seeding import Seeding
from evenfeed.torch.stream.source import Open, SourceState

if TYPE_CHECKING:
    from evenfeed.torch.stream.lane import Lanes

T = TypeVar("T")


class Cursor(NamedTuple):
    """A place in a lane."""

    block: int = 0
    batches: int = 0  # already taken from the block
    source: SourceState | None = None  # at the start of the block
    ended: bool = False

    @property
    def needs_replay(self) -> bool:
        return self.block > 0 and self.source is None and not self.ended


class BlockReader:
    """Seeds the global generators for each block, so that a resume draws the same numbers."""

    def __init__(self, lanes: "Lanes", lane: int, epoch: int, seeding: Seeding) -> None:
        self._lanes, self._lane, self._epoch, self._seeding = lanes, lane, epoch, seeding
        self._first, self._step = lanes.source.stride(lanes.ranks, lane, lanes.count)
        # Lanes that pick from the same samples must draw alike, or they would see other orders.
        source, rank = lanes.source, lanes.split.rank
        own_rank = source.is_presplit or source.is_hugging_face
        self._name = f"{rank if own_rank else 'any'} {lane if source.splits_workers else 'any'}"
        self._opened: Open | None = None
        self._ahead: list[Any] = []

    def open(self, open_stream: Callable[[], Open], cursor: Cursor) -> None:
        self._guarded(partial(self._open, open_stream, cursor), "open", cursor.block)
        if cursor.needs_replay:
            for block in range(cursor.block):
                self.read(block)
                if self._lane == self._lanes.split.rank == 0:
                    _show_progress(block + 1, cursor.block)

    def read(self, block: int) -> tuple[list[Any], Cursor]:
        """The lane's samples in a block, and the place after it."""
        return self._guarded(partial(self._read, block), f"block {block} of {self._name}", block)

    def _open(self, open_stream: Callable[[], Open], cursor: Cursor) -> None:
        self._opened = open_stream()
        if cursor.source is None:
            # A generator shuffles its files before its first sample: alike everywhere, this way.
            self._ahead = list(self._opened.take(1))

    def _read(self, block: int) -> tuple[list[Any], Cursor]:
        assert self._opened is not None
        wanted = self._lanes.block_size * self._step
        ahead, self._ahead = self._ahead, []
        samples, count = [], 0
        for count, sample in enumerate(
            itertools.chain(ahead, self._opened.take(wanted - len(ahead))), 1
        ):
            if (count - 1) % self._step == self._first:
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
                f"{self._lanes.split.rank}, after {block * self._lanes.block_size} or more samples "
                f"of worker {self._lane}. The loader stays at this batch; iterate again to retry."
            ) from error


def _show_progress(done: int, total: int) -> None:
    if done == total or done * 100 // total > (done - 1) * 100 // total:
        bar = "#" * (30 * done // total)
        end = "\n" if done == total else ""
        print(f"\rReplaying the stream [{bar:30}] {done / total:4.0%}", end=end, file=sys.stderr)
