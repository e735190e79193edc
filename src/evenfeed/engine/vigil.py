"""Watches one long wait for a batch: logs what the workers do, and ends it at the timeout."""

import logging
import math
import time

from evenfeed.engine.base import Activity, Pool, Task
from evenfeed.errors import WorkerError
from evenfeed.fetch.tracker import FatalSampleError, Stage
from evenfeed.plan.plan import Plan

STALL_SECONDS = 30.0
_LOOK_EVERY = 0.5  # seconds

_log = logging.getLogger("evenfeed")


class Vigil:
    def __init__(self, plan: Plan, number: int, timeout: float | None) -> None:
        self._plan, self._number, self._timeout = plan, number, timeout or math.inf
        self._began = self._looked = time.monotonic()
        self._deadline, self._stall = self._began + self._timeout, STALL_SECONDS
        self._seen: tuple[Activity | None, float] = None, self._began  # and since when
        self.pause = min(_LOOK_EVERY, self._timeout / 4)

    def look(self, pool: Pool, task: Task | None) -> None:
        """`task` is the one that has the batch."""
        now = time.monotonic()
        if now - self._looked < self.pause / 2:  # other workers' results end the pauses too
            return
        self._looked, everyone = now, pool.activities()
        own = next((a for a in everyone if task and a.serial == task.serial), None)
        if own != self._seen[0]:
            self._seen = own, now
        if now - self._began >= self._stall:
            self._stall *= 2
            _log.warning(self._describe(f"{now - self._began:.0f} seconds so far", everyone))
        if now < self._deadline:
            return
        stuck = own if own and own.stage != Stage.STARTING else None
        if now - self._seen[1] < self._timeout / 2:
            stuck = None  # the batch is only slow
        if stuck and pool.unstick(stuck.worker):
            self._deadline, self._seen = now + self._timeout, (None, now)
            return
        message = self._describe(f"timeout={self._timeout} seconds", everyone)
        message += " Raise the timeout, or mend what is slow. The loader stays at this batch."
        if stuck and stuck.id is not None:
            raise FatalSampleError(message, (stuck.id,))
        raise WorkerError(message)

    def _describe(self, wait: str, everyone: list[Activity]) -> str:
        epoch, index = divmod(self._number, self._plan.batches)
        doing = (f" Worker {a.worker} is {a.describe(self._plan)}." for a in everyone)
        rank = self._plan.split.rank
        return f"Rank {rank} waited {wait} for batch {index} of epoch {epoch}.{''.join(doing)}"
