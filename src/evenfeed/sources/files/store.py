"""Reads bytes from a local disk or an object store, and notices when a file has changed."""

import contextlib
import copy
import io
import itertools
import logging
import os
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evenfeed.errors import ConfigError, FileError

T = TypeVar("T")

# A run should outlast a short outage, while a wrong address should be reported soon.
SECONDS_TO_RETRY_READS = 120.0
SECONDS_TO_RETRY_LISTINGS = 10.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
# pyarrow raises a plain OSError for every answer of S3, so only its text tells these apart.
_REFUSAL = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_|status 40[13]")
_FINAL_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError)
# Each of fsspec's file systems has its own name for a file's checksum or time. The first counts.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "CRC"),
    *("Last-Modified", "LastModified", "last_modified", "modify", "created"),
)

_REMOTE_READ_BYTES = 8 << 20
_MOST_DESCRIPTORS = 128

_log = logging.getLogger("evenfeed")
_files_with_descriptors: deque[weakref.ref["File"]] = deque()


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.fs
    except ImportError as error:
        raise ConfigError(
            f"Reading files needs pyarrow: {error}. Install the files extra."
        ) from error
    return pyarrow


class Store:
    """A file system of pyarrow's or fsspec's. `prefix` goes before its paths in messages."""

    def __init__(self, filesystem: Any, prefix: str = "") -> None:
        fs = import_pyarrow().fs
        if isinstance(getattr(filesystem, "handler", None), fs.FSSpecHandler):
            filesystem = filesystem.handler.fs
        self.is_fsspec = hasattr(filesystem, "cat_file")
        if not (self.is_fsspec or isinstance(filesystem, fs.FileSystem)):
            raise ConfigError(f"filesystem must be pyarrow's or fsspec's, not {filesystem!r:.100}.")
        self.is_local = type(filesystem) is fs.LocalFileSystem
        self.prefix = prefix
        self.root = getattr(filesystem, "base_path", "")
        self.folder = ""  # The paths of a URL's host begin with this.
        self._given = filesystem
        self._clients = {os.getpid(): filesystem}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_clients": {}}

    @property
    def client(self) -> Any:
        """One that a fork inherits shares its connections, and may be given another's bytes."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = _new_client(self._given)
        return self._clients[pid]

    def info(self, path: str, seconds: float = SECONDS_TO_RETRY_LISTINGS) -> Any:
        return retrying(lambda: self._arrow().get_file_info(path), self.prefix + path, seconds)

    def entries(self, folder: str, *, recursive: bool) -> list[Any]:
        name = self.prefix + folder
        if self.is_local:
            return retrying(lambda: list(_local_entries(folder, recursive, ())), name, 0)
        selector = import_pyarrow().fs.FileSelector(folder, True, recursive)
        found = retrying(
            lambda: self._arrow().get_file_info(selector), name, SECONDS_TO_RETRY_LISTINGS
        )
        return list(found)

    def file(self, info: Any) -> "File":
        name = self.prefix + info.path
        if self.is_local:
            status = retrying(lambda: os.stat(info.path), name, 0)
            # Copying tools restore the time of modification, but cannot set the time of change.
            return File(self, info.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return File(self, info.path, info.size, info.mtime_ns, self.version(info))

    def version(self, info: Any, seconds: float = SECONDS_TO_RETRY_LISTINGS) -> str | None:
        """What tells the contents of a remote file apart, if its store gives no time."""
        if info.mtime_ns is not None or not self.is_fsspec:
            return None
        facts = retrying(lambda: self.client.info(info.path), self.prefix + info.path, seconds)
        return next((str(facts[key]) for key in _VERSION_KEYS if key in facts), None)

    def _arrow(self) -> Any:
        fs = import_pyarrow().fs
        return fs.PyFileSystem(fs.FSSpecHandler(self.client)) if self.is_fsspec else self.client


def _local_entries(folder: str, recursive: bool, ancestors: tuple[str, ...]) -> Iterator[Any]:
    """pyarrow would pass over a broken link without a word, and its data would be missing."""
    fs = import_pyarrow().fs
    real = os.path.realpath(folder)
    # A link to a parent folder would cause endless recursion.
    if real in ancestors or not os.path.isdir(folder):
        return
    for entry in list(os.scandir(folder)):
        yield fs.FileInfo(entry.path, fs.FileType.Directory if entry.is_dir() else fs.FileType.File)
        if recursive and entry.is_dir() and not entry.name.startswith("."):
            yield from _local_entries(entry.path, recursive, (*ancestors, real))


def _new_client(filesystem: Any) -> Any:
    fs = import_pyarrow().fs
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return fs.SubTreeFileSystem(filesystem.base_path, _new_client(filesystem.base_fs))
    # Both libraries copy a file system by building a new one from its arguments.
    return copy.copy(filesystem)


def retrying(action: Callable[[], T], name: str, seconds: float) -> T:
    """Try again after ever longer pauses, for about that many seconds."""
    deadline = time.monotonic() + seconds
    for attempt in itertools.count():
        try:
            return action()
        # The clients behind fsspec raise errors of their own classes.
        except Exception as error:
            is_final = isinstance(error, _FINAL_ERRORS) or _REFUSAL.search(str(error))
            if is_final or time.monotonic() >= deadline:
                tries = f" in {attempt + 1} tries" if attempt else ""
                raise FileError(
                    f"{name} could not be read{tries}: {error}\nCheck the path, the connection "
                    "and the permissions. A loader stays at its batch, and can be iterated again."
                ) from error
            if attempt == 0:
                _log.warning("Reading %s failed, and is being tried again: %s", name, error)
        # The pauses vary by process, so that all workers do not come back at the same moment.
        share = 0.5 + os.urandom(1)[0] / 512
        time.sleep(share * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
    raise AssertionError


def map_file(path: str, start: int, stop: int) -> memoryview:
    # Python's own mappings would each keep a descriptor open.
    with import_pyarrow().memory_map(path) as file:
        file.seek(start)
        return memoryview(file.read_buffer(stop - start)).cast("B")


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


@dataclass(eq=False)
class File:
    """One version of a file, as it was when its source was built."""

    store: Store
    path: str
    size: int
    modified: int | None  # This is in nanoseconds.
    version: object
    # This is its path below the folder, or the fixed start of the pattern, that it was listed from.
    below: str = ""
    _descriptor: _Descriptor | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptor": None}

    def __str__(self) -> str:
        return self.store.prefix + self.path

    @property
    def key(self) -> tuple[object, ...]:
        """What is cached under this key is of no other file, and of no other version."""
        return self.store.root, str(self), self.size, self.modified, self.version

    @contextlib.contextmanager
    def open(self, *, buffered: bool = True, retries: bool = True) -> Iterator[Any]:
        """A binary file object. Leaving the block raises if the file is no longer this version."""
        seconds = SECONDS_TO_RETRY_READS if retries else 0
        stream: Any
        if self.store.is_local:
            stream = retrying(lambda: open(self.path, "rb"), str(self), 0)  # noqa: SIM115
        else:
            stream = _RemoteStream(self, seconds)
            if buffered:
                stream = io.BufferedReader(stream, _REMOTE_READ_BYTES)
        with stream:
            try:
                yield stream
            except FileError:
                # A change explains the failure better, if it can be seen.
                is_changed = False
                with contextlib.suppress(FileError):
                    is_changed = self._has_changed(0)
                if is_changed:
                    raise self._changed() from None
                raise
        self.require_unchanged(seconds)

    def read(self, start: int, stop: int) -> bytes:
        """For a local file. Unlike a mapping, this cannot crash if the file is cut short."""
        descriptor = self._descriptor or self._open_descriptor()
        try:
            data = os.pread(descriptor.number, stop - start, start)
        except OSError as error:
            self._descriptor = None
            raise FileError(f"{self} could not be read at byte {start:,}: {error}") from error
        if len(data) < stop - start:
            self.require_unchanged()
            # Linux reads a little under 2 GiB at most.
            if not data:
                raise self._changed()
            return data + self.read(start + len(data), stop)
        return data

    def map(self, start: int, stop: int) -> memoryview:
        """For a local file, of which the caller reads too many bytes to copy them twice."""
        return retrying(lambda: map_file(self.path, start, stop), str(self), 0)

    def require_unchanged_while_open(self) -> None:
        """For a local file. This is quick enough for every batch."""
        descriptor = self._descriptor or self._open_descriptor()
        status = os.fstat(descriptor.number)
        if status.st_size != self.size or status.st_mtime_ns != self.modified:
            raise self._changed()

    def require_unchanged(self, seconds: float = 0) -> None:
        if self._has_changed(seconds):
            raise self._changed()

    def _has_changed(self, seconds: float) -> bool:
        if self.store.is_local:
            status = retrying(lambda: os.stat(self.path), str(self), 0)
            return (status.st_size, status.st_mtime_ns) != (self.size, self.modified)
        info = self.store.info(self.path, seconds)
        if info.size != self.size or self.store.version(info, seconds) != self.version:
            return True
        # S3 lists times in milliseconds, but gives one object's in whole seconds.
        are_known = self.modified is not None and info.mtime_ns is not None
        return are_known and abs(info.mtime_ns - self.modified) >= 10**9

    def _changed(self) -> FileError:
        return FileError(
            f"{self} has been changed, cut short or removed since its source was built, when it "
            f"had {self.size:,} bytes. Put it back, or build the source again."
        )

    def _open_descriptor(self) -> _Descriptor:
        descriptor = _Descriptor(retrying(lambda: os.open(self.path, os.O_RDONLY), str(self), 0))
        self.require_unchanged()
        self._descriptor = descriptor
        _files_with_descriptors.append(weakref.ref(self))
        if len(_files_with_descriptors) > _MOST_DESCRIPTORS:
            oldest = _files_with_descriptors.popleft()()
            if oldest is not None:
                oldest._descriptor = None  # noqa: SLF001
        return descriptor


class _RemoteStream(io.RawIOBase):
    """Each read is one request for a range of bytes, which is tried again if it fails."""

    def __init__(self, file: File, seconds: float) -> None:
        self._file = file
        self._seconds = seconds
        self._position = 0
        self._handle: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._file.size - self._position, 0)
        count = left if size < 0 else min(size, left)
        if not count:
            return b""
        data = retrying(lambda: self._request(count), str(self._file), self._seconds)
        if len(data) != count:
            raise FileError(
                f"{self._file} gave {len(data):,} bytes where {count:,} were asked for, at byte "
                f"{self._position:,}. Check that its server can send ranges of a file."
            )
        self._position += count
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _request(self, count: int) -> bytes:
        file = self._file
        client = file.store.client
        if file.store.is_fsspec:
            # An open file of fsspec's would read far beyond the range.
            return bytes(client.cat_file(file.path, self._position, self._position + count))
        handle = self._handle or client.open_input_file(file.path)
        # A handle that has failed is not used again.
        self._handle = None
        data: bytes = handle.read_at(count, self._position)
        self._handle = handle
        return data
