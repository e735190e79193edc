"""Reused memory for batches that never leave this process."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.arrays import Array
from evenfeed.engine.base import MemoryHook
from evenfeed.engine.resources import require_memory

# malloc gives larger blocks back to the system, so each batch would fault in fresh pages.
_SMALLEST = 256 << 10
_SPARE_BUFFERS = 16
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
    """Hands out arrays, and takes their memory back when the last view of one dies."""

    def __init__(self, on_memory: MemoryHook | None) -> None:
        self._on_memory = on_memory
        # Finalisers run at any moment in any thread, so only a deque's atomic calls are used.
        self._spare: deque[Array] = deque(maxlen=_SPARE_BUFFERS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST:
            return np.empty(shape, dtype)
        memory = self._reuse(nbytes)
        if memory is None:
            memory = self._new(nbytes)
        return np.ndarray(shape, dtype, lend(memory, self._spare.append, memory))

    def _new(self, nbytes: int) -> Array:
        require_memory(nbytes)
        if self._on_memory is None:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
            return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]
        # The buffer gets pages of its own, since the hook may lock them.
        memory = np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
        self._on_memory(memory)
        return memory

    def _reuse(self, nbytes: int) -> Array | None:
        for _ in range(len(self._spare)):
            try:
                memory = self._spare.pop()
            except IndexError:
                break
            if nbytes <= len(memory) <= 2 * nbytes:
                return memory
            self._spare.appendleft(memory)
        return None
