"""A pool of threads, for datasets that spend their time outside the interpreter lock."""

import contextlib
import queue
import threading
import time
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from evenfeed.engine.base import Activity, Pool, Result, Task, Workers
from evenfeed.engine.buffers import Buffers
from evenfeed.engine.pace import run_task
from evenfeed.engine.prefetcher import Prefetcher
from evenfeed.engine.worker import describe_worker, worker_failure
from evenfeed.errors import warn
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.generators import global_generators
from evenfeed.fetch.tracker import Costs, Stage, Tracker, read_status


class ThreadEngine(Prefetcher):
    """Warns, once, when its threads draw from a global generator."""

    def __init__(self, fetcher: Fetcher, workers: Workers, costs: Costs) -> None:
        # Threads share one dataset, which can be in only one epoch at a time.
        crosses = workers.persistent and not fetcher.follows_epochs
        super().__init__(
            fetcher.plan,
            workers,
            costs,
            lambda _: ThreadPool(fetcher, workers),
            crosses_epochs=crosses,
        )
        self._warned = False

    def _await_first_task(self, pool: Pool, number: int) -> None:
        # The caller is held here, so a draw in this span is not the model's.
        before = [(g, g.fingerprint()) for g in global_generators()]
        super()._await_first_task(pool, number)
        moved = [g.name for g, fingerprint in before if g.fingerprint() != fingerprint]
        if moved and not self._warned:
            self._warned = True
            warn(
                f"Worker threads draw from the global generator of {' and '.join(moved)}. Threads "
                "share it, so these batches cannot be repeated or resumed exactly. Draw from "
                'context.rng in a transform, or use worker_type="process".'
            )


class ThreadPool:
    def __init__(self, fetcher: Fetcher, workers: Workers) -> None:
        self._fetcher, self._workers = fetcher, workers
        self._buffers = Buffers(workers.on_memory)
        self._threads: list[threading.Thread] = []
        self._doing: dict[int, tuple[Task, Tracker]] = {}  # by worker
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[int, Result]] = queue.SimpleQueue()
        self._running: set[int] = set()
        self._results: dict[int, Result] = {}
        self._latest = self._unwanted = 0  # serials up to `_unwanted` are discarded

    def has_room(self) -> bool:
        # The dataset's epoch may change only once the discarded tasks are done with it.
        stale = any(serial <= self._unwanted for serial in self._running)
        return not (stale and self._fetcher.follows_epochs)

    def submit(self, task: Task) -> None:
        self._fetcher.enter_epoch(task.first // self._fetcher.plan.batches)
        self._running.add(task.serial)
        self._latest = task.serial
        if len(self._threads) < self._workers.count:
            id = len(self._threads)
            thread = threading.Thread(
                target=self._work, args=(id, task), name=f"evenfeed-{id}", daemon=True
            )
            self._threads.append(thread)
            thread.start()
        else:
            self._tasks.put(task)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                serial, result = self._replies.get(seconds > 0, seconds)
                seconds = 0
                self._running.remove(serial)
                if serial > self._unwanted:
                    self._results[serial] = result

    def finished(self, task: Task) -> bool:
        return task.serial in self._results

    def take(self, task: Task) -> Result:
        return self._results.pop(task.serial)

    def activities(self) -> list[Activity]:
        found = []
        for worker, (task, tracker) in sorted(self._doing.items()):
            stage, id, nth = read_status(tracker.status)
            found.append(Activity(worker, task.serial, task.first + nth, stage, id))
        return found

    def unstick(self, worker: int) -> bool:
        return False  # a thread cannot be killed

    def discard(self) -> None:
        self._unwanted = self._latest
        self._results.clear()

    def close(self, *, patient: bool) -> None:
        self.discard()
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + (1 if patient else 0)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, id: int, first: Task) -> None:
        failure, tracker = None, Tracker(Costs())
        tracker.enter(Stage.STARTING)
        self._doing[id] = first, tracker
        try:
            worker = describe_worker(self._fetcher, id, self._workers.count, first)
            self._fetcher.framework.init_worker(worker)
        except BaseException as error:
            failure = Result([], worker_failure(id, "could not start", error))

        task: Task | None = first
        while task is not None:
            self._doing[id] = task, tracker
            result = failure or self._run(id, task, tracker)
            self._replies.put((task.serial, result._replace(costs=tracker.take_costs())))
            del result  # else it would hold its batches' memory while it waits
            task = self._tasks.get()

    def _run(self, id: int, task: Task, tracker: Tracker) -> Result:
        used = 0

        def make(number: int) -> Any:
            nonlocal used
            batch = self._fetcher.fetch(number, self._buffers.allocate, tracker)
            used += _count_bytes(batch)
            return batch

        try:
            return run_task(
                task,
                tracker,
                make,
                lambda: used,
                lambda: task.serial > self._unwanted,
            )
        except BaseException as error:  # even SystemExit: a silent thread would hang the caller
            return Result([], worker_failure(id, "failed", error))


def _count_bytes(value: Any, depth: int = 6) -> int:
    """Those of a batch's arrays, however they were made."""
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if isinstance(value, Mapping) or is_dataclass(value):
        value = list(
            (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
        )
    if isinstance(value, list | tuple) and depth:
        return sum(_count_bytes(item, depth - 1) for item in value)
    return len(value) if isinstance(value, str | bytes) else 8
