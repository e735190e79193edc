"""Follows the making of batches: what is being done now, and what it all has cost."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from time import perf_counter
from typing import Any

from evenfeed.errors import SampleError, WorkerError
from evenfeed.plan.hashing import Ids

SLOWEST = 8  # samples that are remembered
STATUS_WORDS = 3
_STAGE, _ID, _NTH = range(STATUS_WORDS)


class Stage(IntEnum):
    IDLE = 0
    STARTING = 1
    READING = 2
    TRANSFORMING = 3
    COLLATING = 4
    TRANSFERRING = 5


class FatalSampleError(SampleError, WorkerError):
    """A sample that kills or hangs its worker."""


@dataclass
class Costs:
    seconds: list[float] = field(default_factory=lambda: [0.0] * len(Stage))
    slowest: dict[int, float] = field(default_factory=dict)  # seconds by id
    workers: int = 0
    replaced: int = 0  # workers

    def add(self, other: "Costs") -> None:
        for stage, seconds in enumerate(other.seconds):
            self.seconds[stage] += seconds
        for id, seconds in other.slowest.items():
            self.note_sample(id, seconds)

    def note_sample(self, id: int, seconds: float) -> None:
        slowest = self.slowest
        slowest[id] = max(seconds, slowest.get(id, 0))
        if len(slowest) > SLOWEST:
            del slowest[min(slowest, key=slowest.__getitem__)]


class Tracker:
    """One for each worker. Its `status` may be shared memory, which outlives a crash."""

    def __init__(self, costs: Costs, status: Any = None) -> None:
        self.costs = costs
        self.status = [0] * STATUS_WORDS if status is None else status
        self.fatal: dict[int, str] = {}  # ids that must not be read, and why
        self.careful = False  # try samples one by one first, so that a crash names one
        self._stage, self._since = Stage.IDLE, 0.0
        self._records = [0.0] * SLOWEST  # a heap of the longest times that samples took

    def begin(self, nth: int) -> None:
        """The batch at that place in a task."""
        self.status[_NTH] = nth

    def enter(self, stage: Stage) -> None:
        now = perf_counter()
        if self._stage > Stage.STARTING:
            self.costs.seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now
        self.status[_ID], self.status[_STAGE] = -1, stage

    def follow(self, ids: Ids) -> Iterator[int]:
        """The rows of `ids`, for a loop that works on each in turn."""
        status, records, last = self.status, self._records, perf_counter()
        for row, id in enumerate(ids.tolist()):
            status[_ID] = id
            yield row
            now = perf_counter()
            if now - last > records[0]:
                heapq.heapreplace(records, now - last)
                self.costs.note_sample(id, now - last)
            last = now

    def refuse_fatal(self, ids: Ids) -> None:
        for id in ids.tolist() if self.fatal else ():
            if id in self.fatal:
                raise FatalSampleError(self.fatal[id], (id,))

    def take_costs(self) -> Costs:
        self.enter(Stage.IDLE)
        costs, self.costs = self.costs, Costs()
        return costs


def read_status(status: Any) -> tuple[Stage, int | None, int]:
    """The stage, the sample if it is a single one, and the batch's place in its task."""
    stage, id, nth = Stage(status[_STAGE]), status[_ID], status[_NTH]
    return stage, (id if id >= 0 and stage > Stage.STARTING else None), nth
