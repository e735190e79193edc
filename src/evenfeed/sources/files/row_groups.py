"""Decodes a Parquet row group in parts, so that a huge one needs little memory.

A footer counts each text of a dictionary once, however many rows repeat it. So the first part has
few rows, and each later one is sized by the bytes that the one before really took.
"""

from collections.abc import Iterator
from typing import Any

from evenfeed.sources.files.clients import import_pyarrow
from evenfeed.sources.files.limits import DECOMPRESSED, PARQUET_DECODED, PARQUET_VALUES

_PART_BYTES = 16 << 20
_FIRST_PART_VALUES = 16
# Rows may grow all at once. This is lowered for a group that is compressed to less than a quarter,
# since a small file can then hold a very long text.
_MOST_PART_ROWS = 1024
_USUAL_COMPRESSION = 4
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
    parquet = open_parquet(stream, footer)
    group = footer.row_group(number)
    chunks = [group.column(leaf) for leaf in range(group.num_columns)]
    leaves = list(range(len(chunks)))
    if columns is not None:
        by_name = leaves_by_name(parquet)
        leaves = [leaf for column in columns for leaf in by_name.get(column, [])]

    stored = sum(chunk.total_compressed_size for chunk in chunks)
    size = max(sum(chunks[leaf].total_uncompressed_size for leaf in leaves), 1)
    DECOMPRESSED.require(name, size, stored, _REMEDY)
    PARQUET_VALUES.require(name, sum(chunks[leaf].num_values for leaf in leaves), stored, _REMEDY)
    per_row = {leaf: chunks[leaf].num_values // group.num_rows for leaf in leaves}
    for leaf, values in per_row.items():
        # A part has at least one row, and a list in it may repeat a long text countless times.
        if values * chunks[leaf].total_uncompressed_size > DECOMPRESSED.most(stored):
            row_bytes = values * _mean_text_bytes(stream, footer, number, leaf)
            DECOMPRESSED.require(f"{name}, in each row,", row_bytes, stored, _REMEDY)

    by_compression = _MOST_PART_ROWS * _USUAL_COMPRESSION * stored // size
    most = max(min(_MOST_PART_ROWS, by_compression, _PART_BYTES * group.num_rows // size), 1)
    first = max(_FIRST_PART_VALUES // max([1, *per_row.values()]), 1)
    reader = parquet.reader
    decoded = 0
    for part in reader.iter_batches(min(first, most), [number], leaves, use_threads=False):
        taken = max(sum(map(_own_bytes, part.columns)), 1)
        decoded += taken
        PARQUET_DECODED.require(name, decoded, stored, _REMEDY)
        reader.set_batch_size(min(_PART_BYTES * len(part) // taken + 1, most))
        yield part


def _own_bytes(column: Any) -> int:
    """Every part of a categorical column comes with all of the categories."""
    is_categorical = isinstance(column, import_pyarrow().DictionaryArray)
    return int((column.indices if is_categorical else column).get_total_buffer_size())


def _mean_text_bytes(stream: Any, footer: Any, number: int, leaf: int) -> int:
    """Of those in a column's dictionary, or 0 if it has none."""
    types = import_pyarrow().types
    chunk = footer.row_group(number).column(leaf)
    if chunk.physical_type != "BYTE_ARRAY" or "DELTA" in str(chunk.encodings):
        return 0
    reader = open_parquet(stream, footer, read_dictionary=[leaf]).reader
    parts = reader.iter_batches(_MOST_PART_ROWS, [number], [leaf], use_threads=False)
    array = next(parts).column(0)
    while array.type.num_fields:
        array = array.field(0) if types.is_struct(array.type) else array.values
    if not types.is_dictionary(array.type):
        return 0
    return int(array.dictionary.nbytes // max(len(array.dictionary), 1))
