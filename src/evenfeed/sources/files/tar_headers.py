"""Parses a tar file's headers, and judges the zeros between them.

`tarfile` is not used, because it takes ten times as long as all else.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.kinds import HEAD_BYTES, TAR, refuse_other_kinds
from evenfeed.sources.files.records import CHUNK_BYTES
from evenfeed.sources.files.store import File

BLOCK = 512
SPARSE = ord("S")
_ZEROS = bytes(BLOCK)
# The content of these describes the next member: GNU's long names, and pax's records.
_LONG_NAME = ord("L")
_PAX = b"xX"
_EXTENSIONS = b"LKxX"
_MOST_EXTENSION_BYTES = 16 << 20
# One read brings the headers of many small members, and little of a large one.
_WINDOW_BYTES = 16 << 10

# An archive ends with two blocks of zeros, and then as many as fill its last record. These are the
# blocks in a record. Go's and Rust's libraries have 1, and tar and Python 20, unless told more.
_END_BLOCKS = 2
_USUAL_RECORD = 20
_LARGEST_RECORD = 8192


class Member(NamedTuple):
    name: str
    kind: int
    start: int  # Its content begins here.
    size: int
    stop: int  # The next member's headers begin here.


class Scanner:
    """Reads a tar file's headers from first to last, and checks each."""

    def __init__(self, file: File, stream: Any) -> None:
        self._file = file
        self._stream = stream
        # These are the bytes that were read last, from `_start` to the stream's position.
        self._window = b""
        self._start = 0

    def members(self) -> Iterator[tuple[int, Member]]:
        """Each member, after the byte at which its headers begin."""
        self._require_tar(self._stream.peek(HEAD_BYTES))
        offset = start = zeros = 0
        last_block = _ZEROS
        while self._read(offset, 1):
            member = self._member_at(offset)
            if member is None:
                offset += BLOCK
                zeros += 1
                if zeros > _END_BLOCKS + _LARGEST_RECORD:
                    raise self._has_hole(offset, zeros)
                continue
            if zeros:
                if not _ends_joined_archive((offset - start) // BLOCK, zeros):
                    raise self._has_hole(offset, zeros)
                start = offset
                zeros = 0
            yield offset, member
            last_block = self._read(member.stop - BLOCK, BLOCK) if member.size else _ZEROS
            if len(last_block) < BLOCK:
                raise self._cut_short(
                    f"within {member.name}, which begins at byte {member.start:,}"
                )
            offset = member.stop
        if offset and not zeros:
            raise self._cut_short(f"at byte {offset:,}, without the zeros that end a tar file")
        if not _ends_last_archive((offset - start) // BLOCK, zeros, last_block):
            raise self._has_hole(offset, zeros)

    def _require_tar(self, head: bytes) -> None:
        header = head[:BLOCK]
        if not any(header) or header[257:262] == b"ustar" or _has_right_checksum(header):
            return
        refuse_other_kinds(self._file, head, "a tar file", TAR)
        # A header that is cut short still has the zeros after its name.
        if len(header) == BLOCK or b"\0" not in header:
            raise FileError(
                f"{self._file} is not a tar file: it does not begin with a header, nor as gzip, "
                "zstd, bzip2 or xz do. Check the file, or leave it out."
            )

    def _member_at(self, offset: int) -> Member | None:
        try:
            return read_member(self._read, offset, verifies=True)
        except FileError:
            raise
        except OverflowError as error:
            raise FileError(
                f"The member at byte {offset:,} of {self._file} has {error}. Write it with "
                "`tar --no-xattrs`."
            ) from None
        except ValueError as error:
            raise DamagedError(
                f"{self._file} is damaged or cut short: the header at byte {offset:,} cannot be "
                f"read ({error}). Copy it again."
            ) from error

    def _cut_short(self, place: str) -> DamagedError:
        return DamagedError(f"{self._file} is cut short {place}. Copy it again.")

    def _has_hole(self, stop: int, zeros: int) -> DamagedError:
        return DamagedError(
            f"{self._file} has zeros from byte {stop - zeros * BLOCK:,} that are not the usual end "
            "of an archive. If members are missing, as in an unfinished download, copy it again. "
            "If `tar -A` or `tar -b` left them, extract it with `tar -xi` and write it anew."
        )

    def _read(self, start: int, size: int) -> bytes:
        """No read begins before the one that came before it."""
        at = start - self._start
        if at + size <= len(self._window):
            return self._window[at : at + size]
        self._skip(at - len(self._window))
        more: bytes = self._stream.read(max(size, _WINDOW_BYTES))
        self._window = self._window[at:] + more
        self._start = start
        return self._window[:size]

    def _skip(self, count: int) -> None:
        if count > 0 and self._stream.seekable():
            self._stream.seek(count, os.SEEK_CUR)
            return
        while count > 0 and (skipped := self._stream.read(min(count, CHUNK_BYTES))):
            count -= len(skipped)


def _ends_joined_archive(blocks: int, zeros: int) -> bool:
    """Lost pages would often pass for the end of a record of any other size."""
    padding = zeros - _END_BLOCKS
    return padding == 0 or (0 < padding < _USUAL_RECORD and blocks % _USUAL_RECORD == 0)


def _ends_last_archive(blocks: int, zeros: int, last_block: bytes) -> bool:
    """Some record explains any zeros, so beyond the usual one, only powers of two are believed.

    Not even those are if the zeros begin within the last member, which ends with `last_block`.
    """
    padding = zeros - _END_BLOCKS
    # This is the largest power of two that divides it.
    record = blocks & -blocks
    return padding < _USUAL_RECORD or (padding < record and last_block != _ZEROS)


def read_member(
    read: Callable[[int, int], bytes], offset: int, *, verifies: bool = False
) -> Member | None:
    """The member whose headers begin at `offset`, or None if there are zeros."""
    first = offset
    extended: dict[bytes, bytes] = {}
    while True:
        header = read(offset, BLOCK)
        if header == _ZEROS and offset == first:
            return None
        if verifies and len(header) < BLOCK:
            raise ValueError("the file ends there")
        if verifies and not _has_right_checksum(header):
            raise ValueError("its checksum is wrong")
        kind = header[156]
        size = _number(header[124:136])
        offset += BLOCK
        if kind not in _EXTENSIONS:
            break
        if offset + size - first > _MOST_EXTENSION_BYTES:
            raise OverflowError(f"more than {_MOST_EXTENSION_BYTES >> 20} MiB of headers")
        if kind == _LONG_NAME:
            extended[b"path"] = read(offset, size).rstrip(b"\0")
        elif kind in _PAX:
            extended |= _pax_records(read(offset, size))
        offset += size + -size % BLOCK

    if kind == SPARSE and header[482]:
        # GNU's map of a sparse file goes on in further blocks, and each says if another follows.
        while any(read(offset, BLOCK)[504:505]):
            offset += BLOCK
        offset += BLOCK
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    if extended:
        name = extended.get(b"path", name)
        size = int(extended.get(b"size", size))
        if size < 0:
            raise ValueError("its size is negative")
        if any(key.startswith(b"GNU.sparse") for key in extended):
            kind = SPARSE
            name = extended.get(b"GNU.sparse.name", name)
    stop = offset + size + -size % BLOCK
    return Member(name.decode(errors="surrogateescape"), kind, offset, size, stop)


def _has_right_checksum(header: bytes) -> bool:
    # Begun at 0, the low half of Adler-32 is the sum of the bytes, and exact for up to 256 of them.
    first = zlib.adler32(header[:148] + b"        " + header[156:256], 0) & 0xFFFF
    second = zlib.adler32(header[256:], 0) & 0xFFFF
    return header[148:156].strip(b" \0").lstrip(b"0") == b"%o" % (first + second)


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        # GNU writes a size of 8 GiB or more in base 256.
        return int.from_bytes(field[1:])
    return abs(int(field.strip(b" \0") or b"0", 8))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each record is its own length, a space, and `key=value` on a line."""
    records = {}
    start = 0
    while start < len(data):
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if stop <= space:
            raise ValueError("a pax record has no length")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        records[key] = value
        start = stop
    return records
