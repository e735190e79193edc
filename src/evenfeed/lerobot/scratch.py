"""Columns in a temporary file, which a rank and its workers map instead of holding them."""

import contextlib
import math
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, Ids, starts_of
from evenfeed.errors import ConfigError

_ALIGNMENT = 64


class _Place(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ScratchColumns:
    """Columns of numbers or of objects. Add them all, then write their rows, then read.

    The file has no name, so the system frees it however the processes end. A column of objects is
    an array that says where in the file each object's pickle lies.
    """

    def __init__(self, rows: int, folder: str | None) -> None:
        self._rows = rows
        self._folder = folder or tempfile.gettempdir()
        self._places: dict[str, _Place] = {}
        self._arrays_end = 0
        self._end = 0
        with self._writing():
            os.makedirs(self._folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder, prefix="evenfeed-") as file:
                self._own(os.dup(file.fileno()))

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_descriptor": DupFd(self._descriptor)}
        state.pop("arrays", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own(state["_descriptor"].detach())

    def add_numbers(self, key: str, shape: tuple[int, ...], dtype: Any) -> None:
        place = _Place(self._end + -self._end % _ALIGNMENT, (self._rows, *shape), np.dtype(dtype))
        self._places[key] = place
        self._end = self._arrays_end = place.start + math.prod(place.shape) * place.dtype.itemsize

    def add_objects(self, key: str) -> None:
        self.add_numbers(key, (2,), np.int64)

    def write_numbers(self, key: str, row: int, values: Array) -> None:
        place = self._places[key]
        row_bytes = math.prod(place.shape[1:]) * place.dtype.itemsize
        self._write(place.start + row * row_bytes, values.astype(place.dtype).tobytes())

    def write_objects(self, key: str, row: int, values: list[Any], repeats: int = 1) -> None:
        """Each value is stored once, and fills `repeats` rows."""
        pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
        sizes = np.array([len(each) for each in pickles])
        spans = np.stack([self._end + starts_of(sizes), sizes], axis=1)
        self._write(self._end, b"".join(pickles))
        self._end += int(sizes.sum())
        self.write_numbers(key, row, spans.repeat(repeats, axis=0))

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The columns of numbers, read-only."""
        memory = mmap.mmap(self._descriptor, self._arrays_end, access=mmap.ACCESS_READ)
        return {
            key: np.ndarray(place.shape, place.dtype, memory, place.start)
            for key, place in self._places.items()
        }

    def objects(self, key: str, rows: Ids) -> Iterator[Any]:
        """Unlike a mapping, a read leaves no page of a large image in this process."""
        for start, size in self.arrays[key][rows].tolist():
            yield pickle.loads(os.pread(self._descriptor, size, start))

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _write(self, start: int, data: bytes) -> None:
        written = 0
        with self._writing():
            while written < len(data):
                written += os.pwrite(self._descriptor, memoryview(data)[written:], start + written)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"This rank's columns and embedded images cannot be written to {self._folder}: "
                f"{error}. Free some space there, or pass another cache_dir."
            ) from error
