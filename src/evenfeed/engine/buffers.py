"""Reused memory for batches that never leave this process."""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.engine.base import MemoryHook, WorkerOptions
from evenfeed.engine.resources import require_memory
from evenfeed.util.arrays import Array

# malloc gives larger blocks back to the system, so each batch would fault in fresh pages.
_SMALLEST = 256 << 10
# Spare buffers go once there are more than both of these allow.
_SPARE_BUFFERS = 16
_SPARE_BYTES = 256 << 20
# A spare buffer also goes if none of this many arrays has needed it.
_MOST_IDLE_ALLOCATIONS = 256
# This is a cache line, and JAX needs it to use memory on the CPU without a copy.
ALIGNMENT = 64

_lent_ids: set[int] = set()


def lend(memory: Array, on_return: Callable[..., object], *arguments: Any) -> Array:
    """A view of `memory`; `on_return` is called once it and all views cut from it are gone.

    NumPy points a view's base at the first array over foreign memory. The memoryview makes
    that the array returned here; a plain slice would die while views of it lived on.
    """
    root = np.frombuffer(memory.data, np.uint8)
    _lent_ids.add(id(root))
    weakref.finalize(root, _take_back, id(root), on_return, arguments).atexit = False
    return root


def _take_back(root: int, on_return: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    _lent_ids.discard(root)
    on_return(*arguments)


def is_lent(array: Array) -> bool:
    """Whether the array's memory stays as it is for as long as the array lives."""
    return id(array.base) in _lent_ids


class Buffers:
    """Hands out arrays, and takes their memory back when the last view of one dies.

    `limit` bounds the bytes that are kept for reuse, which are all that the hook gets to lock.
    """

    def __init__(self, on_memory: MemoryHook | None, limit: float = math.inf) -> None:
        self._on_memory = on_memory
        self._limit = limit
        self._lock = threading.Lock()
        # Finalisers run at any moment in any thread, so they only append to this.
        self._returned: deque[Array] = deque()
        # Each has the count of allocations at which it was returned. The oldest is first.
        self._spare: list[tuple[int, Array]] = []
        self._allocations = 0
        self._kept_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, (self._on_memory, self._limit)

    @classmethod
    def of(cls, options: WorkerOptions) -> "Buffers":
        return cls(options.on_memory, (options.prefetch_bytes or math.inf) / options.pools)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST and not self._kept_bytes:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._reuse(nbytes)
            if memory is None and nbytes >= _SMALLEST:
                memory = self._new(nbytes)
        if memory is None:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, lend(memory, self._returned.append, memory))

    def _new(self, nbytes: int) -> Array | None:
        while self._spare and self._kept_bytes + nbytes > self._limit:
            self._drop_oldest()
        require_memory(nbytes)
        if self._kept_bytes + nbytes > self._limit:
            return None
        if self._on_memory is None:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]
        else:
            # The buffer gets pages of its own, since the hook may lock them.
            memory = np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
            self._on_memory(memory)
        self._kept_bytes += nbytes
        return memory

    def _reuse(self, nbytes: int) -> Array | None:
        self._allocations += 1
        spare = self._spare
        while self._returned:
            spare.append((self._allocations, self._returned.popleft()))
        while spare and self._has_too_many_spare():
            self._drop_oldest()
        for place in reversed(range(len(spare))):
            if nbytes <= len(spare[place][1]) <= 2 * nbytes:
                return spare.pop(place)[1]
        return None

    def _has_too_many_spare(self) -> bool:
        spare = self._spare
        if self._allocations - spare[0][0] > _MOST_IDLE_ALLOCATIONS:
            return True
        return len(spare) > _SPARE_BUFFERS and sum(len(each) for _, each in spare) > _SPARE_BYTES

    def _drop_oldest(self) -> None:
        self._kept_bytes -= len(self._spare.pop(0)[1])
