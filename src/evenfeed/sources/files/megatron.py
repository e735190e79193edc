"""The `.idx` file that Megatron-LM, GPT-NeoX and fairseq write beside a `.bin` file of tokens."""

import struct
from typing import Any

import numpy as np

from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.store import File

_MAGIC = b"MMIDIDX\0\0"
_OLDER_MAGIC = b"TNTIDX\0\0"
# It holds the magic, the version, the code of the type, and the counts of sequences and documents.
_HEADER = struct.Struct("<9sQBQQ")
# The codes 6 and 7 are floats. Only fairseq and some forks of Megatron have 9 and 10.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def read_index(index: File, stream: Any) -> tuple[np.dtype[Any], int] | None:
    """The type and the count of the tokens, or None if this is some other program's index."""
    head = stream.read(_HEADER.size)
    if head.startswith(_OLDER_MAGIC):
        raise FileError(
            f'{index} is of the "lazy" or "cached" kind, whose tokens may be stored with 1 added. '
            "Write the data with --dataset-impl mmap, or move that file away and pass dtype."
        )
    magic, version, code, sequences, documents = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if any(head) and not _MAGIC.startswith(head[: len(_MAGIC)]):
        return None
    damage = DamagedError(f"{index} is cut short or damaged. Copy it again.")
    # fairseq has no documents, nor their count.
    start = _HEADER.size - 8
    if magic != _MAGIC or index.size < start:
        raise damage
    if version != 1 or code not in _TYPES:
        raise FileError(
            f"{index} has version {version} and the type code {code}, and only version 1 with "
            "integers is known. If it describes tokens, move it away and pass their dtype."
        )
    if index.size != start + 12 * sequences:
        start = _HEADER.size
        if index.size < start + 12 * sequences + 8 * documents:
            raise damage

    dtype = np.dtype(_TYPES[code])
    if not sequences:
        return dtype, 0
    # From `start`, it has each sequence's length as int32, and then each one's offset as int64.
    stream.seek(start + 4 * (sequences - 1))
    last_length = int.from_bytes(stream.read(4), "little")
    stream.seek(start + 4 * sequences + 8 * (sequences - 1))
    last_offset = int.from_bytes(stream.read(8), "little")
    return dtype, last_offset // dtype.itemsize + last_length
