"""A pool of worker processes. It starts them, lends their batches out, and replaces dead ones."""

import contextlib
import os
import pickle
import select
import signal
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from typing import Any

from evenfeed.engine.base import Activity, Producer, Result, Task, WorkerOptions
from evenfeed.engine.processes import signals, stacks, startup
from evenfeed.engine.processes.crash_policy import CrashPolicy
from evenfeed.engine.processes.protocol import (
    FIRST_SLOT,
    NO_TASK,
    REPLY,
    REQUEST,
    SPAWN_PAYLOAD,
    STOP,
    Request,
    StatusTable,
    WorkerChannels,
)
from evenfeed.engine.processes.reports import read_report
from evenfeed.engine.processes.shared_memory import Descriptor, Regions
from evenfeed.engine.processes.slots import Slots, most_lent
from evenfeed.engine.processes.worker import work
from evenfeed.engine.progress import Costs, RetryHints, Stage, read_status
from evenfeed.engine.watchdog import describe_stacks
from evenfeed.errors import WorkerError

_SECONDS_TO_EXIT = 1.0
_SECONDS_TO_FORK = 5.0


class ProcessPool:
    """Each task gets a slot of shared memory, which whichever worker is free fills.

    A replacement starts from the trainer, as the first workers did, and redoes the dead worker's
    task in the same slot.
    """

    seconds_to_start = 10.0

    def __init__(
        self, producer: Producer, options: WorkerOptions, costs: Costs, most_tasks: int
    ) -> None:
        self._producer = producer
        self._options = options
        self._costs = costs
        self._owner = os.getpid()
        self._descriptors: list[Descriptor] = []
        try:
            self._open_channels(most_tasks)
        except OSError as error:
            for descriptor in self._descriptors:
                descriptor.close()
            raise _cannot_start(error) from error

        self._processes: dict[int, BaseProcess] = {}
        # These are the times of the forks whose workers have not been seen running yet.
        self._forked_at: dict[int, float] = {}
        self._stuck_in_a_row: Counter[int] = Counter()
        self._payload: Any = None
        self._imports_main = False
        self.has_forked = False
        self._crash_policy = CrashPolicy(producer)
        # These three are by serial. A report is its slot, and its start and end there.
        self._running: dict[int, tuple[Task, int]] = {}
        self._reports: dict[int, tuple[int, int, int]] = {}
        self._failures: dict[int, WorkerError] = {}
        self._latest = 0

    # Tasks

    def has_room(self) -> bool:
        return self._slots.has_room()

    def submit(self, task: Task) -> None:
        jobs = pickle.dumps(list(map(self._producer.for_process, task.jobs)))
        number, slot = self._slots.acquire()
        self._running[task.serial] = task, number
        self._latest = task.serial
        jobs_bytes = slot.region.write(jobs)
        request = Request(task.serial, number, jobs_bytes, slot.resident, self._slots.expected)
        if len(self._processes) < len(self._options.ids):
            self._start(self._options.ids[len(self._processes)], request, RetryHints({}))
        else:
            os.write(self._requests.fd, REQUEST.pack(*request))

    def wait(self, seconds: float) -> None:
        events = {fd for fd, _ in self._poll.poll(seconds * 1000)}
        if self._replies.fd in events:
            self._read_replies()
        # A worker's own children can hold its sentinel open, so a silent wait checks too.
        if events - {self._replies.fd} or (seconds and not events):
            for id, process in list(self._processes.items()):
                if process.sentinel in events or not process.is_alive():
                    self._replace(id, hung=False)
        if self._forked_at:
            self._replace_stuck_forks()

    def finished(self, task: Task) -> bool:
        return task.serial in self._reports or task.serial in self._failures

    def take(self, task: Task) -> Result:
        if task.serial in self._failures:
            return Result([], self._failures.pop(task.serial))
        began = time.perf_counter()
        number, start, end = self._reports.pop(task.serial)
        # A worker that starts later would inherit a lent slot, and hold it for as long as it lives.
        have_all_started = len(self._processes) == len(self._options.ids)
        memory, may_keep = self._slots.open(number, may_lend=have_all_started)
        result = read_report(memory[start:end].data, memory, copy=not may_keep)
        self._costs.seconds[Stage.TRANSFERRING] += time.perf_counter() - began
        return result

    def activities(self) -> list[Activity]:
        return [self._activity(id) for id in sorted(self._processes)]

    def stack_of(self, worker: int) -> str:
        return stacks.ask_for_stack(self._processes[worker], self._stacks.fd)

    def discard(self) -> None:
        self._table.discard(self._latest)
        while self._reports:
            self._slots.release(self._reports.popitem()[1][0])
        self._failures.clear()

    def _read_replies(self) -> None:
        for serial, start, end in REPLY.iter_unpack(os.read(self._replies.fd, REPLY.size << 12)):
            _, slot = self._running.pop(serial)
            self._slots.note_filled(slot, end)
            self._crash_policy.forget_task(serial)
            if serial > self._table.discarded():
                self._reports[serial] = slot, start, end
            else:
                self._slots.release(slot)

    def _activity(self, id: int) -> Activity:
        serial = self._table.request(id).serial
        jobs = self._running[serial][0].jobs if serial in self._running else []
        return Activity(id, serial, *read_status(self._table.status(id), jobs))

    # Processes

    def replace_hung(self, worker: int) -> bool:
        self._replace(worker, hung=True)
        return True

    def _replace_stuck_forks(self) -> None:
        """A child waits for ever for a lock that another thread held at the moment of the fork.

        In Python 3.11 that can be a lock of the interpreter itself, which gloo's threads take.
        """
        for id, forked_at in list(self._forked_at.items()):
            # The limit grows, so that a fork that is only slow gets through in the end.
            limit = _SECONDS_TO_FORK * 2 ** self._stuck_in_a_row[id]
            if self._table.is_running(id):
                del self._forked_at[id], self._stuck_in_a_row[id]
            elif time.monotonic() - forked_at > limit:
                self._stuck_in_a_row[id] += 1
                self._processes[id].kill()
                self._replace(id, hung=False, cause="got stuck in fork()")

    def close(self, *, patient: bool) -> None:
        # A forked copy of the pool does not own the workers.
        if os.getpid() != self._owner:
            return
        with signals.deferring_ctrl_c():
            try:
                if patient and self._processes:
                    self._ask_to_stop()
            finally:
                self._free_all()

    def _ask_to_stop(self) -> None:
        self._table.discard(self._latest)
        os.write(self._requests.fd, REQUEST.pack(*STOP) * len(self._processes))
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for process in self._processes.values():
            process.join(max(deadline - time.monotonic(), 0))

    def _free_all(self) -> None:
        for process in self._processes.values():
            process.kill()
        for id in list(self._processes):
            self._end(id, patience=0)
        self._slots.close()
        if self._payload is not None:
            self._payload = None
            self._channels.regions[SPAWN_PAYLOAD].clear()
        for descriptor in self._descriptors:
            descriptor.close()

    def _open_channels(self, most_tasks: int) -> None:
        opened = self._descriptors
        for _ in range(3):
            opened.extend(map(Descriptor, os.pipe()))
        their_requests, self._requests, self._replies, their_replies = opened[:4]
        self._stacks, their_stacks = opened[4:]
        os.set_blocking(self._replies.fd, False)
        os.set_blocking(their_stacks.fd, False)
        regions = Regions(FIRST_SLOT + most_tasks + most_lent(self._options), opened)
        self._channels = WorkerChannels(their_requests, their_replies, their_stacks, regions)
        self._slots = Slots(regions, self._options, most_tasks)
        self._table = StatusTable(regions, self._options.ids)
        self._poll = select.poll()
        self._poll.register(self._replies.fd, select.POLLIN)

    def _start(self, id: int, request: Request, hints: RetryHints) -> None:
        options = self._options
        self._table.assign(id, request)
        # The choice is made each time, because JAX may have started since the last.
        start = startup.choose_start(options.context)
        payload: Any = self._producer
        if start.method != "fork":
            # Only this path needs cloudpickle, which is slow to import.
            from evenfeed.engine.processes.spawn_payload import SpawnPayload

            if self._payload is None:
                region = self._channels.regions[SPAWN_PAYLOAD]
                self._payload = SpawnPayload(payload, region, runs_main=start.runs_main)
            payload = self._payload
            self._imports_main = start.runs_main
        workers = len(options.ids) * options.pools
        parent = startup.describe_parent(start.method)
        process: BaseProcess = start.context.Process(
            target=work,
            args=(id, options.ids, workers, payload, self._channels, parent, hints),
            name=f"{startup.NAME}-{id}",
            daemon=True,
        )
        with signals.deferring_ctrl_c():
            try:
                with startup.starting(start, parent):
                    process.start()
            except Exception as error:
                raise _cannot_start(error) from error
            self._processes[id] = process
        self._poll.register(process.sentinel, select.POLLIN)
        if parent.forks:
            self.has_forked = True
            self._forked_at[id] = time.monotonic()

    def _end(self, id: int, patience: float) -> int:
        """Returns the worker's exit code, or minus the signal that ended it."""
        process = self._processes[id]
        process.join(patience)
        process.kill()
        process.join()
        del self._processes[id]
        self._forked_at.pop(id, None)
        code = process.exitcode or 0
        # Closing fails if other code has reaped the process.
        with contextlib.suppress(ValueError):
            process.close()
        return code

    def _replace(self, id: int, *, hung: bool, cause: str | None = None) -> None:
        """Start a new worker in the place of one that has died or hangs, with that one's task."""
        stack = describe_stacks(self, [id]) if hung else ""
        self._poll.unregister(self._processes[id].sentinel)
        code = self._end(id, 0 if hung else _SECONDS_TO_EXIT)
        # The worker may have finished its task before it ended.
        with contextlib.suppress(BlockingIOError):
            self._read_replies()
        last = self._activity(id)
        request = self._table.request(id)
        how = cause or _describe_exit(code)
        if hung:
            how = f"made no progress within timeout={self._options.timeout} seconds"
        if last.stage == Stage.STARTING and code >= 0 and cause is None:
            guard = ' Workers import the main script, so it needs `if __name__ == "__main__":`.'
            raise WorkerError(
                f"Worker {id} of {self._producer.owner} {how} as it started. See its output "
                f"above, or try num_workers=0.{guard if self._imports_main else ''}"
            )

        if request.serial in self._running:
            hints = self._crash_policy.after_death(last, how, hung=hung, stack=stack)
        else:
            hints = self._crash_policy.after_idle_death(last, how)
            request = NO_TASK
        if isinstance(hints, WorkerError):
            # The error is raised when the task's turn comes.
            self._failures[request.serial] = hints
            self._slots.release(self._running.pop(request.serial)[1])
            hints = RetryHints({})
            request = NO_TASK
        self._costs.replaced += 1
        self._start(id, request, hints)


def _cannot_start(error: Exception) -> WorkerError:
    remedy = (
        "Workers that are not forked need a dataset that can be pickled, with the script's "
        'globals that it uses unless the script has `if __name__ == "__main__":`. A daemon process '
        'can have no workers. Otherwise use worker_type="thread".'
    )
    if isinstance(error, OSError):
        remedy = "Use fewer workers, or raise the limit (see ulimit -a)."
    return WorkerError(f"Could not start worker processes: {error}. {remedy}")


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (which often means that memory ran out)"
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
