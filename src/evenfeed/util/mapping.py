"""Maps a range of a file into memory.

Python's own mappings each keep a descriptor open, and pyarrow's each take the addresses of the
whole file. A reader with thousands of open blocks would run out of either.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache

import numpy as np

from evenfeed.util.arrays import Array

_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(path: str, start: int, stop: int) -> memoryview:
    with open(path, "rb", buffering=0) as file:
        return map_range(file.fileno(), start, stop)


def map_range(descriptor: int, start: int, stop: int) -> memoryview:
    """The bytes are read-only, and stay mapped for as long as anything refers to them."""
    if start == stop:
        return memoryview(b"")
    # Reading a mapping beyond the end of its file would crash the process.
    if os.fstat(descriptor).st_size < stop:
        raise OSError(f"the file ends before byte {stop:,}")
    skipped = start % mmap.ALLOCATIONGRANULARITY
    # A FUSE mount with direct I/O, as of a bucket, refuses a shared mapping.
    memory = map_pages(descriptor, start - skipped, stop, mmap.PROT_READ, mmap.MAP_PRIVATE)
    return memory[skipped:].data


def map_pages(descriptor: int, start: int, stop: int, access: int, flags: int) -> Array:
    """`start` is that of a page. The mapping is never closed: it goes with its last view."""
    address = _libc().mmap(None, stop - start, access, flags, descriptor, start)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, stop - start, is_read_only=access == mmap.PROT_READ))


class _Mapping:
    def __init__(self, address: int, size: int, *, is_read_only: bool) -> None:
        data = address, is_read_only
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1"}
        # Other threads may still be reading while Python exits.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
