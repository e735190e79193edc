"""Remembers which JPEGs have been decoded whole and found sound, by their contents.

The record is one file of a bounded size, which all of a user's processes on a machine share. It is
a hash table whose buckets keep their newest entries. It needs no lock: an entry that is lost, like
a record that cannot be written, costs only another whole decode.
"""

import contextlib
import os
import stat
import struct
import tempfile
import zlib
from functools import cache

_ENTRY = struct.Struct("<II")  # It holds a file's CRC-32 and its length.
_BUCKET_BYTES = 16 * _ENTRY.size
_BUCKETS = 1 << 18  # These hold 4 million entries in 32 MiB.
_NO_FILE = -1  # Reading or writing it raises OSError.


class Entry:
    """A JPEG's place in the record."""

    def __init__(self, data: bytes | bytearray, *, is_flawless: bool = False) -> None:
        """A sound file may be odd. That it is flawless too is noted under another checksum."""
        crc = zlib.crc32(data, int(is_flawless))
        self._bytes = _ENTRY.pack(crc, len(data) % 2**32)
        self._offset = crc % _BUCKETS * _BUCKET_BYTES
        self._file = open_record(os.getpid())

    def exists(self) -> bool:
        with contextlib.suppress(OSError):
            return self._bytes in os.pread(self._file, _BUCKET_BYTES, self._offset)
        return False

    def add(self) -> None:
        with contextlib.suppress(OSError):
            older = os.pread(self._file, _BUCKET_BYTES - _ENTRY.size, self._offset)
            os.pwrite(self._file, self._bytes + older, self._offset)


@cache
def open_record(process: int) -> int:
    """Each process opens the file itself, because a fork may close what it has inherited."""
    try:
        path = os.path.join(tempfile.gettempdir(), f"evenfeed-jpegs-{os.getuid()}")
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        return _NO_FILE
    status = os.fstat(file)
    # Another user could put false entries into a file that is open to them.
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    if is_private and stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        return file
    os.close(file)
    return _NO_FILE
