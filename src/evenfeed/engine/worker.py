"""The life of a worker process: take a task, fill its slot, report."""

import contextlib
import os
import pickle
import sys
import traceback
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evenfeed.engine.base import Result, Task
from evenfeed.engine.board import NO_TASK, REPLY, STOP, Board
from evenfeed.engine.forking import Inheritance, settle_in
from evenfeed.engine.pace import run_task
from evenfeed.engine.packing import Packed, Packer
from evenfeed.engine.slots import Descriptor, Slot, disown_all_but
from evenfeed.errors import EvenfeedError, WorkerError
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.framework import Worker
from evenfeed.fetch.generators import global_generators
from evenfeed.fetch.seeding import reseeder
from evenfeed.fetch.tracker import Costs, Stage, Tracker
from evenfeed.plan.hashing import derive_key

if TYPE_CHECKING:
    from evenfeed.engine.parcel import Delivery


class Wiring(NamedTuple):
    requests: Descriptor
    replies: Descriptor
    board: Descriptor
    slots: list[Descriptor]


class Cautions(NamedTuple):
    """What a replacement is told of those who went before it. See `Tracker`."""

    fatal: dict[int, str]
    careful: bool = False


class Report(NamedTuple):
    result: Result  # whose batches are still Packed
    cause: bytes | None  # the pickled exception behind the result's error
    mask_seen: bool


def describe_worker(fetcher: Fetcher, id: int, count: int, first: Task) -> Worker:
    plan = fetcher.plan
    key = derive_key(plan.seed, first.first // plan.batches, plan.split.name, "worker")
    return Worker(id, count, (key >> 2) + id)


def worker_failure(id: int, what: str, cause: BaseException) -> WorkerError:
    error = WorkerError(f"Worker {id} {what}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def put_traceback_in_message(error: EvenfeedError) -> None:
    """Pickling drops causes and tracebacks, so they travel as text."""
    if error.__cause__ is not None:
        text = "".join(traceback.format_exception(error.__cause__))
        error.args = (f"{error}\n\nIn the worker:\n{text}",)


def work(
    id: int,
    count: int,
    job: "Fetcher | Delivery",
    wiring: Wiring,
    inheritance: Inheritance,
    cautions: Cautions,
) -> None:
    """The first task is on the board already, so every worker that is started gets one."""
    settle_in(inheritance)
    if inheritance.forked:
        disown_all_but({wiring.requests, wiring.replies, wiring.board, *wiring.slots})
    slots, board = [Slot(file) for file in wiring.slots], Board(wiring.board)
    tracker, fetcher = Tracker(Costs(), board.status(id)), None
    tracker.fatal, tracker.careful = cautions
    while True:
        task, number = board.task(id)
        if task == STOP:
            return
        if task != NO_TASK:
            slot = slots[number]
            slot.rewind()
            try:
                fetcher = fetcher or _start(job, id, count, task, tracker)
                result = _run(fetcher, task, slot, board, tracker)
            except EvenfeedError as error:
                result = Result([], error)
            except Exception as error:
                what = "failed" if fetcher else "could not start"
                result = Result([], worker_failure(id, what, error))
            result = result._replace(costs=tracker.take_costs())
            mask_seen = fetcher is not None and fetcher.style.watch.seen
            os.write(wiring.replies.fd, REPLY.pack(task.serial, *_report(result, mask_seen, slot)))
        tracker.enter(Stage.IDLE)
        tracker.begin(0)
        tracker.careful = False
        board.receive(id, wiring.requests)


def _start(
    job: "Fetcher | Delivery", id: int, count: int, first: Task, tracker: Tracker
) -> Fetcher:
    tracker.enter(Stage.STARTING)
    fetcher: Fetcher = job if isinstance(job, Fetcher) else job.open()
    worker = describe_worker(fetcher, id, count, first)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and would compete
    reseeder(global_generators(), np.zeros(1, np.int64), worker.seed)(0)
    fetcher.framework.enter_process(worker, fetcher.reader.dataset)
    fetcher.framework.init_worker(worker)
    fetcher.claim_generators()
    return fetcher


def _run(fetcher: Fetcher, task: Task, slot: Slot, board: Board, tracker: Tracker) -> Result:
    """The result's `batches` are `Packed` lists of batches."""
    pickled = 0

    def pack(batches: list[Any]) -> Packed:
        nonlocal pickled
        tracker.enter(Stage.TRANSFERRING)
        try:
            packed = Packer(slot).pack(batches)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise WorkerError(
                f"A batch cannot leave its worker process: {error}. Return arrays and other "
                'values that can be pickled, or use worker_type="thread".'
            ) from error
        pickled += len(packed.payload)
        return packed

    # One pickle for all is much cheaper, but the caller's code may reuse a batch's objects.
    together = fetcher.builds_batches

    def make(number: int) -> Any:
        batch = fetcher.fetch(number, slot.allocate, tracker)
        return batch if together else pack([batch])

    result = run_task(
        task, tracker, make, lambda: slot.used + pickled, lambda: task.serial > board.discarded
    )
    batches = [pack(result.batches)] if together else result.batches
    return result._replace(batches=batches, nbytes=slot.used + pickled)


def _report(result: Result, mask_seen: bool, slot: Slot) -> tuple[int, int]:
    cause = None
    if result.error is not None and result.error.__cause__ is not None:
        put_traceback_in_message(result.error)
        with contextlib.suppress(Exception):
            cause = pickle.dumps(result.error.__cause__)
    report = pickle.dumps(Report(result, cause, mask_seen), 5)
    try:
        start = slot.write(report)
    except EvenfeedError as error:  # the slot cannot grow
        slot.rewind()
        report = pickle.dumps(Report(Result([], error), None, mask_seen))
        start = slot.write(report)
    return start, start + len(report)
