"""Takes batches to the caller's device, one batch ahead."""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

from evenfeed.engine.base import Engine, Job, Made, Producer
from evenfeed.engine.progress import Costs, Stage
from evenfeed.errors import EvenfeedError


class Transfer:
    """Moves batches in two phases, so that one can travel while the last is in use."""

    # Batches take no memory on a device, so many may be moved ahead.
    stays_on_host = False

    def start(self, batch: Any) -> Any:
        return batch

    def finish(self, started: Any) -> Any:
        return started

    def close(self) -> None:
        pass


class DevicePrefetcher:
    """Wraps an engine, and starts the next batch's transfer as soon as that batch exists."""

    def __init__(
        self, engine: Engine, producer: Producer, transfer: Transfer, costs: Costs
    ) -> None:
        self._engine = engine
        self._producer = producer
        self._transfer = transfer
        self._costs = costs
        self._ahead: dict[Job, Made] = {}

    def get(self, job: Job) -> Made:
        ahead = self._ahead
        self._ahead = {}
        started = ahead.get(job) or self._start(job)
        following = self._producer.after(job)
        if following is not None and self._engine.ready(following):
            # An error comes again when that batch is asked for.
            with contextlib.suppress(EvenfeedError):
                self._ahead = {following: self._start(following)}
        return self._apply(self._transfer.finish, started)

    def ready(self, job: Job) -> bool:
        return job in self._ahead

    def start(self, job: Job) -> None:
        self._ahead = {}
        self._engine.start(job)

    def close(self) -> None:
        self._ahead = {}
        self._transfer.close()
        self._engine.close()

    def _start(self, job: Job) -> Made:
        return self._apply(self._transfer.start, self._engine.get(job))

    def _apply(self, phase: Callable[[Any], Any], made: Made) -> Made:
        began = perf_counter()
        batch = phase(made.batch)
        self._costs.seconds[Stage.TRANSFERRING] += perf_counter() - began
        return Made(batch, made.info)
