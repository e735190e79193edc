"""Watches one long wait for a batch: logs what the workers do, and ends it at the timeout."""

import logging
import math
import time

from evenfeed.engine.base import Activity, Job, Pool, Producer, Task
from evenfeed.engine.progress import Costs, FatalSampleError, Stage
from evenfeed.errors import WorkerError, printable

STALL_SECONDS = 30.0
_SECONDS_BETWEEN_CHECKS = 0.5
_FORK_REMEDY = (
    "\nWorkers are forked. If one waits for a lock or a library's threads, as in PyAV once the "
    "trainer has decoded a frame, the fork is the likely cause. Spawn them: pass "
    'multiprocessing_context="spawn" to evenfeed.torch.DataLoader, or for any loader call '
    'multiprocessing.set_start_method("spawn", force=True) under `if __name__ == "__main__":`.'
)

_log = logging.getLogger("evenfeed")


def describe_stacks(pool: Pool, workers: list[int]) -> str:
    """Return the lines that end the report of a stall."""
    text = "".join(f"\nWorker {id}'s stack:\n{pool.stack_of(id).rstrip()}" for id in workers)
    if pool.has_forked:
        text += _FORK_REMEDY
    return text


class Watchdog:
    """Tells a hung worker from a slow one, and has the hung one replaced.

    The timeout starts again whenever a worker is replaced, and leaves out a worker's start and
    its replay of a stream. A worker counts as hung only after a whole timeout at one sample.
    """

    def __init__(self, producer: Producer, job: Job, timeout: float | None, costs: Costs) -> None:
        self._producer = producer
        self._job = job
        self._timeout = timeout or math.inf
        self._costs = costs
        self._replaced = costs.replaced
        self._replayed = 0
        self._was_at_work = False
        self._checked = time.monotonic()
        # The times below are on this clock, which stands still while the job is suspended.
        self._waited = 0.0
        self._deadline = self._timeout
        self._next_log = STALL_SECONDS
        self._since: dict[Activity, float] = {}
        self.interval = min(_SECONDS_BETWEEN_CHECKS, self._timeout / 10)

    def check(self, pool: Pool, task: Task | None) -> None:
        """`task` is the one that has the awaited batch."""
        passed = time.monotonic() - self._checked
        # The results of other workers wake the caller too, and far more often.
        if passed < self.interval / 2:
            return
        self._checked += passed
        self._waited += min(passed, 2 * self.interval)
        now = self._waited
        # Asking workers on other machines what they are doing is not free.
        if self._timeout == math.inf and now < self._next_log:
            return
        everyone = pool.activities()
        busy = [a.worker for a in everyone if a.stage != Stage.IDLE]
        was_replaced = self._costs.replaced != self._replaced
        self._replaced = self._costs.replaced
        known = {} if was_replaced else self._since
        since = self._since = {activity: known.get(activity, now) for activity in everyone}
        if now >= self._next_log:
            self._next_log *= 2
            message = self._describe(f"{now:.0f} seconds so far", everyone)
            _log.warning(printable(message + describe_stacks(pool, busy)))

        # If no worker has the task, all are held up by other tasks.
        holders = [a for a in everyone if task and a.serial == task.serial]
        suspects = holders or everyone
        starting = [a for a in suspects if a.stage == Stage.STARTING]
        is_starting = any(now - since[a] < pool.seconds_to_start for a in starting)
        replayed = sum(a.replayed for a in everyone)
        is_replaying = replayed != self._replayed
        self._replayed = replayed
        if was_replaced or is_starting or is_replaying:
            self._deadline = now + self._timeout
        # A batch that was finished after the caller last looked arrives in the next wait.
        is_at_work = any(a.stage != Stage.IDLE for a in holders)
        has_just_finished = self._was_at_work and not is_at_work
        self._was_at_work = is_at_work
        if now < self._deadline or has_just_finished:
            return
        # A worker that has come as far as collating is about to deliver, so it may finish too.
        slow = [a for a in suspects if since[a] < self._deadline or a.stage >= Stage.COLLATING]
        slow = [a for a in slow if a not in starting]
        hung = [a for a in slow if now - since[a] >= self._timeout]
        if slow and not hung:
            return
        if hung and pool.replace_hung(hung[0].worker):
            return
        message = self._describe(f"timeout={self._timeout} seconds", everyone)
        message += " Raise the timeout, or fix what is slow. The loader stays at this batch."
        message += describe_stacks(pool, busy)
        if hung and hung[0].id is not None:
            raise FatalSampleError(message, (hung[0].id,))
        raise WorkerError(message)

    def _describe(self, wait: str, everyone: list[Activity]) -> str:
        producer = self._producer
        doing = "".join(f" Worker {a.worker} is {a.describe(producer)}." for a in everyone)
        batch = producer.describe(self._job)
        return f"{producer.owner.capitalize()} waited {wait} for {batch}.{doing}"
