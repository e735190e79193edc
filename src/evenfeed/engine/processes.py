"""A pool of worker processes that write batches into reused slots of shared memory."""

import contextlib
import os
import pickle
import select
from time import perf_counter

from evenfeed.engine import heirs
from evenfeed.engine.base import Activity, Result, Task, Workers
from evenfeed.engine.board import NO_TASK, REPLY, STOP, Board, board_bytes, encode_request
from evenfeed.engine.buffers import lend
from evenfeed.engine.crew import SECONDS_TO_EXIT, Crew, cannot_start, describe_exit
from evenfeed.engine.inquest import Inquest
from evenfeed.engine.packing import unpack
from evenfeed.engine.slots import Descriptor, Slot, shared_file
from evenfeed.engine.worker import Cautions, Report, Wiring
from evenfeed.errors import WorkerError
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.tracker import Costs, Stage

# The caller may hold this many slots. Beyond that it gets copies, so workers never starve.
_SLOTS_TO_LEND = 4


class ProcessPool:
    def __init__(self, fetcher: Fetcher, workers: Workers, costs: Costs, most_tasks: int) -> None:
        self._fetcher, self._workers, self._costs = fetcher, workers, costs
        self._owner = os.getpid()
        self._descriptors: list[Descriptor] = []
        try:
            self._open(most_tasks + _SLOTS_TO_LEND)
        except OSError as error:
            for descriptor in self._descriptors:
                descriptor.close()
            raise cannot_start(error) from error

        self._inquest = Inquest(fetcher.plan)
        self._free = list(range(len(self._slots)))  # a stack, so spare slots stay untouched
        self._lent: set[int] = set()
        self._running: dict[int, int] = {}  # serial -> slot
        self._reports: dict[int, tuple[int, int, int]] = {}  # serial -> slot, start, end
        self._failures: dict[int, WorkerError] = {}  # by serial
        self._latest = 0

    def has_room(self) -> bool:
        return bool(self._free)

    def submit(self, task: Task) -> None:
        slot = self._running[task.serial] = self._free.pop()
        self._latest = task.serial
        request = encode_request(task, slot)
        if len(self._crew.processes) < self._workers.count:
            self._start(len(self._crew.processes), request, Cautions({}))
        else:
            os.write(self._requests.fd, request)

    def wait(self, seconds: float) -> None:
        events = {fd for fd, _ in self._poll.poll(seconds * 1000)}
        if self._replies.fd in events:
            self._read_replies()
        # A worker's own children can hold its sentinel open, so a silent wait checks too.
        if events - {self._replies.fd} or (seconds and not events):
            for id, process in list(self._crew.processes.items()):
                if process.sentinel in events or not process.is_alive():
                    self._replace(id)

    def finished(self, task: Task) -> bool:
        return task.serial in self._reports or task.serial in self._failures

    def take(self, task: Task) -> Result:
        if task.serial in self._failures:
            return Result([], self._failures.pop(task.serial))
        began = perf_counter()
        number, start, end = self._reports.pop(task.serial)
        slot = self._slots[number]
        if slot.reach(end) and self._workers.on_memory is not None:
            self._workers.on_memory(slot.memory)
        slot.rewind()
        copy = len(self._lent) >= _SLOTS_TO_LEND
        self._lent.add(number)
        memory = lend(slot.memory, _give_back, self._lent, self._free, number)
        if not copy:
            heirs.protect(memory)

        report: Report = pickle.loads(memory[start:end].data)
        result = report.result
        self._fetcher.style.watch.seen |= report.mask_seen
        if result.error is not None and report.cause is not None:
            with contextlib.suppress(Exception):  # not every exception can be rebuilt
                result.error.__cause__ = pickle.loads(report.cause)
        try:
            lists = [unpack(packed, memory, copy=copy) for packed in result.batches]
        except Exception as error:
            raise WorkerError(
                f"A worker's batch could not be unpickled: {error}. Return arrays and plain "
                'containers, or use worker_type="thread".'
            ) from error
        self._costs.seconds[Stage.TRANSFERRING] += perf_counter() - began
        return result._replace(batches=[batch for batches in lists for batch in batches])

    def activities(self) -> list[Activity]:
        return [self._board.activity(id) for id in sorted(self._crew.processes)]

    def unstick(self, worker: int) -> bool:
        self._replace(worker, hung=True)
        return True

    def discard(self) -> None:
        self._board.discarded = self._latest
        self._free.extend(slot for slot, _, _ in self._reports.values())
        self._reports.clear()
        self._failures.clear()

    def close(self, *, patient: bool) -> None:
        if os.getpid() != self._owner:  # a forked copy; the workers are not its own
            return
        if patient and self._crew.processes:
            self.discard()
            os.write(self._requests.fd, encode_request(STOP) * len(self._crew.processes))
        self._crew.end_all(SECONDS_TO_EXIT if patient else 0)
        self._slots.clear()
        for descriptor in self._descriptors:
            descriptor.close()

    def _open(self, slots: int) -> None:
        own = self._descriptors
        for _ in range(2):
            own.extend(map(Descriptor, os.pipe()))
        own.extend(shared_file() for _ in range(slots + 2))
        their_requests, self._requests, self._replies, their_replies, board, parcel, *files = own
        os.ftruncate(board.fd, board_bytes(self._workers.count))
        os.set_blocking(self._replies.fd, False)
        wiring = Wiring(their_requests, their_replies, board, files)
        self._crew = Crew(self._fetcher, self._workers, wiring, parcel)
        self._slots, self._board = [Slot(file) for file in files], Board(board)
        self._poll = select.poll()
        self._poll.register(self._replies.fd, select.POLLIN)

    def _start(self, id: int, request: bytes, cautions: Cautions) -> None:
        self._board.assign(id, request)
        self._poll.register(self._crew.start(id, cautions).sentinel, select.POLLIN)

    def _read_replies(self) -> None:
        for serial, start, end in REPLY.iter_unpack(os.read(self._replies.fd, REPLY.size << 12)):
            slot = self._running.pop(serial)
            self._inquest.close_case(serial)
            if serial > self._board.discarded:
                self._reports[serial] = slot, start, end
            else:
                self._free.append(slot)

    def _replace(self, id: int, *, hung: bool = False) -> None:
        """Put a new worker in the place of one that has ended or hangs, with its task."""
        self._poll.unregister(self._crew.processes[id].sentinel)
        code = self._crew.end(id, 0 if hung else SECONDS_TO_EXIT)
        with contextlib.suppress(BlockingIOError):
            self._read_replies()  # it may have finished its task first
        last, (task, slot) = self._board.activity(id), self._board.task(id)
        how = (
            f"made no progress within timeout={self._workers.timeout} seconds"
            if hung
            else describe_exit(code)
        )
        if last.stage == Stage.STARTING and code >= 0:
            guard = ' Workers import the main script, so it needs `if __name__ == "__main__":`.'
            raise WorkerError(
                f"Worker {id} of {self._fetcher.plan.split.name} {how} as it started. See its "
                f"output above, or try num_workers=0.{guard if self._crew.needs_main_guard else ''}"
            )
        if task.serial not in self._running:
            task, cautions = NO_TASK, self._inquest.judge_idle(last, how)
        elif isinstance(verdict := self._inquest.judge(last, how, hung=hung), WorkerError):
            self._free.append(self._running.pop(task.serial))
            self._failures[task.serial] = verdict  # it is raised when its turn comes
            task, cautions = NO_TASK, Cautions({})
        else:
            cautions = verdict
        self._costs.replaced += 1
        self._start(id, encode_request(task, slot), cautions)


def _give_back(lent: set[int], free: list[int], slot: int) -> None:
    lent.remove(slot)
    free.append(slot)
