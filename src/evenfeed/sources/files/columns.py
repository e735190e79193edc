"""One number for each sample of a source, kept in the cache and mapped from there."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, FileError
from evenfeed.sources.files.cache import Cache, name_of, read_table, write_heading, write_table
from evenfeed.sources.files.parallel import for_each_file
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Array


def map_column(
    cache: Cache, files: list[File], names: list[str], read: Callable[[File], Array]
) -> Array:
    """The numbers of all files, end to end. Each file's are kept under its name in `names` too."""

    def load(number: int) -> Array:
        entry = cache.get(names[number], lambda sink: write_table(sink, {}, read(files[number])))
        return read_table(entry)[1]

    def measure(number: int, report: Callable[[int], None]) -> tuple[int, bool]:
        numbers = load(number)
        return len(numbers), numbers.dtype.kind == "f"

    def join(sink: Any) -> None:
        has_floats = any(is_float for _, is_float in found)
        dtype = np.dtype(np.float64 if has_floats else np.int64)
        write_heading(sink, {}, dtype, (sum(count for count, _ in found),))
        for number in range(len(files)):
            sink.write(load(number).astype(dtype).view(np.uint8))

    name = name_of("column", names)
    entry = cache.find(name)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the files.
        found = for_each_file("Reading a column of", files, measure)
        entry = cache.get(name, join)
    return read_table(entry)[1]


def number_in(sample: Any, name: str, file: File, row: int) -> int | float:
    if isinstance(sample, Exception):
        raise FileError(f"The column {name!r} cannot be read: {sample}") from sample
    try:
        value = _look_up(sample, name)
    except _Missing as missing:
        raise FileError(
            f"{file}, row {row}, has no column {name!r}: {missing}. Check the name. A dot leads "
            'into a dict or a JSON member, as in "json.duration".'
        ) from None
    if isinstance(value, np.number):
        value = value.item()
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    raise not_a_number(file, name, f"{value!r:.40} in row {row}")


class _Missing(Exception):
    """The message says what is there instead."""


def _look_up(holder: Any, name: str) -> Any:
    """A key may have dots of its own, so the longest one that begins `name` is taken."""
    if not isinstance(holder, Mapping):
        raise _Missing(f"{holder!r:.40} has no keys")
    key = name
    while key not in holder:
        key, dot, _ = key.rpartition(".")
        if not dot:
            raise _Missing(f"the keys are {list(holder)!r:.200}")
    value = holder[key]
    # A member of a tar file is bytes, and a number by itself is JSON too.
    if isinstance(value, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if key == name:
        return value
    return _look_up(value, name.removeprefix(f"{key}."))


def not_a_number(file: File, name: str, found: str) -> FileError:
    return FileError(
        f"The column {name!r} of {file} holds {found}, and must have one number for each sample. "
        "Name another column, or write the files with such a one."
    )


def check_columns(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
    listed = list(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ConfigError(f"columns must list one or more names, or be None, not {columns!r:.100}.")
    return list(dict.fromkeys(listed))
