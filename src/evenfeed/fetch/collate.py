"""Default collation into NumPy arrays, written straight into memory that the engine supplies."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from evenfeed import tree
from evenfeed.arrays import Allocate, Array
from evenfeed.errors import SampleError
from evenfeed.fetch.copying import stack_past_cache

# For arrays below this many bytes, staging costs more than it saves.
LARGE = 64 << 10
# A longer list holds numbers, not images.
_LONGEST_LIST_STAGED = 16


class Unstacked(list[Any]):
    """A list in a sample, of any length, that is one value. A batch has a list of them."""


def collate(samples: Sequence[Any], allocate: Allocate) -> Any:
    """Stack arrays and numbers, keep containers as they are, and list everything else."""
    first = samples[0]
    if isinstance(first, np.ndarray):
        return _stack(samples, allocate)
    if isinstance(first, Staged):
        return collate_staged(samples, lambda column: collate(column, allocate))
    if isinstance(first, str | bytes | Unstacked):
        return list(samples)
    if isinstance(first, int | float | complex | np.generic):
        return _stack_numbers(samples)
    if isinstance(first, Mapping):
        _require_equal_lengths(samples)
        return {key: collate([sample[key] for sample in samples], allocate) for key in first}
    if isinstance(first, tuple | list):
        _require_equal_lengths(samples)
        columns = zip(*samples, strict=True)
        return tree.like(first, [collate(column, allocate) for column in columns])
    if dataclasses.is_dataclass(first):
        return collate_fields(samples, lambda column: collate(column, allocate))
    if hasattr(first, "__array__") or hasattr(first, "__array_interface__"):
        return _stack([np.asarray(sample) for sample in samples], allocate)
    return list(samples)


def stack_alike(arrays: Sequence[Array], allocate: Allocate) -> Array | None:
    """Stack arrays of one dtype; None if they have several, or no dimensions."""
    first = arrays[0]
    if first.ndim == 0 or first.dtype.hasobject:
        return None
    # Joining is much faster than np.stack on small arrays, but does not check the first axis.
    _require_equal_lengths(arrays)
    out = allocate((len(arrays), *first.shape), first.dtype)
    if stack_past_cache(arrays, out):
        return out
    joined = out.reshape(len(arrays) * len(first), *first.shape[1:])
    try:
        np.concatenate(arrays, out=joined, casting="no")
    except TypeError:
        return None
    return out


def collate_fields(samples: Sequence[Any], collate_column: Callable[[list[Any]], Any]) -> Any:
    """Collate dataclasses, without running a `__post_init__` that expects one sample."""
    names = [field.name for field in dataclasses.fields(samples[0])]
    columns = {name: collate_column([getattr(each, name) for each in samples]) for name in names}
    return tree.rebuild(samples[0], columns)


def _stack(arrays: Sequence[Array], allocate: Allocate) -> Array:
    if type(arrays[0]) is not np.ndarray and np.ma.isMaskedArray(arrays[0]):
        return np.ma.stack(arrays)
    stacked = stack_alike(arrays, allocate)
    return keep_integers(np.stack(arrays), arrays) if stacked is None else stacked


def keep_integers(array: Array, items: Sequence[Any]) -> Array:
    """`array`, which was made of `items`, or an exact one if NumPy has made floats of integers.

    It does that to integers on both sides of 2**63, such as hashes, and loses their low bits.
    """
    if array.dtype != np.float64 or not array.size or not all(map(_is_integral, items)):
        return array
    exact = np.array([np.asarray(item, object) for item in items], object).reshape(array.shape)
    exact = np.vectorize(int, [object])(exact)
    dtype = integer_type(exact.min(), exact.max())
    return np.asarray(exact.astype(dtype))


def integer_type(least: int, greatest: int) -> np.dtype[Any]:
    """One that holds these two, which is `object` if none of NumPy's does."""
    for limits in map(np.iinfo, (np.int64, np.uint64)):
        if limits.min <= least and greatest <= limits.max:
            return np.dtype(limits.dtype)
    return np.dtype(object)


def _is_integral(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return all(map(_is_integral, item))
    return isinstance(item, int) or getattr(getattr(item, "dtype", None), "kind", "") in ("i", "u")


def _stack_numbers(values: Sequence[Any]) -> Array:
    array = np.array(values)
    if array.dtype.kind == "f":
        return keep_integers(array, values)
    if array.dtype.hasobject and all(map(_is_integral, values)):
        return array
    if array.dtype.kind in "OUS" and array.dtype.kind != np.asarray(values[0]).dtype.kind:
        raise TypeError("numbers are mixed with values of other types")
    return array


def _require_equal_lengths(samples: Sequence[Any]) -> None:
    if len(set(map(len, samples))) > 1:
        raise ValueError("the samples differ in length")


# Staging


class Staged:
    """Takes the place in a sample of an array that is in its row of the batch already."""

    __slots__ = ("batch", "row", "shape")

    def __init__(self, batch: Any, row: int) -> None:
        self.batch = batch
        self.row = row
        self.shape = batch.shape[1:]


def collate_staged(column: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Any:
    if all(type(item) is Staged for item in column):
        return column[0].batch
    return collate([item.batch[item.row] if type(item) is Staged else item for item in column])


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


# Finding out why collation failed


def find_mismatch(samples: Sequence[Any], ids: Sequence[int]) -> SampleError | None:
    """An error that names the first place where a sample differs from the first one."""
    for sample, id in zip(samples[1:], ids[1:], strict=False):
        if difference := _compare(samples[0], sample, "sample"):
            return SampleError(
                f"Samples {ids[0]} and {id} cannot be stacked: {difference}. Make them alike in "
                "the dataset or a transform, or pass a collate_fn that pads them, such as "
                "evenfeed.Pad().",
                (ids[0], id),
            )
    return None


def _compare(first: Any, other: Any, path: str) -> str | None:
    if _form(first) != _form(other):
        return f"{path} has {_form(first)} in one and {_form(other)} in the other"
    other_parts = tree.children(other) or {}
    for key, part in (tree.children(first) or {}).items():
        access = f".{key}" if dataclasses.is_dataclass(first) else f"[{key!r}]"
        if difference := _compare(part, other_parts[key], path + access):
            return difference
    return None


def _form(value: Any) -> str:
    """What must be equal for values to stack."""
    if isinstance(value, Mapping):
        return f"keys [{', '.join(sorted(map(repr, value)))}]"
    if isinstance(value, tuple | list):
        return f"length {len(value)}"
    if isinstance(value, str | bytes):
        return "text"
    if isinstance(value, int | float | complex) or hasattr(value, "__array_interface__"):
        return f"shape {np.shape(value)}"
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"type {type(value).__name__}"
