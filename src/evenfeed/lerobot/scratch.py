"""Columns in a temporary file, which a rank and its workers map instead of holding them."""

import contextlib
import math
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.base import MachineBound
from evenfeed.errors import ConfigError
from evenfeed.util.arrays import Array, Ids, starts_of
from evenfeed.util.nameless import NamelessFile

_ALIGNMENT = 64


class _Place(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ScratchFile(MachineBound):
    """It is written by one process, before any other reads it."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._end = 0
        self._mapping: mmap.mmap | None = None
        with self._writing():
            os.makedirs(self._folder, exist_ok=True)
            self._file = NamelessFile(self._folder)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapping": None}

    def for_other_machine(self) -> "_Contents":
        return _Contents(self.view(_Place(0, (self._end,), np.dtype(np.uint8))))

    def reserve(self, size: int) -> int:
        """The start of that many bytes at the end of the file."""
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + size
        return start

    def write(self, start: int, data: bytes) -> None:
        with self._writing():
            self._file.write(start, data)

    def read(self, start: int, size: int) -> bytes:
        """Unlike a mapping, a read leaves no page of a large image in this process."""
        return self._file.read(start, size)

    def view(self, place: _Place) -> Array:
        """A read-only array. All share one mapping, because each mapping takes a descriptor."""
        if self._mapping is None or len(self._mapping) < self._end:
            os.ftruncate(self._file.descriptor, self._end)
            self._mapping = mmap.mmap(self._file.descriptor, self._end, access=mmap.ACCESS_READ)
        return np.ndarray(place.shape, place.dtype, self._mapping, place.start)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"This rank's columns and embedded images cannot be written to {self._folder}: "
                f"{error}. Free some space there, or pass another cache_dir."
            ) from error


class _Contents(NamedTuple):
    """The bytes of a finished `ScratchFile`, which are read in the same ways."""

    data: Array

    def read(self, start: int, size: int) -> bytes:
        return self.data[start : start + size].tobytes()

    def view(self, place: _Place) -> Array:
        return np.ndarray(place.shape, place.dtype, self.data.data.toreadonly(), place.start)


class ScratchColumns:
    """Columns of numbers or of objects. Add them all, then write their rows, then read.

    A column of objects is an array that says where in the file each object's pickle lies.
    """

    def __init__(self, file: ScratchFile, rows: int) -> None:
        self._file = file
        self._rows = rows
        self._places: dict[str, _Place] = {}

    def add_numbers(self, key: str, shape: tuple[int, ...], dtype: Any) -> None:
        start = self._file.reserve(self._rows * math.prod(shape) * np.dtype(dtype).itemsize)
        self._places[key] = _Place(start, (self._rows, *shape), np.dtype(dtype))

    def add_objects(self, key: str) -> None:
        self.add_numbers(key, (2,), np.int64)

    def write_numbers(self, key: str, row: int, values: Array) -> None:
        place = self._places[key]
        row_bytes = math.prod(place.shape[1:]) * place.dtype.itemsize
        self._file.write(place.start + row * row_bytes, values.astype(place.dtype).tobytes())

    def write_objects(self, key: str, row: int, values: list[Any], repeats: int = 1) -> None:
        """Each value is stored once, and fills `repeats` rows."""
        pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
        sizes = np.array([len(each) for each in pickles])
        start = self._file.reserve(int(sizes.sum()))
        self._file.write(start, b"".join(pickles))
        spans = np.stack([start + starts_of(sizes), sizes], axis=1)
        self.write_numbers(key, row, spans.repeat(repeats, axis=0))

    def numbers(self, key: str) -> Array:
        return self._file.view(self._places[key])

    def objects(self, key: str, rows: Ids) -> Iterator[Any]:
        for start, size in self.numbers(key)[rows].tolist():
            yield pickle.loads(self._file.read(start, size))
