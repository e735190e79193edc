"""The life of a Ray worker: take a task, fill a slot of its own, and return the slot's bytes."""

import mmap
import pickle
import struct
import time
import uuid
from functools import partial
from typing import Any, NamedTuple

from evenfeed.engine.base import Producer, Result, Task
from evenfeed.engine.processes.reports import pickle_report, run_in_slot, start_producer
from evenfeed.engine.processes.serialize import Serializer
from evenfeed.engine.processes.shared_memory import Regions, Slot
from evenfeed.engine.processes.startup import keep_freed_memory
from evenfeed.engine.progress import STATUS_WORDS, Costs, Progress, RetryHints, Stage
from evenfeed.engine.ray.cluster import NodeFile, is_reference, place_of_actor
from evenfeed.engine.ray.payload import OpenPayload, PayloadAddress
from evenfeed.engine.tasks import TaskRunner, worker_failure
from evenfeed.errors import EvenfeedError, WorkerError
from evenfeed.util.arrays import Array

# A status file holds a task's serial, and then the words of a `Progress`.
STATUS = struct.Struct(f"{1 + STATUS_WORDS}q")


class Request(NamedTuple):
    task: Task
    discarded: int
    hints: RetryHints
    shared_values: list[bytes]


class Reply(NamedTuple):
    sent: float  # This is on the actor's clock.
    report: bytes
    memory: Array  # These are the bytes of the slot.
    references: list[Any]  # These are Ray's references in the batches.


class _ReplySerializer(Serializer):
    def __init__(self, references: list[Any], slot: Slot) -> None:
        super().__init__(slot)
        self._references = references

    def reducer_override(self, value: Any) -> Any:
        if is_reference(value):
            self._references.append(value)
        return super().reducer_override(value)


class EvenfeedWorker:
    """Ray's logs and dashboard show this name. The methods are called in the order given here."""

    def __init__(self, id: int, workers: int) -> None:
        self._id = id
        self._workers = workers
        self._slot = Slot(Regions(1, [])[0])
        self._discarded = 0
        self._has_started = False
        self._failure: WorkerError | None = None
        keep_freed_memory()

    def open_status(self) -> NodeFile:
        """Progress is kept in a file, which the trainer can read after a crash or during a hang."""
        node, folder = place_of_actor()
        self._folder = folder / "evenfeed"
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / uuid.uuid4().hex
        path.write_bytes(bytes(STATUS.size))
        with path.open("r+b") as file:
            self._status = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._progress = Progress(Costs(), self._status[1:])
        self._runner = TaskRunner(self._progress, lambda: self._discarded)
        return NodeFile(node, str(path))

    def load(self, address: PayloadAddress, number: int, resume_point: bytes) -> float:
        """Returns the time on this actor's clock. A failure is reported with the first task."""
        self._progress.enter(Stage.STARTING)
        try:
            self._payload = OpenPayload(address, self._folder)
            self._producer: Producer = self._payload.producers[number]
            self._producer.resume_point = pickle.loads(resume_point)
        except Exception as error:
            self._failure = worker_failure(
                self._id,
                "could not load the dataset. Its node needs the modules and files that the dataset "
                "uses, which a runtime_env of Ray's can send there",
                error,
            )
        self._progress.enter(Stage.IDLE)
        return time.monotonic()

    def run(self, pickled_request: bytes) -> Reply:
        references: list[Any] = []
        self._slot.rewind(0, self._slot.resident)
        try:
            result = self._run(pickled_request, references)
        except EvenfeedError as error:
            result = Result([], error)
        except Exception as error:
            what = "failed" if self._has_started else "could not start"
            result = Result([], worker_failure(self._id, what, error))
        report = pickle_report(result._replace(costs=self._progress.take_costs()))
        return Reply(time.monotonic(), report, self._slot.memory[: self._slot.used], references)

    def _run(self, pickled_request: bytes, references: list[Any]) -> Result:
        if self._failure is not None:
            return Result([], self._failure)
        request: Request = pickle.loads(pickled_request)
        task = request.task
        self._discarded = request.discarded
        self._status[0] = task.serial
        self._progress.begin_job(0)
        self._progress.hints = request.hints
        self._payload.set_shared_values(request.shared_values)
        if not self._has_started:
            self._progress.enter(Stage.STARTING)
            start_producer(self._producer, self._id, self._workers, task.jobs[0])
            self._has_started = True
        serializer = partial(_ReplySerializer, references)
        return run_in_slot(
            self._producer, task, self._slot, self._runner, self._progress, serializer
        )
