"""Parquet files. A block is a row group, which a node decodes once into Arrow's own format."""

import contextlib
import copy
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from evenfeed.errors import DamagedError, FileError, UnreadableError
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.clients import import_pyarrow
from evenfeed.sources.files.columns import check_columns, not_a_number, number_in
from evenfeed.sources.files.decoder import OpenBlock
from evenfeed.sources.files.format import Block, FileIndex, Format, Identity, Samples
from evenfeed.sources.files.hive import partitions_of
from evenfeed.sources.files.kinds import HEAD_BYTES, PARQUET, refuse_other_kinds
from evenfeed.sources.files.limits import ROWS
from evenfeed.sources.files.listing import list_files
from evenfeed.sources.files.parquet_values import RowGroup, numbers_of
from evenfeed.sources.files.portions import PortionReader
from evenfeed.sources.files.row_groups import decode, leaves_by_name, open_parquet
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.util.arrays import Array, Ids
from evenfeed.util.recent import Recent

_FOOTERS_KEPT = 64
_SMALL_FOOTER_BYTES = 32 << 10
_SMALL_GROUP_BYTES = 4 << 20
_MAGIC = b"PAR1"
_ENCRYPTED_MAGIC = b"PARE"
# A file ends with its footer's length and the magic, and the next one begins with the magic.
_JOINT = re.compile(rb"\0PAR1PAR1")
_MOST_BYTES_TO_SEARCH = 4 << 20
_BYTES_OF_NUMBERS = {"INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8}
# pyarrow raises the same classes for these as for damage.
_NOT_DAMAGE = re.compile(r"(?i)not (yet )?(implemented|supported|built)|unsupported|crypt")


class Parquet(Files):
    """A sample is a dict of one row's columns, as Python values.

    Folders with names such as `lang=en` give columns too, unless a file has that column itself.

    Args:
        paths: A file, folder, pattern or URL, or a list of them.
        columns: The names of those to read. None reads all.
        arrays: Whether lists of numbers come as NumPy arrays, which is far quicker for long ones.
        lanes: How many row groups a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and decoded row groups are kept.
        cache_bytes: The most that the row groups may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, pyarrow.parquet
        >>> table = pyarrow.table({"text": ["Hello"], "score": [3]})
        >>> pyarrow.parquet.write_table(table, "part-0.parquet")
        >>> evenfeed.Parquet("part-*.parquet", columns=["text"])[0]
        {'text': 'Hello'}
    """

    suffixes = ((".parquet", ".parq", ".pq"),)

    def __init__(
        self,
        paths: Any,
        *,
        columns: Iterable[str] | None = None,
        arrays: bool = False,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        # A library that is missing is named now, and workers that fork have it already.
        import_pyarrow()
        self._columns = check_columns(columns)
        format = ParquetFormat(self._columns, arrays=arrays)
        super().__init__(
            paths,
            format,
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )
        # Files may have their columns in different orders, and samples should not.
        self._names = self._columns or []

    def with_arrays(self) -> Self:
        """A copy with `arrays=True`, which takes the same states and shares the cache."""
        other = copy.copy(self)
        decoder = self._decoder.for_format(ParquetFormat(self._columns, arrays=True))
        other._decoder = decoder  # noqa: SLF001
        other._portions = PortionReader(self.listed, decoder)  # noqa: SLF001
        return other

    def _inspect(self, first: Block, rows_by_file: Ids) -> None:
        self._names = self._columns or first.facts["names"]

    def _open(self, number: int) -> OpenBlock:
        opened = super()._open(number)
        # A scan must not depend on another file, so only reading by id follows the first one.
        if isinstance(opened.samples, RowGroup):
            opened.samples.order_keys(self._names)
        return opened


class ParquetFormat(Format):
    def __init__(self, columns: list[str] | None, *, arrays: bool) -> None:
        self._columns = columns
        self._arrays = arrays
        self._footers: Recent[Any] = Recent(_FOOTERS_KEPT)

    def identify(self) -> Identity:
        conversions = ("arrays",) if self._arrays else ()
        return Identity("Parquet file(s)", ("Parquet", self._columns), conversions)

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        files = list_files(paths, filesystem, Parquet.suffixes)
        partitions = partitions_of(files, self._columns or ())
        for file, partition in zip(files, partitions, strict=True):
            wanted = [key for key in partition if self._columns is None or key in self._columns]
            if wanted:
                file.surroundings = {key: partition[key] for key in wanted}
        return files

    def trusts_released(self, index: FileIndex) -> bool:
        # A name that only begins those of flat columns was taken for a nested one.
        return set(self._columns or ()) <= set(index.facts.get("names", ()))

    def index(self, stream: OpenFile) -> FileIndex:
        file = stream.listed
        if not file.size:
            return FileIndex({}, np.zeros(0, np.int64))
        # A footer's own schema is not asked for. The two would then wait for the garbage collector.
        with _as_file_errors(file, "in its footer"):
            parquet = _open_whole(file, stream.sparing)
            footer = parquet.metadata
            names = parquet.schema_arrow.names
            leaves = leaves_by_name(parquet)
            known = {*leaves, *(file.surroundings or ())}
        # A large footer is kept only by a process that goes on to read its file.
        if footer.serialized_size <= _SMALL_FOOTER_BYTES:
            self._footers.recall(file, lambda: footer)
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        ROWS.require(file, sum(rows), file.size, "split it into several files")
        for wanted in (self._columns or names) if sum(rows) else ():
            if wanted not in known:
                raise UnreadableError(f"{file} has no column {wanted!r}. Choose among {names}.")
            if names.count(wanted) > 1:
                raise UnreadableError(
                    f"{file} has several columns named {wanted!r}, and a sample can hold only one. "
                    "Rename them, or pass columns= without that name."
                )
        chosen = [leaf for name in self._columns or names for leaf in leaves.get(name, [])]
        facts = {"names": names, "bytes": _bytes_by_group(footer, chosen)}
        return FileIndex(facts, np.array(rows, np.int64))

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        return [rows for rows in index.table.tolist() if rows]

    def decoded_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        if not len(sizes):
            return sizes
        # An index of an earlier version lacks them, and must not lead to another count of lanes.
        facts = index.facts
        if "bytes" not in facts:
            with file.open() as stream:
                facts = self.index(stream).facts
        return np.array(facts["bytes"], np.int64)[index.table > 0]

    def span_of(self, block: Block) -> tuple[int, int]:
        # Its columns lie apart, and `fetch` finds them by the footer.
        return 0, block.file.size

    def uses_cache(self, file: File, index: FileIndex) -> bool:
        return True

    def fetch(self, block: Block, sink: Any, *, retries: bool) -> None:
        group = int(np.flatnonzero(block.file_index.table)[block.number])
        file = block.file
        with _reading(file, f"in row group {group}", retries=retries) as stream:
            footer = self._footers.recall(file, lambda: open_parquet(stream).metadata)
            parts = decode(stream, footer, group, self._columns, f"Row group {group} of {file}")
            first = next(parts)
            written = decoded = 0
            with import_pyarrow().ipc.new_stream(sink, first.schema) as writer:
                for part in itertools.chain([first], parts):
                    writer.write_batch(part)
                    written += len(part)
                    decoded += part.get_total_buffer_size()
            if written != block.rows:
                raise ValueError(f"it has {written:,} rows, and the footer says {block.rows:,}")
        # pyarrow would keep each thread's freed buffers, which doubles a worker's memory. Those of
        # a small group are kept, since fresh pages would cost as much as decoding it.
        if decoded > _SMALL_GROUP_BYTES:
            import_pyarrow().default_memory_pool().release_unused()

    def decode(self, block: Block) -> Samples:
        pyarrow = import_pyarrow()
        table = pyarrow.ipc.open_stream(pyarrow.py_buffer(block.map())).read_all()
        partition = block.file.surroundings or {}
        opened = RowGroup(table, partition, arrays=self._arrays)
        opened.order_keys(self._columns or [])
        return opened

    def read_column(self, file: File, index: FileIndex, name: str) -> Array:
        groups = np.flatnonzero(index.table).tolist()
        if not groups:
            return np.zeros(0, np.int64)
        with _reading(file, f"in the column {name!r}", retries=True) as stream:
            parquet = open_parquet(stream)
            leaves = leaves_by_name(parquet).get(name, [])
            if not leaves:
                partition = file.surroundings or {}
                return np.full(index.table.sum(), number_in(partition, name, file, 0))
            if len(leaves) > 1:
                raise not_a_number(file, name, f"{len(leaves)} fields")
            found = []
            for group in groups:
                place = f"Row group {group} of {file}"
                for part in decode(stream, parquet.metadata, group, [name], place):
                    found.append(numbers_of(part.column(0), file, name))
            numbers = np.concatenate(found)
            if len(numbers) != index.table.sum():
                raise ValueError(f"it has {len(numbers):,} rows, which the footer does not say")
        return numbers


@contextlib.contextmanager
def _reading(file: File, place: str, *, retries: bool) -> Iterator[Any]:
    with file.open(buffered=False, retries=retries) as stream, _as_file_errors(file, place):
        yield stream


@contextlib.contextmanager
def _as_file_errors(file: File, place: str) -> Iterator[None]:
    """What pyarrow raises meanwhile becomes a `FileError`."""
    pyarrow = import_pyarrow()
    try:
        yield
    except (FileError, MemoryError):
        raise
    except (OSError, ValueError, StopIteration, pyarrow.ArrowException) as error:
        is_beyond = isinstance(error, NotImplementedError | pyarrow.ArrowCapacityError)
        if is_beyond or _NOT_DAMAGE.search(str(error)):
            raise UnreadableError(
                f"pyarrow cannot read what {file} has {place}: {error}\nUpgrade pyarrow, or "
                "write the file again with the usual options."
            ) from error
        raise DamagedError(
            f"{file} is cut short or damaged {place}: {error}\nCopy it again."
        ) from error


def _open_whole(file: File, stream: Any) -> Any:
    """Open a file that is Parquet, and that its footer describes all of."""
    try:
        parquet = open_parquet(stream)
    except FileError:
        raise
    except (OSError, ValueError) as error:
        stream.seek(0)
        head = stream.read(HEAD_BYTES)
        if head.startswith(_MAGIC) or not any(head):
            raise
        if head.startswith(_ENCRYPTED_MAGIC):
            raise UnreadableError(f"{file} is encrypted. Write it again without that.") from error
        refuse_other_kinds(file, head, "Parquet", PARQUET)
        raise UnreadableError(f"{file} is not Parquet. Check the file, or leave it out.") from error

    # If files were joined, the last one's footer leads to the first one's data. What that leaves
    # over is as long as all but the last file, and a little more if pages are indexed.
    footer = parquet.metadata
    left_over = file.size - footer.serialized_size - 8 - _end_of_data(footer)
    if left_over > 0:
        start = stream.seek(max(left_over - _MOST_BYTES_TO_SEARCH, 0))
        if _JOINT.search(stream.read(left_over + len(_MAGIC) - start)):
            raise UnreadableError(
                f"{file} is several Parquet files that were joined, as by `cat`, which Parquet "
                "does not allow. Pass the files that it was made of."
            )
    return parquet


def _bytes_by_group(footer: Any, leaves: list[int]) -> list[int]:
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [sum(_decoded_bytes_of(group.column(leaf)) for leaf in leaves) for group in groups]


def _decoded_bytes_of(chunk: Any) -> int:
    """A footer gives the size with dictionaries, which for numbers may be far too low."""
    width = _BYTES_OF_NUMBERS.get(chunk.physical_type, 0)
    return int(max(chunk.total_uncompressed_size, width * chunk.num_values))


def _end_of_data(footer: Any) -> int:
    end = len(_MAGIC)
    if footer.num_row_groups:
        group = footer.row_group(footer.num_row_groups - 1)
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            end = max(end, start + chunk.total_compressed_size)
    return end
