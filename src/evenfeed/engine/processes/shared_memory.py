"""Shared memory that batches are written into: nameless files that vanish with their users.

A pool has one large sparse file, cut into **regions** that lie far apart. A region takes memory
only where it has been written, and all of them together take one file descriptor.
"""

import contextlib
import ctypes
import math
import mmap
import os
import resource
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterator
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.buffers import ALIGNMENT
from evenfeed.engine.resources import require_memory
from evenfeed.errors import WorkerError
from evenfeed.util.arrays import SMALL, Array, ceil_div
from evenfeed.util.mapping import map_pages

_REGION_BYTES = 1 << 40
_REGIONS_IN_A_FILE = 1 << 12
_SMALLEST_MAPPING = 1 << 16

# These constants are Linux's.
_MFD_CLOEXEC = 1
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_MADV_POPULATE_WRITE = 23

# conda's Python lacks os.memfd_create.
libc = ctypes.CDLL(None, use_errno=True)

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


class Region(NamedTuple):
    file: Descriptor
    start: int
    capacity: int

    def map(self, size: int, flags: int = mmap.MAP_SHARED) -> Array:
        """Map the first `size` bytes."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        try:
            return map_pages(self.file.fd, self.start, self.start + size, access, flags)
        except OSError as error:
            raise _no_memory(size, str(error.strerror)) from None

    def read(self, size: int) -> bytes:
        return os.pread(self.file.fd, size, self.start)

    def write(self, data: bytes) -> int:
        return os.pwrite(self.file.fd, data, self.start)

    def clear(self) -> None:
        """Give the region's pages back to the system, where that is possible."""
        if sys.platform == "linux":
            bounds = map(ctypes.c_int64, (self.start, self.capacity))
            libc.fallocate(self.file.fd, _PUNCH_HOLE_AND_KEEP_SIZE, *bounds)


class Regions:
    """A pool's regions by number. There are at least `count` of them."""

    def __init__(self, count: int, opened: list[Descriptor]) -> None:
        """Each file is added to `opened`, whose owner closes it."""
        largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self._per_file = _REGIONS_IN_A_FILE
        self._capacity = _REGION_BYTES
        if 0 <= largest_file < _REGIONS_IN_A_FILE * _REGION_BYTES:
            # Under `ulimit -f`, each region gets a file of its own that is as large as allowed.
            self._per_file = 1
            self._capacity = min(largest_file, _REGION_BYTES)
        self.files: list[Descriptor] = []
        while len(self) < count:
            file = _nameless_file()
            opened.append(file)
            self.files.append(file)
            os.ftruncate(file.fd, self._per_file * self._capacity)

    def __len__(self) -> int:
        return len(self.files) * self._per_file

    def __getitem__(self, number: int) -> Region:
        file, place = divmod(number, self._per_file)
        return Region(self.files[file], place * self._capacity, self._capacity)


def _nameless_file() -> Descriptor:
    """On Linux it must be in memory, because CUDA cannot page-lock a file on a disk."""
    # Unlike a file in /dev/shm, a memfd is not limited by that mount's size.
    fd = libc.memfd_create(b"evenfeed", _MFD_CLOEXEC) if hasattr(libc, "memfd_create") else -1
    if fd >= 0:
        return Descriptor(fd)
    with tempfile.TemporaryFile(dir="/dev/shm" if sys.platform == "linux" else None) as file:
        return Descriptor(os.dup(file.fileno()))


class Slot:
    """One process's view of a region, which holds one task's batches and is then reused.

    One process at a time fills it from the start. When it must grow, it is mapped again, and
    arrays in the earlier mappings stay valid.
    """

    def __init__(self, region: Region) -> None:
        self.region = region
        self.used = 0
        # This many bytes of the region have memory behind them, as far as this process knows.
        self.resident = 0
        self.unmap()
        _slots.add(self)

    def unmap(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self._mappings: list[tuple[int, Array]] = []
        self._prefaulted = 0

    def reach(self, end: int, headroom: float = 0.25) -> None:
        """Have `memory` hold at least `end` bytes. Headroom saves mapping it again soon."""
        if end <= len(self.memory):
            return
        if end > self.region.capacity:
            raise _no_memory(end, f"the limit is {self.region.capacity:,}")
        size = max(int(end * (1 + headroom)), _SMALLEST_MAPPING)
        self.memory = self.region.map(min(size, self.region.capacity))
        self._mappings.append((self.memory.ctypes.data, self.memory))
        self._prefaulted = 0

    def rewind(self, keep: int, resident: int) -> None:
        """Start filling the slot again, after its first `keep` bytes."""
        self.used = keep
        self.resident = resident
        self._prefaulted = min(self._prefaulted, resident)
        del self._mappings[:-1]

    def reserve(self, nbytes: int) -> int:
        """Set `nbytes` aside, and return their offset."""
        offset = ceil_div(self.used, ALIGNMENT) * ALIGNMENT
        end = offset + nbytes
        if end > self.resident:
            require_memory(end - self.resident)
        self.reach(end)
        self.used = end
        self.resident = max(self.resident, end)
        if end > self._prefaulted:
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
        """Where `array` lies in the region, if it does. It may be a view of an earlier mapping."""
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
            # Before Linux 5.14 this fails, and the pages are then mapped one by one.
            address = ctypes.c_void_p(self.memory.ctypes.data + start)
            libc.madvise(address, ctypes.c_size_t(self.used - start), _MADV_POPULATE_WRITE)


@contextlib.contextmanager
def private_slot() -> Iterator[Slot]:
    """One that no other process sees. Its memory goes with the last array in it."""
    opened: list[Descriptor] = []
    try:
        yield Slot(Regions(1, opened)[0])
    finally:
        for descriptor in opened:
            descriptor.close()


def _no_memory(nbytes: int, cause: str) -> WorkerError:
    return WorkerError(
        f"Could not map the {nbytes:,} bytes of shared memory that a batch needs: {cause}. "
        'Raise the limit (see ulimit -a), or use smaller batches or worker_type="thread".'
    )


def disown_all_but(kept: Collection[Descriptor]) -> None:
    """In a forked worker, let go of other pools' memory, so that closing those frees it."""
    for slot in list(_slots):
        if slot.region.file not in kept:
            slot.unmap()
    for descriptor in list(_descriptors):
        if descriptor not in kept:
            descriptor.close()
