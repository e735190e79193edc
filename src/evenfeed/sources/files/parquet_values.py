"""Takes samples and numbers from the Arrow data that Parquet is decoded into."""

import bisect
import itertools
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np

from evenfeed.sources.files.clients import import_pyarrow
from evenfeed.sources.files.columns import not_a_number
from evenfeed.sources.files.format import Samples
from evenfeed.sources.files.hive import Partition
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Array

# This turns one of Arrow's scalars into a sample's value.
_Convert = Callable[[Any], Any]
_AS_PYTHON: _Convert = methodcaller("as_py")


class RowGroup(Samples):
    def __init__(self, table: Any, partition: Partition, *, arrays: bool) -> None:
        super().__init__(table.num_rows)
        self._columns = [
            (name, *_converting(column, name)) if arrays else (name, column, _AS_PYTHON)
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        # Each sample begins as a copy of this, which has its keys in order.
        self._blank = {**dict.fromkeys(table.column_names), **partition}

    def order_keys(self, usual_names: list[str]) -> None:
        places = {name: place for place, name in enumerate(usual_names)}
        keys = sorted(self._blank, key=lambda name: places.get(name, len(places)))
        self._blank = {key: self._blank[key] for key in keys}

    def __getitem__(self, row: int) -> Any:
        sample = self._blank.copy()
        for name, column, convert in self._columns:
            sample[name] = convert(column[row])
        return sample


class _NumberLists:
    """Gives views of a column's lists, for a fifth of what Arrow's scalars would cost."""

    def __init__(self, column: Any) -> None:
        self._chunks = column.chunks
        self._starts = [0, *itertools.accumulate(map(len, self._chunks))]
        self._views: dict[int, tuple[Array, Array]] = {}

    def __getitem__(self, row: int) -> Array:
        number = bisect.bisect(self._starts, row) - 1
        if number not in self._views:
            chunk = self._chunks[number]
            self._views[number] = _view_of(chunk.offsets), _view_of(chunk.values)
        offsets, numbers = self._views[number]
        row -= self._starts[number]
        return numbers[offsets[row] : offsets[row + 1]]


def _converting(column: Any, name: str) -> tuple[Any, _Convert]:
    """Return what to index by row under `arrays=True`, and what turns that into the value."""
    types = import_pyarrow().types
    kind = column.type
    has_offsets = types.is_list(kind) or types.is_large_list(kind)
    if has_offsets and _is_number(kind.value_type):
        has_nulls = column.null_count or any(chunk.values.null_count for chunk in column.chunks)
        if not has_nulls:
            return _NumberLists(column), np.ndarray.copy
    return column, _with_arrays(kind, name)


def _view_of(numbers: Any) -> Array:
    """Arrow's own `to_numpy` would import pandas, which takes a third of a second."""
    types = import_pyarrow().types
    kind = numbers.type
    letter = "u" if types.is_unsigned_integer(kind) else "i"
    dtype = np.dtype(f"{'f' if types.is_floating(kind) else letter}{kind.bit_width // 8}")
    stored = numbers.buffers()[1] or b""
    return np.frombuffer(stored, dtype, len(numbers), numbers.offset * dtype.itemsize)


def _with_arrays(kind: Any, name: str) -> _Convert:
    """For values of that type in the column `name`. Lists of numbers may lie at any depth."""
    types = import_pyarrow().types
    if types.is_struct(kind):
        fields = {field.name: _with_arrays(field.type, name) for field in kind}
        if set(fields.values()) <= {_AS_PYTHON}:
            return _AS_PYTHON
        return _unless_null(lambda value: {key: each(value[key]) for key, each in fields.items()})
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return _AS_PYTHON
    if _is_number(kind.value_type) or types.is_boolean(kind.value_type):
        return _unless_null(lambda value: _as_array(value.values, name))
    each = _with_arrays(kind.value_type, name)
    if each is _AS_PYTHON:
        return _AS_PYTHON
    return _unless_null(lambda value: [each(item) for item in value.values])


def _unless_null(convert: _Convert) -> _Convert:
    return lambda value: convert(value) if value.is_valid else None


def _as_array(values: Any, name: str) -> Array:
    # NumPy would get NaN in the place of a null, and floats in the place of integers.
    if values.null_count:
        raise ValueError(
            f"A list in the column {name!r} has a null among its numbers, which an array cannot "
            "hold. Fill it in, or read the files without arrays=True."
        )
    # A copy can be changed by a transform, and does not keep the whole block mapped.
    return np.asarray(values.to_numpy(zero_copy_only=False, writable=True))


def numbers_of(column: Any, file: File, name: str) -> Array:
    """`column` has one stored column, which may lie within structs."""
    types = import_pyarrow().types
    while types.is_struct(column.type):
        [column] = column.flatten()
    if not _is_number(column.type):
        raise not_a_number(file, name, str(column.type))
    if column.null_count:
        raise not_a_number(file, name, "nulls")
    numbers = np.asarray(column.to_numpy())
    if numbers.dtype == np.uint64 and numbers.max(initial=0) >= 2**63:
        raise not_a_number(file, name, "integers beyond int64")
    return numbers


def _is_number(kind: Any) -> bool:
    types = import_pyarrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind))
