"""Shared memory that batches are written into: nameless files that vanish with their users."""

import contextlib
import math
import mmap
import os
import select
import sys
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator
from multiprocessing import reduction
from typing import Any

import numpy as np

from evenfeed.arrays import SMALL, Array, ceil_div
from evenfeed.engine.buffers import ALIGNMENT
from evenfeed.engine.resources import require_memory
from evenfeed.errors import WorkerError

_FIRST_SIZE = 1 << 16  # This leaves room to report an error even if the slot cannot grow.
_MADV_POPULATE_WRITE = 23  # Linux has this since 5.14, but the mmap module does not name it.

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
        fd = self.fd
        self.fd = -1
        if fd >= 0:
            os.close(fd)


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
    """One process's view of a shared file, which holds one task's batches and is then reused.

    One process at a time fills it from the start. When it must grow, it is mapped again, and
    arrays in the earlier mappings stay valid.
    """

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self.used = 0
        self._prefaulted = 0
        self.unmap()
        _slots.add(self)

    def unmap(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self._mappings: list[tuple[int, Array]] = []

    def reach(self, end: int) -> bool:
        """Have `memory` hold at least `end` bytes. Returns whether that took a new mapping."""
        if end <= len(self.memory):
            return False
        try:
            size = os.fstat(self.file.fd).st_size
            if size < end:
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
        self._prefaulted = 0
        return True

    def rewind(self, keep: int = 0) -> None:
        """Start filling the slot again, after its first `keep` bytes."""
        self.used = keep
        del self._mappings[:-1]

    def reserve(self, nbytes: int) -> int:
        """Set `nbytes` aside, and return their offset."""
        offset = ceil_div(self.used, ALIGNMENT) * ALIGNMENT
        self.reach(offset + nbytes)
        self.used = offset + nbytes
        if self.used > self._prefaulted:
            self._prefault(max(self._prefaulted, offset))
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
        """Where `array` lies in the file, if it does. It may be a view of an earlier mapping."""
        address = array.ctypes.data
        for start, memory in self._mappings:
            if start <= address < start + len(memory):
                return address - start
        return None

    def _prefault(self, start: int) -> None:
        """Map the pages about to be written with one call, not one fault each."""
        self._prefaulted = self.used
        start -= start % mmap.PAGESIZE
        if sys.platform == "linux" and self.used - start >= SMALL:
            view: Any = self.memory.base
            with contextlib.suppress(OSError):
                view.obj.madvise(_MADV_POPULATE_WRITE, start, self.used - start)


def disown_all_but(kept: Collection[Descriptor]) -> None:
    """In a forked worker, let go of other pools' memory, so that closing those frees it."""
    for slot in list(_slots):
        if slot.file not in kept:
            slot.unmap()
    for descriptor in list(_descriptors):
        if descriptor not in kept:
            descriptor.close()


# A process that the trainer forks, such as a checkpoint writer, inherits the trainer's batches in
# memory that stays shared. Their slots must not be refilled while it may read them. So the trainer
# holds those batches until the child ends, which it learns from a pipe that the child keeps open.

_lent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_held_by_pipe: dict[int, list[Array]] = {}
_forking = threading.local()


def protect_from_forks(memory: Array) -> None:
    _lent[id(memory)] = memory
    for pipe in list(_held_by_pipe):
        poll = select.poll()
        poll.register(pipe)
        if poll.poll(0) and _held_by_pipe.pop(pipe, None) is not None:
            os.close(pipe)


@contextlib.contextmanager
def forking_a_worker() -> Iterator[None]:
    """A worker reads no batch, and would otherwise hold those of other pools for all its life."""
    _forking.worker = True
    try:
        yield
    finally:
        _forking.worker = False


def _before_fork() -> None:
    inherited = [] if getattr(_forking, "worker", False) else list(_lent.values())
    _forking.pending = (*os.pipe(), inherited) if inherited else None


def _after_fork_in_parent() -> None:
    pending = vars(_forking).pop("pending", None)
    if pending is not None:
        own_end, childs_end, inherited = pending
        _held_by_pipe[own_end] = inherited
        os.close(childs_end)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
