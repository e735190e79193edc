"""Tar files in WebDataset's layout. Members are read where they lie, and never extracted.

The headers are parsed here rather than by `tarfile`, which takes ten times as long as all else.
"""

import array
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from evenfeed import checks
from evenfeed.arrays import ceil_div
from evenfeed.errors import FileError
from evenfeed.sources.files.base import Block, FileIndex
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES
from evenfeed.sources.files.records import CHUNK_BYTES, RecordFiles
from evenfeed.sources.files.store import File

_HEADER = 512
_END = bytes(_HEADER)
_FILES = b"0\x007"
_LINKS_AND_SPARSE = b"12S"
# The content of these describes the next member: GNU's long name, and pax's records.
_LONG_NAME = ord("L")
_PAX = ord("x")
_EXTENSIONS = b"LxKg"
_MOST_EXTENSION_BYTES = 16 << 20
_MEMBERS_BETWEEN_TICKS = 256


class _Member(NamedTuple):
    name: str
    kind: int
    start: int  # Its content begins here.
    size: int
    stop: int  # The next member's headers begin here.


class Tar(RecordFiles):
    """A sample is neighbouring members whose names are equal up to the first dot of the last part.

    `a/b.jpg` and `a/b.cls` give `{"__key__": "a/b", "jpg": bytes, "cls": bytes}`. Folders, hidden
    files and names without a dot are passed over.

    Args:
        paths: A file, folder, pattern or URL, or a list of them. Files may be compressed.
        max_member_bytes: A file with a larger member is refused.
        lanes: How many blocks a shuffle reads side by side. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decoded blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.
    """

    format = "tar"
    suffixes = ((*(".tar" + compressed for compressed in COMPRESSED_SUFFIXES), ".tgz"),)

    def __init__(
        self,
        paths: Any,
        *,
        max_member_bytes: int = 2 << 30,
        lanes: int | None = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self._largest = checks.integer("max_member_bytes", max_member_bytes, 1)
        super().__init__(paths, (self._largest,), lanes, cache_dir, cache_bytes, filesystem)

    def _parse(self, data: bytes, block: Block, row: int) -> Any:
        def read(start: int, size: int) -> bytes:
            return data[start : start + size]

        sample: dict[str, Any] = {}
        offset = 0
        while offset < len(data):
            member = _read_member(read, offset)
            if member is None:
                offset += _HEADER
                continue
            name, kind, start, size, offset = member
            key, suffix = _split_name(name)
            if suffix and kind in _FILES:
                sample["__key__"] = key
                sample[suffix] = data[start : start + size]
            elif suffix and kind in _LINKS_AND_SPARSE:
                raise ValueError(
                    f"{name} in {block.file} is a link or a sparse file, so its content is not "
                    "there. Write the file with `tar --dereference --hard-dereference`."
                )
        return sample

    def _find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        scanner = _Scanner(file, stream)
        starts = array.array("q")
        # These are the suffixes of each key so far, by which a sample that is torn apart shows.
        suffixes: dict[str, set[str]] = {}
        latest_key = None
        offset = end = count = 0
        while scanner.has_more(offset):
            member = scanner.member_at(offset)
            if member is None:
                # Tar files that were joined with `cat` go on after the zeros that end the first.
                offset += _HEADER
                continue
            if member.size > self._largest:
                raise FileError(
                    f"{member.name} in {file} has {member.size:,} bytes, more than "
                    f"max_member_bytes={self._largest:,}. Check the file, or raise that limit."
                )
            key, suffix = _split_name(member.name)
            if suffix and member.kind in _FILES + _LINKS_AND_SPARSE:
                known = suffixes.setdefault(key, set())
                if key != latest_key and known and suffix not in known:
                    raise FileError(
                        f"{member.name} in {file} does not follow the other members of its sample. "
                        "Write the file with `tar --sort=name`."
                    )
                if key != latest_key or suffix in known:
                    starts.append(offset)
                    known.clear()
                known.add(suffix)
                latest_key = key
                end = member.stop
            scanner.require_whole(member)
            offset = member.stop
            count += 1
            if count % _MEMBERS_BETWEEN_TICKS == 0 or member.size > CHUNK_BYTES:
                tick()
        scanner.require_end(offset)
        return FileIndex({}, np.append(np.array(starts, np.int64), end))


class _Scanner:
    """Reads a tar file's headers from first to last, and checks each."""

    def __init__(self, file: File, stream: Any) -> None:
        self._file = file
        self._stream = stream
        self._position = 0
        self._has_ended = True

    def has_more(self, offset: int) -> bool:
        self._skip_to(offset)
        return bool(self._stream.peek(1))

    def member_at(self, offset: int) -> _Member | None:
        try:
            member = _read_member(self._read, offset, verifies=True)
        except FileError:
            raise
        except ValueError as error:
            raise FileError(
                f"{self._file} is not a tar file, or is damaged or cut short: the header at byte "
                f"{offset:,} cannot be read ({error}). Copy it again, or leave it out."
            ) from error
        self._has_ended = member is None
        return member

    def require_whole(self, member: _Member) -> None:
        if member.stop > member.start and not self._read(member.stop - 1, 1):
            raise self._cut_short(f"within {member.name}, which begins at byte {member.start:,}")

    def require_end(self, offset: int) -> None:
        if not self._has_ended:
            raise self._cut_short(f"at byte {offset:,}, without the zeros that end a tar file")

    def _cut_short(self, place: str) -> FileError:
        return FileError(f"{self._file} is cut short {place}. Copy it again, or leave it out.")

    def _read(self, start: int, size: int) -> bytes:
        self._skip_to(start)
        data: bytes = self._stream.read(size)
        self._position += len(data)
        return data

    def _skip_to(self, offset: int) -> None:
        if self._position < offset and self._stream.seekable():
            self._position = self._stream.seek(offset)
        while self._position < offset:
            skipped = len(self._stream.read(min(offset - self._position, CHUNK_BYTES)))
            if not skipped:
                return
            self._position += skipped


def _read_member(
    read: Callable[[int, int], bytes], offset: int, *, verifies: bool = False
) -> _Member | None:
    """The member whose headers begin at `offset`, or None if there are zeros."""
    extended: dict[bytes, bytes] = {}
    while True:
        header = read(offset, _HEADER)
        if header == _END:
            return None
        if verifies:
            _verify(header)
        kind = header[156]
        size = _number(header[124:136])
        offset += _HEADER
        if kind not in _EXTENSIONS:
            break
        if size > _MOST_EXTENSION_BYTES:
            raise ValueError(f"it is extended by {size:,} bytes")
        if kind == _LONG_NAME:
            extended[b"path"] = read(offset, size).rstrip(b"\0")
        elif kind == _PAX:
            extended |= _pax_records(read(offset, size))
        offset += ceil_div(size, _HEADER) * _HEADER

    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    if extended:
        name = extended.get(b"path", name)
        size = int(extended.get(b"size", size))
        if size < 0:
            raise ValueError("its size is negative")
        if any(key.startswith(b"GNU.sparse") for key in extended):
            kind = ord("S")
    stop = offset + ceil_div(size, _HEADER) * _HEADER
    return _Member(name.decode(errors="surrogateescape"), kind, offset, size, stop)


def _verify(header: bytes) -> None:
    if len(header) < _HEADER:
        raise ValueError("the file ends there")
    # The low half of Adler-32 is 1 plus the sum of the bytes, and exact for up to 256 of them.
    parts = (header[:148], header[156:400], header[400:])
    total = sum((zlib.adler32(part) & 0xFFFF) - 1 for part in parts) + 8 * ord(" ")
    if header[148:156].strip(b" \0").lstrip(b"0") != b"%o" % total:
        raise ValueError("its checksum is wrong")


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


def _split_name(name: str) -> tuple[str, str]:
    """The key and the suffix, which is empty for a member that is no part of a sample."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or "__MACOSX/" in name:
        return name, ""
    return name[:dot], name[dot + 1 :].lower()
