"""The contracts between the loader, an engine, and an engine's pool of workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from evenfeed.errors import EvenfeedError
from evenfeed.fetch.collate import Array
from evenfeed.fetch.tracker import Costs, Stage
from evenfeed.plan.plan import Plan

# Called once with each stretch of memory that batches will be written to, again and again.
MemoryHook = Callable[[Array], None]


@dataclass(frozen=True)
class Workers:
    """How batches are made. None of this changes what they hold."""

    count: int
    type: Literal["process", "thread"]
    persistent: bool
    timeout: float | None
    prefetch_bytes: int | None = None
    auto: bool = False  # `count` is then the most that may be chosen
    prefetch_factor: int | None = None  # batches a worker; None leaves it to the engine
    context: Any = None  # of multiprocessing
    on_memory: MemoryHook | None = None


class Engine(Protocol):
    def get(self, number: int) -> Any:
        """Any batch, by number. Asking for them in order is what is fast."""

    def ready(self, number: int) -> bool:
        """Whether `get` would return this batch without waiting."""

    def close(self) -> None:
        """Give up workers and memory. The next `get` starts anew."""


class Task(NamedTuple):
    """Consecutive batches that one worker makes and returns together."""

    serial: int
    first: int
    batches: int


class Result(NamedTuple):
    """What came of a task. There are fewer batches after an error, or if it ran long."""

    batches: list[Any]
    error: EvenfeedError | None
    seconds: float = 0
    nbytes: int = 0
    costs: Costs | None = None


class Activity(NamedTuple):
    """What a worker is doing, or was when it died."""

    worker: int
    serial: int  # of its latest task
    number: int  # of the batch
    stage: Stage
    id: int | None

    def describe(self, plan: Plan) -> str:
        doing = self.stage.name.lower()
        if self.stage <= Stage.STARTING:
            return doing
        epoch, index = divmod(self.number, plan.batches)
        batch = f"batch {index} of epoch {epoch}"
        if self.id is None:
            return f"{doing} {batch}, whose ids start with {plan.ids(epoch, index)[:16].tolist()}"
        return f"{doing} sample {self.id} of {batch}"


class Pool(Protocol):
    def has_room(self) -> bool: ...

    def submit(self, task: Task) -> None: ...

    def wait(self, seconds: float) -> None:
        """Note the tasks that have finished, waiting up to `seconds` for one."""

    def finished(self, task: Task) -> bool: ...

    def take(self, task: Task) -> Result: ...

    def activities(self) -> list[Activity]: ...

    def unstick(self, worker: int) -> bool:
        """Replace a worker that hangs, if that can be done."""

    def discard(self) -> None:
        """Forget every task submitted so far."""

    def close(self, *, patient: bool) -> None: ...
