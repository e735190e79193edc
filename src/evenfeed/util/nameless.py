"""A temporary file that a rank shares with its workers."""

import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any


class NamelessFile:
    """The system frees it however the processes end. A pickle is for one process of the machine."""

    def __init__(self, folder: str) -> None:
        with tempfile.TemporaryFile(dir=folder, prefix="evenfeed-") as file:
            self._own(os.dup(file.fileno()))

    def __getstate__(self) -> Any:
        return DupFd(self.descriptor)

    def __setstate__(self, sent: Any) -> None:
        self._own(sent.detach())

    def write(self, start: int, data: Any) -> None:
        """Unlike a write to a mapping, this raises if the disk is full, and does not crash."""
        left = memoryview(data)
        while left:
            written = os.pwrite(self.descriptor, left, start)
            left = left[written:]
            start += written

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, start)

    def _own(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
