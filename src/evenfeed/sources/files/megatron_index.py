"""The `.idx` file that Megatron-LM, GPT-NeoX and fairseq write beside a `.bin` file of tokens."""

import struct
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Array, Ids

_MAGIC = b"MMIDIDX\0\0"
_OLDER_MAGIC = b"TNTIDX\0\0"
# It holds the magic, the version, the code of the type, and the counts of sequences and documents.
_HEADER = struct.Struct("<9sQBQQ")
# The codes 6 and 7 are floats. Only fairseq and some forks of Megatron have 9 and 10.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


class Header(NamedTuple):
    """What an index says of itself. Three tables follow one another from the byte `start`.

    They hold each sequence's length as int32, each one's offset in the `.bin` file as int64, and
    the marks: each document's first sequence as int64, and then the count of sequences.
    """

    dtype: str
    start: int
    sequences: int
    marks: int | None  # fairseq has none, so each of its sequences is a document.
    tokens: int = 0

    @property
    def documents(self) -> int:
        return self.sequences if self.marks is None else self.marks - 1

    @property
    def end(self) -> int:
        return self.start + 12 * self.sequences + 8 * (self.marks or 0)

    def read_lengths(self, stream: Any, first: int, stop: int) -> Array:
        return _read_entries(stream, self.start, "<i4", first, stop)

    def read_offsets(self, stream: Any, first: int, stop: int) -> Ids:
        return _read_entries(stream, self.start + 4 * self.sequences, "<i8", first, stop)

    def read_marks(self, stream: Any, first: int, stop: int) -> Ids:
        if self.marks is None:
            return np.arange(first, stop)
        return _read_entries(stream, self.start + 12 * self.sequences, "<i8", first, stop)


def read_header(index: File, stream: Any) -> Header | None:
    """Return None if this is some other program's index."""
    head = stream.read(_HEADER.size)
    if head.startswith(_OLDER_MAGIC):
        raise FileError(
            f'{index} is of the "lazy" or "cached" kind, whose tokens may be stored with 1 added. '
            "Write the data with --dataset-impl mmap, or move that file away and pass dtype to "
            "Tokens."
        )
    magic, version, code, sequences, marks = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if any(head) and not _MAGIC.startswith(head[: len(_MAGIC)]):
        return None
    # fairseq has no documents, nor their count.
    start = _HEADER.size - 8
    if magic != _MAGIC or index.size < start:
        raise _damage(index)
    if version != 1 or code not in _TYPES:
        raise FileError(
            f"{index} has version {version} and the type code {code}, and only version 1 with "
            "integers is known. If it describes tokens, move it away and pass dtype to Tokens."
        )
    header = Header(_TYPES[code], start, sequences, None)
    if index.size != header.end:
        header = header._replace(start=_HEADER.size, marks=marks)
    if index.size < header.end:
        raise _damage(index)
    if not sequences:
        return header
    last_length = header.read_lengths(stream, sequences - 1, sequences).item()
    last_offset = header.read_offsets(stream, sequences - 1, sequences).item()
    return header._replace(tokens=last_offset // np.dtype(header.dtype).itemsize + last_length)


def require_plain_documents(index: File, stream: Any, header: Header) -> None:
    """Raise if reading the documents would pass over something that the pair holds."""
    if index.size > header.end:
        raise FileError(
            f"{index} goes on after its tables, as a multimodal index does, whose sequences are "
            "not all text. Megatron reads only text. If this is text, copy the file again."
        )
    count = header.documents
    ends = [*header.read_marks(stream, 0, 1), *header.read_marks(stream, count, count + 1)]
    if count < 0 or ends != [0, header.sequences]:
        raise DamagedError(
            f"{index} has sequences that are in no document. Copy it again, or write it again "
            "with a call of end_document() after each document."
        )
    if header.sequences and header.read_offsets(stream, 0, 1) != 0:
        raise _damage(index)


def read_bounds(index: File, stream: Any, header: Header, first: int, stop: int) -> Ids:
    """Return the byte at which each of these documents begins, and then the end of the last."""
    marks = header.read_marks(stream, first, stop + 1)
    if (np.diff(marks, prepend=0, append=header.sequences) < 0).any():
        raise _damage(index)
    itemsize = np.dtype(header.dtype).itemsize
    size = header.tokens * itemsize
    low, high = int(marks[0]), int(marks[-1])
    lengths = header.read_lengths(stream, low, high)
    offsets = header.read_offsets(stream, low, min(high + 1, header.sequences))
    if high == header.sequences:
        offsets = np.append(offsets, size)
    # An index has no checksum, but its offsets and its lengths say the same thing twice.
    steps = np.diff(offsets, prepend=0, append=size)
    if (steps < 0).any() or (steps[1:-1] != lengths.astype(np.int64) * itemsize).any():
        raise _damage(index)
    return offsets[marks - low]


def _read_entries(stream: Any, table_start: int, dtype: str, first: int, stop: int) -> Array:
    itemsize = np.dtype(dtype).itemsize
    stream.seek(table_start + first * itemsize)
    return np.frombuffer(stream.read((stop - first) * itemsize), dtype)


def _damage(index: File) -> DamagedError:
    return DamagedError(f"{index} is cut short or damaged. Copy it again.")
