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
# This gives a column's value in one row.
_Take = Callable[[int], Any]


class RowGroup(Samples):
    def __init__(self, table: Any, partition: Partition, *, arrays: bool) -> None:
        super().__init__(table.num_rows)
        self._arrays = arrays
        self._parts = table.to_batches()
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        self._columns_by_part: dict[int, list[tuple[str, _Take]]] = {}
        # Each sample begins as a copy of this, which has its keys in order.
        self._blank = {**dict.fromkeys(table.column_names), **partition}

    def order_keys(self, usual_names: list[str]) -> None:
        places = {name: place for place, name in enumerate(usual_names)}
        keys = sorted(self._blank, key=lambda name: places.get(name, len(places)))
        self._blank = {key: self._blank[key] for key in keys}

    def __getitem__(self, row: int) -> Any:
        part = bisect.bisect(self._starts, row) - 1
        row -= self._starts[part]
        sample = self._blank.copy()
        for name, take in self._columns_by_part.get(part) or self._open_part(part):
            sample[name] = take(row)
        return sample

    def _open_part(self, number: int) -> list[tuple[str, _Take]]:
        part = self._parts[number]
        columns = self._columns_by_part[number] = [
            (name, _taker(column, name, self._arrays))
            for name, column in zip(part.schema.names, part.columns, strict=True)
        ]
        return columns


def _taker(column: Any, name: str, arrays: bool) -> _Take:
    """The usual types are read from Arrow's buffers, since its scalars are slow to make."""
    take = _taker_from_buffers(column, name, arrays)
    if take is None:
        convert = _with_arrays(column.type, name) if arrays else _AS_PYTHON
        return lambda row: convert(column[row])
    if not column.null_count:
        return take
    bits = memoryview(column.buffers()[0]).cast("B")
    first = column.offset
    return lambda row: take(row) if bits[(first + row) // 8] >> (first + row) % 8 & 1 else None


def _taker_from_buffers(column: Any, name: str, arrays: bool) -> _Take | None:
    """None for any other type. What it gives for a null means nothing."""
    types = import_pyarrow().types
    kind = column.type
    if _is_plain_number(kind):
        return _numbers_in(column).__getitem__
    if types.is_string(kind) or types.is_large_string(kind):
        text = memoryview(column.buffers()[2] or b"")
        ends = _offsets_in(column, is_large=types.is_large_string(kind))
        return lambda row: str(text[ends[row] : ends[row + 1]], "utf-8")
    if types.is_list(kind) or types.is_large_list(kind):
        if not _is_plain_number(kind.value_type) or column.values.null_count:
            return None
        numbers = np.asarray(_numbers_in(column.values))
        ends = _offsets_in(column, is_large=types.is_large_list(kind))
        if arrays:
            return lambda row: numbers[ends[row] : ends[row + 1]].copy()
        return lambda row: numbers[ends[row] : ends[row + 1]].tolist()
    # Arrow's scalar refuses fields of one name, of which a dict would lose all but one.
    if types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        fields = [(each.name, _taker(column.field(each.name), name, arrays)) for each in kind]
        return lambda row: {key: take(row) for key, take in fields}
    return None


def _is_plain_number(kind: Any) -> bool:
    """Python has no type for a half float."""
    return _is_number(kind) and not import_pyarrow().types.is_float16(kind)


def _numbers_in(column: Any) -> memoryview:
    """Arrow's own `to_numpy` would import pandas, which takes a third of a second."""
    types = import_pyarrow().types
    kind = column.type
    letter = "u" if types.is_unsigned_integer(kind) else "i"
    if types.is_floating(kind):
        letter = "f"
    return _view_of(column, np.dtype(f"{letter}{kind.bit_width // 8}"), len(column))


def _offsets_in(column: Any, *, is_large: bool) -> memoryview:
    return _view_of(column, np.dtype(np.int64 if is_large else np.int32), len(column) + 1)


def _view_of(column: Any, dtype: np.dtype[Any], count: int) -> memoryview:
    stored = column.buffers()[1] or b""
    return np.frombuffer(stored, dtype, count, column.offset * dtype.itemsize).data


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
