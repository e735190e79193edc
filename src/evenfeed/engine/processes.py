"""A pool of worker processes that write batches into reused slots of shared memory."""

import contextlib
import os
import pickle
import select
import signal
import time
from multiprocessing.process import BaseProcess

from evenfeed.engine import heirs
from evenfeed.engine.base import Result, Task, Workers
from evenfeed.engine.buffers import lend
from evenfeed.engine.forking import note_inheritance
from evenfeed.engine.packing import unpack
from evenfeed.engine.slots import Descriptor, Slot, map_file, shared_file
from evenfeed.engine.starting import NAME, choose_start, spawning
from evenfeed.engine.worker import REPLY, Report, Wiring, encode_request, work
from evenfeed.errors import WorkerError
from evenfeed.fetch.fetcher import Fetcher

# The caller may hold this many slots. Beyond that it gets copies, so workers never starve.
_SLOTS_TO_LEND = 4
_SECONDS_TO_EXIT = 1.0


class ProcessPool:
    def __init__(self, fetcher: Fetcher, workers: Workers, most_tasks: int) -> None:
        self._fetcher, self._workers = fetcher, workers
        self._how = choose_start(workers.context)
        self._owner = os.getpid()
        self._processes: list[BaseProcess] = []
        self._descriptors: list[Descriptor] = []
        self._slots: list[Slot] = []
        try:
            self._open(most_tasks + _SLOTS_TO_LEND)
        except OSError as error:
            self.close(patient=False)
            raise _cannot_start(error) from error

        self._free = list(range(len(self._slots)))  # a stack, so spare slots stay untouched
        self._lent: set[int] = set()
        self._running: dict[int, int] = {}  # serial -> slot
        self._reports: dict[int, tuple[int, int, int]] = {}  # serial -> slot, start, end
        self._latest = 0

    def has_room(self) -> bool:
        return bool(self._free)

    def submit(self, task: Task) -> None:
        slot = self._running[task.serial] = self._free.pop()
        self._latest = task.serial
        request = encode_request(task, slot)
        if len(self._processes) < self._workers.count:
            self._start(request)
        else:
            os.write(self._requests.fd, request)

    def wait(self, seconds: float) -> None:
        events = self._poll.poll(seconds * 1000)
        if any(fd == self._replies.fd for fd, _ in events):
            for serial, start, end in REPLY.iter_unpack(os.read(self._replies.fd, REPLY.size << 8)):
                slot = self._running.pop(serial)
                if serial > self._discarded[0]:
                    self._reports[serial] = slot, start, end
                else:
                    self._free.append(slot)
        # A worker's own children can hold its sentinel open, so a silent wait checks too.
        ended = {fd for fd, _ in events if fd != self._replies.fd}
        if ended or (seconds and not events):
            self._require_alive(ended)

    def finished(self, task: Task) -> bool:
        return task.serial in self._reports

    def take(self, task: Task) -> Result:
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
        return result._replace(batches=[batch for batches in lists for batch in batches])

    def discard(self) -> None:
        self._discarded[0] = self._latest
        self._free.extend(slot for slot, _, _ in self._reports.values())
        self._reports.clear()

    def close(self, *, patient: bool) -> None:
        if os.getpid() != self._owner:  # a forked copy; the workers are not its own
            return
        if patient and self._processes:
            self.discard()
            os.write(self._requests.fd, encode_request(Task(0, 0, 0), 0) * len(self._processes))
        deadline = time.monotonic() + (_SECONDS_TO_EXIT if patient else 0)
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        for process in self._processes:
            process.join()
            with contextlib.suppress(ValueError):  # reaped by someone else
                process.close()
        self._processes.clear()
        self._slots.clear()
        for descriptor in self._descriptors:
            descriptor.close()

    def _open(self, slots: int) -> None:
        own = self._descriptors
        for _ in range(2):
            own.extend(map(Descriptor, os.pipe()))
        own.extend(shared_file() for _ in range(slots + 2))
        their_requests, self._requests, self._replies, their_replies, board, parcel, *files = own
        self._wiring = Wiring(their_requests, their_replies, board, files)
        self._slots = [Slot(file) for file in files]
        self._discarded = map_file(board).data.cast("q")
        self._poll = select.poll()
        self._poll.register(self._replies.fd, select.POLLIN)
        self._job: object = self._fetcher
        if self._how.method != "fork":
            from evenfeed.engine.parcel import Parcel  # only this needs cloudpickle

            self._job = Parcel(self._fetcher, parcel, runs_main=self._how.runs_main)

    def _start(self, request: bytes) -> None:
        id, count = len(self._processes), self._workers.count
        inheritance = note_inheritance(self._how.method)
        process = self._how.context.Process(
            target=work,
            args=(id, count, self._job, self._wiring, inheritance, request),
            name=f"{NAME}-{id}",
            daemon=True,
        )
        try:
            with heirs.starting_worker(), spawning(self._how):
                process.start()
        except Exception as error:
            raise _cannot_start(error) from error
        self._processes.append(process)
        self._poll.register(process.sentinel, select.POLLIN)
        if len(self._processes) == count:
            del self._job  # and with it this process's mapping of the parcel

    def _require_alive(self, ended: set[int]) -> None:
        for id, process in enumerate(self._processes):
            if process.sentinel in ended:
                process.join(_SECONDS_TO_EXIT)
            elif process.is_alive():
                continue
            raise WorkerError(
                f"Worker {id} (pid {process.pid}) of rank {self._fetcher.plan.split.rank} "
                f"{self._explain(process.exitcode)} The loader keeps its position, and starts "
                "new workers if you iterate again."
            )

    def _explain(self, code: int | None) -> str:
        if code == -signal.SIGKILL:
            return (
                "was killed by SIGKILL, which usually means that memory ran out. Use fewer "
                "workers or smaller batches."
            )
        if code is not None and code < 0:
            return f"died of signal {-code} ({signal.strsignal(-code)}). Try num_workers=0."
        advice = "See its output above, or try num_workers=0."
        if self._how.method != "fork" and self._how.runs_main:
            advice += ' Workers import the main script, so it needs `if __name__ == "__main__":`.'
        return f"exited with code {code}. {advice}"


def _give_back(lent: set[int], free: list[int], slot: int) -> None:
    lent.remove(slot)
    free.append(slot)


def _cannot_start(error: Exception) -> WorkerError:
    remedy = (
        "Use fewer workers, or raise the limit (see ulimit -a)."
        if isinstance(error, OSError)
        else "Workers that are not forked need a dataset that can be pickled, with the script's "
        'globals that it uses unless the script has `if __name__ == "__main__":`. A daemon process '
        'can have no workers. Otherwise use worker_type="thread".'
    )
    return WorkerError(f"Could not start worker processes: {error}. {remedy}")
