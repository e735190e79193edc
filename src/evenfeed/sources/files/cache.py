"""A folder of entries that are made once, by whichever process comes first, and then mapped.

An entry is written under another name first, so nobody sees half of one. It is never replaced,
since NFS cannot replace a file that another node has mapped. Only its owner can read it. If the
folder cannot be written, the entry is made in memory instead.
"""

import contextlib
import errno
import hashlib
import io
import json
import logging
import os
import re
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed.sources.files.locks import locked, touching
from evenfeed.util.arrays import Array
from evenfeed.util.mapping import map_file, map_range

# A maker writes an entry's bytes to the file object that it is given.
Maker = Callable[[Any], object]

# This is part of every entry's name. Raise it when the bytes of any kind of entry change.
VERSION = 1

_TRAILER = struct.Struct("<QQ")  # It holds the length and the CRC-32 of what comes before it.
_CHUNK_BYTES = 1 << 20
_USAGE = "evenfeed-usage"
_LOCK = ".lock"
_APPENDED = ".appended"
# The folder may hold other files too, and only these are ever removed.
_ENTRY = re.compile(r"v\d+-[0-9a-f]{32}")
_UNFINISHED = re.compile(rf"{_ENTRY.pattern}(\.[0-9a-f]{{8}}\.part|\.lock)")
_MOST_DEFAULT_BYTES = 32 << 30
# Evicting takes a listing of the folder, so it frees more than is needed at once.
_SHARE_KEPT = 0.8

_log = logging.getLogger("evenfeed")


def name_of(*key: object) -> str:
    return f"v{VERSION}-{hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()}"


class Busy(Exception):
    """Another process is making an entry."""


class _CannotWrite(Exception):
    """Unlike an OSError, this is not taken for a fault of the file that is being read."""


class Cache:
    """Entries stay for good, unless there is a `limit` on their bytes."""

    def __init__(self, folder: str, limit: int | None = None, *, is_exposed: bool = False) -> None:
        """`is_exposed` says that any user could have made the folder, and filled it with lies."""
        self.folder = folder
        self.limit = limit
        self._is_exposed = is_exposed
        self._has_failed = limit == 0
        self._began = time.time_ns()
        self._in_memory: dict[str, bytes] = {}

    def find(self, name: str) -> memoryview | None:
        if name in self._in_memory:
            return memoryview(self._in_memory[name])
        if self._is_untrusted():
            return None
        return self._map(os.path.join(self.folder, name))

    def get(
        self, name: str, make: Maker, *, is_quick: bool = False, waits: bool = True
    ) -> memoryview:
        """An entry that `is_quick` to make is not worth a lock, and may be made twice.

        Unless it `waits`, this raises `Busy` if another process is making the entry.
        """
        path = os.path.join(self.folder, name)
        entry = self.find(name)
        if entry is None and is_quick and self._can_write():
            entry = self._write(path, make)
        elif entry is None and self._can_write():
            with locked(path + _LOCK, waits=waits) as is_mine:
                if not (is_mine or waits):
                    raise Busy
                entry = self._map(path)
                if entry is None:
                    entry = self._write(path, make)
        if entry is not None:
            return entry
        sink = io.BytesIO()
        make(sink)
        if self.limit is None:
            self._in_memory[name] = sink.getvalue()
        return memoryview(sink.getvalue())

    def fill(self, name: str, make: Maker) -> bool:
        """Make the entry, unless it exists or is being made. Return whether this has made it."""
        path = os.path.join(self.folder, name)
        if os.path.exists(path) or not self._can_write():
            return False
        with locked(path + _LOCK, waits=False) as is_mine:
            if is_mine and not os.path.exists(path):
                self._write(path, make)
                return os.path.exists(path)
        return False

    def discard(self, name: str) -> None:
        """The usage stays too high until the next eviction counts it anew."""
        with contextlib.suppress(OSError):
            if not self._is_untrusted():
                os.unlink(os.path.join(self.folder, name))

    def append(self, name: str, data: bytes) -> None:
        """Add to a file that is never evicted. A full disk may lose `data`, or only its end."""
        if self._has_failed:
            return
        with contextlib.suppress(OSError):
            _make_privately(self.folder)
            if not self._is_untrusted():
                path = os.path.join(self.folder, name + _APPENDED)
                # One write keeps the data of several processes from being interleaved.
                with open(path, "ab", buffering=0, opener=_open_privately) as file:
                    file.write(data)

    def appended(self, name: str) -> bytes:
        with contextlib.suppress(OSError):
            if not self._is_untrusted():
                return Path(self.folder, name + _APPENDED).read_bytes()
        return b""

    def _is_untrusted(self) -> bool:
        return self._is_exposed and _is_anothers(self.folder)

    def _can_write(self) -> bool:
        """Any process may have to make the folder: on another node, or after a cleaner has run."""
        if self._has_failed:
            return False
        try:
            _make_privately(self.folder)
        except OSError as error:
            self._give_up(error)
        if self._is_untrusted():
            self._give_up("it belongs to another user")
        return not self._has_failed

    def _give_up(self, reason: object) -> None:
        if not self._has_failed:
            _log.warning(
                "The cache in %s cannot be written (%s), so each process does its work again "
                "and keeps it in memory. Free some space, or pass another cache_dir.",
                self.folder,
                reason,
            )
        self._has_failed = True

    def _map(self, path: str) -> memoryview | None:
        """None if there is no such entry, or it is damaged."""
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                length = status.st_size - _TRAILER.size
                trailer = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, length))
                # A crash of the machine may have damaged what an earlier run has left.
                is_of_this_run = status.st_mtime_ns > self._began
                if trailer[0] != length or not (is_of_this_run or trailer[1] == _crc(file, length)):
                    return None
                entry = map_range(file.fileno(), 0, length)
        except OSError:
            return None
        # The time tells eviction and the other processes that it is in use.
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def _write(self, path: str, make: Maker) -> memoryview | None:
        partial = f"{path}.{os.urandom(4).hex()}.part"
        try:
            with _Sink(partial) as sink:
                make(sink)
            with _as_cannot_write():
                if self.limit is not None and sink.length > self.limit:
                    return map_file(partial, 0, sink.length)
                with self._room_for(sink.length):
                    return self._publish(partial, path, sink.length)
        except _CannotWrite as error:
            [cause] = error.args
            # A cleaner that has removed the partial file is no reason to stop using the folder.
            if cause.errno not in (errno.ENOENT, errno.ESTALE):
                self._give_up(cause)
            return None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def _publish(self, partial: str, path: str, length: int) -> memoryview:
        """Return the entry of whoever was first."""
        try:
            # Unlike renaming, this fails if the name is taken.
            os.link(partial, path)
        except OSError:
            if (earlier := self._map(path)) is not None:
                return earlier
            # The earlier entry is damaged, or the file system has no links.
            os.replace(partial, path)
        return map_file(path, 0, length)

    @contextlib.contextmanager
    def _room_for(self, length: int) -> Iterator[None]:
        """Count a new entry, and evict those that were used least recently if there are too many.

        A process that has mapped an evicted entry can still read it.
        """
        if self.limit is None:
            yield
            return
        size = length + _TRAILER.size
        path = os.path.join(self.folder, _USAGE)
        with locked(path + _LOCK, is_brief=True), open(path, "r+b", opener=_open_privately) as file:
            counted = file.read()
            used = int(counted) + size if counted.isdigit() else self.limit + 1
            if used > self.limit:
                with touching(path + _LOCK):
                    used = self._evict(self.limit * _SHARE_KEPT - size) + size
            # A file that is emptied first is written to the disk at once, while others wait.
            file.seek(0)
            file.write(b"%020d" % used)
            file.truncate()
            # The entry appears under the lock, so that the next listing cannot miss it.
            yield

    def _evict(self, most: float) -> int:
        """Returns the bytes that are left."""
        entries = []
        for entry in os.scandir(self.folder):
            if _ENTRY.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    entries.append((status.st_mtime_ns, status.st_size, entry.path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= most:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used


def caches_in(folder: Any, limit: int | None) -> tuple[Cache, Cache]:
    """The cache for indexes, and the one for blocks.

    By default, indexes are in the home folder, which lasts and which a cluster's nodes often
    share. Blocks are in the temporary folder, which is usually on a node's own disk.
    """
    if folder is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        indexes = os.path.join(home, "evenfeed")
        blocks = os.path.join(tempfile.gettempdir(), f"evenfeed-blocks-{os.getuid()}")
        if _is_anothers(blocks):
            blocks = os.path.join(home, "evenfeed-blocks")
    else:
        root = os.path.abspath(os.path.expanduser(folder))
        indexes = os.path.join(root, "indexes")
        blocks = os.path.join(root, "blocks")
    if limit is None:
        limit = _default_limit(blocks)

    for each in (indexes, blocks):
        with contextlib.suppress(OSError):
            _tidy(each)
    is_exposed = folder is None and os.path.dirname(blocks) == tempfile.gettempdir()
    if is_exposed and limit:
        # Taking the name now keeps another user from taking it before the first block is written.
        with contextlib.suppress(OSError):
            os.mkdir(blocks, 0o700)
    return Cache(indexes), Cache(blocks, limit, is_exposed=is_exposed)


def _make_privately(folder: str) -> None:
    """`os.makedirs` leaves parents to the umask, and who can write to one can swap the folder."""
    if not os.path.isdir(folder):
        _make_privately(os.path.dirname(os.path.abspath(folder)))
        os.makedirs(folder, 0o700, exist_ok=True)


def _is_anothers(folder: str) -> bool:
    try:
        return os.lstat(folder).st_uid != os.getuid()
    except OSError:
        return False


def _tidy(folder: str) -> None:
    """Remove what killed jobs have left."""
    status = os.stat(folder)
    unfinished, is_ours = _survey(folder, status.st_ctime_ns)
    for name in unfinished:
        entry = os.path.join(folder, name.partition(".")[0])
        # Giving the lock back removes its file.
        with locked(entry + _LOCK, waits=False) as is_abandoned:
            if is_abandoned and name.endswith(".part"):
                Path(folder, name).unlink(missing_ok=True)
    # Version 0.2.0 made its folders readable. One that also holds other files is not ours to close.
    if is_ours and status.st_mode & 0o077:
        os.chmod(folder, status.st_mode & 0o700)


@lru_cache(maxsize=16)
def _survey(folder: str, changed: int) -> tuple[list[str], bool]:
    """The unfinished files, and whether all are the cache's. `changed` spares a second listing."""
    names = os.listdir(folder)
    are_ours = [bool(_ENTRY.match(name)) or name.startswith(("usage", _USAGE)) for name in names]
    return list(filter(_UNFINISHED.fullmatch, names)), bool(names) and all(are_ours)


def _default_limit(folder: str) -> int:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return min(shutil.disk_usage(folder).total // 4, _MOST_DEFAULT_BYTES)


# An entry that holds a table


def write_table(sink: Any, facts: dict[str, Any], table: Array) -> None:
    write_heading(sink, facts, table.dtype, table.shape)
    sink.write(np.ascontiguousarray(table).reshape(-1).view(np.uint8))


def write_heading(
    sink: Any, facts: dict[str, Any], dtype: np.dtype[Any], shape: tuple[int, ...]
) -> None:
    """The bytes of the table must follow."""
    header = json.dumps([facts, dtype.str, shape]).encode()
    # Spaces align the table.
    header += b" " * (-len(header) % 8)
    sink.write(len(header).to_bytes(8, "little") + header)


def read_table(entry: memoryview) -> tuple[dict[str, Any], Array]:
    start = 8 + int.from_bytes(entry[:8], "little")
    facts, dtype, shape = json.loads(bytes(entry[8:start]))
    return facts, np.frombuffer(entry[start:], dtype).reshape(shape)


# Files


class _Sink(io.RawIOBase):
    """A new entry's file, which gets its trailer if the `with` block ends well."""

    def __init__(self, path: str) -> None:
        self.length = 0
        self._crc = 0
        with _as_cannot_write():
            self._file = open(path, "xb", opener=_open_privately)  # noqa: SIM115

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        # pyarrow writes many small pieces, for which `_as_cannot_write` would be slow.
        try:
            count = self._file.write(data)
        except OSError as error:
            raise _CannotWrite(error) from error
        self._crc = zlib.crc32(data, self._crc)
        self.length += count
        return count

    def __exit__(self, kind: object, *exception: object) -> None:
        with _as_cannot_write(), self._file:
            if kind is None:
                self._file.write(_TRAILER.pack(self.length, self._crc))


@contextlib.contextmanager
def _as_cannot_write() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _CannotWrite(error) from error


def _crc(file: Any, length: int) -> int:
    crc = 0
    for start in range(0, length, _CHUNK_BYTES):
        crc = zlib.crc32(file.read(min(_CHUNK_BYTES, length - start)), crc)
    return crc


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
