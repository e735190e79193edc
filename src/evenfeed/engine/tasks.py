"""How many jobs go in one task, how many tasks are in flight, and how a worker runs one."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from evenfeed.engine.base import Job, Result, Task, WorkerOptions
from evenfeed.engine.progress import Progress
from evenfeed.errors import EvenfeedError, WorkerError

_TASKS_PER_WORKER = 4
BYTES_IN_FLIGHT = 256 << 20
# While one slow batch holds up the order, the other workers need more to go on with.
_SMALL_TASKS_PER_WORKER = 8
_SMALL_BYTES_IN_FLIGHT = 16 << 20
# More tasks than this would only hold memory, unless the workers are very many.
_MOST_TASKS = 64
RECENT_TASKS = 32

# A message costs tens of microseconds at each end, so cheap batches travel together.
_TASK_SECONDS = 0.01
# A call of a Ray actor costs far more, and so does a message between two large copies.
_COSTLY_TASK_SECONDS = 0.1
_TASK_BYTES = 4 << 20
_TASK_JOBS = 64
# This many batches share a local message's cost well enough. More must fit in a small task.
_ENOUGH_JOBS = 16
_SMALL_TASK_BYTES = 512 << 10

# Batches can become slow or large without notice. A task that passes these returns what it has.
_OVERRUN_SECONDS = 0.25
_OVERRUN_BYTES = 16 << 20


class TaskSizer:
    """Learns the cost of a batch from the results, and sets `jobs_per_task` and `tasks` by it."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        workers = len(options.ids)
        wanted = workers * (options.prefetch_factor or _SMALL_TASKS_PER_WORKER)
        self.most_tasks = min(wanted, max(2 * workers, _MOST_TASKS // options.pools))
        # Under a limit on bytes, only one task is safe until the size of a batch is known.
        self.tasks = 1 if options.prefetch_bytes else workers
        self.jobs_per_task = 1
        self._seconds = 0.0
        self._largest = 0
        self._recent_bytes: deque[int] = deque(maxlen=RECENT_TASKS)

    def learn(self, result: Result) -> None:
        # The jobs past the end of a stream make nothing, so they tell nothing of a batch's cost.
        count = sum(made.batch is not None for made in result.made)
        if not count:
            return
        options = self._options
        seconds = result.seconds / count
        nbytes = max(result.nbytes // count, 1)
        # The estimate falls at once and rises slowly, because the first batches are always slow.
        self._seconds = min(seconds, (seconds + self._seconds) / 2) or seconds
        self._largest = max(self._largest, nbytes)

        limit = (options.prefetch_bytes or math.inf) / options.pools
        if nbytes > limit:
            shared = f" leaves each of {options.pools} workers" if options.pools > 1 else ""
            raise WorkerError(
                f"One batch needs {nbytes:,} bytes, more than prefetch_bytes="
                f"{options.prefetch_bytes:,}{shared}. Raise that, or use smaller batches or "
                "num_workers=0."
            )
        tasks = self.most_tasks
        if options.prefetch_factor is None:
            tasks = min(tasks, self._size_freely(nbytes, limit))
        if options.prefetch_bytes is not None:
            tasks = min(tasks, max(int(limit) // (self._largest * self.jobs_per_task), 1))
        self.tasks = tasks

    def _size_freely(self, nbytes: int, limit: float) -> int:
        """Set the size of a task, and return how many of those should be in flight."""
        # Large batches that are quickly made go in pairs, in half as many tasks.
        is_large = _TASK_BYTES / 2 < nbytes <= _OVERRUN_BYTES
        room = min(2 * nbytes if is_large else _TASK_BYTES, limit / self.most_tasks)
        is_remote = self._options.type == "ray"
        seconds = _COSTLY_TASK_SECONDS if is_remote or is_large else _TASK_SECONDS
        fit = min(seconds / max(self._seconds, 1e-9), room / nbytes, _TASK_JOBS)
        if not is_remote:
            fit = min(fit, max(_ENOUGH_JOBS, _SMALL_TASK_BYTES / nbytes))
        self.jobs_per_task = max(min(int(fit), 2 * self.jobs_per_task), 1)

        workers = len(self._options.ids)
        bytes_in_all_pools = nbytes * self.jobs_per_task * self._options.pools
        self._recent_bytes.append(bytes_in_all_pools)
        per_worker = _TASKS_PER_WORKER // self.jobs_per_task if is_large else _TASKS_PER_WORKER
        # Slots keep their pages, so tasks that shrink only for a moment must not bring in more.
        tasks = max(per_worker * workers, _SMALL_BYTES_IN_FLIGHT // max(self._recent_bytes))
        if is_large:
            # One slow batch, such as the first, must not bring in slots that then go unused.
            tasks = min(tasks, max(self.tasks + 1, 2 * workers))
        if self._options.prefetch_bytes is None:
            # A remote worker needs another task while its last batch travels.
            fewest = 2 * workers if is_remote else workers + 1
            tasks = min(tasks, max(BYTES_IN_FLIGHT // bytes_in_all_pools, fewest))
        return tasks


class TaskRunner:
    """Runs tasks in one worker, of either type.

    `discarded` gives the serial up to which the trainer no longer wants tasks.
    """

    def __init__(self, progress: Progress, discarded: Callable[[], int]) -> None:
        self._progress = progress
        self._discarded = discarded
        self._refuses_after = 0

    def refuse_after(self, serial: int) -> None:
        """Later tasks return nothing, until the trainer has discarded this one and those."""
        self._refuses_after = serial

    def run(
        self,
        task: Task,
        make: Callable[[Job], Any],
        used_bytes: Callable[[], int],
        *,
        is_sequential: bool,
    ) -> Result:
        if self._refuses_after > self._discarded():
            return Result([], None)
        start = time.perf_counter()
        made: list[Any] = []
        try:
            for job in task.jobs:
                if task.serial <= self._discarded():
                    break
                self._progress.begin_job(len(made))
                made.append(make(job))
                if time.perf_counter() - start > _OVERRUN_SECONDS or used_bytes() > _OVERRUN_BYTES:
                    break
        except EvenfeedError as error:
            return Result(made, error, time.perf_counter() - start, used_bytes())
        finally:
            # After an unfinished task, the queued ones would leave a gap.
            if is_sequential and len(made) < len(task.jobs):
                self.refuse_after(task.serial)
        return Result(made, None, time.perf_counter() - start, used_bytes())


def worker_failure(id: int, what: str, cause: BaseException) -> WorkerError:
    error = WorkerError(f"Worker {id} {what}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
