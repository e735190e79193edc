"""How much work goes in one task, and how many tasks are in flight."""

import math
import time
from collections.abc import Callable
from typing import Any

from evenfeed.engine.base import Result, Task, Workers
from evenfeed.errors import EvenfeedError, WorkerError
from evenfeed.fetch.tracker import Tracker

_TASKS_PER_WORKER = 4
_BYTES_IN_FLIGHT = 256 << 20
# While one slow batch holds up the order, the other workers need more to go on with.
_SMALL_TASKS_PER_WORKER = 8
_SMALL_BYTES_IN_FLIGHT = 16 << 20

# A message costs tens of microseconds at each end, so cheap batches travel together.
_TASK_SECONDS = 0.01
_TASK_BYTES = 4 << 20
_TASK_BATCHES = 64

# Batches can turn dear without notice. A task this far over its aim returns what it has.
_OVERRUN_SECONDS = 0.25
_OVERRUN_BYTES = 16 << 20


class Pace:
    """Learns the cost of a batch from the results that come back."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.most_tasks = min(
            workers.count * (workers.prefetch_factor or _SMALL_TASKS_PER_WORKER),
            max(2 * workers.count, 64),  # each takes descriptors
        )
        self.tasks = 1 if workers.prefetch_bytes else workers.count  # until a size is known
        self.batches_per_task = 1
        self._seconds, self._largest = 0.0, 0

    def learn(self, result: Result) -> None:
        if not result.batches:
            return
        seconds = result.seconds / len(result.batches)
        nbytes = max(result.nbytes // len(result.batches), 1)
        # Quick to believe that batches have become cheap: the first ones never are.
        self._seconds = min(seconds, self._seconds + (seconds - self._seconds) / 2) or seconds

        workers, limit = self._workers, self._workers.prefetch_bytes
        if limit is not None and nbytes > limit:
            raise WorkerError(
                f"One batch needs {nbytes:,} bytes, more than prefetch_bytes={limit:,}. Raise "
                "that, or use smaller batches or num_workers=0."
            )
        if workers.prefetch_factor is None:  # else the caller has said how many batches
            room = min(_TASK_BYTES, (limit or math.inf) / self.most_tasks)
            fit = min(_TASK_SECONDS / max(self._seconds, 1e-9), room / nbytes, _TASK_BATCHES)
            self.batches_per_task = max(min(int(fit), 2 * self.batches_per_task), 1)
        self._largest = max(self._largest, nbytes)
        tasks, each = self.most_tasks, nbytes * self.batches_per_task
        if workers.prefetch_factor is None:
            tasks = max(_TASKS_PER_WORKER * workers.count, _SMALL_BYTES_IN_FLIGHT // each)
        if limit is not None:
            tasks = min(tasks, max(limit // (self._largest * self.batches_per_task), 1))
        elif workers.prefetch_factor is None:
            tasks = min(tasks, max(_BYTES_IN_FLIGHT // each, workers.count + 1))
        self.tasks = min(tasks, self.most_tasks)


def run_task(
    task: Task,
    tracker: Tracker,
    make: Callable[[int], Any],
    used_bytes: Callable[[], int],
    wanted: Callable[[], bool],
) -> Result:
    """Make a task's batches, in a worker of either type."""
    start, batches = time.perf_counter(), list[Any]()
    try:
        for number in range(task.first, task.first + task.batches):
            if not wanted():
                break
            tracker.begin(len(batches))
            batches.append(make(number))
            if time.perf_counter() - start > _OVERRUN_SECONDS or used_bytes() > _OVERRUN_BYTES:
                break
    except EvenfeedError as error:
        return Result(batches, error, time.perf_counter() - start, used_bytes())
    return Result(batches, None, time.perf_counter() - start, used_bytes())
