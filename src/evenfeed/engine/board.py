"""Shared memory on which each worker process shows its task and how far it is."""

import os
import struct
from typing import Any

from evenfeed.engine.base import Activity, Task
from evenfeed.engine.slots import Descriptor, Slot
from evenfeed.fetch.tracker import STATUS_WORDS, Stage, read_status

# All workers share one pipe each way. Records of a fixed size are read and written atomically,
# so there is no lock that a killed worker could leave held.
REQUEST = struct.Struct("q16sqq")  # serial, first batch, batches, slot
REPLY = struct.Struct("qqq")  # serial, and the start and end of the pickled Report in the slot
NO_TASK, STOP = Task(0, 0, 0), Task(-1, 0, 0)

_LINE = REQUEST.size + 8 * STATUS_WORDS  # one of the cache, so workers do not slow each other


def encode_request(task: Task, slot: int = 0) -> bytes:
    return REQUEST.pack(task.serial, task.first.to_bytes(16), task.batches, slot)


def board_bytes(workers: int) -> int:
    return _LINE * (workers + 1)


class Board:
    def __init__(self, file: Descriptor) -> None:
        self._slot = Slot(file)  # so that other loaders' workers let go of it
        self._slot.reach(1)

    @property
    def discarded(self) -> int:
        """The serial up to which tasks are no longer wanted."""
        return self._line(-1).cast("q")[0]

    @discarded.setter
    def discarded(self, serial: int) -> None:
        self._line(-1).cast("q")[0] = serial

    def assign(self, worker: int, request: bytes) -> None:
        """What a worker that is about to start will do first."""
        self._request(worker)[:] = request
        self._line(worker)[REQUEST.size :] = struct.pack("qqq", Stage.STARTING, -1, 0)

    def receive(self, worker: int, requests: Descriptor) -> None:
        """One call takes a request off the pipe and puts it here, so no death can lose it."""
        if not os.readv(requests.fd, [self._request(worker)]):
            self._request(worker)[:] = encode_request(STOP)

    def task(self, worker: int) -> tuple[Task, int]:
        """The worker's latest, and its slot."""
        serial, first, batches, slot = REQUEST.unpack(self._request(worker))
        return Task(serial, int.from_bytes(first), batches), slot

    def status(self, worker: int) -> Any:
        return self._line(worker)[REQUEST.size :].cast("q")

    def activity(self, worker: int) -> Activity:
        task, (stage, id, nth) = self.task(worker)[0], read_status(self.status(worker))
        return Activity(worker, task.serial, task.first + nth, stage, id)

    def _request(self, worker: int) -> memoryview:
        return self._line(worker)[: REQUEST.size]

    def _line(self, worker: int) -> memoryview:
        return self._slot.memory.data[_LINE * (worker + 1) : _LINE * (worker + 2)]
