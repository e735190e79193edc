"""Decodes a Parquet row group in parts, so that a huge one needs little memory.

A footer gives sizes before decoding, and counts each text of a dictionary once however many rows
repeat it. So the longest text has to be found out, or to be bounded by the size of its column.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

from evenfeed.arrays import ceil_div
from evenfeed.sources.files.limits import require_modest_size
from evenfeed.sources.files.store import import_pyarrow

_PART_BYTES = 16 << 20
_MOST_PART_ROWS = 1 << 16
# A part may be this many times larger if all of its rows repeat the longest text, which is rare.
_WORST_CASE = 8
_ROWS_TO_PROBE = 256
_REPEATING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
# In Thrift's compact form: the kind of page, two sizes, perhaps a checksum, and how many values.
_DICTIONARY_HEADER = re.compile(
    rb"\x15\x04(?:\x15[\x80-\xff]*[\0-\x7f]){2,3}[\x3c\x4c]\x15([\x80-\xff]{0,4}[\0-\x7f])"
)
_BYTES_PER_VALUE = 4
# This much goes to the cache and not into memory, and a constant prompt in each row can need it.
_DECODED_BYTES_ALLOWED = 1 << 30
_REMEDY = "write it with smaller row groups, or with no dictionary and no compression"


def open_parquet(stream: Any, footer: Any = None, **options: Any) -> Any:
    import_pyarrow()
    from pyarrow import parquet

    return parquet.ParquetFile(
        stream,
        metadata=footer,
        buffer_size=_PART_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def leaves_by_name(parquet: Any) -> dict[str, list[int]]:
    """The stored columns under each name. A flat name may hold dots, and so may look nested."""
    leaves: dict[str, list[int]] = {}
    for leaf, path in enumerate(parquet.reader.column_paths):
        for depth in range(1, len(path) + 1):
            leaves.setdefault(".".join(path[:depth]), []).append(leaf)
    return leaves


def decode(
    stream: Any, footer: Any, number: int, columns: list[str] | None, name: str
) -> Iterator[Any]:
    """The record batches of a row group, which `name` stands for in messages."""
    stream = _Replaying(stream)
    parquet = open_parquet(stream, footer)
    group = footer.row_group(number)
    chunks = [group.column(leaf) for leaf in range(group.num_columns)]
    stored = sum(chunk.total_compressed_size for chunk in chunks)
    leaves = list(range(len(chunks)))
    if columns is not None:
        by_name = leaves_by_name(parquet)
        leaves = [leaf for column in columns for leaf in by_name.get(column, [])]

    values = sum(chunks[leaf].num_values for leaf in leaves)
    size = sum(chunks[leaf].total_uncompressed_size for leaf in leaves) + _BYTES_PER_VALUE * values
    require_modest_size(name, size, stored, _REMEDY)
    size += sum(_repeated_bytes(stream, footer, number, leaf) for leaf in leaves)
    require_modest_size(f"A row of {name}", size // group.num_rows, stored, _REMEDY)
    stream.replay()

    parts = max(ceil_div(size, _PART_BYTES), 1)
    rows = min(ceil_div(group.num_rows, parts), _MOST_PART_ROWS)
    decoded = 0
    for part in parquet.reader.iter_batches(rows, [number], leaves, use_threads=False):
        decoded += part.get_total_buffer_size()
        require_modest_size(name, decoded, stored, _REMEDY, _DECODED_BYTES_ALLOWED)
        yield part


def _repeated_bytes(stream: Any, footer: Any, number: int, leaf: int) -> int:
    """How much to allow for the values that a column stores once and gives many times."""
    group = footer.row_group(number)
    chunk = group.column(leaf)
    if "BYTE_ARRAY" not in chunk.physical_type or _REPEATING_ENCODINGS.isdisjoint(chunk.encodings):
        return 0
    # No value is longer than its column. Probing is slow for the usual one, which repeats nothing.
    per_value: int = chunk.total_uncompressed_size // _WORST_CASE
    repeats: int = chunk.num_values
    if repeats * per_value > _PART_BYTES:
        repeats -= _distinct_values(stream, chunk)
    if repeats * per_value <= _PART_BYTES:
        return max(repeats, 0) * per_value

    # pyarrow gives the whole dictionary with the first value, but cannot make one of deltas.
    has_deltas = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    probe = open_parquet(stream, footer, read_dictionary=[] if has_deltas else [leaf])
    for part in probe.reader.iter_batches(_ROWS_TO_PROBE, [number], [leaf], use_threads=False):
        if size := _bytes_of_value(part.column(0)):
            return int(chunk.num_values * size)
    return 0


def _distinct_values(stream: Any, chunk: Any) -> int:
    """The size of a column's dictionary, or 0 if it has none."""
    stream.seek(start_of(chunk))
    # This is what pyarrow will read first.
    header = _DICTIONARY_HEADER.match(stream.read(min(chunk.total_compressed_size, _PART_BYTES)))
    if header is None:
        return 0
    # Each byte has seven bits of the number, and the lowest bit of all is its sign.
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1])) >> 1


def start_of(chunk: Any) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


def _bytes_of_value(array: Any) -> int:
    """How much to allow for each value of an array that has one leaf. 0 if it has none."""
    pyarrow = import_pyarrow()
    from pyarrow import compute

    if isinstance(array, pyarrow.ExtensionArray):
        return _bytes_of_value(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return _bytes_of_value(array.field(0))
    if isinstance(array, pyarrow.DictionaryArray):
        sizes = compute.binary_length(array.dictionary).to_numpy()
        return int(len(sizes) and max(sizes.mean(), sizes.max() / _WORST_CASE, 1))
    if array.type.num_fields:
        return _bytes_of_value(array.values)
    values = len(array) - array.null_count
    return int(values and array.get_total_buffer_size() // values)


class _Replaying(io.RawIOBase):
    """Keeps what is read until `replay`, so that a column that was probed is fetched only once."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._kept: dict[tuple[int, int], bytes] = {}
        self._keeps = True

    def replay(self) -> None:
        self._keeps = False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        start = self._stream.tell()
        data = self._kept.pop((start, size), None) or self._stream.read(size)
        self._stream.seek(start + len(data))
        if self._keeps:
            self._kept[start, size] = data
        return data
