"""Tells a kind of file by its first bytes, so that no format misreads another's.

Raw tokens may begin with any few bytes. So each signature goes on well past its magic number.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from evenfeed.errors import UnreadableError
from evenfeed.sources.files.compression import CODECS
from evenfeed.sources.files.store import File

HEAD_BYTES = 4096

_CONVERT = "Load it with its own library, and save its data in a format that evenfeed reads."
_DECOMPRESS = "Decompress it."
_DOWNLOAD = "Download the file itself."


class Kind(NamedTuple):
    """`confirms` is given the head and the size of a file whose head matches `signature`."""

    name: str
    signature: bytes
    remedy: str = _CONVERT
    confirms: Callable[[bytes, int], bool] = lambda head, size: True


def _decompresses(compression: str, head: bytes, size: int) -> bool:
    decompressor, error = CODECS[compression].begin()
    try:
        decompressor.decompress(head, 1 << 20)
    except error:
        return False
    return bool(decompressor.eof or size > len(head))


def _has_offsets(head: bytes, size: int) -> bool:
    """Such a file begins with its count of samples, where each begins, and its own size."""
    count, *offsets = np.frombuffer(head, "<u4", len(head) // 4).tolist()
    offsets = offsets[: count + 1]
    if not count or offsets[0] < 4 * (count + 2) or offsets != sorted(set(offsets)):
        return False
    if len(offsets) > count:
        return bool(offsets[-1] == size)
    return bool(offsets[-1] < size)


JSON = Kind(
    "JSON text", rb'[\[{\s]+"[ -~]{1,100}?"\s*:[ -~\s]{4}', "Tokenise it, or use JsonLines."
)
NUMPY = Kind("a NumPy array", rb"\x93NUMPY[\x01-\x03]\0", "Read it with Tokens.")
PARQUET = Kind("a Parquet file", rb"PAR1(\x15[\0\x02\x04\x06][\x15\x19]|.*PAR1\Z)", "Use Parquet.")
TAR = Kind("a tar file", rb".{257}ustar(\x0000|  \0)", "Use Tar, or extract it.")
WEB_PAGE = Kind("a web page", rb"(?i)\s*<(!doctype html|html[ >]|\?xml )", _DOWNLOAD)

_KINDS = (
    JSON,
    NUMPY,
    PARQUET,
    TAR,
    WEB_PAGE,
    Kind("a pointer of Git LFS", rb"version https://git-lfs", "Run `git lfs pull`."),
    Kind("compressed with gzip", rb"\x1f\x8b\x08", _DECOMPRESS, partial(_decompresses, "gzip")),
    Kind("compressed with zstd", rb"\x28\xb5\x2f\xfd", _DECOMPRESS, partial(_decompresses, "zstd")),
    Kind("compressed with zstd", rb"[\x50-\x5f]\x2a\x4d\x18..\0\0.*\x28\xb5\x2f\xfd", _DECOMPRESS),
    Kind("compressed with bzip2", CODECS["bzip2"].signature.pattern, _DECOMPRESS),
    Kind("compressed with xz", rb"\xfd7zXZ\0\0[\0\x01\x04\x0a]", _DECOMPRESS),
    Kind("compressed with lzma", rb"\x5d\0\0..\xff{8}\0", _DECOMPRESS),
    Kind("compressed with LZ4", rb"\x04\x22\x4d\x18[\x40-\x7d][\x40\x50\x60\x70]", _DECOMPRESS),
    Kind("a 7z archive", rb"7z\xbc\xaf\x27\x1c\0", "Extract it."),
    Kind(
        "a zip archive, as np.savez and torch.save write",
        rb"PK\x03\x04[\0-\x3f][\0\x03]..[\0\x08\x09\x0c\x0e\x5d]\0.{16}[^\0]\0..[^\0-\x1f]",
        "Extract it, or load it with its own library and save its data in another format.",
    ),
    Kind(
        "a pickle",
        # This is a frame, a list or dict, a class's name, or the number that torch.save puts first.
        rb"\x80([\x04\x05]\x95...\0{5}[^\0]|[\x02\x03]([\]}]q\0|c[\w.]+\n\w+\n)|\x02\x8a\x0al\xfc\x9c)",
    ),
    Kind("a safetensors file", rb'....\0{4}\{\s*"[^"\0]*"\s*:\s*\{'),
    Kind("an HDF5 file", rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n"),
    Kind("an Arrow file", rb"ARROW1\0\0|FEA1\0{4}|\xff{4}...\0[\x04-\x20]\0\0\0"),
    Kind("an SQLite database", rb"SQLite format 3\0"),
    Kind("a GGUF file", rb"GGUF[\x01-\x03]\0\0\0"),
    Kind("a packed file of LitGPT", rb"LITPKDS"),
    Kind("a chunk of LitData or a shard of MDS", rb"...\0.{8}", _CONVERT, _has_offsets),
    Kind(
        "the index of Megatron's or fairseq's tokens",
        rb"MMIDIDX\0\0|TNTIDX\0\0",
        "Pass the .bin file beside it to Tokens, as the pattern *.bin does.",
    ),
)


def refuse_other_kinds(file: File, head: bytes, wanted: str, *accepted: Kind) -> None:
    """`wanted` says what the file should be. It may also be of one of the `accepted` kinds."""
    head = head[:HEAD_BYTES]
    for kind in _KINDS:
        is_match = kind not in accepted and re.match(kind.signature, head, re.DOTALL)
        if is_match and kind.confirms(head, file.size):
            raise UnreadableError(f"{file} is {kind.name}, not {wanted}. {kind.remedy}")
