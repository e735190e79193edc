"""Fields that are joined along their first axis, such as the images of a packed row.

The key says so, and not the value. So the values are plain arrays, and the mark outlasts a
transform that replaces one or copies the dict.
"""

import functools
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evenfeed.util import small_floats
from evenfeed.util.arrays import Allocate


class Carried(str):
    """The key of a field that a sample may lack."""

    __slots__ = ()


class Joined(Carried):
    """Its values are joined along their first axis."""

    __slots__ = ()


class PerToken(Carried):
    """Its values have an item for each token, and a sample that lacks one has zeros."""

    __slots__ = ()


class JoinError(ValueError):
    """Its message says all, so the values need not be compared to explain it."""


_MARKS = frozenset((Joined, PerToken))


def has_carried(row: Mapping[Any, Any]) -> bool:
    return not _MARKS.isdisjoint(map(type, row))


def with_plain_keys(batch: dict[Any, Any]) -> dict[Any, Any]:
    """For the batches of frameworks: `torch.load`, for one, would refuse the marks' classes."""
    if not has_carried(batch):
        return batch
    return {str(key) if type(key) in _MARKS else key: value for key, value in batch.items()}


def column_of(rows: Sequence[Mapping[Any, Any]], key: Any) -> list[Any]:
    """Return each row's value. A row that lacks a joined one gives None."""
    if not isinstance(key, Carried):
        return [row[key] for row in rows]
    if isinstance(key, Joined):
        return [row.get(key) for row in rows]
    zeros = np.zeros_like(np.asarray(next(row[key] for row in rows if key in row)))
    return [row.get(key, zeros) for row in rows]


def is_lacking(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def as_items(value: Any) -> Any:
    """Return an array whose first axis counts the items. A single number is one item."""
    # NumPy would make an array of a PIL image, whose first axis would be its height.
    if isinstance(value, list | tuple | numbers.Number) or hasattr(value, "ndim"):
        try:
            array = small_floats.as_array(value)
        except (ValueError, TypeError) as error:
            raise JoinError(f"its items do not make one array ({error})") from error
        if small_floats.holds_plain_numbers(array):
            return array if array.ndim else array.reshape(1)
    raise JoinError(f"{value!r:.60} is not an array of numbers")


def join(column: Sequence[Any], allocate: Allocate = np.empty, padding: Any = None) -> Any:
    """Join values along their first axis. Other axes may differ only if there is `padding`."""
    parts = [as_items(value) for value in column if not is_lacking(value)]
    parts = [part for part in parts if len(part)] or parts[:1]
    if not parts:
        return np.empty(0, np.int64)
    shapes = sorted({tuple(part.shape[1:]) for part in parts})
    if len(set(map(len, shapes))) > 1 or (len(shapes) > 1 and padding is None):
        raise JoinError(f"items of the shapes {shapes[0]} and {shapes[-1]} cannot be joined")

    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    if any(map(small_floats.is_small_tensor, parts)):
        parts = as_tensors(parts)
        joined = parts[0].new_empty(shape)
    else:
        joined = allocate(shape, np.result_type(*{part.dtype for part in parts}))
    if len(shapes) > 1:
        joined[...] = padding
    start = 0
    for part in parts:
        joined[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return joined


def as_tensors(arrays: Sequence[Any]) -> list[Any]:
    """Return tensors of one dtype, which holds all of these arrays' values."""
    torch = sys.modules["torch"]
    tensors = list(map(small_floats.for_torch, arrays))
    types = {tensor.dtype for tensor in tensors if tensor.numel()}
    dtype = functools.reduce(torch.promote_types, types or {tensors[0].dtype})
    return [tensor.to(dtype) for tensor in tensors]
