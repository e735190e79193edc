"""`num_workers="auto"`: starts with none, and adds workers for as long as that helps."""

import contextlib
import math
import os
import stat
from collections.abc import Callable
from time import perf_counter
from typing import Any

from evenfeed.engine.base import Engine
from evenfeed.errors import SampleError, WorkerError, warn

_NOTICED = 0.05  # the share of its time that the caller may wait
_FEWEST_BATCHES, _MOST_BATCHES = 3, 10_000  # in a trial


class Tuner:
    """Chooses the count by trials. It outlives engines, which may be closed after each epoch."""

    def __init__(self, cores: int) -> None:
        self.count, self.settled, self._cores = 0, False, cores
        self._before: tuple[int, float] | None = None  # the last count, and its seconds a batch
        self._waited, self._gaps, self._seconds = 0.0, list[float](), 0.0

    @property
    def is_trying(self) -> bool:
        return self._before is not None

    def note(self, wait: float, gap: float, trial_seconds: float, life: float = math.inf) -> None:
        """`gap` is the caller's own time before it asked, and `life` the batches of a worker."""
        if self.settled:
            return
        self._waited, self._seconds = self._waited + wait, self._seconds + wait + gap
        self._gaps.append(gap)
        batches = len(self._gaps)
        if batches >= _FEWEST_BATCHES + self.count and (
            self._seconds >= trial_seconds or batches >= _MOST_BATCHES
        ):
            wait = self._waited / batches
            if self.count or wait * life > trial_seconds:
                # The median leaves out pauses for validation and checkpoints.
                self._decide(wait, sorted(self._gaps)[batches // 2])
            self._waited, self._gaps, self._seconds = 0.0, [], 0.0

    def give_up(self) -> None:
        """Keep the count from before this trial, for good."""
        self.count, self.settled = self._before[0] if self._before else self.count, True
        self._before = None

    def _decide(self, wait: float, gap: float) -> None:
        if self._before is not None and wait + gap > self._before[1]:
            self.give_up()
        elif wait > _NOTICED * (wait + gap) and self.count < self._cores:
            self._before = self.count, wait + gap
            cost = (wait + gap) * self.count or wait  # of a batch, to one worker
            enough = math.ceil(cost / max(gap, 1e-9)) + 1
            self.count = min(max(enough, 2 * self.count), self._cores)
        else:
            self._before = None


class Auto:
    def __init__(
        self, tuner: Tuner, open_engine: Callable[[int], Engine], trial_seconds: float, life: float
    ) -> None:
        """`open_engine` is given a count. A trial must be long beside the start of its workers,
        which is paid again every `life` batches."""
        self._tuner, self._open_engine = tuner, open_engine
        self._trial_seconds, self._life = trial_seconds, life
        self._count, self._engine = tuner.count, open_engine(tuner.count)
        self._returned: float | None = None
        self._startup = 0.0  # for each batch

    def get(self, number: int) -> Any:
        tuner = self._tuner
        if self._count != tuner.count:
            self.close()
            self._count, self._engine = tuner.count, self._open_engine(tuner.count)
        if tuner.settled:
            return self._engine.get(number)
        try:
            return self._get_timed(number)
        except WorkerError as error:
            if isinstance(error, SampleError) or not tuner.is_trying:
                raise
            tuner.give_up()
            warn(f'num_workers="auto" stays at {tuner.count}, since a trial failed: {error}')
        return self.get(number)

    def ready(self, number: int) -> bool:
        return self._engine.ready(number)

    def close(self) -> None:
        self._returned = None
        self._engine.close()

    def _get_timed(self, number: int) -> Any:
        returned = self._returned
        sockets = _sockets() if returned is None and not self._count else None
        asked = perf_counter()
        batch = self._engine.get(number)
        self._returned = perf_counter()
        wait = self._returned - asked
        if returned is not None:
            self._tuner.note(
                wait + self._startup, asked - returned, self._trial_seconds, self._life
            )
        elif self._count:
            self._startup = wait / self._life
        elif sockets is not None and _sockets() - sockets:
            self._tuner.give_up()
            warn(
                'num_workers="auto" stays at 0: the dataset has opened a connection, which workers '
                "would share, and so mix up their replies. Give a number of workers."
            )
        return batch


def _sockets() -> set[int]:
    """This process's sockets and pipes. Workers reopen files, but cannot reopen those."""
    found = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):
            about = os.fstat(int(name))
            if stat.S_ISSOCK(about.st_mode) or stat.S_ISFIFO(about.st_mode):
                found.add(about.st_ino)
    return found
