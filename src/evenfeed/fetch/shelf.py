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
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from evenfeed.engine.base import MachineBound
from evenfeed.errors import FileError
from evenfeed.util.arrays import Array, Ids, ceil_div
from evenfeed.util.nameless import NamelessFile

# A slot has the key of its chunk, or `~key` until that has been decoded, or this.
_FREE = np.iinfo(np.int64).min
_SLOT = np.dtype([(name, np.int64) for name in ("key", "rows_left", "used", "start", "room")])
_HEAD = np.dtype([(name, np.int64) for name in ("clock", "clearings", "end")])
# The first lock guards the table and the slots. The decoding of a chunk takes one of the others.
_LOCKS = 257


class Shelf(MachineBound):
    """A subclass says how a chunk is decoded, how it is put into a slot, and how rows are taken."""

    def __init__(self, length: int, chunk_size: int, slots: int) -> None:
        self.epoch = 0  # Each process sets its own.
        self.length = length
        self.chunk_size = chunk_size
        self.slots = slots
        self._chunks = ceil_div(length, chunk_size)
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

    def open(self) -> None:
        """This comes before the workers start."""
        table = _table_bytes(self.slots)
        with self._writing():
            file = NamelessFile(tempfile.gettempdir())
            file.write(0, bytes(table))
            os.ftruncate(file.descriptor, table + self._fixed_bytes())
        self._attach(file)
        self._head["end"] = table + self._fixed_bytes()
        self.clear()

    def _attach(self, file: NamelessFile) -> None:
        self._file = file
        table = _table_bytes(self.slots)
        memory = mmap.mmap(file.descriptor, table + self._fixed_bytes())
        self._head = np.ndarray((), _HEAD, memory)
        self._table = np.ndarray(self.slots, _SLOT, memory, _HEAD.itemsize)
        self._keys = self._table["key"]
        self._fixed: Array = np.frombuffer(memory, np.uint8)[table:]
        # A lock on a file is held by a whole process, so its threads need locks of their own.
        self._thread_locks = [threading.Lock() for _ in range(_LOCKS)]

    def __getstate__(self) -> dict[str, Any]:
        attached = ("_head", "_table", "_keys", "_fixed", "_thread_locks")
        return {name: value for name, value in vars(self).items() if name not in attached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._file is None:
            self.open()
        else:
            self._attach(self._file)

    def for_other_machine(self) -> "Shelf":
        """A worker there opens a shelf of its own."""
        if self._file is None:
            return self
        unopened = object.__new__(type(self))
        vars(unopened).update(self.__getstate__(), _file=None)
        return unopened

    def clear(self) -> None:
        with self._locked(0):
            self._keys[:] = _FREE
            self._head["clearings"] += 1

    def fill(self, batch: Any, indices: Ids) -> Ids:
        """Copy the rows into the batch. Return the places of those that must be read one by one."""
        chunks, rows = np.divmod(indices, self.chunk_size)
        keys = chunks + self.epoch * self._chunks
        with self._locked(0):
            is_missing = self._hand_out(keys, rows, batch, np.arange(len(keys)))
        if not is_missing.any():
            return keys[:0]

        # A chunk that another worker is decoding is left for last, so that they share the work.
        missing = np.unique(keys[is_missing]).tolist()
        for waits in (False, True):
            busy = []
            for key in missing:
                places = np.flatnonzero(keys == key)
                with self._locked(1 + key % (_LOCKS - 1), waits=waits) as is_mine:
                    if is_mine:
                        is_missing[places] = self._fetch(keys[places], rows[places], batch, places)
                    else:
                        busy.append(key)
            missing = busy
        return np.flatnonzero(is_missing)

    def _fetch(self, keys: Ids, rows: Ids, batch: Any, places: Ids) -> bool:
        """Hand out some rows of one chunk, whose lock is held. Return whether they are missing."""
        key = int(keys[0])
        with self._locked(0):
            if key in self._keys:
                self._hand_out(keys, rows, batch, places, is_part=True)
                return False
            if ~key in self._keys:
                # Whoever began this chunk gave up or died, and so would the next.
                return True
            self._claim(key)
            clearings = int(self._head["clearings"])

        first = key % self._chunks * self.chunk_size
        wanted = range(first, min(first + self.chunk_size, self.length))
        chunk = self._decode(wanted)
        if chunk is None:
            return True

        with self._locked(0):
            if self._head["clearings"] != clearings:
                return True
            slot = self._claim(key)
            with self._writing():
                self._put(slot, chunk)
            self._table["rows_left"][slot] = len(wanted)
            self._keys[slot] = key
            self._hand_out(keys, rows, batch, places, is_part=True)
        return False

    def _claim(self, key: int) -> int:
        """The first free slot comes before the others, which then never take any memory."""
        slot = int(self._table["used"].argmin())
        for wanted in (_FREE, ~key):
            if wanted in self._keys:
                slot = int(np.argmax(self._keys == wanted))
        self._keys[slot] = ~key
        self._table["used"][slot] = self._head["clock"]
        return slot

    def _hand_out(
        self, keys: Ids, rows: Ids, batch: Any, places: Ids, *, is_part: bool = False
    ) -> Array:
        """Take the rows whose chunks are here, and return which are missing."""
        by_key = self._keys.argsort()
        slots = by_key.take(self._keys.searchsorted(keys, sorter=by_key), mode="clip")
        is_missing: Array = self._keys[slots] != keys
        if is_part or is_missing.any():
            slots = slots[~is_missing]
            self._take(slots, rows[~is_missing], batch, places[~is_missing])
        else:
            self._take(slots, rows, batch, None)

        self._head["clock"] += 1
        self._table["used"][slots] = self._head["clock"]
        rows_left = self._table["rows_left"]
        rows_left -= np.bincount(slots, minlength=self.slots)
        self._keys[slots[rows_left[slots] <= 0]] = _FREE
        return is_missing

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
        row = self._table[slot]
        if row["room"] < size:
            start = int(self._head["end"])
            self._head["end"] = start + 2 * size
            row["start"] = start
            row["room"] = 2 * size
        return int(row["start"])

    @contextlib.contextmanager
    def _locked(self, number: int, *, waits: bool = True) -> Iterator[bool]:
        import fcntl

        lock = self._thread_locks[number]
        if not lock.acquire(waits):
            yield False
            return
        descriptor = self.file.descriptor
        try:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB), 1, number)
                is_mine = True
            except (BlockingIOError, PermissionError):
                is_mine = False
            yield is_mine
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, number)
            lock.release()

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
    size = _HEAD.itemsize + slots * _SLOT.itemsize
    return ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
