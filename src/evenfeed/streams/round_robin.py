"""Takes batches from the shards of a rank's stream in turn. Each shard has its own engine."""

import os
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from evenfeed.config import Config
from evenfeed.distributed.ranks import Ranks
from evenfeed.engine import open_engine
from evenfeed.engine.base import Engine, Made
from evenfeed.engine.progress import Costs
from evenfeed.engine.transfer import DevicePrefetcher, Transfer
from evenfeed.errors import EvenfeedError
from evenfeed.plan.sharding import Split
from evenfeed.streams.check import StreamCheck
from evenfeed.streams.fetcher import ShardEnd, StreamFetcher
from evenfeed.streams.opener import StreamOpener
from evenfeed.streams.reader import Shard, ShardPlace
from evenfeed.streams.saving import StreamPosition


class ShardEngine(NamedTuple):
    fetcher: StreamFetcher
    engine: Engine


class RoundRobin:
    """The batches of one epoch from `position` on. A shard that ends loses its turn.

    Batches are looked at before they are taken, because the ranks must know of an update whether
    it is the last. An error that is met ahead waits for its turn.
    """

    def __init__(
        self, shards: list[ShardEngine], position: StreamPosition, check: StreamCheck
    ) -> None:
        self.position = position
        self._shards = shards
        self._ahead: deque[Made] = deque()
        self._error: EvenfeedError | None = None
        self.check = check
        # These shards had nothing after their last batch, or no batch at all.
        self._ended: set[int] = set()
        # These are the shards that have not ended, each with its next job, in the order of turns.
        self._turns: deque[tuple[int, tuple[int, int]]] = deque()
        cursors = self._cursors()
        self._final_states = [cursor.state if cursor.ended else None for cursor in cursors]
        for turn in range(len(shards)):
            shard = (position.turn + turn) % len(shards)
            fetcher, engine = shards[shard]
            if not cursors[shard].ended:
                job = fetcher.job_at(position.epoch, cursors[shard])
                fetcher.resume_point = (position.epoch, cursors[shard])
                engine.start(job)
                self._turns.append((shard, job))

    def is_at(self, position: StreamPosition) -> bool:
        """Places hold the dataset's own states, which cannot be compared by value."""
        return position[:-1] == self.position[:-1] and position.cursors is self.position.cursors

    def look(self, wanted: int, ahead: int) -> tuple[list[Made], int]:
        """Up to `wanted` batches, and how many of the next `ahead` there are."""
        while len(self._ahead) < ahead and self._turns and self._error is None:
            self._read_one()
        if self._error is None:
            return list(self._ahead)[:wanted], min(len(self._ahead), ahead)
        if len(self._ahead) < wanted:
            raise self._take_error()
        return list(self._ahead)[:wanted], ahead

    def position_after(self, taken: list[Made]) -> StreamPosition:
        epoch, step, update, turn, _ = self.position
        cursors = self._cursors()
        for _, info in taken:
            cursors[info.shard] = info.after
            turn = (info.shard + 1) % len(cursors)
        for shard in self._ended:
            if all(info.shard != shard for _, info in list(self._ahead)[len(taken) :]):
                state = self._final_states[shard]
                cursors[shard] = cursors[shard]._replace(state=state, ended=True)
        return StreamPosition(epoch, step + 1, update + 1, turn, tuple(cursors))

    def advance(self, count: int, position: StreamPosition) -> None:
        for _ in range(min(count, len(self._ahead))):
            self._ahead.popleft()
        self.position = position

    def final_cursors(self) -> tuple[ShardPlace, ...]:
        """These have the states in which the shards' datasets ended, if any has one."""
        if all(state is None for state in self._final_states):
            return ()
        return tuple(ShardPlace(state=state) for state in self._final_states)

    def _cursors(self) -> list[ShardPlace]:
        return list(self.position.cursors or [ShardPlace()] * len(self._shards))

    def _read_one(self) -> None:
        shard, job = self._turns.popleft()
        fetcher, engine = self._shards[shard]
        try:
            made = engine.get(job)
        except EvenfeedError as error:
            self._error = error
            return
        self._error = self.check.note(shard, made.info.report)
        if self._error is not None:
            return
        if isinstance(made.info, ShardEnd):
            self._final_states[shard] = made.info.state
            self._ended.add(shard)
            return
        self._ahead.append(made)
        if made.info.after.ended:
            self._final_states[shard] = made.info.after.state
        else:
            self._turns.append((shard, fetcher.after(job)))
            fetcher.resume_point = (job[0], made.info.after)

    def _take_error(self) -> EvenfeedError:
        """Keeping the error would make a reference cycle through its traceback."""
        error = self._error
        self._error = None
        assert error is not None
        return error


@dataclass
class ShardEngines:
    """What a stream makes for its first batch, and keeps until it is closed."""

    pid: int  # They serve one process.
    shards: list[ShardEngine]
    own: StreamFetcher  # The trainer makes filler and runs `batch_transform` with this.
    transfer: Transfer | None
    replaced: int  # This many workers had been replaced before these were started.
    turns: RoundRobin | None = None

    def close(self) -> None:
        if self.transfer is not None:
            self.transfer.close()
        for shard in self.shards:
            shard.engine.close()


def open_engines(
    source: StreamOpener, config: Config, split: Split, rows: int, costs: Costs
) -> ShardEngines:
    """One engine for each of this rank's shards, whose batches have `rows` rows."""
    ranks = Ranks(split.rank, split.world_size)
    count = max(config.most_workers, 1)

    def fetcher_of(source: StreamOpener, worker: int) -> StreamFetcher:
        shard = Shard(source, ranks, Ranks(worker, count), rows, config.seed, config.shuffle)
        return StreamFetcher(config, split, shard)

    sources = [source.for_thread() if config.uses_threads else source for _ in range(count)]
    fetchers = tuple(map(fetcher_of, sources, range(count)))
    transfer = config.backend.open_transfer()
    shards = []
    for worker, fetcher in enumerate(fetchers):
        ids = range(worker, worker + 1) if config.num_workers else range(0)
        options = config.engine_options(ids, count)._replace(siblings=fetchers)
        engine = open_engine(fetcher, options, costs)
        # A transform in the trainer would make new tensors, so pinning before it is no use.
        if transfer is not None and transfer.stays_on_host and config.batch_transform is None:
            engine = DevicePrefetcher(engine, fetcher, transfer, costs)
        shards.append(ShardEngine(fetcher, engine))
    own = fetcher_of(source, 0)
    own.run_in_trainer()
    return ShardEngines(os.getpid(), shards, own, transfer, costs.replaced)
