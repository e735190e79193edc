"""Maps a range of a file into memory.

Python's own mappings each keep a descriptor open, and pyarrow's each take the addresses of the
whole file. A reader with thousands of open blocks would run out of either.
"""

import ctypes
import mmap
import os
import weakref
from functools import cache

from evenfeed.sources.files.clients import import_pyarrow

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
    mapping = _Mapping(descriptor, start - skipped, skipped + stop - start)
    buffer = import_pyarrow().foreign_buffer(mapping.address + skipped, stop - start, mapping)
    return memoryview(buffer).cast("B").toreadonly()


class _Mapping:
    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        libc = _libc()
        # A FUSE mount with direct I/O, as of a bucket, refuses a shared mapping.
        self.address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, offset)
        if self.address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Other threads may still be reading while Python exits.
        weakref.finalize(self, libc.munmap, self.address, length).atexit = False


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
