"""Decoded chunks that a rank's workers share, since any of them may take any batch.

The first to need a chunk decodes it into a **slot** of a file that has no name. The slot is free
again when as many rows have been taken as the chunk has. Nothing is kept for another epoch or
pass, so the data may change between those. The system frees the locks of a worker that dies.
"""

import contextlib
import mmap
import os
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from evenfeed.errors import FileError
from evenfeed.util.arrays import Array, Ids, ceil_div
from evenfeed.util.nameless import NamelessFile

# A slot has the key of its chunk, or `~key` until that has been decoded, or this.
_FREE = np.iinfo(np.int64).min
# The table begins with two counters, which these index, and has five numbers for each slot.
_CLEARINGS, _END = range(2)
_COLUMNS = 5
_CHUNK_LOCKS = 256
# Each process makes these for itself.
_ATTACHED = {
    *("_head", "_keys", "_rows_left", "_used", "_room_starts", "_room_sizes", "_fixed"),
    *("_table_lock", "_chunk_locks"),
}


class _Lock:
    """A lock on a byte of a file is held by a whole process, so its threads need one too."""

    def __init__(self, file: NamelessFile, byte: int) -> None:
        import fcntl

        self._fcntl = fcntl
        self._file = file
        self._byte = byte
        # Each process has its own, since another loader may fork while a thread here holds one.
        self._among_threads: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def acquire(self, *, waits: bool) -> bool:
        if not self._among_threads[os.getpid()].acquire(waits):
            return False
        fcntl = self._fcntl
        how = fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._file.descriptor, how, 1, self._byte)
        except BaseException as error:
            self.release()
            if waits or not isinstance(error, BlockingIOError | PermissionError):
                raise
            return False
        return True

    def release(self) -> None:
        try:
            self._fcntl.lockf(self._file.descriptor, self._fcntl.LOCK_UN, 1, self._byte)
        finally:
            self._among_threads[os.getpid()].release()

    def __enter__(self) -> None:
        self.acquire(waits=True)

    def __exit__(self, *exception: object) -> None:
        self.release()


class Shelf(ABC):
    """A subclass says how a chunk is decoded, how it is put into a slot, and how rows are taken."""

    def __init__(self, length: int, chunk_size: int, slots: int) -> None:
        self.epoch = 0  # Each process sets its own.
        self.length = length
        self.chunk_size = chunk_size
        self._chunks = ceil_div(length, chunk_size)
        # Workers are in at most two epochs at a time.
        self.slots = min(slots, 2 * self._chunks + 1)
        self._file: NamelessFile | None = None

    @abstractmethod
    def _decode(self, rows: range) -> Any:
        """Return the chunk, or None if its rows must be read one by one."""

    @abstractmethod
    def _put(self, slot: int, chunk: Any) -> None: ...

    @abstractmethod
    def _take(self, slots: Ids, rows: Ids, batch: Any, places: Ids | None) -> None:
        """Copy a row of each slot to those places of the batch. None stands for all of them."""

    def _fixed_bytes(self) -> int:
        """This much room follows the table, as `_fixed`. A slot may ask for more by `_room_in`."""
        return 0

    def _usable_slots(self) -> int:
        return self.slots

    def open(self) -> None:
        """This comes before the workers start."""
        table = _table_bytes(self.slots)
        with self._writing():
            file = NamelessFile(tempfile.gettempdir())
            file.write(0, bytes(table))
            os.ftruncate(file.descriptor, table + self._fixed_bytes())
        self._attach(file)
        self._head[_END] = table + self._fixed_bytes()
        self.clear()

    def _attach(self, file: NamelessFile) -> None:
        self._file = file
        table = _table_bytes(self.slots)
        memory = mmap.mmap(file.descriptor, table + self._fixed_bytes())
        self._head = np.ndarray(2, np.int64, memory)
        columns = np.ndarray((_COLUMNS, self.slots), np.int64, memory, self._head.nbytes)
        self._keys, self._rows_left, self._used, self._room_starts, self._room_sizes = columns
        self._fixed: Array = np.frombuffer(memory, np.uint8)[table:]
        self._table_lock = _Lock(file, 0)
        self._chunk_locks = [_Lock(file, 1 + number) for number in range(_CHUNK_LOCKS)]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _ATTACHED}
        if get_spawning_popen() is None:
            # Only a worker that is being started shares the file. Any other copy opens its own.
            state["_file"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._file is None:
            self.open()
        else:
            self._attach(self._file)

    def clear(self) -> None:
        with self._table_lock:
            self._keys[:] = _FREE
            self._head[_CLEARINGS] += 1

    def fill(self, batch: Any, indices: Ids) -> Ids:
        """Copy the rows into the batch. Return the places of those that must be read one by one."""
        chunks, rows = np.divmod(indices, self.chunk_size)
        keys = chunks + self.epoch * self._chunks
        with self._table_lock:
            by_key = self._keys.argsort()
            slots = by_key.take(self._keys.searchsorted(keys, sorter=by_key), mode="clip")
            is_missing = self._keys[slots] != keys
            if not is_missing.any():
                self._hand_out(slots, rows, batch, None)
                return keys[:0]
            places = np.flatnonzero(~is_missing)
            self._hand_out(slots[places], rows[places], batch, places)

        # A chunk that another worker is decoding is left for last, so that they share the work.
        missing = np.unique(keys[is_missing]).tolist()
        for waits in (False, True):
            busy = []
            for key in missing:
                lock = self._chunk_locks[key % _CHUNK_LOCKS]
                if not lock.acquire(waits=waits):
                    busy.append(key)
                    continue
                try:
                    places = np.flatnonzero(keys == key)
                    is_missing[places] = self._fetch(key, rows[places], batch, places)
                finally:
                    lock.release()
            missing = busy
        return np.flatnonzero(is_missing)

    def _fetch(self, key: int, rows: Ids, batch: Any, places: Ids) -> bool:
        """Hand out some rows of one chunk, whose lock is held. Return whether they are missing."""
        with self._table_lock:
            if len(found := np.flatnonzero(self._keys == key)):
                self._hand_out(found.repeat(len(rows)), rows, batch, places)
                return False
            if ~key in self._keys:
                # Whoever began this chunk gave up or died, and so would the next.
                return True
            self._claim(key)
            clearings = int(self._head[_CLEARINGS])

        first = key % self._chunks * self.chunk_size
        wanted = range(first, min(first + self.chunk_size, self.length))
        chunk = self._decode(wanted)
        if chunk is None:
            return True

        with self._table_lock:
            if self._head[_CLEARINGS] != clearings:
                return True
            slot = self._claim(key)
            with self._writing():
                self._put(slot, chunk)
            self._rows_left[slot] = len(wanted)
            self._keys[slot] = key
            self._hand_out(np.full(len(rows), slot), rows, batch, places)
        return False

    def _claim(self, key: int) -> int:
        """The first free slot comes before the others, which then never take any memory."""
        if ~key in self._keys:
            slot = int((self._keys == ~key).argmax())
        else:
            last_used = np.where(self._keys == _FREE, 0, self._used)
            slot = int(last_used[: self._usable_slots()].argmin())
        self._keys[slot] = ~key
        self._used[slot] = time.monotonic_ns()
        return slot

    def _hand_out(self, slots: Ids, rows: Ids, batch: Any, places: Ids | None) -> None:
        self._take(slots, rows, batch, places)
        self._used[slots] = time.monotonic_ns()
        self._rows_left -= np.bincount(slots, minlength=self.slots)
        self._keys[slots[self._rows_left[slots] <= 0]] = _FREE

    # For subclasses, under the lock

    @property
    def file(self) -> NamelessFile:
        assert self._file is not None
        return self._file

    def _write_fixed(self, start: int, values: Array) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.file.write(_table_bytes(self.slots) + start, data)

    def _room_in(self, slot: int, size: int) -> int:
        """Return where the slot may write that many bytes. It moves only if they do not fit."""
        if self._room_sizes[slot] < size:
            start = int(self._head[_END])
            self._head[_END] = start + 2 * size
            self._room_starts[slot] = start
            self._room_sizes[slot] = 2 * size
        return int(self._room_starts[slot])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"Decoded chunks cannot be written to {tempfile.gettempdir()}: {error}. Free some "
                "space there, set TMPDIR to another folder, or give Chunked fewer lanes."
            ) from error


def _table_bytes(slots: int) -> int:
    size = 8 * (2 + _COLUMNS * slots)
    return ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
