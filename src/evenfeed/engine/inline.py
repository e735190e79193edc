"""The engine with no workers: the caller's own thread makes each batch when asked."""

from typing import Any

from evenfeed.engine.base import MemoryHook
from evenfeed.engine.buffers import Buffers
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.tracker import Costs, Stage, Tracker


class Inline:
    def __init__(self, fetcher: Fetcher, on_memory: MemoryHook | None, costs: Costs) -> None:
        self._fetcher, self._on_memory = fetcher, on_memory
        self._buffers, self._tracker = Buffers(on_memory), Tracker(costs)

    def get(self, number: int) -> Any:
        try:
            return self._fetcher.fetch(number, self._buffers.allocate, self._tracker)
        finally:
            self._tracker.enter(Stage.IDLE)

    def ready(self, number: int) -> bool:
        return False

    def close(self) -> None:
        self._buffers = Buffers(self._on_memory)
