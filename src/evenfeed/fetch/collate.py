"""Default collation into NumPy arrays, written straight into memory that the engine supplies."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenfeed.fetch.staging import Staged, collate_staged

Array = NDArray[Any]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

# Below this many bytes, malloc reuses memory well and a copy costs next to nothing.
SMALL = 16 << 10


def collate(samples: Sequence[Any], allocate: Allocate) -> Any:
    """Stack arrays and numbers, keep containers as they are, and list everything else."""
    first = samples[0]
    if isinstance(first, np.ndarray):
        return _stack(samples, allocate)
    if isinstance(first, Staged):
        return collate_staged(samples, lambda column: collate(column, allocate))
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, int | float | complex | np.generic):
        return _numbers(samples)
    if isinstance(first, Mapping):
        _require_equal_lengths(samples)
        return {key: collate([sample[key] for sample in samples], allocate) for key in first}
    if isinstance(first, tuple | list):
        _require_equal_lengths(samples)
        return like(first, [collate(column, allocate) for column in zip(*samples, strict=True)])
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
    joined = out.reshape(len(arrays) * len(first), *first.shape[1:])
    try:
        np.concatenate(arrays, out=joined, casting="no")
    except TypeError:
        return None
    return out


def _stack(arrays: Sequence[Array], allocate: Allocate) -> Array:
    if type(arrays[0]) is not np.ndarray and np.ma.isMaskedArray(arrays[0]):
        return np.ma.stack(arrays)
    stacked = stack_alike(arrays, allocate)
    return np.stack(arrays) if stacked is None else stacked


def collate_fields(samples: Sequence[Any], collate_column: Callable[[list[Any]], Any]) -> Any:
    """Collate dataclasses, without running a `__post_init__` that expects one sample."""
    batch = copy.copy(samples[0])
    for field in dataclasses.fields(batch):
        column = collate_column([getattr(sample, field.name) for sample in samples])
        object.__setattr__(batch, field.name, column)
    return batch


def like(model: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """`items` in a list, tuple or named tuple, whichever `model` is."""
    if isinstance(model, list):
        return items
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _numbers(values: Sequence[Any]) -> Array:
    array = np.array(values)
    if array.dtype.kind in "OUS" and array.dtype.kind != np.asarray(values[0]).dtype.kind:
        raise TypeError("numbers are mixed with values of other types")
    return array


def _require_equal_lengths(samples: Sequence[Any]) -> None:
    if len(set(map(len, samples))) > 1:
        raise ValueError("the samples differ in length")
