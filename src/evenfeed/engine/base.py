"""The contracts between a feed, an engine, and an engine's pool of workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from evenfeed.engine.progress import Costs, Progress, Stage
from evenfeed.errors import EvenfeedError
from evenfeed.util.arrays import Allocate, Array

# A job names one batch. It can be any small value that can be hashed and pickled, except None.
Job = Any
WorkerType = Literal["process", "thread", "ray"]
# The hook is called once with each piece of memory that batches will be written to repeatedly.
MemoryHook = Callable[[Array], None]

# A trainer that waits for less than this share of its time is not held up by its loader.
NOTICEABLE_WAIT = 0.05


class Made(NamedTuple):
    """A batch, and whatever else its producer wants to tell its feed."""

    batch: Any
    info: Any = None


class Producer(ABC):
    """Makes batches. This is all that the engine knows about the data.

    Each worker process has a copy, while threads share one. `make` must give the same batch for
    the same job every time, because the engine redoes the work of a worker that dies.
    """

    owner: str  # Messages name the trainer by this, such as "rank 0".
    # The next job is cheap and any other is slow, so one worker must do them all in order.
    is_sequential = False
    # A batch may share objects with later ones, so it is serialised before the next is made.
    reuses_objects = False
    # `prepare` changes what threads share, so it must wait until discarded tasks have ended.
    prepares_shared_state = False
    # The trainer may keep this up to date. A new worker gets the latest, however old its copy is.
    resume_point: Any = None

    @property
    def runs_callers_code(self) -> bool:
        """If so, workers must not be forked once `make` has run in the trainer."""
        return True

    def started_thread_pools(self) -> list[str]:
        """The names of those that `make` may use. A fork has none of their threads."""
        return []

    @abstractmethod
    def start(self, worker: int, workers: int, first: Job, *, in_process: bool) -> None:
        """Set a new worker up. This runs in that worker, before its first job."""

    @abstractmethod
    def make(self, job: Job, allocate: Allocate, progress: Progress) -> Made:
        """Arrays from `allocate` reach the trainer without a copy."""

    @abstractmethod
    def after(self, job: Job) -> Job | None:
        """The job that is expected next, or None if nothing further may be made ahead."""

    @abstractmethod
    def describe(self, job: Job, *, with_ids: bool = False) -> str: ...

    def for_process(self, job: Job) -> Job:
        """The job as a worker process gets it, with whatever only the trainer should compute."""
        return job

    def prepare(self, job: Job) -> None:  # noqa: B027
        """This runs in the trainer, before a job goes to a thread."""

    def close(self) -> None:  # noqa: B027
        """Let go of whatever `make` has opened in the trainer."""


class MachineBound(ABC):
    """A part of a dataset whose pickle refers to something that only the trainer's machine has."""

    @abstractmethod
    def for_other_machine(self) -> object:
        """What is pickled in its place. That is the object itself if it needs no change."""


class Lender(Protocol):
    """It takes the memory hook's place for slots that a device reads after the caller is done."""

    def lock(self, memory: Array) -> None: ...

    def guard(self, loan: Array) -> Array:
        """Return a view for the caller. The slot is free once `loan` has been let go of too."""


class WorkerOptions(NamedTuple):
    """How one engine's batches are made. None of this changes what they hold."""

    ids: range
    pools: int  # This many engines share the loader's limits on memory.
    type: WorkerType
    timeout: float | None
    prefetch_bytes: int | None
    prefetch_factor: int | None
    context: Any
    on_memory: MemoryHook | None
    actor_options: Mapping[str, Any]
    # These are the producers of all those engines, which go to other machines together.
    siblings: tuple[Producer, ...] = ()
    lender: Lender | None = None


class Engine(Protocol):
    def get(self, job: Job) -> Made:
        """Any job's batch. Asking for them in the producer's order is what is fast."""

    def ready(self, job: Job) -> bool:
        """Whether `get` would return this batch without waiting."""

    def start(self, job: Job) -> None:
        """Have the workers begin at this job, without waiting for them."""

    def close(self) -> None:
        """Give up workers and memory. The next `get` starts anew."""


class Task(NamedTuple):
    """Consecutive jobs that one worker does and returns together. Serials count up from 1."""

    serial: int
    jobs: list[Job]


class Result(NamedTuple):
    """What came of a task. It has fewer batches than jobs if it failed, ran long or was refused."""

    made: list[Any]
    error: EvenfeedError | None
    seconds: float = 0
    nbytes: int = 0
    costs: Costs | None = None


class Activity(NamedTuple):
    """What a worker is doing, or was doing when it died."""

    worker: int
    serial: int
    job: Job | None
    stage: Stage
    id: int | None  # This is the sample, if it is at a single one.
    replayed: int

    def describe(self, producer: Producer) -> str:
        doing = self.stage.name.lower()
        if self.stage <= Stage.STARTING or self.job is None:
            return doing
        if self.id is None:
            return f"{doing} {producer.describe(self.job, with_ids=True)}"
        return f"{doing} sample {self.id} of {producer.describe(self.job)}"


class Pool(Protocol):
    """Workers that take tasks in any order. The `Prefetcher` puts the results back in order."""

    seconds_to_start: float  # A timeout leaves out this much of a worker's start.
    has_forked: bool

    def has_room(self) -> bool: ...

    def submit(self, task: Task) -> None: ...

    def wait(self, seconds: float) -> None:
        """Note the tasks that have finished, waiting up to `seconds` for one."""

    def finished(self, task: Task) -> bool: ...

    def take(self, task: Task) -> Result: ...

    def activities(self) -> list[Activity]: ...

    def stack_of(self, worker: int) -> str:
        """Return the worker's Python frames, newest last."""

    def replace_hung(self, worker: int) -> bool:
        """Returns whether the worker could be replaced."""

    def discard(self) -> None:
        """Forget every task submitted so far."""

    def close(self, *, patient: bool) -> None: ...
