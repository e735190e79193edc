"""Turns one lane of a stream into batches, each with the place that follows it."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.recipe import Recipe
from evenfeed.fetch.seeding import Seeding
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.permutation import permute
from evenfeed.plan.split import Split, ceil_div
from evenfeed.ranks import ALONE, Ranks
from evenfeed.torch.stream.source import Open, Source, SourceState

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


class Made(NamedTuple):
    batch: Any
    ids: Ids
    real: int
    lane: int
    cursor: Cursor  # after this batch


@dataclass(frozen=True)
class Lanes:
    """All that a rank's lanes have in common."""

    source: Source
    recipe: Recipe
    framework: Framework
    split: Split
    count: int
    rows: int
    seed: int
    shuffle: bool
    last_batch: LastBatch

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.split.rank, self.split.world_size)

    @property
    def block_size(self) -> int:
        wanted = self.source.stream.shuffle_buffer if self.shuffle else 1
        return ceil_div(wanted, self.rows) * self.rows

    def read(self, lane: int, epoch: int, cursor: Cursor) -> Iterator[Made]:
        if cursor.ended:
            return
        seeding = Seeding(self.seed, borrowed=True)
        reader = _BlockReader(self, lane, epoch, seeding)
        reader.open(cursor)
        # An id is a sample's place in its lane, interleaved with the other lanes of all ranks.
        first_id = lane * self.split.world_size + self.split.rank
        id_step = self.count * self.split.world_size
        while not cursor.ended:
            samples, following = reader.read(cursor.block)
            order = np.arange(len(samples))
            if self.shuffle and samples:
                key = derive_key(self.seed, epoch, "block", first_id, cursor.block)
                order = permute(order, len(samples), key)
            whole, rest = divmod(len(samples), self.rows)
            batches = whole + (rest > 0 and self.last_batch != "drop")
            for number in range(cursor.batches, batches):
                chosen = order[number * self.rows : (number + 1) * self.rows]
                real, rows = len(chosen), np.resize(chosen, self._rows_for(len(chosen)))
                ids = (cursor.block * self.block_size + rows) * id_step + first_id
                batch = self._make([samples[row] for row in rows], real, ids, epoch, seeding)
                after = following if number + 1 == batches else cursor._replace(batches=number + 1)
                yield Made(batch, ids, real, lane, after)
            cursor = following

    def spare_sample(self, epoch: int) -> Any:
        """A sample to make filler of, for a rank whose lanes have all ended."""

        def first() -> list[Any]:
            return list(self.source.open(ALONE, epoch, None, None).take(1))

        found = Seeding(self.seed, borrowed=True).run_seeded(first, "filler", epoch)
        if not found:
            raise ConfigError(
                f"The stream of rank {self.split.rank} is empty, so it has nothing to make filler "
                "from. Give every rank at least one sample."
            )
        return found[0]

    def filler(self, sample: Any, epoch: int) -> Made:
        ids = np.zeros(self.split.rows_kept(self.rows, 0), np.int64)
        seeding = Seeding(self.seed, borrowed=True)
        return Made(self._make([sample] * len(ids), 0, ids, epoch, seeding), ids, 0, -1, Cursor())

    def _rows_for(self, real: int) -> int:
        # Lanes cannot know each other's sizes, so only a lone block of rows can be short.
        short = self.last_batch == "short" and self.split.blocks == 1
        return real if short else self.split.rows_kept(self.rows, real)

    def _make(self, samples: list[Any], real: int, ids: Ids, epoch: int, seeding: Seeding) -> Any:
        def make() -> Any:
            # Filler is a sample again, and must not be the object that a transform edits.
            own = samples[:real] + [copy.deepcopy(sample) for sample in samples[real:]]
            transformed = self.recipe.transform_samples(own, ids, self.seed, epoch)
            return self.recipe.collate(transformed, ids, self.framework, np.empty)

        if self.recipe.transform is None and self.recipe.collate_fn is None:
            return make()
        return seeding.run_seeded(make, f"batch of {ids[0]}", epoch)


class _BlockReader:
    """Seeds the global generators for each block, so that a resume draws the same numbers."""

    def __init__(self, lanes: Lanes, lane: int, epoch: int, seeding: Seeding) -> None:
        self._lanes, self._lane, self._epoch, self._seeding = lanes, lane, epoch, seeding
        self._first, self._step = lanes.source.stride(lanes.ranks, lane, lanes.count)
        # Lanes that pick from the same samples must draw alike, or they would see other orders.
        source, rank = lanes.source, lanes.split.rank
        own_rank = source.is_presplit or source.is_hugging_face
        self._name = f"{rank if own_rank else 'any'} {lane if source.splits_workers else 'any'}"
        self._opened: Open | None = None
        self._ahead: list[Any] = []

    def open(self, cursor: Cursor) -> None:
        self._guarded(partial(self._open, cursor), "open", cursor.block)
        if cursor.needs_replay:
            for block in range(cursor.block):
                self.read(block)
                if self._lane == self._lanes.split.rank == 0:
                    _show_progress(block + 1, cursor.block)

    def read(self, block: int) -> tuple[list[Any], Cursor]:
        """The lane's samples in a block, and the place after it."""
        return self._guarded(partial(self._read, block), f"block {block} of {self._name}", block)

    def _open(self, cursor: Cursor) -> None:
        lanes = self._lanes
        seed = lanes.seed if lanes.shuffle else None
        self._opened = lanes.source.open(lanes.ranks, self._epoch, seed, cursor.source)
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
