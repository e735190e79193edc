"""A pool of threads, for datasets that spend their time outside the interpreter lock."""

import contextlib
import operator
import queue
import sys
import threading
import time
import traceback
from typing import Any

from evenfeed.engine.base import (
    Activity,
    Job,
    Made,
    Producer,
    Result,
    Task,
    WorkerOptions,
)
from evenfeed.engine.buffers import Buffers
from evenfeed.engine.progress import Costs, Progress, Stage, read_status
from evenfeed.engine.tasks import TaskRunner, worker_failure
from evenfeed.util import tree

_SECONDS_TO_EXIT = 1.0


class ThreadPool:
    seconds_to_start = 10.0
    has_forked = False

    def __init__(self, producer: Producer, options: WorkerOptions) -> None:
        self._producer = producer
        self._options = options
        self._buffers = Buffers.of(options)
        self._threads: list[threading.Thread] = []
        self._doing: dict[int, tuple[Task, Progress]] = {}
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[int, Result]] = queue.SimpleQueue()
        self._running: set[int] = set()
        self._results: dict[int, Result] = {}
        self._latest = self._discarded = 0

    def has_room(self) -> bool:
        if not self._producer.prepares_shared_state:
            return True
        return all(serial > self._discarded for serial in self._running)

    def submit(self, task: Task) -> None:
        self._producer.prepare(task.jobs[0])
        self._running.add(task.serial)
        self._latest = task.serial
        if len(self._threads) == len(self._options.ids):
            self._tasks.put(task)
            return
        id = self._options.ids[len(self._threads)]
        name = f"evenfeed-{id}"
        thread = threading.Thread(target=self._work, args=(id, task), name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                serial, result = self._replies.get(seconds > 0, seconds)
                seconds = 0
                self._running.remove(serial)
                if serial > self._discarded:
                    self._results[serial] = result

    def finished(self, task: Task) -> bool:
        return task.serial in self._results

    def take(self, task: Task) -> Result:
        return self._results.pop(task.serial)

    def activities(self) -> list[Activity]:
        return [
            Activity(worker, task.serial, *read_status(progress.status, task.jobs))
            for worker, (task, progress) in sorted(self._doing.items())
        ]

    def stack_of(self, worker: int) -> str:
        thread = self._threads[self._options.ids.index(worker)]
        frames = sys._current_frames()  # noqa: SLF001
        return "".join(traceback.format_stack(frames[thread.ident or 0]))

    def replace_hung(self, worker: int) -> bool:
        """A thread cannot be killed."""
        return False

    def discard(self) -> None:
        self._discarded = self._latest
        self._results.clear()

    def close(self, *, patient: bool) -> None:
        self.discard()
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + (_SECONDS_TO_EXIT if patient else 0)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, id: int, first: Task) -> None:
        progress = Progress(Costs())
        progress.enter(Stage.STARTING)
        runner = TaskRunner(progress, lambda: self._discarded)
        self._doing[id] = first, progress
        failure = None
        try:
            workers = len(self._options.ids) * self._options.pools
            self._producer.start(id, workers, first.jobs[0], in_process=False)
        except BaseException as error:
            failure = Result([], worker_failure(id, "could not start", error))

        task: Task | None = first
        while task is not None:
            self._doing[id] = task, progress
            result = failure or self._run(id, task, runner, progress)
            self._replies.put((task.serial, result._replace(costs=progress.take_costs())))
            # The result would hold its batches' memory while this thread waits.
            del result
            task = self._tasks.get()

    def _run(self, id: int, task: Task, runner: TaskRunner, progress: Progress) -> Result:
        used = 0

        def make(job: Job) -> Made:
            nonlocal used
            made = self._producer.make(job, self._buffers.allocate, progress)
            used += sum(map(_count_bytes, tree.leaves(made.batch, depth=6)))
            return made

        try:
            return runner.run(task, make, lambda: used, is_sequential=self._producer.is_sequential)
        # This includes SystemExit, because a thread that ends silently would hang the caller.
        except BaseException as error:
            return Result([], worker_failure(id, "failed", error))


def _count_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    # Sparse and nested tensors raise when they are asked, and so may any class of the caller's.
    try:
        return operator.index(getattr(value, "nbytes", 8))
    except Exception:
        return 8
