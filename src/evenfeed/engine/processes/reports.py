"""How a worker in another process makes a task's batches in a slot, and the trainer reads them."""

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from evenfeed.engine.base import Job, Made, Producer, Result, Task
from evenfeed.engine.processes.serialize import Serialized, Serializer, deserialize
from evenfeed.engine.processes.shared_memory import Slot
from evenfeed.engine.progress import Progress, Stage
from evenfeed.engine.tasks import TaskRunner
from evenfeed.errors import WorkerError
from evenfeed.util.arrays import Array


class Report(NamedTuple):
    """A task's result, whose batches are still serialised, and the cause of its error."""

    result: Result
    pickled_cause: bytes | None


# In the worker


def start_producer(producer: Producer, id: int, workers: int, first: Job) -> None:
    if torch := sys.modules.get("torch"):
        # OpenMP's threads do not survive a fork, and would compete with the other workers.
        torch.set_num_threads(1)
    producer.start(id, workers, first, in_process=True)


def run_in_slot(
    producer: Producer,
    task: Task,
    slot: Slot,
    runner: TaskRunner,
    progress: Progress,
    serializer: Callable[[Slot], Serializer] = Serializer,
) -> Result:
    """The result holds `Serialized` lists of batches."""

    def serialize(made: list[Any]) -> Serialized:
        progress.enter(Stage.TRANSFERRING)
        try:
            return serializer(slot).serialize([tuple(each) for each in made])
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise WorkerError(
                f"A batch cannot leave its worker process: {error}. Return arrays and other "
                'values that can be pickled, or use worker_type="thread".'
            ) from error

    def make(job: Job) -> Any:
        made = producer.make(job, slot.allocate, progress)
        return serialize([made]) if producer.reuses_objects else made

    result = runner.run(task, make, lambda: slot.used, is_sequential=producer.is_sequential)
    # One pickle for the whole task is much cheaper than one for each batch.
    made = result.made if producer.reuses_objects else [serialize(result.made)]
    return result._replace(made=made, nbytes=slot.used)


def pickle_report(result: Result) -> bytes:
    pickled_cause = None
    error = result.error
    if error is not None and error.__cause__ is not None:
        # Pickling drops causes and tracebacks, so the traceback travels as text.
        text = "".join(traceback.format_exception(error.__cause__))
        error.args = (f"{error}\n\nIn the worker:\n{text}",)
        with contextlib.suppress(Exception):
            pickled_cause = pickle.dumps(error.__cause__)
    return pickle.dumps(Report(result, pickled_cause), 5)


# In the trainer


def read_report(pickled: bytes | memoryview, memory: Array, *, copy: bool) -> Result:
    """`memory` has the bytes of the worker's slot."""
    report: Report = pickle.loads(pickled)
    result = report.result
    if result.error is not None and report.pickled_cause is not None:
        # Not every exception can be rebuilt from its pickle.
        with contextlib.suppress(Exception):
            result.error.__cause__ = pickle.loads(report.pickled_cause)
    try:
        lists = [deserialize(serialized, memory, copy=copy) for serialized in result.made]
    except Exception as error:
        raise WorkerError(
            f"A worker's batch could not be unpickled: {error}. Return arrays and plain "
            'containers, or use worker_type="thread".'
        ) from error
    return result._replace(made=[Made(*fields) for made in lists for fields in made])
