"""Parquet files. A block is a row group, which a node decodes once into Arrow's own format."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, FileError
from evenfeed.sources.files.base import Block, FileDataset, FileIndex, OpenBlock
from evenfeed.sources.files.store import File, import_pyarrow

# A row group is read and decoded in parts of about this size, so that a huge one needs no more.
_PART_BYTES = 16 << 20
_MOST_PART_ROWS = 1 << 16
_FOOTERS_KEPT = 64


class Parquet(FileDataset):
    """A sample is a dict of one row's columns, as Python values.

    Args:
        paths: A file, folder, pattern or URL, or a list of them.
        columns: The names of those to read. None reads all.
        lanes: How many row groups a shuffle reads side by side. None shuffles uniformly.
        cache_dir: Where indexes and decoded row groups are kept.
        cache_bytes: The most that the row groups may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.
    """

    format = "Parquet"
    suffixes = ((".parquet", ".parq", ".pq"),)

    def __init__(
        self,
        paths: Any,
        *,
        columns: Iterable[str] | None = None,
        lanes: int | None = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self._columns = _check_columns(columns)
        self._footers: dict[File, Any] = {}
        super().__init__(paths, (self._columns,), lanes, cache_dir, cache_bytes, filesystem)
        # Files may have their columns in different orders, and samples should not.
        self._names = self._columns or []
        if self._length and not self._names:
            self._names = self._block(0).file_index.facts["names"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_footers": {}}

    def _scan(self, file: File, report: Callable[[int], None]) -> FileIndex:
        if not file.size:
            return FileIndex({}, np.zeros(0, np.int64))
        with self._reading(file, "in its footer", retries=True) as parquet:
            footer = parquet.metadata
            names = parquet.schema_arrow.names
            leaves = [parquet.schema.column(leaf).path for leaf in range(footer.num_columns)]
        for wanted in self._columns or ():
            is_nested = "." in wanted and any(
                f"{leaf}.".startswith(f"{wanted}.") for leaf in leaves
            )
            # pyarrow would leave an unknown column out without a word.
            if footer.num_rows and not (wanted in names or is_nested):
                raise FileError(f"{file} has no column {wanted!r}. Choose among {names}.")
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        return FileIndex({"names": names}, np.array(rows, np.int64))

    def _block_sizes(self, file: File, index: FileIndex) -> list[int]:
        return [rows for rows in index.table.tolist() if rows]

    def _uses_cache(self, file: File, index: FileIndex) -> bool:
        return True

    def _write_block(self, block: Block, sink: Any, *, retries: bool) -> None:
        group = int(np.flatnonzero(block.file_index.table)[block.number])
        with self._reading(block.file, f"in row group {group}", retries=retries) as parquet:
            size = max(parquet.metadata.row_group(group).total_byte_size, 1)
            rows = min(max(block.rows * _PART_BYTES // size, 1), _MOST_PART_ROWS)
            parts = parquet.iter_batches(rows, [group], self._columns, use_threads=False)
            first = next(parts)
            written = 0
            with import_pyarrow().ipc.new_stream(sink, first.schema) as writer:
                for part in itertools.chain([first], parts):
                    writer.write_batch(part)
                    written += len(part)
            if written != block.rows:
                raise ValueError(f"it has {written:,} rows, and the footer says {block.rows:,}")
        # pyarrow would keep each thread's freed buffers, which doubles a worker's memory.
        import_pyarrow().default_memory_pool().release_unused()

    def _open_block(self, block: Block, cached: memoryview | None) -> OpenBlock:
        pyarrow = import_pyarrow()
        return _RowGroup(list(pyarrow.ipc.open_stream(pyarrow.py_buffer(cached))), self._names)

    @contextlib.contextmanager
    def _reading(self, file: File, place: str, *, retries: bool) -> Iterator[Any]:
        pyarrow = import_pyarrow()
        from pyarrow import parquet

        with file.open(buffered=False, retries=retries) as stream:
            try:
                opened = parquet.ParquetFile(
                    stream,
                    metadata=self._footers.get(file),
                    buffer_size=_PART_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                if len(self._footers) >= _FOOTERS_KEPT:
                    self._footers = {}
                self._footers[file] = opened.metadata
                yield opened
            except FileError:
                raise
            except (OSError, ValueError, StopIteration, pyarrow.ArrowException) as error:
                raise FileError(
                    f"{file} is not Parquet, or is cut short or damaged {place}: {error}\n"
                    "Copy it again, or leave it out."
                ) from error


class _RowGroup(OpenBlock):
    def __init__(self, parts: list[Any], usual_names: list[str]) -> None:
        names = parts[0].schema.names
        places = {name: place for place, name in enumerate(usual_names)}
        in_order = sorted(range(len(names)), key=lambda i: places.get(names[i], len(places)))
        self._parts = [[(names[i], part.column(i)) for i in in_order] for part in parts]
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def sample(self, row: int) -> Any:
        part = bisect.bisect_right(self._starts, row) - 1
        row -= self._starts[part]
        return {name: column[row].as_py() for name, column in self._parts[part]}


def _check_columns(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
    listed = list(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ConfigError(f"columns must list one or more names, or be None, not {columns!r:.100}.")
    return list(dict.fromkeys(listed))
