"""Follows the making of batches: what a worker is doing now, and what it all has cost."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from time import perf_counter
from typing import Any, NamedTuple

from evenfeed.errors import SampleError, WorkerError
from evenfeed.util.arrays import Ids

STATUS_WORDS = 4
_STAGE, _ID, _JOB, _REPLAYED = range(STATUS_WORDS)
_SLOWEST_KEPT = 8


class Stage(IntEnum):
    IDLE = 0
    STARTING = 1
    READING = 2
    TRANSFORMING = 3
    COLLATING = 4
    TRANSFERRING = 5


class FatalSampleError(SampleError, WorkerError):
    """A sample that kills or hangs its worker."""


class RetryHints(NamedTuple):
    """What a replacement needs to know about the workers that crashed before it."""

    fatal: dict[int, str]  # These ids crashed earlier workers, each with its error message.
    one_by_one: bool = False  # Reading samples singly lets the next crash name one.


@dataclass
class Costs:
    """Seconds by stage, seconds of the slowest samples by id, and counts of workers."""

    seconds: list[float] = field(default_factory=lambda: [0.0] * len(Stage))
    slowest: dict[int, float] = field(default_factory=dict)
    workers: int = 0
    replaced: int = 0

    def add(self, other: "Costs") -> None:
        for stage, seconds in enumerate(other.seconds):
            self.seconds[stage] += seconds
        for id, seconds in other.slowest.items():
            self.note_sample(id, seconds)

    def note_sample(self, id: int, seconds: float) -> None:
        slowest = self.slowest
        slowest[id] = max(seconds, slowest.get(id, 0))
        if len(slowest) > _SLOWEST_KEPT:
            del slowest[min(slowest, key=slowest.__getitem__)]


class Progress:
    """One worker's record of its stage, job and sample.

    In a worker process `status` is shared memory, so the trainer can read it after a crash.
    """

    def __init__(self, costs: Costs, status: Any = None) -> None:
        self.costs = costs
        self.status = [0] * STATUS_WORDS if status is None else status
        self.hints = RetryHints({})
        self._stage = Stage.IDLE
        self._since = 0.0
        self._longest_times = [0.0] * _SLOWEST_KEPT

    def begin_job(self, place_in_task: int) -> None:
        self.status[_JOB] = place_in_task

    def note_replay(self) -> None:
        """A part of a stream has been read again. However long that goes on, it is no hang."""
        self.status[_REPLAYED] += 1

    def enter(self, stage: Stage) -> None:
        now = perf_counter()
        if self._stage > Stage.STARTING:
            self.costs.seconds[self._stage] += now - self._since
        self._stage = stage
        self._since = now
        self.status[_ID] = -1
        self.status[_STAGE] = stage

    def follow(self, ids: Ids) -> Iterator[int]:
        """The rows of `ids`, for a loop that works on each in turn."""
        status = self.status
        listed = ids.tolist()
        times = [perf_counter()]
        for row, id in enumerate(listed):
            status[_ID] = id
            yield row
            times.append(perf_counter())
        self._note_slow(listed, times)

    def read_each(self, ids: Ids, dataset: Any, keys: list[Any]) -> list[Any]:
        """As a loop over `follow` that looks up each key, but quicker for cheap samples."""
        status = self.status
        listed = ids.tolist()
        times = [perf_counter()]
        samples = []
        for id, key in zip(listed, keys, strict=True):
            status[_ID] = id
            samples.append(dataset[key])
            times.append(perf_counter())
        self._note_slow(listed, times)
        return samples

    @property
    def sample(self) -> int:
        """The id that is being worked on."""
        return int(self.status[_ID])

    def _note_slow(self, ids: list[int], times: list[float]) -> None:
        longest = self._longest_times
        # Most batches of cheap samples take less time than one of the slowest samples did.
        if times[-1] - times[0] <= longest[0]:
            return
        for id, (start, end) in zip(ids, itertools.pairwise(times), strict=True):
            if end - start > longest[0]:
                heapq.heapreplace(longest, end - start)
                self.costs.note_sample(id, end - start)

    def refuse_fatal(self, ids: Ids) -> None:
        fatal = self.hints.fatal
        for id in ids.tolist() if fatal else ():
            if id in fatal:
                raise FatalSampleError(fatal[id], (id,))

    def take_costs(self) -> Costs:
        self.enter(Stage.IDLE)
        costs = self.costs
        self.costs = Costs()
        return costs


def read_status(status: Any, jobs: Sequence[Any]) -> tuple[Any, Stage, int | None, int]:
    """The last four fields of an `Activity`, for a worker whose task has these `jobs`."""
    place = status[_JOB]
    stage = Stage(status[_STAGE])
    id = status[_ID]
    has_sample = id >= 0 and stage > Stage.STARTING
    job = jobs[place] if place < len(jobs) else None
    return job, stage, id if has_sample else None, status[_REPLAYED]
