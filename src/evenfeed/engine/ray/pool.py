"""A pool of Ray actors. It deals tasks to them, receives their batches, and replaces lost ones."""

import contextlib
import heapq
import math
import queue
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from evenfeed.engine.base import Activity, Producer, Result, Task, WorkerOptions
from evenfeed.engine.buffers import Buffers
from evenfeed.engine.processes.crash_policy import CrashPolicy
from evenfeed.engine.processes.reports import read_report
from evenfeed.engine.progress import Costs, RetryHints, Stage, read_status
from evenfeed.engine.ray.actor import STATUS, EvenfeedWorker, Reply, Request
from evenfeed.engine.ray.cluster import Cluster, NodeFile
from evenfeed.engine.ray.payload import Payload
from evenfeed.errors import WorkerError, warn

SECONDS_TO_PLACE = 30.0
# An actor needs work while its last batch travels. More would wait behind a slow task.
_TASKS_PER_ACTOR = 3
_TRIES_TO_START = 3


@dataclass(eq=False)
class _Actor:
    id: int
    handle: Any
    status: NodeFile | None = None  # This is None until the cluster has placed the actor.
    is_ready: bool = False
    # These are the tasks that it has been sent, by serial.
    tasks: dict[int, Task] = field(default_factory=dict)
    # This is the least by which a reply's arrival has been later than its time on the other clock.
    least_delay: float = math.inf


class _Answer(NamedTuple):
    actor: _Actor
    to: int | str  # This is a task's serial, or the name of a method.
    future: Future[Any]
    arrived: float
    call: Any


class RayPool:
    """Tasks wait here until an actor is ready for them, so the pool works with any that it has."""

    # A new actor may have to fetch the dataset, and imports its libraries anew.
    seconds_to_start = 120.0
    has_forked = False

    def __init__(self, producer: Producer, options: WorkerOptions, costs: Costs) -> None:
        self._producer = producer
        self._options = options
        self._costs = costs
        self._cluster = Cluster(options.actor_options)
        self._siblings = options.siblings or (producer,)
        self._payload = Payload.of(self._siblings, self._cluster)
        self._buffers = Buffers.of(options)
        self._crash_policy = CrashPolicy(producer)
        # Ray's own thread fills this, as soon as a reply has reached the trainer's node.
        self._answers: queue.SimpleQueue[_Answer] = queue.SimpleQueue()
        self._waiting: list[Task] = []
        # These three are by serial.
        self._hints: dict[int, RetryHints] = {}
        self._replies: dict[int, Reply] = {}
        self._failures: dict[int, WorkerError] = {}
        self._latest = self._discarded = 0
        self._failed_starts: Counter[int] = Counter()
        self._placing_since = time.monotonic()
        self._actors = {id: self._start(id) for id in options.ids}

    # Tasks

    def has_room(self) -> bool:
        return True

    def submit(self, task: Task) -> None:
        self._latest = task.serial
        heapq.heappush(self._waiting, task)
        self._deal()

    def wait(self, seconds: float) -> None:
        self._cluster.require_connection()
        with contextlib.suppress(queue.Empty):
            while True:
                self._note(self._answers.get(seconds > 0, seconds))
                seconds = 0
        self._check_placement()
        self._deal()

    def finished(self, task: Task) -> bool:
        return task.serial in self._replies or task.serial in self._failures

    def take(self, task: Task) -> Result:
        if task.serial in self._failures:
            return Result([], self._failures.pop(task.serial))
        began = time.perf_counter()
        reply = self._replies.pop(task.serial)
        # Ray's memory must not be written to, and a caller may edit its batches.
        memory = self._buffers.allocate(reply.memory.shape, reply.memory.dtype)
        memory[:] = reply.memory
        result = read_report(reply.report, memory, copy=False)
        self._costs.seconds[Stage.TRANSFERRING] += time.perf_counter() - began
        return result

    def discard(self) -> None:
        """Tasks that were sent still run. Cancelling a call can stall an actor's later ones."""
        self._discarded = self._latest
        for records in (self._waiting, self._hints, self._replies, self._failures):
            records.clear()

    def activities(self) -> list[Activity]:
        actors = self._actors.values()
        statuses = self._cluster.read(actor.status for actor in actors if actor.status)
        return [self._activity(actor, statuses) for actor in actors]

    def stack_of(self, worker: int) -> str:
        return "  Ray's dashboard shows it."

    def _deal(self) -> None:
        actors = self._actors.values()
        # A lone actor, as a stream's, can begin while the trainer waits for another pool.
        is_lone = len(actors) == 1
        while self._waiting:
            actor = min(actors, key=lambda actor: (not actor.is_ready, len(actor.tasks)))
            if len(actor.tasks) >= _TASKS_PER_ACTOR or not (actor.is_ready or is_lone):
                return
            self._send(heapq.heappop(self._waiting), actor)

    def _send(self, task: Task, actor: _Actor) -> None:
        self._cluster.require_connection()
        sent = Task(task.serial, list(map(self._producer.for_process, task.jobs)))
        hints = self._hints.get(task.serial) or self._crash_policy.hints()
        request = Request(sent, self._discarded, hints, self._payload.shared_values())
        call = actor.handle.run.remote(cloudpickle.dumps(request))
        actor.tasks[task.serial] = task
        _expect_answer(call, self._answers, actor, task.serial)

    def _note(self, answer: _Answer) -> None:
        actor, to, future, arrived, _ = answer
        if self._actors.get(actor.id) is not actor:
            return
        if isinstance(to, int) and to <= self._discarded:
            # If the actor has died, its next task will tell.
            del actor.tasks[to]
        elif (error := future.exception()) is not None:
            self._replace(actor, error)
        elif isinstance(to, int):
            reply = self._replies[to] = future.result()
            del actor.tasks[to]
            self._hints.pop(to, None)
            self._crash_policy.forget_task(to)
            # The two clocks differ by an unknown amount, which the quickest reply shows.
            delay = arrived - reply.sent
            actor.least_delay = min(actor.least_delay, delay)
            self._costs.seconds[Stage.TRANSFERRING] += delay - actor.least_delay
        elif to == "open_status":
            actor.status = future.result()
            self._placing_since = arrived
        else:
            actor.is_ready = True
            actor.least_delay = min(actor.least_delay, arrived - future.result())
            del self._failed_starts[actor.id]

    def _activity(self, actor: _Actor, statuses: dict[NodeFile, bytes]) -> Activity:
        if actor.status is None or not actor.is_ready:
            return Activity(actor.id, min(actor.tasks, default=0), None, Stage.STARTING, None, 0)
        if actor.status in statuses:
            serial, *status = STATUS.unpack(statuses[actor.status])
            jobs = actor.tasks[serial].jobs if serial in actor.tasks else []
            return Activity(actor.id, serial, *read_status(status, jobs))
        # The node is lost, so only the task is known.
        serial = min(actor.tasks, default=0)
        job = actor.tasks[serial].jobs[0] if actor.tasks else None
        return Activity(actor.id, serial, job, Stage.READING, None, 0)

    # Actors

    def replace_hung(self, worker: int) -> bool:
        self._replace(self._actors[worker], None)
        return True

    def close(self, *, patient: bool) -> None:
        for actor in self._actors.values():
            self._cluster.kill(actor.handle)
            actor.handle = None
        self._actors = {}
        self.discard()
        # An error's traceback may keep this pool, and the next must not find the old dataset.
        vars(self).pop("_payload", None)

    def _start(self, id: int) -> _Actor:
        workers = len(self._options.ids) * self._options.pools
        actor = _Actor(id, self._cluster.start_actor(EvenfeedWorker, id, workers))
        number = self._siblings.index(self._producer)
        resume_point = cloudpickle.dumps(self._producer.resume_point)
        calls = {
            "open_status": actor.handle.open_status.remote(),
            "load": actor.handle.load.remote(self._payload.address, number, resume_point),
        }
        for method, call in calls.items():
            _expect_answer(call, self._answers, actor, method)
        self._placing_since = time.monotonic()
        return actor

    def _replace(self, actor: _Actor, error: BaseException | None) -> None:
        """Without an `error`, the actor hangs."""
        last = self._activity(actor, self._cluster.read([actor.status] if actor.status else []))
        self._cluster.kill(actor.handle)
        tasks = {serial: task for serial, task in actor.tasks.items() if serial > self._discarded}
        how = f"made no progress within timeout={self._options.timeout} seconds"
        if error is not None:
            how = f"was lost by Ray ({type(error).__name__})"

        if not actor.is_ready:
            self._note_failed_start(actor.id, error or how)
        elif last.serial not in tasks or last.stage == Stage.IDLE:
            self._crash_policy.after_idle_death(last, how)
        else:
            hints = self._crash_policy.after_death(last, how, hung=error is None)
            if isinstance(hints, WorkerError):
                # The error is raised when the task's turn comes.
                self._failures[last.serial] = hints
                del tasks[last.serial]
            else:
                self._hints[last.serial] = hints
        for task in tasks.values():
            heapq.heappush(self._waiting, task)
        self._costs.replaced += 1
        self._actors[actor.id] = self._start(actor.id)

    def _note_failed_start(self, id: int, cause: object) -> None:
        self._failed_starts[id] += 1
        if self._failed_starts[id] >= _TRIES_TO_START:
            raise WorkerError(
                f"Ray could not start worker {id} of {self._producer.owner} in {_TRIES_TO_START} "
                f"tries: {cause}\nCheck worker_options, and that every node can import evenfeed."
            )

    def _check_placement(self) -> None:
        seconds = max(SECONDS_TO_PLACE, self._options.timeout or 0)
        if time.monotonic() - self._placing_since < seconds:
            return
        self._placing_since = math.inf
        unplaced = sum(actor.status is None for actor in self._actors.values())
        if not unplaced:
            return
        message = (
            f"Ray has found no place for {unplaced} worker(s) of {self._producer.owner} in "
            f"{seconds:g} seconds: {self._cluster.describe_room()}. Use fewer workers or other "
            "worker_options. To wait for a cluster that grows, or for a runtime_env, raise timeout."
        )
        if unplaced == len(self._actors):
            raise WorkerError(message)
        warn(f"{message} The other workers make the same batches meanwhile.")


def _expect_answer(
    call: Any, answers: queue.SimpleQueue[_Answer], actor: _Actor, to: int | str
) -> None:
    def note(future: Future[Any]) -> None:
        # Ray may free a reply whose call has gone, so this closure holds the call.
        answers.put(_Answer(actor, to, future, time.monotonic(), call))

    call.future().add_done_callback(note)
