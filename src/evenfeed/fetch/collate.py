"""Default collation into NumPy arrays, written straight into memory that the engine supplies."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import WorkerError
from evenfeed.fetch import fields
from evenfeed.fetch.copying import stack_past_cache
from evenfeed.fetch.fields import WHOLE, FieldError, is_array, is_record, map_fields
from evenfeed.fetch.joining import Joined, has_carried, join
from evenfeed.util import small_floats, tree
from evenfeed.util.arrays import Allocate, Array

# For arrays below this many bytes, staging costs more than it saves.
LARGE = 64 << 10
# A longer list holds numbers, not images.
_LONGEST_LIST_STAGED = 16
# From here on, float64 does not hold every integer.
_FIRST_ROUNDED = np.float64(2**53)


def collate(samples: Sequence[Any], allocate: Allocate) -> Any:
    """Stack arrays and numbers, keep containers as they are, and list everything else."""
    first = samples[0]
    if type(first) is Staged:
        return collate_staged(samples, lambda column: collate(column, allocate))
    if not fields.has_one_type(samples):
        if set(map(type, samples)) <= {bool, int, float}:
            return as_exact_array(samples)
        fields.require_alike(samples)
        if any(map(is_array, samples)):
            return stack_mixed(samples)

    if isinstance(first, np.ndarray):
        return _stack(samples, allocate)
    if type(first) is int:
        return stack_integers(samples)
    if isinstance(first, WHOLE):
        return list(samples)
    if isinstance(first, fields.CONTAINERS) or is_record(first):
        parts = map_fields(samples, partial(_collate_field, allocate))
        return parts if isinstance(first, fields.MAPPINGS) else tree.rebuild(first, parts)
    if isinstance(first, int | float | complex | np.generic):
        return np.array(samples)
    if is_array(first):
        return _stack([np.asarray(sample) for sample in samples], allocate)
    return list(samples)


def _collate_field(allocate: Allocate, key: Any, column: Sequence[Any]) -> Any:
    if type(key) is Joined:
        return small_floats.for_numpy(join(column, allocate))
    return collate(column, allocate)


def stack_integers(values: Sequence[int]) -> Array:
    try:
        return np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return as_exact_array(values)


def stack_alike(arrays: Sequence[Array], allocate: Allocate) -> Array | None:
    """Stack arrays of one dtype; None if they have several, or no dimensions."""
    first = arrays[0]
    if first.ndim == 0 or first.dtype.hasobject:
        return None
    # Joining is much faster than np.stack on small arrays, but does not check the first axis.
    fields.require_equal_lengths(arrays)
    out = allocate((len(arrays), *first.shape), first.dtype)
    if stack_past_cache(arrays, out):
        return out
    joined = out.reshape(len(arrays) * len(first), *first.shape[1:])
    try:
        np.concatenate(arrays, out=joined, casting="no")
    except TypeError:
        return None
    return out


def _stack(arrays: Sequence[Array], allocate: Allocate) -> Array:
    stacked = None if _is_masked(arrays[0]) else stack_alike(arrays, allocate)
    if stacked is not None:
        return stacked
    if len({array.dtype.kind for array in arrays}) > 1:
        fields.require_alike(arrays)
    return stack_mixed(arrays)


def stack_mixed(values: Sequence[Any]) -> Array:
    """Stack numbers, lists and arrays of one shape, in a dtype that holds them all."""
    stacked = as_exact_array(values)
    if any(map(_is_masked, values)):
        return np.ma.array(stacked, mask=np.ma.stack(values).mask)
    return stacked


def _is_masked(value: Any) -> bool:
    # Importing `np.ma` takes time, which plain arrays are spared.
    is_subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    return is_subclass and np.ma.isMaskedArray(value)


def as_exact_array(items: Sequence[Any]) -> Array:
    """As `np.array`, which would make floats of integers on both sides of 2**63, such as hashes.

    Beside real floats no dtype holds a large integer, and that is an error.
    """
    array = np.array(items)
    if array.dtype.kind not in "fc" or not array.size:
        return array
    if all(map(_is_integral, items)):
        exact: Array = np.vectorize(int, [object])(np.array(items, object))
        for limits in map(np.iinfo, (np.int64, np.uint64)):
            if limits.min <= exact.min() and exact.max() <= limits.max:
                return exact.astype(limits.dtype)
        return exact
    is_large = np.abs(array) >= _FIRST_ROUNDED
    if is_large.any() and any(map(_is_integral, np.array(items, object)[is_large])):
        raise ValueError("some integers are too large to stand beside floats")
    return array


def _is_integral(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return all(map(_is_integral, item))
    return isinstance(item, int) or np.asarray(item).dtype.kind in "biu"


# Staging


class Staged:
    """Takes the place in a sample of an array that is in its row of the batch already."""

    __slots__ = ("batch", "row")

    def __init__(self, batch: Any, row: int) -> None:
        self.batch = batch
        self.row = row


def collate_staged(column: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Any:
    """Collate a column whose first row is staged. No later row is staged unless that one is."""
    if fields.has_one_type(column):
        return column[0].batch
    values = [item.batch[item.row] if type(item) is Staged else item for item in column]
    try:
        return collate(values)
    except WorkerError:
        raise
    except Exception as error:
        # The message describes the arrays, and not what took their place.
        raise FieldError((), values, error) from None


class Staging:
    """Copies each large array into its row of one batch as soon as its sample exists.

    The array is then still in the cache, and its memory is free for the next sample to reuse.
    Collecting all samples first would write each to main memory, in fresh pages, and read it back.
    """

    def __init__(self, empty_batch: Callable[[Any], Any]) -> None:
        """`empty_batch(array)` makes room for a batch of such arrays, or returns None."""
        self._empty_batch = empty_batch
        self._batches_by_path: dict[tuple[Any, ...], tuple[type, Any]] = {}
        self._first_row_owners: list[weakref.ref[Any]] = []
        self._row = -1

    @property
    def helped(self) -> bool:
        """Whether any memory was freed. Views of what the dataset keeps gain nothing here."""
        return any(owner() is None for owner in self._first_row_owners)

    def take(self, sample: Any) -> Any:
        """The next row's sample, with its large arrays moved out."""
        self._row += 1
        if self._batches_by_path or self._row == 0:
            return self._walk(sample, ())
        return sample

    def _walk(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind is dict and has_carried(value):
            return value  # Its large arrays are not stacked.
        if kind is dict:
            return {key: self._walk(item, (*path, key)) for key, item in value.items()}
        if kind in (tuple, list) and len(value) <= _LONGEST_LIST_STAGED:
            return kind(self._walk(item, (*path, i)) for i, item in enumerate(value))
        if self._row == 0 and (batch := self._empty_batch(value)) is not None:
            self._batches_by_path[path] = kind, batch
            self._first_row_owners.append(weakref.ref(_owner_of_memory(value)))

        if path not in self._batches_by_path:
            return value
        staged_kind, batch = self._batches_by_path[path]
        if kind is not staged_kind or (value.shape, value.dtype) != (batch.shape[1:], batch.dtype):
            return value
        batch[self._row] = value
        return Staged(batch, self._row)


def _owner_of_memory(array: Any) -> Any:
    base = getattr(array, "base" if isinstance(array, np.ndarray) else "_base")
    return base if isinstance(base, type(array)) else array
