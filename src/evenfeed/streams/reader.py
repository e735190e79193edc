"""Reads one shard of a stream, from any saved place.

Each worker of each rank reads one **shard**: its part of the stream, in **blocks**. A block is
shuffled as a whole, so a place in a shard is the stream's own state at the start of a block, and
a count of batches. Without shuffling, a block is one batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.engine.progress import Progress
from evenfeed.errors import SampleError
from evenfeed.fetch.backend import acting_as_worker
from evenfeed.fetch.fingerprints import add_to_checksum
from evenfeed.fetch.seeding import NoSeeding
from evenfeed.plan.permutation import permute
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.streams import traces
from evenfeed.streams.open_stream import OpenStream
from evenfeed.streams.opener import Opening, StreamOpener
from evenfeed.streams.traces import Reading, Trace
from evenfeed.util.arrays import Ids, ceil_div

T = TypeVar("T")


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
    # These are of what was read before the block, and of that and the block, if they are known.
    trace: Trace | None = None
    trace_with_block: Trace | None = None

    @property
    def needs_replay(self) -> bool:
        if self.parts is not None:
            return not self.ended and any(part.cursor.needs_replay for part in self.parts)
        return self.block > 0 and self.state is None and not self.ended


@dataclass(frozen=True)
class Shard:
    """Which part of a stream one worker reads. `workers` is its place among the rank's."""

    source: StreamOpener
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

    The global generators are seeded for each block, so that a resume draws the same numbers.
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
        self._stream = OpenStream(())

    def open(self, cursor: ShardPlace) -> None:
        """Go to the start of the cursor's block, or of the epoch if the cursor has no state."""
        self._saved = cursor
        self.start = ShardPlace(-1)
        self.end = ShardPlace()
        if cursor.state is not None:
            self.end = cursor._replace(batches=0)
        if not self.shard.source.is_compared:
            self.end = self.end._replace(checksum=None, trace=None)
        self._run(self._begin, self.shard.seed, Label.STREAM_OPEN)

    def read_to(self, block: int, progress: Progress) -> None:
        """Make `block` the current one, unless the stream ends before it."""
        shard = self.shard
        bar = None
        is_at_epochs_start = self.end.block == 0 and not self.end.ended
        if block > 0 and is_at_epochs_start and shard.number == 0:
            # Importing tqdm would slow `import evenfeed` down.
            from evenfeed.util.progress import Bar

            bar = Bar(desc="Replaying the stream", total=block, unit="block")
        # Shards that pick from the same samples must draw alike, or they would see other orders.
        rank = Label.STREAM_READ_ALIKE if self._draws_alike else shard.ranks.rank
        worker = shard.workers.rank if shard.source.splits_workers else Label.STREAM_READ_ALIKE
        while self.start.block < block and not self.end.ended:
            if not self._stream.is_open:
                # Another reader has had the dataset since the last block.
                self.open(self.end)
            self.start = self.end
            stage = Label.STREAM_READ.format(block=self.start.block, rank=rank, shard=worker)
            self.end = self._run(self._read_block, self._seed, stage)
            self.start = self.start._replace(trace_with_block=self.end.trace)
            if self.start.block == self._saved.block:
                self.replay_differs |= self._differs_from_saved()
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
        end = self.end
        if end.checksum is None or end.trace is None or self.shard.stride[1] == 1:
            return None
        return Reading(-1 if end.ended else end.block, derive_key(end.checksum, ascii(end.trace)))

    def close(self) -> None:
        self._stream.close()

    def _begin(self) -> None:
        self._open_stream()
        if self.end.state is not None:
            return
        # A generator may shuffle its files before its first sample. Seeded here, it does so
        # alike in all shards.
        self.first_sample = 1 + add_to_checksum(0, self._stream.peek())
        if not self.shard.source.is_compared:
            return
        self.end = ShardPlace(trace=())
        # A lone reader needs only its trace, unless the saved place has a checksum.
        if self.shard.stride[1] > 1 or self._saved.checksum is not None:
            self.end = ShardPlace(checksum=self.first_sample, trace=())

    def _open_stream(self) -> None:
        shard = self.shard
        place = shard.ranks, shard.workers_to_split, self.epoch
        opening = Opening(*place, shard.seed, shard.shuffle, self.end.state, self.end.block > 0)
        self._stream = shard.source.open(opening)

    def _read_block(self) -> ShardPlace:
        rows = self.shard.rows
        own, stride = self.shard.stride
        checksum = self.start.checksum
        trace = self.start.trace
        self.samples = []
        for number in range(self.shard.block_batches * stride):
            batch = self._stream.take(rows)
            trace = traces.add_batch(trace, batch)
            if checksum is not None:
                checksum = reduce(add_to_checksum, batch if stride > 1 else batch[:1], checksum)
            if number % stride == own:
                self.samples += batch
            if len(batch) < rows:
                self._stream.put_back()
                return ShardPlace(ended=True, checksum=checksum, trace=trace)
        state = None if self.shard.source.is_replayed else self._stream.state()
        return ShardPlace(self.start.block + 1, 0, state, checksum=checksum, trace=trace)

    def _differs_from_saved(self) -> bool:
        """Whether the saved place's block, and what came before it, were read otherwise then."""
        now = self.start
        saved = self._saved
        if None not in (now.checksum, saved.checksum) and now.checksum != saved.checksum:
            return True
        trace, saved_trace = now.trace, saved.trace
        if saved.trace_with_block is not None:
            trace, saved_trace = now.trace_with_block, saved.trace_with_block
        if trace is None or saved_trace is None:
            return False
        # A dataset's state need not hold the generators with which it augments.
        if self.shard.source.is_bare or saved.state is not None:
            return traces.is_of_other_samples(trace, saved_trace)
        return trace != saved_trace

    def _shuffled_order(self) -> Ids:
        order = np.arange(len(self.samples))
        if not self.shard.shuffle:
            return order
        purpose = (self.epoch, Label.STREAM_BLOCK, self.shard.number, self.start.block)
        return permute(order, len(order), derive_key(self.shard.seed, *purpose))

    def _run(self, work: Callable[[], T], seed: int, stage: str) -> T:
        shard = self.shard
        try:
            return self._run_seeded(work, seed, stage)
        except Exception as error:
            read = self.end.block * shard.block_rows
            raise SampleError(
                f"The stream raised {type(error).__name__}: {error}\nThat was on rank "
                f"{shard.ranks.rank}, after {read} samples or so of worker {shard.workers.rank}. "
                "The loader stays at this batch; iterate again to retry. An iterator that raises "
                'may have lost any number of samples, so on_error="skip" covers only work that is '
                "done in the loader's transform."
            ) from error

    def _run_seeded(self, work: Callable[[], T], seed: int, stage: str) -> T:
        shard = self.shard
        if not shard.stands_in:
            return self._seeding.run_seeded(work, seed, self.epoch, stage)
        place = shard.workers if shard.source.needs_worker_info else None
        with acting_as_worker(place, shard.source.dataset):
            return self._seeding.run_seeded(work, seed, self.epoch, stage)
