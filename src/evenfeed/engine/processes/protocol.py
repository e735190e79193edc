"""What the trainer and its worker processes tell each other, through two pipes and a table.

All workers share one pipe each way. Records of a fixed size are read and written atomically, so
there is no lock that a killed worker could leave held. Anything larger travels in a task's slot:
its pickled jobs at the head, then its arrays, then its pickled report.
"""

import os
import struct
from typing import Any, NamedTuple

from evenfeed.engine.processes.shared_memory import Descriptor, Regions
from evenfeed.engine.progress import STATUS_WORDS, Stage

# These number a pool's regions of shared memory. The slots come last.
TABLE, SPAWN_PAYLOAD, FIRST_SLOT = range(3)

REQUEST = struct.Struct("qqqqq")
# A reply holds the serial, and the start and end of the report.
REPLY = struct.Struct("qqq")
# Whole cache lines for each worker avoid false sharing.
_LINE = 128
# A worker's line holds its request, its status, and a byte that says whether it is running.
_RUNNING_AT = REQUEST.size + 8 * STATUS_WORDS


class Request(NamedTuple):
    serial: int
    slot: int = 0
    jobs_bytes: int = 0
    resident_bytes: int = 0
    expected_bytes: int = 0


NO_TASK = Request(0)
STOP = Request(-1)


class WorkerChannels(NamedTuple):
    requests: Descriptor
    replies: Descriptor
    stacks: Descriptor
    regions: Regions


class StatusTable:
    """Shared memory in which each worker shows its request and its progress.

    It outlives a crash, and so tells which task to redo and which sample to suspect.
    """

    def __init__(self, regions: Regions, ids: range) -> None:
        self._ids = ids
        self._memory = regions[TABLE].map(_LINE * (len(ids) + 1)).data

    def discarded(self) -> int:
        """The serial up to which tasks are no longer wanted."""
        return self._memory[:8].cast("q")[0]

    def discard(self, serial: int) -> None:
        self._memory[:8].cast("q")[0] = serial

    def assign(self, worker: int, request: Request) -> None:
        """Give a worker that is about to start its first request."""
        status = struct.pack("4q", Stage.STARTING, -1, 0, 0)
        self._line(worker)[:] = REQUEST.pack(*request) + status + bytes(1)

    def note_running(self, worker: int) -> None:
        self._line(worker)[_RUNNING_AT] = True

    def is_running(self, worker: int) -> bool:
        """Whether the process has got as far as evenfeed's own code."""
        return bool(self._line(worker)[_RUNNING_AT])

    def receive(self, worker: int, requests: Descriptor) -> None:
        """One system call moves a request from the pipe to here, so no death can lose it."""
        field = self._line(worker)[: REQUEST.size]
        if not os.readv(requests.fd, [field]):
            field[:] = REQUEST.pack(*STOP)

    def request(self, worker: int) -> Request:
        return Request(*REQUEST.unpack_from(self._line(worker)))

    def status(self, worker: int) -> Any:
        return self._line(worker)[REQUEST.size : _RUNNING_AT].cast("q")

    def _line(self, worker: int) -> memoryview:
        start = _LINE * (self._ids.index(worker) + 1)
        return self._memory[start : start + _RUNNING_AT + 1]
