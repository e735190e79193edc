"""Reads what an epoch's first readers have left, after a resume on other ranks or workers.

Each of those readers, an **origin**, gives a fixed sequence of samples. A **part** is those of its
unread samples that one of today's workers takes. The worker opens the stream as the origin did.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from evenfeed.distributed.ranks import Ranks
from evenfeed.engine.progress import Progress
from evenfeed.streams.reader import Shard, ShardPlace, ShardReader
from evenfeed.streams.traces import Reading
from evenfeed.util.arrays import Ids

# An open stream may hold a row group and a shuffle buffer, so this bounds a worker's memory.
_MOST_OPEN = 8


class Origin(NamedTuple):
    rank: int
    world_size: int
    worker: int
    workers: int
    rows: int
    is_torch_worker: bool = False


class Claim(NamedTuple):
    """The indices of an origin's sequence from `start` to `stop` that pass all `cuts`.

    A cut `(period, low, high)` keeps an index whose remainder by `period` is in `range(low, high)`.
    The next cut is applied to the quotient.
    """

    start: int
    stop: int | None = None
    cuts: tuple[tuple[int, int, int], ...] = ()

    def holds(self, index: int) -> bool:
        if index < self.start or (self.stop is not None and index >= self.stop):
            return False
        for period, low, high in self.cuts:
            index, remainder = divmod(index, period)
            if not low <= remainder < high:
                return False
        return True


class Part(NamedTuple):
    origin: Origin
    cursor: ShardPlace  # This is the start of a block that no claim lies before.
    claims: tuple[Claim, ...]
    # The part has moved on by this many of the origin's samples since it was dealt.
    passed: int = 0


class _OpenPart:
    def __init__(self, part: Part, reader: ShardReader) -> None:
        self._part = part
        self.reader = reader
        self.passed = part.passed
        self._next = min(claim.start for claim in part.claims)
        self._claims = part.claims

    def take(self, progress: Progress) -> tuple[Any, int] | None:
        """The next sample and its id, or None at the end."""
        index = self._next
        while not any(claim.holds(index) for claim in self._claims):
            index += 1
        self.passed += index + 1 - self._next
        self._next = index + 1

        reader = self.reader
        block, row = divmod(index, reader.shard.block_rows)
        reader.read_to(block, progress)
        if reader.start.block < block or row >= len(reader.samples):
            return None
        chosen = int(reader.order[row])
        return reader.samples[chosen], int(reader.shard.ids(block, chosen))

    def rest(self) -> Part:
        if self.passed == self._part.passed:
            return self._part
        self._claims = tuple(
            claim._replace(start=max(claim.start, self._next))
            for claim in self._claims
            if claim.stop is None or claim.stop > self._next
        )
        return Part(self._part.origin, self.reader.start, self._claims, self.passed)


class PartsReader:
    """Makes one worker's batches from its parts. A cursor's `block` counts those batches.

    Parts that are open together move through their origins at the same pace. The workers that
    share an origin then stay close together, and the samples mix as they did before.
    """

    def __init__(
        self,
        shard: Shard,
        epoch: int,
        cursor: ShardPlace,
        new_reader: Callable[[Shard], ShardReader],
    ) -> None:
        self.epoch = epoch
        self.first_sample = 0
        self.replay_differs = False
        self.end = cursor
        self._shard = shard
        self._new_reader = new_reader
        self._waiting: list[Part] = list(cursor.parts or ())
        self._open: list[_OpenPart] = []
        self._most_open = _MOST_OPEN if shard.source.opens_many_at_once else 1

    def batch(self, number: int, progress: Progress) -> tuple[list[Any], Ids, ShardPlace]:
        """The samples, their ids and the place after them. Past the end there are none."""
        taken: list[tuple[Any, int]] = []
        while self.end.block <= number:
            taken = self._take(progress)
            parts = (*(part.rest() for part in self._open), *self._waiting)
            self.end = ShardPlace(self.end.block + 1, ended=not parts, parts=parts)
        ids = np.array([id for _, id in taken], np.int64)
        return [sample for sample, _ in taken], ids, self.end

    def reading(self) -> Reading | None:
        """Each origin is at a place of its own, so there is nothing to compare."""
        return None

    def close(self) -> None:
        for part in self._open:
            part.reader.close()

    def _take(self, progress: Progress) -> list[tuple[Any, int]]:
        taken: list[tuple[Any, int]] = []
        while len(taken) < self._shard.rows and (self._open or self._waiting):
            while self._waiting and len(self._open) < self._most_open:
                self._open.append(self._open_part(self._waiting.pop(0)))
            part = min(self._open, key=lambda part: part.passed)
            found = part.take(progress)
            self.replay_differs |= part.reader.replay_differs
            if found is None:
                part.reader.close()
                self._open.remove(part)
            else:
                taken.append(found)
        return taken

    def _open_part(self, part: Part) -> _OpenPart:
        rank, world_size, worker, workers, rows, is_torch_worker = part.origin
        shard = replace(
            self._shard,
            source=self._shard.source.for_part(self._shard.ranks, as_worker=is_torch_worker),
            ranks=Ranks(rank, world_size),
            workers=Ranks(worker, workers),
            rows=rows,
            stands_in=True,
        )
        reader = self._new_reader(shard)
        reader.open(part.cursor)
        return _OpenPart(part, reader)
