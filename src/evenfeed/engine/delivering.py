"""Takes batches to where the caller wants them, one batch ahead."""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

from evenfeed.engine.base import Engine, MemoryHook
from evenfeed.errors import EvenfeedError
from evenfeed.fetch.mending import Mended
from evenfeed.fetch.tracker import Costs, Stage


class Transfer:
    """Moves batches in two phases, so that one can travel while the last is in use."""

    def start(self, batch: Any) -> Any:
        return batch

    def finish(self, started: Any) -> Any:
        return started

    def close(self) -> None:
        pass


class Destination:
    """Where batches go. This one leaves them where they are made."""

    def memory_hook(self) -> MemoryHook | None:
        return None

    def open(self) -> Transfer | None:
        return None

    def place(self, array: Any) -> Any:
        """Move one of a step's arrays."""
        return array


class Delivering:
    """An engine whose batches are transferred, the next one as soon as it exists."""

    def __init__(self, engine: Engine, transfer: Transfer, costs: Costs) -> None:
        self._engine, self._transfer, self._costs = engine, transfer, costs
        self._ahead: dict[int, Any] = {}

    def get(self, number: int) -> Any:
        ahead, self._ahead = self._ahead, {}
        started = ahead[number] if number in ahead else self._start(number)
        if self._engine.ready(number + 1):
            with contextlib.suppress(EvenfeedError):  # it comes again at that batch's turn
                self._ahead = {number + 1: self._start(number + 1)}
        return self._apply(self._transfer.finish, started)

    def ready(self, number: int) -> bool:
        return number in self._ahead

    def close(self) -> None:
        self._ahead = {}
        self._transfer.close()
        self._engine.close()

    def _start(self, number: int) -> Any:
        return self._apply(self._transfer.start, self._engine.get(number))

    def _apply(self, phase: Callable[[Any], Any], batch: Any) -> Any:
        began = perf_counter()
        moved = Mended(phase(batch.batch), batch.mend) if type(batch) is Mended else phase(batch)
        self._costs.seconds[Stage.TRANSFERRING] += perf_counter() - began
        return moved
