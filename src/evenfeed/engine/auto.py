"""`num_workers="auto"`: starts with none, and adds workers for as long as that helps."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from evenfeed.engine.base import Engine

_NOTICED = 0.05  # the share of its time that the caller may wait
_FEWEST_BATCHES, _MOST_BATCHES = 3, 10_000  # in a trial


class Tuner:
    """Chooses the count by trials. It outlives engines, which may be closed after each epoch."""

    def __init__(self, cores: int) -> None:
        self.count, self._cores = 0, cores
        self._before: tuple[int, float] | None = None  # the last count, and its seconds a batch
        self._settled = False
        self._waited, self._gaps, self._seconds = 0.0, list[float](), 0.0

    def note(self, wait: float, gap: float, trial_seconds: float) -> None:
        """`gap` is the caller's own time before it asked for this batch."""
        if self._settled:
            return
        self._waited, self._seconds = self._waited + wait, self._seconds + wait + gap
        self._gaps.append(gap)
        batches = len(self._gaps)
        if batches >= _FEWEST_BATCHES + self.count and (
            self._seconds >= trial_seconds or batches >= _MOST_BATCHES
        ):
            # The median leaves out pauses for validation and checkpoints.
            self._decide(self._waited / batches, sorted(self._gaps)[batches // 2])
            self._waited, self._gaps, self._seconds = 0.0, [], 0.0

    def _decide(self, wait: float, gap: float) -> None:
        before, self._before = self._before, None
        if before is not None and wait + gap > before[1]:
            self.count, self._settled = before[0], True
        elif wait > _NOTICED * (wait + gap) and self.count < self._cores:
            self._before = self.count, wait + gap
            cost = (wait + gap) * self.count or wait  # of a batch, to one worker
            enough = math.ceil(cost / max(gap, 1e-9)) + 1
            self.count = min(max(enough, 2 * self.count), self._cores)


class Auto:
    def __init__(
        self, tuner: Tuner, open_engine: Callable[[int], Engine], trial_seconds: float
    ) -> None:
        """`open_engine` is given a count. A trial must be long beside the start of its workers."""
        self._tuner, self._open_engine, self._trial_seconds = tuner, open_engine, trial_seconds
        self._count, self._engine = tuner.count, open_engine(tuner.count)
        self._returned: float | None = None

    def get(self, number: int) -> Any:
        if self._count != self._tuner.count:
            self.close()
            self._count, self._engine = self._tuner.count, self._open_engine(self._tuner.count)
        asked, returned = perf_counter(), self._returned
        batch = self._engine.get(number)
        self._returned = perf_counter()
        if returned is not None:  # the first batch pays for starting
            self._tuner.note(self._returned - asked, asked - returned, self._trial_seconds)
        return batch

    def ready(self, number: int) -> bool:
        return self._engine.ready(number)

    def close(self) -> None:
        self._returned = None
        self._engine.close()
