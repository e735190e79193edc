"""Takes batches from the shards of a rank's stream in turn. Each shard has its own engine."""

import os
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from evenfeed.delivery import Delivery
from evenfeed.distributed.ranks import Ranks
from evenfeed.engine import open_engine
from evenfeed.engine.base import Engine, Made
from evenfeed.errors import EvenfeedError
from evenfeed.feed import Feed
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
        # The shard whose turn is next has made this, but nothing has been learned from it yet.
        self._early: Made | None = None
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

    def upcoming(self) -> Made | None:
        """Return the next batch if it is ready. Unlike `look`, this has no effect on a state."""
        if self._ahead:
            return self._ahead[0]
        if self._early is None and self._turns:
            shard, job = self._turns[0]
            engine = self._shards[shard].engine
            if engine.ready(job):
                self._early = engine.get(job)
        return self._early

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
        early = self._early
        self._early = None
        try:
            made = early or engine.get(job)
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
    delivery: Delivery
    replaced: int  # This many workers had been replaced before these were started.
    turns: RoundRobin | None = None

    def close(self) -> None:
        self.delivery.transfer.close()
        for shard in self.shards:
            shard.engine.close()


def open_engines(source: StreamOpener, feed: Feed) -> ShardEngines:
    """One engine for each of this rank's shards."""
    config = feed.seeded_config
    split = feed.split
    rows = feed.rows()
    costs = feed.ledger.meter.costs
    ranks = Ranks(split.rank, split.world_size)
    count = max(config.most_workers, 1)

    def fetcher_of(source: StreamOpener, worker: int) -> StreamFetcher:
        shard = Shard(source, ranks, Ranks(worker, count), rows, config.seed, config.shuffle)
        return StreamFetcher(config, split, shard)

    sources = [source.for_thread() if config.uses_threads else source for _ in range(count)]
    fetchers = tuple(map(fetcher_of, sources, range(count)))
    shards = []
    for worker, fetcher in enumerate(fetchers):
        ids = range(worker, worker + 1) if config.num_workers else range(0)
        options = config.engine_options(ids, count)._replace(siblings=fetchers)
        shards.append(ShardEngine(fetcher, open_engine(fetcher, options, costs)))
    own = fetcher_of(source, 0)
    own.run_in_trainer()
    return ShardEngines(os.getpid(), shards, own, Delivery(feed), costs.replaced)
