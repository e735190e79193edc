"""Watches one long wait for a batch: logs what the workers do, and ends it at the timeout."""

import logging
import math
import time

from evenfeed.engine.base import Activity, Pool, Task
from evenfeed.errors import WorkerError
from evenfeed.fetch.tracker import FatalSampleError, Stage
from evenfeed.plan.plan import Plan

STALL_SECONDS = 30.0
_TO_START = 10.0  # seconds that a worker has before the timeout runs
_LOOK_EVERY = 0.5  # seconds

_log = logging.getLogger("evenfeed")


class Vigil:
    def __init__(self, plan: Plan, number: int, timeout: float | None, replaced: int) -> None:
        self._plan, self._number, self._timeout = plan, number, timeout or math.inf
        self._began = self._looked = time.monotonic()
        self._deadline, self._stall = self._began + self._timeout, STALL_SECONDS
        self._seen: dict[Activity, float] = {}  # what each worker is doing, and since when
        self._replaced = replaced
        self.pause = min(_LOOK_EVERY, self._timeout / 10)

    def look(self, pool: Pool, task: Task | None, replaced: int) -> None:
        """`task` has the batch. The timeout starts again whenever a worker has been `replaced`."""
        now = time.monotonic()
        if now - self._looked < self.pause / 2:  # other workers' results end the pauses too
            return
        self._looked, everyone = now, pool.activities()
        seen = self._seen if replaced == self._replaced else {}
        self._seen = {activity: seen.get(activity, now) for activity in everyone}
        if now - self._began >= self._stall:
            self._stall *= 2
            _log.warning(self._describe(f"{now - self._began:.0f} seconds so far", everyone))
        # If no worker has the task, all are held up by others.
        suspects = [a for a in everyone if task and a.serial == task.serial] or everyone
        starting = [a for a in suspects if a.stage == Stage.STARTING]
        if replaced != self._replaced or any(now - self._seen[a] < _TO_START for a in starting):
            self._deadline, self._replaced = now + self._timeout, replaced
        if now < self._deadline:
            return
        # A sample that has taken a while gets a whole timeout of its own before it counts as hung.
        still = [a for a in suspects if a not in starting and self._seen[a] < self._deadline]
        stuck = [a for a in still if now - self._seen[a] >= self._timeout]
        if still and not stuck:
            return
        if stuck and pool.unstick(stuck[0].worker):
            return
        message = self._describe(f"timeout={self._timeout} seconds", everyone)
        message += " Raise the timeout, or mend what is slow. The loader stays at this batch."
        if stuck and stuck[0].id is not None:
            raise FatalSampleError(message, (stuck[0].id,))
        raise WorkerError(message)

    def _describe(self, wait: str, everyone: list[Activity]) -> str:
        epoch, index = divmod(self._number, self._plan.batches)
        doing = (f" Worker {a.worker} is {a.describe(self._plan)}." for a in everyone)
        who = self._plan.split.name.capitalize()
        return f"{who} waited {wait} for batch {index} of epoch {epoch}.{''.join(doing)}"
