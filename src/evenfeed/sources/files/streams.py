"""File objects whose failures are FileErrors, so that no format takes them for damage."""

import io
import os
from collections.abc import Callable
from typing import Any

from evenfeed.errors import FileError

# This takes a first byte and a count, and returns those bytes.
ReadRange = Callable[[int, int], bytes]


class LocalStream(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except OSError as error:
            raise self._failed(error) from error

    def readall(self) -> bytes:
        try:
            return super().readall()
        except OSError as error:
            raise self._failed(error) from error

    def _failed(self, error: OSError) -> FileError:
        return FileError(f"{self.name} could not be read: {error}. Check its disk or mount.")


class RemoteStream(io.RawIOBase):
    """Each read is one request for a range of bytes, which is tried again if it fails."""

    def __init__(
        self,
        name: str,
        size: int,
        connect: Callable[[], ReadRange],
        retrying: Callable[[Callable[[], bytes]], bytes],
    ) -> None:
        self.name = name
        self._size = size
        self._connect = connect
        self._retrying = retrying
        self._position = 0
        self._reader: ReadRange | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        count = left if size < 0 else min(size, left)
        if not count:
            return b""
        data = self._retrying(lambda: self._request(count))
        if len(data) != count:
            raise FileError(
                f"{self.name} gave {len(data):,} bytes where {count:,} were asked for, at byte "
                f"{self._position:,}. Check that its server can send ranges of a file."
            )
        self._position += count
        return data

    def readall(self) -> bytes:
        # The base class would make a request for each 8 KiB.
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _request(self, count: int) -> bytes:
        reader = self._reader or self._connect()
        # A handle that has failed is not used again.
        self._reader = None
        data = reader(self._position, count)
        self._reader = reader
        return data
