"""Shared memory that batches are written into: nameless files that vanish with their users."""

import contextlib
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Collection
from multiprocessing import reduction
from typing import Any

import numpy as np

from evenfeed.engine.buffers import ALIGNMENT
from evenfeed.errors import WorkerError
from evenfeed.fetch.collate import SMALL, Array
from evenfeed.resources import require_memory

_FIRST_SIZE = 1 << 16  # room to report an error even if the slot cannot grow
_MADV_POPULATE_WRITE = 23  # Linux 5.14; not in the mmap module

_descriptors: "weakref.WeakSet[Descriptor]" = weakref.WeakSet()
_slots: "weakref.WeakSet[Slot]" = weakref.WeakSet()


class Descriptor:
    """A file descriptor that can be handed to a process as it is spawned."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _descriptors.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.fd),)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def disown_all_but(kept: Collection[Descriptor]) -> None:
    """In a forked worker, let go of other loaders' memory, so that closing them frees it."""
    for slot in list(_slots):
        if slot.file not in kept:
            slot.memory, slot._mappings = np.empty(0, np.uint8), []
    for descriptor in list(_descriptors):
        if descriptor not in kept:
            descriptor.close()


def _adopt(duplicate: Any) -> Descriptor:
    return Descriptor(duplicate.detach())


def shared_file() -> Descriptor:
    if hasattr(os, "memfd_create"):
        # Unlike a file in /dev/shm, it is not limited by that mount's size.
        file = Descriptor(os.memfd_create("evenfeed"))
    else:
        with tempfile.TemporaryFile() as temporary:
            file = Descriptor(os.dup(temporary.fileno()))
    os.ftruncate(file.fd, _FIRST_SIZE)
    return file


def map_file(file: Descriptor, access: int = mmap.ACCESS_WRITE) -> Array:
    """The whole file as bytes. The mapping is never closed: it goes with its last view."""
    return np.frombuffer(mmap.mmap(file.fd, 0, access=access), np.uint8)


class Slot:
    """One process's handle on a shared file. One process at a time fills it from the start."""

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        _slots.add(self)
        self.memory: Array = np.empty(0, np.uint8)
        self.used = 0
        self._touched = 0
        self._mappings: list[tuple[int, Array]] = []  # address and memory, since the last rewind

    def reach(self, end: int) -> bool:
        """Have `memory` hold at least `end` bytes. Returns whether that took a new mapping."""
        if end <= len(self.memory):
            return False
        try:
            if (size := os.fstat(self.file.fd).st_size) < end:
                require_memory(end - size)
                # Pages that are never written cost nothing, unless CUDA locks them, so leave room.
                os.ftruncate(self.file.fd, end + end // 4)
            self.memory = map_file(self.file)
        except OSError as error:
            raise WorkerError(
                f"Could not map the {end:,} bytes of shared memory that a batch needs: {error}. "
                'Raise the limit (see ulimit -a), or use smaller batches or worker_type="thread".'
            ) from error
        self._mappings.append((self.memory.ctypes.data, self.memory))
        self._touched = 0
        return True

    def rewind(self) -> None:
        self.used = 0
        del self._mappings[:-1]

    def reserve(self, nbytes: int) -> int:
        """Set `nbytes` aside, and return their offset."""
        offset = -(-self.used // ALIGNMENT) * ALIGNMENT
        self.reach(offset + nbytes)
        self.used = offset + nbytes
        if self.used > self._touched:
            self._prefault(max(self._touched, offset))
        return offset

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALL:
            return np.empty(shape, dtype)
        offset = self.reserve(nbytes)
        return np.ndarray(shape, dtype, self.memory, offset)

    def write(self, data: bytes) -> int:
        offset = self.reserve(len(data))
        self.memory.data[offset : offset + len(data)] = data
        return offset

    def offset_of(self, array: Array) -> int | None:
        """Where `array` lies in the file, if it does. It may be a view of an outgrown mapping."""
        address = array.ctypes.data
        for start, memory in self._mappings:
            if start <= address < start + len(memory):
                return address - start
        return None

    def _prefault(self, start: int) -> None:
        """Map the pages about to be written with one call, not one fault each."""
        self._touched = self.used
        start -= start % mmap.PAGESIZE
        if sys.platform == "linux" and self.used - start >= SMALL:
            view: Any = self.memory.base
            with contextlib.suppress(OSError):
                view.obj.madvise(_MADV_POPULATE_WRITE, start, self.used - start)
