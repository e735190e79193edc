"""The engine with no workers: the caller's own thread makes each batch when asked."""

from typing import Any

from evenfeed.engine.base import MemoryHook
from evenfeed.engine.buffers import Buffers
from evenfeed.fetch.fetcher import Fetcher


class Inline:
    def __init__(self, fetcher: Fetcher, on_memory: MemoryHook | None) -> None:
        self._fetcher, self._on_memory = fetcher, on_memory
        self._buffers = Buffers(on_memory)

    def get(self, number: int) -> Any:
        return self._fetcher.fetch(number, self._buffers.allocate)

    def ready(self, number: int) -> bool:
        return False

    def close(self) -> None:
        self._buffers = Buffers(self._on_memory)
