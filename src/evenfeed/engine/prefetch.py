"""The two engines: one that makes each batch when asked, and one whose workers run ahead."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable

from evenfeed.engine.base import Job, Made, Pool, Producer, Task, WorkerOptions
from evenfeed.engine.buffers import Buffers
from evenfeed.engine.progress import Costs, Progress, Stage
from evenfeed.engine.tasks import TaskSizer
from evenfeed.engine.watchdog import Watchdog
from evenfeed.errors import EvenfeedError, SampleError


class Inline:
    """The engine with no workers."""

    def __init__(self, producer: Producer, options: WorkerOptions, costs: Costs) -> None:
        self._producer = producer
        self._options = options
        self._buffers = Buffers.of(options)
        self._progress = Progress(costs)

    def get(self, job: Job) -> Made:
        try:
            return self._producer.make(job, self._buffers.allocate, self._progress)
        finally:
            self._progress.enter(Stage.IDLE)

    def ready(self, job: Job) -> bool:
        return False

    def start(self, job: Job) -> None:
        pass

    def close(self) -> None:
        self._buffers = Buffers.of(self._options)
        self._producer.close()


class Prefetcher:
    """Keeps a pool busy ahead of the caller, and returns its batches in order.

    From the job `_next` on, batches are first in `_made`, then in `_tasks`, and from `_unasked` on
    not yet submitted. Asking for any other job discards all that, which is all that a seek needs.
    An error waits until its batch is asked for. It then ends the workers, so that a retry sees a
    dataset that the caller may have fixed.
    """

    def __init__(
        self,
        producer: Producer,
        options: WorkerOptions,
        costs: Costs,
        open_pool: Callable[[int], Pool],
    ) -> None:
        """`open_pool` is given the most tasks that will be in flight."""
        self._producer = producer
        self._options = options
        self._costs = costs
        self._open_pool = open_pool
        self._pool: Pool | None = None
        self._sizer = TaskSizer(options)
        self._serials = itertools.count(1)

        self._next: Job | None = None
        self._made: deque[Made] = deque()
        self._error: EvenfeedError | None = None
        self._tasks: deque[Task] = deque()
        self._unasked: Job | None = None
        self._last_asked: Job | None = None

    def get(self, job: Job) -> Made:
        if job != self._next or not self._made:
            try:
                self._wait_for(job)
            except BaseException as error:
                self.close(patient=isinstance(error, SampleError))
                raise
        self._next = self._producer.after(job)
        return self._made.popleft()

    def ready(self, job: Job) -> bool:
        if job != self._next or self._pool is None:
            return False
        if not self._made and self._tasks:
            try:
                self._pool.wait(0)
                if self._pool.finished(self._tasks[0]):
                    self._take(self._pool)
            except BaseException as error:
                self.close(patient=False)
                if not isinstance(error, EvenfeedError):
                    raise
                self._next = job
                self._error = error
        return bool(self._made)

    def start(self, job: Job) -> None:
        if self._pool is None:
            self._sizer = TaskSizer(self._options)
            self._pool = self._open_pool(self._sizer.most_tasks)
            self._finalizer = weakref.finalize(self, self._pool.close, patient=True)
        if job != self._next:
            self._made.clear()
            self._next = job
            self._error = None
            self._ask_from(self._pool, job)
            self._top_up(self._pool)

    def close(self, *, patient: bool = True) -> None:
        pool = self._pool
        self._pool = self._next = self._error = None
        self._made.clear()
        self._tasks.clear()
        if pool is not None:
            # If this is interrupted, the finaliser still ends the workers.
            pool.close(patient=patient)
            self._finalizer.detach()

    def _wait_for(self, job: Job) -> None:
        if job == self._next and self._error is not None:
            self._raise()
        self.start(job)
        pool = self._pool
        assert pool is not None
        watchdog = None
        while True:
            pool.wait(0 if watchdog is None else watchdog.interval)
            self._top_up(pool)
            first = self._tasks[0] if self._tasks else None
            if first is not None and pool.finished(first):
                self._take(pool)
                if self._made or self._error is not None:
                    break
            elif watchdog is None:
                watchdog = Watchdog(self._producer, job, self._options.timeout, self._costs)
            else:
                watchdog.check(pool, first)
        if not self._made:
            self._raise()

    def _raise(self) -> None:
        error = self._error
        self._error = None
        assert error is not None
        try:
            raise error
        finally:
            # A reference cycle through this frame would keep the workers alive.
            del error

    def _take(self, pool: Pool) -> None:
        task = self._tasks.popleft()
        result = pool.take(task)
        if result.costs is not None:
            self._costs.add(result.costs)
        self._sizer.learn(result)
        self._made.extend(result.made)
        self._error = result.error

        rest = task.jobs[len(result.made) :]
        was_cut_short = rest and result.made and result.error is None
        if was_cut_short and pool.has_room() and not self._producer.is_sequential:
            self._tasks.appendleft(Task(next(self._serials), rest))
            pool.submit(self._tasks[0])
        elif rest:
            self._ask_from(pool, rest[0])
        if result.error is None:
            self._top_up(pool)

    def _ask_from(self, pool: Pool, job: Job) -> None:
        pool.discard()
        self._tasks.clear()
        self._unasked = job

    def _top_up(self, pool: Pool) -> None:
        if self._unasked is None:
            # The producer may allow more by now.
            self._unasked = self._producer.after(self._last_asked)
        while len(self._tasks) < self._sizer.tasks and pool.has_room():
            jobs: list[Job] = []
            while self._unasked is not None and len(jobs) < self._sizer.jobs_per_task:
                jobs.append(self._unasked)
                self._last_asked = self._unasked
                self._unasked = self._producer.after(self._unasked)
            if not jobs:
                return
            self._tasks.append(Task(next(self._serials), jobs))
            pool.submit(self._tasks[-1])
