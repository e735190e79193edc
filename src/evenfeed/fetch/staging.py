"""Copies each large array into its row of the batch as soon as its sample exists.

The array is then still in the cache, and its memory is free for the next sample to reuse.
Collecting all samples first would write each to main memory, in fresh pages, and read it back.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LARGE = 64 << 10  # bytes; below this the walk costs more than it saves
_LONGEST_WALKED = 16  # a longer list holds numbers, not images


class Staged:
    """Stands in a sample for an array that is in its place already."""

    __slots__ = ("batch", "row", "shape")

    def __init__(self, batch: Any, row: int) -> None:
        self.batch, self.row, self.shape = batch, row, batch.shape[1:]


def collate_staged(column: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Any:
    if all(type(item) is Staged for item in column):
        return column[0].batch
    return collate([item.batch[item.row] if type(item) is Staged else item for item in column])


class Staging:
    """For one batch. `empty_batch(array)` makes room for arrays like it, or returns None."""

    def __init__(self, empty_batch: Callable[[Any], Any]) -> None:
        self._empty_batch = empty_batch
        self._batches: dict[tuple[Any, ...], tuple[type, Any]] = {}  # by path within a sample
        self._owners: list[weakref.ref[Any]] = []  # of the first row's memory
        self._row = -1

    @property
    def helped(self) -> bool:
        """Whether any memory was freed. Views of what the dataset keeps gain nothing here."""
        return any(owner() is None for owner in self._owners)

    def take(self, sample: Any) -> Any:
        """The next row's sample, with its large arrays moved out."""
        self._row += 1
        return self._walk(sample, ()) if self._batches or self._row == 0 else sample

    def _walk(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self._walk(item, (*path, key)) for key, item in value.items()}
        if kind in (tuple, list) and len(value) <= _LONGEST_WALKED:
            return kind(self._walk(item, (*path, i)) for i, item in enumerate(value))
        if self._row == 0 and (batch := self._empty_batch(value)) is not None:
            self._batches[path] = kind, batch
            self._owners.append(weakref.ref(_owner(value)))

        if path not in self._batches:
            return value
        staged_kind, batch = self._batches[path]
        if kind is not staged_kind or (value.shape, value.dtype) != (batch.shape[1:], batch.dtype):
            return value
        batch[self._row] = value
        return Staged(batch, self._row)


def _owner(array: Any) -> Any:
    base = array.base if isinstance(array, np.ndarray) else array._base
    return base if isinstance(base, type(array)) else array
