"""Reads one shard of a stream, from any saved place.

Each worker of each rank reads one **shard**: its part of the stream, in **blocks**. A block is
shuffled as a whole, so a place in a shard is the stream's own state at the start of a block, and
a count of batches. Without shuffling, a block is one batch.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.engine.progress import Progress
from evenfeed.errors import SampleError
from evenfeed.fetch.backend import acting_as_worker
from evenfeed.fetch.fingerprints import add_to_checksum
from evenfeed.fetch.seeding import NoSeeding
from evenfeed.plan.permutation import permute
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.util.arrays import Ids, ceil_div

T = TypeVar("T")


class Reading(NamedTuple):
    """How far a reader is, and a checksum of what it has read. Equal streams have equal ones."""

    place: int
    checksum: int


class OpenStream(NamedTuple):
    samples: Iterator[Any]
    # These return None if there is no state. The second leaves out the iterator's own.
    state: Callable[[], Any]
    dataset_state: Callable[[], Any]
    # A dataset may itself read all ranks' samples and skip most. This tells what it has read.
    reading: Callable[[], Reading | None] | None = None
    # A bare dataset's samples are not compared. If its order is known, this stands in for them.
    order: int | None = None


class StreamSource(Protocol):
    """What it does not split itself, every shard reads whole and keeps a part of."""

    dataset: Any
    splits_ranks: bool
    splits_workers: bool
    shuffle_buffer: int
    is_bare: bool  # It is read as PyTorch reads it.
    is_compared: bool

    @property
    def needs_worker_info(self) -> bool: ...

    @property
    def opens_many_at_once(self) -> bool: ...

    def ranks_draw_alike(self, ranks: Ranks) -> bool: ...

    def for_part(self, ranks: Ranks, *, as_worker: bool) -> "StreamSource":
        """A source with which a worker of `ranks` can read as another reader did."""

    def open(
        self, ranks: Ranks, workers: Ranks, epoch: int, seed: int | None, state: Any
    ) -> contextlib.AbstractContextManager[OpenStream]:
        """`seed` is None unless the loader shuffles, and `state` at the start of the stream."""


class ShardPlace(NamedTuple):
    """A place in a shard: a block, the batches taken from it, and the state at its start."""

    block: int = 0
    batches: int = 0
    state: Any = None
    ended: bool = False
    checksum: int | None = None  # This is of what was read before the block, if that is known.
    # After a resume on other ranks or workers, these `Part`s are read in place of the shard. Each
    # has a cursor of its own, and a block of this one is then a single batch.
    parts: tuple[Any, ...] | None = None

    @property
    def needs_replay(self) -> bool:
        if self.parts is not None:
            return not self.ended and any(part.cursor.needs_replay for part in self.parts)
        return self.block > 0 and self.state is None and not self.ended


@dataclass(frozen=True)
class Shard:
    """Which part of a stream one worker reads. `workers` is its place among the rank's."""

    source: StreamSource
    ranks: Ranks
    workers: Ranks
    rows: int
    seed: int
    shuffle: bool
    # It is read by another worker than `workers` says.
    stands_in: bool = False

    @property
    def number(self) -> int:
        """Its place among the shards of all ranks."""
        return self.workers.rank * self.ranks.world_size + self.ranks.rank

    @property
    def block_batches(self) -> int:
        return ceil_div(self.source.shuffle_buffer, self.rows) if self.shuffle else 1

    @property
    def block_rows(self) -> int:
        return self.block_batches * self.rows

    def ids(self, block: int, rows: Any) -> Any:
        """An id is a sample's place in its shard, interleaved with the shards of all ranks."""
        shards = self.ranks.world_size * self.workers.world_size
        return (block * self.block_rows + rows) * shards + self.number

    @property
    def workers_to_split(self) -> Ranks:
        """A dataset that is not to split itself is told that it is the only worker."""
        return self.workers if self.source.splits_workers else ALONE

    @property
    def stride(self) -> tuple[int, int]:
        """`(i, n)`: this shard keeps batch i of every n that the stream yields here."""
        rank, ranks = ALONE if self.source.splits_ranks else self.ranks
        worker, workers = ALONE if self.source.splits_workers else self.workers
        return worker * ranks + rank, workers * ranks


class ShardReader:
    """An open stream and its current block.

    The global generators are seeded for each block, so that a resume draws the same numbers. A
    bare dataset may seed them itself, so for that one they simply go on until it has a state.
    """

    def __init__(
        self,
        shard: Shard,
        epoch: int,
        seeding: NoSeeding,
        augmentation_seed: int,
        run_unseeded: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.epoch = epoch
        self.samples: list[Any] = []
        # The samples are handed out in this order.
        self.order: Ids = np.arange(0)
        # These are the places at the start of the current block, and after it.
        self.start = ShardPlace(-1)
        self.end = ShardPlace()
        # This is the fingerprint of the epoch's first sample, or 0 if that was not read.
        self.first_sample = 0
        self.replay_differs = False
        self.shard = shard
        self._saved = ShardPlace()
        self._seeding = seeding
        self._run_unseeded = run_unseeded
        # Ranks that pick from the same samples must draw alike, and they share the order's seed.
        self._draws_alike = shard.source.ranks_draw_alike(shard.ranks)
        self._seed = shard.seed if self._draws_alike else augmentation_seed
        self._closing = contextlib.ExitStack()

    def open(self, cursor: ShardPlace) -> None:
        """Go to the start of the cursor's block, or of the epoch if the cursor has no state."""
        self._saved = cursor
        if cursor.state is not None:
            self.end = cursor._replace(batches=0)
        self._stream = self._run(self._open, self.shard.seed, Label.STREAM_OPEN)

    def read_to(self, block: int, progress: Progress) -> None:
        """Make `block` the current one, unless the stream ends before it."""
        shard = self.shard
        bar = None
        if block > self.end.block == 0 and shard.number == 0:
            # Importing tqdm would slow `import evenfeed` down.
            from evenfeed.util.progress import Bar

            bar = Bar(desc="Replaying the stream", total=block, unit="block")
        # Shards that pick from the same samples must draw alike, or they would see other orders.
        rank = Label.STREAM_READ_ALIKE if self._draws_alike else shard.ranks.rank
        worker = shard.workers.rank if shard.source.splits_workers else Label.STREAM_READ_ALIKE
        while self.start.block < block and not self.end.ended:
            self.start = self.end
            if self.start.block == self._saved.block and self._saved.checksum is not None:
                self.replay_differs = self.start.checksum not in (None, self._saved.checksum)
            stage = Label.STREAM_READ.format(block=self.start.block, rank=rank, shard=worker)
            self.end = self._run(self._read_block, self._seed, stage)
            if self.start.block < block:
                progress.note_replay()
                if bar is not None:
                    bar.update()
            else:
                self.order = self._shuffled_order()
        if bar is not None:
            bar.close()

    def batch(self, number: int, progress: Progress) -> tuple[list[Any], Ids, ShardPlace]:
        """The samples, their ids and the place after them. Past the end there are none."""
        block, within = divmod(number, self.shard.block_batches)
        self.read_to(block, progress)
        first = within * self.shard.rows
        stop = first + self.shard.rows
        chosen = self.order[first:stop] if self.start.block == block else self.order[:0]
        after = self.end if stop >= len(self.order) else self.start._replace(batches=within + 1)
        samples = [self.samples[row] for row in chosen.tolist()]
        return samples, self.shard.ids(block, chosen), after

    def reading(self) -> Reading | None:
        """None unless other readers should see the same stream."""
        if self._stream.reading is not None:
            return self._stream.reading()
        if self.end.checksum is None or self.shard.stride[1] == 1:
            return None
        return Reading(-1 if self.end.ended else self.end.block, self.end.checksum)

    def close(self) -> None:
        self._closing.close()

    def _open(self) -> OpenStream:
        shard = self.shard
        seed = shard.seed if shard.shuffle or shard.source.is_bare else None
        state = self.end.state
        opening = shard.source.open(shard.ranks, shard.workers_to_split, self.epoch, seed, state)
        stream = self._closing.enter_context(opening)
        if state is not None and self.end.block == 0 and shard.source.is_bare:
            return self._open_next_epoch(stream)
        if state is not None:
            return stream
        if shard.source.is_bare:
            self.end = ShardPlace(checksum=stream.order)
            return stream
        # A generator may shuffle its files before its first sample. Seeded here, it does so
        # alike in all shards.
        first = list(itertools.islice(stream.samples, 1))
        self.first_sample = _fingerprint(first)
        if shard.source.is_compared:
            self.end = ShardPlace(checksum=self.first_sample)
        return stream._replace(samples=itertools.chain(first, stream.samples))

    def _open_next_epoch(self, stream: OpenStream) -> OpenStream:
        """The state is from the end of the last epoch, and some datasets go back to that end."""
        first = list(itertools.islice(stream.samples, 1))
        if first:
            return stream._replace(samples=itertools.chain(first, stream.samples))
        self._closing.close()
        self.end = ShardPlace()
        return self._open()

    def _read_block(self) -> ShardPlace:
        rows = self.shard.rows
        own, stride = self.shard.stride
        is_bare = self.shard.source.is_bare
        checksum = self.start.checksum
        self.samples = []
        for number in range(self.shard.block_batches * stride):
            batch = list(itertools.islice(self._stream.samples, rows))
            if checksum is not None and not is_bare:
                # A lone reader compares only with its own replay, for which a few samples do.
                checksum = reduce(add_to_checksum, batch if stride > 1 else batch[:1], checksum)
            if number % stride == own:
                self.samples += batch
            if is_bare and self.start.block == 0:
                self.first_sample = _fingerprint(batch[:1])
            if len(batch) < rows:
                # What a bare dataset carries into its next epoch is part of a state.
                state = self._stream.dataset_state() if is_bare else None
                return ShardPlace(state=state, ended=True, checksum=checksum)
        return ShardPlace(self.start.block + 1, 0, self._stream.state(), checksum=checksum)

    def _shuffled_order(self) -> Ids:
        order = np.arange(len(self.samples))
        if not self.shard.shuffle:
            return order
        purpose = (self.epoch, Label.STREAM_BLOCK, self.shard.number, self.start.block)
        return permute(order, len(order), derive_key(self.shard.seed, *purpose))

    def _run(self, work: Callable[[], T], seed: int, stage: str) -> T:
        shard = self.shard
        try:
            if shard.source.is_bare and (self.end.block == 0 or self.end.state is None):
                result: T = self._run_unseeded(work)
                return result
            if not shard.stands_in:
                return self._seeding.run_seeded(work, seed, self.epoch, stage)
            place = shard.workers if shard.source.needs_worker_info else None
            with acting_as_worker(place, shard.source.dataset):
                return self._seeding.run_seeded(work, seed, self.epoch, stage)
        except Exception as error:
            read = self.end.block * shard.block_rows
            raise SampleError(
                f"The stream raised {type(error).__name__}: {error}\nThat was on rank "
                f"{shard.ranks.rank}, after {read} samples or so of worker {shard.workers.rank}. "
                "The loader stays at this batch; iterate again to retry. An iterator that raises "
                'may have lost any number of samples, so on_error="skip" covers only work that is '
                "done in the loader's transform."
            ) from error


def _fingerprint(samples: list[Any]) -> int:
    return 1 + add_to_checksum(0, samples)
