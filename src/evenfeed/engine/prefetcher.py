"""The engine with workers: keeps a pool busy ahead of the caller, and keeps the order."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from evenfeed.engine.base import Pool, Task, Workers
from evenfeed.engine.pace import Pace
from evenfeed.engine.vigil import Vigil
from evenfeed.errors import EvenfeedError, SampleError
from evenfeed.fetch.tracker import Costs
from evenfeed.plan.plan import Plan


class Prefetcher:
    def __init__(
        self,
        plan: Plan,
        workers: Workers,
        costs: Costs,
        open_pool: Callable[[int], Pool],
        *,
        crosses_epochs: bool,
    ) -> None:
        """`open_pool` is given the most tasks that will be in flight."""
        self._plan, self._workers, self._costs = plan, workers, costs
        self._open_pool, self._crosses_epochs = open_pool, crosses_epochs
        self._pool: Pool | None = None
        self._pace = Pace(workers)
        self._serials = itertools.count(1)

        # From `_next` on, batches are in `_made`, then in `_tasks`, and from `_unasked` nowhere.
        self._next: int | None = None
        self._made: deque[Any] = deque()
        self._error: EvenfeedError | None = None  # comes after `_made`
        self._tasks: deque[Task] = deque()
        self._unasked = 0

    def get(self, number: int) -> Any:
        if number != self._next or not self._made:
            try:
                self._make_available(number)
            except BaseException as error:
                # Start over: the books may be half kept, and the caller may mend the dataset.
                self.close(patient=isinstance(error, SampleError))
                raise
        self._next = number + 1
        return self._made.popleft()

    def ready(self, number: int) -> bool:
        if number != self._next or self._pool is None:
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
                self._next, self._error = number, error  # it is raised when its turn comes
        return bool(self._made)

    def close(self, *, patient: bool = True) -> None:
        pool, self._pool = self._pool, None
        self._next = self._error = None
        self._made.clear()
        self._tasks.clear()
        if pool is not None:
            self._finalizer.detach()
            pool.close(patient=patient)

    def _make_available(self, number: int) -> None:
        if number == self._next and self._error is not None:
            self._raise()
        if self._pool is None:
            self._pace = Pace(self._workers)
            self._pool = self._open_pool(self._pace.most_tasks)
            self._finalizer = weakref.finalize(self, self._pool.close, patient=True)
        if number != self._next:
            self._made.clear()
            self._next, self._error = number, None
            self._ask_from(self._pool, number)
        self._await_first_task(self._pool, number)
        self._take(self._pool)
        if not self._made:
            self._raise()

    def _raise(self) -> None:
        error, self._error = self._error, None
        assert error is not None, "a task returns a batch or an error"
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the workers alive

    def _await_first_task(self, pool: Pool, number: int) -> None:
        vigil = None
        while True:
            pool.wait(0 if vigil is None else vigil.pause)
            self._top_up(pool)
            if self._tasks and pool.finished(self._tasks[0]):
                return
            if vigil is None:
                vigil = Vigil(self._plan, number, self._workers.timeout, self._costs.replaced)
            else:
                vigil.look(pool, self._tasks[0] if self._tasks else None, self._costs.replaced)

    def _take(self, pool: Pool) -> None:
        task = self._tasks.popleft()
        result = pool.take(task)
        if result.costs is not None:
            self._costs.add(result.costs)
        self._pace.learn(result)
        self._made.extend(result.batches)
        self._error = result.error
        done = len(result.batches)
        if done < task.batches and result.error is None and pool.has_room():
            rest = Task(next(self._serials), task.first + done, task.batches - done)
            pool.submit(rest)
            self._tasks.appendleft(rest)
        elif done < task.batches:
            self._ask_from(pool, task.first + done)
        if result.error is None:
            self._top_up(pool)

    def _ask_from(self, pool: Pool, number: int) -> None:
        pool.discard()
        self._tasks.clear()
        self._unasked = number

    def _top_up(self, pool: Pool) -> None:
        assert self._next is not None
        end = (self._next // self._plan.batches + 1) * self._plan.batches
        while len(self._tasks) < self._pace.tasks and pool.has_room():
            batches = self._pace.batches_per_task
            if not self._crosses_epochs:
                batches = min(batches, end - self._unasked)
            if batches <= 0:
                return
            task = Task(next(self._serials), self._unasked, batches)
            pool.submit(task)
            self._tasks.append(task)
            self._unasked += batches
