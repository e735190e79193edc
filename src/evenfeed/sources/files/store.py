"""Reads bytes from a local disk or an object store, and notices when a file has changed."""

import contextlib
import hashlib
import io
import itertools
import logging
import os
import platform
import posixpath
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evenfeed.errors import DamagedError, EvenfeedError, FileError, printable
from evenfeed.sources.files.backends import Disk, Entry, backend_of
from evenfeed.sources.files.streams import LocalStream, RemoteStream
from evenfeed.sources.files.urls import Url
from evenfeed.util.mapping import map_range

T = TypeVar("T")

# A run should outlast a short outage, while a wrong address should be reported soon.
SECONDS_TO_RETRY_READS = 120.0
SECONDS_TO_RETRY_LISTINGS = 10.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
# pyarrow raises a plain OSError for every answer of a store, and each of fsspec's clients has
# classes of its own. So only the text tells a refusal from an outage.
_REFUSAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_|PERMISSION_DENIED"
    r"|status 40[13]|\b40[013](, message|:? (Forbidden|Unauthorized|Client Error))"
)
_FINAL_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError)

# Saved states rely on this. Never change it.
_STRETCH_BYTES = 32 << 10
_REMOTE_READ_BYTES = 8 << 20
_MOST_DESCRIPTORS = 128

_log = logging.getLogger("evenfeed")
_files_with_descriptors: deque[weakref.ref["File"]] = deque()


class Store:
    """A file system of pyarrow's or fsspec's, whose requests are tried again if they fail.

    `url` is one that names something in it. Its secrets are kept out of all names and messages.
    """

    def __init__(self, filesystem: Any, url: Url, *, is_from_url: bool = False) -> None:
        self.backend = backend_of(filesystem, url, is_from_url=is_from_url)
        self.is_local = isinstance(self.backend, Disk)
        self.url = url
        self.selector = url.selector
        self.root = self.selector if url.is_web else getattr(filesystem, "base_path", "")
        self.machine = platform.node()

    def name_of(self, path: str) -> str:
        # Some of fsspec's paths keep their scheme.
        return path if "://" in path else self.url.prefix + path

    def real_path(self, path: str) -> str:
        """Where a path leads on the disk. A remote store shows no links."""
        root = self.backend.disk_root
        return path if root is None else os.path.realpath(root + path)

    def info(self, path: str, *, is_optional: bool = False) -> Entry:
        """A path that is optional is missing if the store refuses to say.

        A bucket refuses whatever is missing to those who may not list it, and a signature opens
        only the file that it was made for.
        """

        def look() -> Entry:
            try:
                return self.backend.info(path)
            except Exception as error:
                is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
                if is_missing or (is_optional and not self.is_local and _is_final(error)):
                    return Entry(path, "missing")
                raise

        return self.retrying(look, path, SECONDS_TO_RETRY_LISTINGS)

    def entries(self, folder: Entry, *, is_deep: bool) -> list[Entry]:
        """With links followed. The `below` of each goes on from that of `folder`."""

        def look() -> list[Entry]:
            try:
                return self.backend.entries(folder.path, is_deep)
            except (FileNotFoundError, NotADirectoryError):
                # A subfolder has just been listed, so it must be there.
                if folder.below:
                    raise
                return []

        entries = self.retrying(look, folder.path, SECONDS_TO_RETRY_LISTINGS)
        prefix = posixpath.join(folder.below, "")
        for entry in entries:
            entry.below = prefix + entry.below
            if entry.kind == "other":
                # What a link's own entry says is not true of its target.
                entry.kind, entry.size = self.info(entry.path).kind, None
        return entries

    def file(self, entry: Entry) -> "File":
        below = entry.below
        lacks_version = entry.modified is None and entry.version is None
        if entry.kind != "missing" and (entry.size is None or lacks_version):
            entry = self.info(entry.path)
        if entry.kind == "file" and entry.size is not None:
            facts = entry.size, entry.modified, entry.version, entry.inode
            return File(self, entry.path, *facts, below)
        name = self.url.hide(self.name_of(entry.path))
        if entry.kind == "missing":
            others = "any link in it" if self.is_local else "its bucket and endpoint"
            raise FileError(f"There is no file at {name}. Check the path, and {others}.")
        raise FileError(
            f"{name} has no size, like a pipe or a page that is made on request, so it cannot be "
            "read in ranges. Save it as a file, or read it in a Stream."
        )

    def retrying(self, action: Callable[[], T], path: str, seconds: float) -> T:
        """Try again after ever longer pauses, for about that many seconds. A disk gets one try."""
        deadline = time.monotonic() + (0 if self.is_local else seconds)
        for attempt in itertools.count():
            try:
                return action()
            except EvenfeedError:
                raise
            # The clients behind fsspec raise errors of their own classes.
            except Exception as error:
                is_last = _is_final(error) or time.monotonic() >= deadline
                reason = self.url.hide(f"{type(error).__name__}: {error}")
                # A client's error may hold a signed URL or a header, so it is not chained.
                cause = error if self.is_local else None
            name = self.url.hide(self.name_of(path))
            if is_last:
                tries = f" in {attempt + 1} tries" if attempt else ""
                raise FileError(
                    f"{name} could not be read{tries}: {reason}\nCheck the path, the connection "
                    "and the permissions. A loader stays at its batch, and can be iterated again."
                ) from cause
            if attempt == 0:
                _log.warning(
                    "%s", printable(f"Reading {name} failed, and is being tried again: {reason}")
                )
            # The pauses vary by process, so that all workers do not come back at the same moment.
            share = 0.5 + os.urandom(1)[0] / 512
            time.sleep(share * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
        raise AssertionError


def _is_final(error: Exception) -> bool:
    return isinstance(error, _FINAL_ERRORS) or bool(_REFUSAL.search(str(error)))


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
    inode: int | None
    # This is its path below the folder, or the fixed start of the pattern, that it was listed from.
    below: str
    fingerprint: str | None = None  # Its source sets this.
    sidecar: "File | None" = None  # This lies beside it, and describes it.
    # This is what decides its samples besides its bytes. Its source sets it, if there is any.
    surroundings: Any = None
    _descriptor: _Descriptor | None = field(default=None, init=False, repr=False)
    # This is the latest time of change at which a local file was found to be the same.
    _checked: object = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptor": None}

    def __str__(self) -> str:
        return self.store.name_of(self.path)

    def __format__(self, spec: str) -> str:
        """Its name for any message, where it can neither drive a terminal nor begin a line."""
        return format(printable(str(self)).replace("\n", r"\n"), spec)

    @property
    def has_version(self) -> bool:
        """If not, its store gives neither a time nor a checksum, and its fingerprint stands in."""
        return self.modified is not None or self.version is not None

    @property
    def key(self) -> tuple[object, ...]:
        """What is cached under this key is of no other file, and of no other version."""
        version = self.version if self.has_version else self.fingerprint
        return self.store.root, str(self), self.size, self.modified, version

    @contextlib.contextmanager
    def open(self, *, buffered: bool = True, retries: bool = True) -> Iterator[Any]:
        """A binary file object. Leaving the block raises if the file is no longer this version."""
        seconds = SECONDS_TO_RETRY_READS if retries else 0
        with self._stream(seconds, buffered=buffered) as stream:
            try:
                yield stream
            except DamagedError:
                # Wrong bytes are damage only if they are known to be this version's.
                self.require_unchanged(seconds)
                raise
            except FileError:
                # A change explains the failure better, if it can be seen.
                is_changed = False
                with contextlib.suppress(FileError):
                    is_changed = self._has_changed(0)
                if is_changed:
                    raise self._changed() from None
                raise
        self.require_unchanged(seconds)

    def read_fingerprint(self) -> str:
        """A hash of the start, the middle and the end."""
        with self.open(buffered=False) as stream:
            return _fingerprint_of(stream, self.size)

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
        descriptor = self._descriptor or self._open_descriptor()
        return self.store.retrying(lambda: map_range(descriptor.number, start, stop), self.path, 0)

    def require_unchanged_while_open(self) -> None:
        """For a local file. This is quick enough for every batch."""
        descriptor = self._descriptor or self._open_descriptor()
        try:
            status = os.fstat(descriptor.number)
        except OSError as error:
            self._descriptor = None
            raise FileError(f"{self} could not be read: {error}") from error
        if status.st_size != self.size or status.st_mtime_ns != self.modified:
            raise self._changed()
        if status.st_ctime_ns not in (self.version, self._checked):
            self.require_unchanged()

    def require_unchanged(self, seconds: float = 0) -> None:
        if self._has_changed(seconds):
            raise self._changed()

    def _has_changed(self, seconds: float) -> bool:
        def look() -> Entry | None:
            with contextlib.suppress(FileNotFoundError):
                return self.store.backend.current_info(self.path)
            return None

        now = self.store.retrying(look, self.path, seconds)
        if now is None or now.size != self.size:
            return True
        if not self.has_version:
            return self._has_other_contents(seconds)
        if self.store.is_local:
            return now.modified != self.modified or self._is_replaced(now)
        # Azure lists a checksum without its quotes.
        if str(now.version).strip('"') != str(self.version).strip('"'):
            return True
        if now.modified is None or self.modified is None:
            return False
        # S3 lists times in milliseconds, but gives one object's in whole seconds.
        is_rounded = now.modified % 10**9 == 0 or self.modified % 10**9 == 0
        return abs(now.modified - self.modified) >= (10**9 if is_rounded else 10**6)

    def _is_replaced(self, now: Entry) -> bool:
        """A chmod moves the time of change, and so does a copy that keeps the size and the time."""
        if now.version in (self.version, self._checked):
            return False
        # Another machine may have a copy of its own at this path.
        is_other_file = now.inode != self.inode and platform.node() == self.store.machine
        if is_other_file or self._has_other_contents(0):
            return True
        self._checked = now.version
        return False

    def _has_other_contents(self, seconds: float) -> bool:
        if self.fingerprint is None:
            return False
        with self._stream(seconds, buffered=False) as stream:
            return _fingerprint_of(stream, self.size) != self.fingerprint

    def _changed(self) -> FileError:
        return FileError(
            f"{self} has been changed, cut short or removed since its source was built, when it "
            f"had {self.size:,} bytes. Put it back, or build the source again."
        )

    def _stream(self, seconds: float, *, buffered: bool) -> Any:
        if self.store.is_local:
            local = self.store.retrying(lambda: LocalStream(self.path), self.path, 0)
            return OpenFile(self, local, io.DEFAULT_BUFFER_SIZE)
        stream = RemoteStream(
            str(self),
            self.size,
            connect=lambda: self.store.backend.reader(self.path),
            retrying=lambda request: self.store.retrying(request, self.path, seconds),
        )
        return OpenFile(self, stream, _REMOTE_READ_BYTES) if buffered else stream

    def _open_descriptor(self) -> _Descriptor:
        number = self.store.retrying(lambda: os.open(self.path, os.O_RDONLY), self.path, 0)
        descriptor = _Descriptor(number)
        self.require_unchanged()
        self._descriptor = descriptor
        _files_with_descriptors.append(weakref.ref(self))
        if len(_files_with_descriptors) > _MOST_DESCRIPTORS:
            oldest = _files_with_descriptors.popleft()()
            if oldest is not None:
                oldest._descriptor = None  # noqa: SLF001
        return descriptor


class OpenFile(io.BufferedReader):
    """The binary file object of a `File`."""

    def __init__(self, listed: File, raw: io.RawIOBase, buffer_bytes: int) -> None:
        super().__init__(raw, buffer_bytes)
        self.listed = listed
        self.size = listed.size
        # A long pass tells this how many bytes it has read. It raises if the pass should stop.
        self.report: Callable[[int], None] = lambda _: None

    @property
    def sparing(self) -> Any:
        """A stream that fetches no more than it is asked for. Use only one of the two."""
        return self if self.listed.store.is_local else self.raw


def _fingerprint_of(stream: Any, size: int) -> str:
    stretches = [(0, size)]
    if size > 3 * _STRETCH_BYTES:
        last = size - _STRETCH_BYTES
        stretches = [(start, _STRETCH_BYTES) for start in (0, last // 2, last)]
    hashed = hashlib.sha256()
    for start, count in stretches:
        stream.seek(start)
        hashed.update(stream.read(count))
    return hashed.hexdigest()[:16]
