"""The life of a worker process: take a task, fill its slot, report."""

import os
import pickle
from typing import Any

from evenfeed.engine.base import Job, Producer, Result, Task
from evenfeed.engine.processes import protocol, stacks
from evenfeed.engine.processes.protocol import Request, StatusTable, WorkerChannels
from evenfeed.engine.processes.reports import Report, pickle_report, run_in_slot, start_producer
from evenfeed.engine.processes.shared_memory import Slot, disown_all_but
from evenfeed.engine.processes.startup import ParentInfo, set_up_process
from evenfeed.engine.progress import Costs, Progress, RetryHints, Stage
from evenfeed.engine.tasks import TaskRunner, worker_failure
from evenfeed.errors import EvenfeedError


def work(
    id: int,
    ids: range,
    workers: int,
    payload: Any,
    channels: WorkerChannels,
    parent: ParentInfo,
    hints: RetryHints,
) -> None:
    """`payload` is the producer, or a `ReceivedPayload` that holds it.

    The first request is in the table already, so every worker that is started gets one.
    """
    set_up_process(parent)
    if parent.forks:
        pipes = channels.requests, channels.replies, channels.stacks
        disown_all_but({*pipes, *channels.regions.files})
    stacks.write_stack_when_asked(channels.stacks.fd)
    slots: dict[int, Slot] = {}
    table = StatusTable(channels.regions, ids)
    table.note_running(id)
    progress = Progress(Costs(), table.status(id))
    progress.hints = hints
    runner = TaskRunner(progress, table.discarded)
    producer = None

    while (request := table.request(id)) != protocol.STOP:
        if request != protocol.NO_TASK:
            if request.slot not in slots:
                slots[request.slot] = Slot(channels.regions[request.slot])
            slot = slots[request.slot]
            slot.rewind(request.jobs_bytes, request.resident_bytes)
            try:
                jobs = pickle.loads(slot.region.read(request.jobs_bytes))
                producer = producer or _start(payload, id, workers, jobs[0], progress)
                result = run_in_slot(producer, Task(request.serial, jobs), slot, runner, progress)
                # More such tasks would pass prefetch_bytes, so the trainer must count anew.
                if 0 < 2 * request.expected_bytes < slot.used:
                    runner.refuse_after(request.serial)
            except EvenfeedError as error:
                result = Result([], error)
            except Exception as error:
                what = "failed" if producer else "could not start"
                result = Result([], worker_failure(id, what, error))
            result = result._replace(costs=progress.take_costs())
            os.write(channels.replies.fd, _write_report(result, request, slot))
        progress.enter(Stage.IDLE)
        progress.begin_job(0)
        progress.hints = RetryHints(hints.fatal)
        table.receive(id, channels.requests)


def _start(payload: Any, id: int, workers: int, first: Job, progress: Progress) -> Producer:
    progress.enter(Stage.STARTING)
    producer: Producer = payload if isinstance(payload, Producer) else payload.open()
    start_producer(producer, id, workers, first)
    return producer


def _write_report(result: Result, request: Request, slot: Slot) -> bytes:
    """Returns the reply that points at the report."""
    report = pickle_report(result)
    try:
        start = slot.write(report)
    except EvenfeedError as no_room:
        slot.rewind(request.jobs_bytes, slot.resident)
        report = pickle.dumps(Report(Result([], no_room), None))
        start = slot.write(report)
    return protocol.REPLY.pack(request.serial, start, start + len(report))
