"""One number for each sample of a source, kept in the cache and mapped from there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.errors import FileError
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
    if not isinstance(sample, dict) or name not in sample:
        raise FileError(f"{file}, row {row}, has no column {name!r}. Check the name.")
    value = sample[name]
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    raise not_a_number(file, name, f"{value!r:.40} in row {row}")


def not_a_number(file: File, name: str, found: str) -> FileError:
    return FileError(
        f"The column {name!r} of {file} holds {found}, and must have one number for each sample. "
        "Name another column, or write the files with such a one."
    )
