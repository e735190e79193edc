"""The three kinds of store behind one set of calls: the disk, pyarrow's and fsspec's.

Each call is one try. It raises unless it knows the answer, so an outage never looks like no file.
"""

import os
import posixpath
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from evenfeed.errors import ConfigError
from evenfeed.sources.files.clients import Clients, import_pyarrow, kind_of
from evenfeed.sources.files.urls import Url

# Each of fsspec's file systems has its own name for a file's checksum or time. The first counts.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "CRC"),
    *("Last-Modified", "LastModified", "last_modified", "modify", "created"),
    *("Content-MD5", "Digest", "modificationTime", "modified"),
)
# These list all that is below a folder in one go, and raise if that fails.
_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "hf")
_COMMIT = re.compile(r"@[0-9a-f]{40}/")


# Something of another kind may be a link that is not yet followed.
Kind = Literal["file", "folder", "other", "missing"]
_KINDS: dict[object, Kind] = {
    **dict.fromkeys(("File", "file", stat.S_IFREG), "file"),
    **dict.fromkeys(("Directory", "directory", stat.S_IFDIR), "folder"),
}


@dataclass(slots=True)
class Entry:
    """What a store says of a path. A listing may leave out what would take another request."""

    path: str
    kind: Kind
    size: int | None = None
    modified: int | None = None  # This is in nanoseconds.
    version: object = None
    inode: int | None = None
    below: str = ""  # This is its path below the folder that was listed.

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Backend(ABC):
    # Whether `entries` can give all that is below a folder, at any depth.
    is_flat = False
    # Where the store's paths begin on this machine's disk, if they are there.
    disk_root: str | None = None

    @abstractmethod
    def info(self, path: str) -> Entry:
        """This follows links. It raises FileNotFoundError if there is nothing."""

    @abstractmethod
    def entries(self, folder: str, is_deep: bool) -> list[Entry]:
        """Each has its `below`. Only a flat store is asked for a deep listing."""

    def current_info(self, path: str) -> Entry:
        """As `info`, but never from a cache."""
        return self.info(path)

    def reader(self, path: str) -> Callable[[int, int], bytes]:
        """For a remote file, a function that gives a count of bytes from a position."""
        raise NotImplementedError


def backend_of(filesystem: Any, url: Url, *, is_from_url: bool) -> Backend:
    """None stands for the disk, which needs no library."""
    if filesystem is None:
        return Disk()
    fs = import_pyarrow().fs
    if isinstance(getattr(filesystem, "handler", None), fs.FSSpecHandler):
        filesystem = filesystem.handler.fs
    if hasattr(filesystem, "cat_file"):
        return Fsspec(filesystem, url)
    if type(filesystem) is fs.LocalFileSystem:
        return Disk()
    if isinstance(filesystem, fs.FileSystem):
        return Arrow(filesystem, url if is_from_url else None)
    # What was passed instead may well be a dict of keys, so it is not shown.
    raise ConfigError(
        f"filesystem must be pyarrow's or fsspec's, not a {type(filesystem).__name__}."
    )


class Disk(Backend):
    """pyarrow would pass over a broken link in silence, and fail at a name that is not UTF-8."""

    disk_root = ""

    def info(self, path: str) -> Entry:
        status = os.stat(path)
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
        # Copying tools restore the time of modification, but cannot set the time of change.
        version = status.st_ctime_ns
        return Entry(path, kind, status.st_size, status.st_mtime_ns, version, status.st_ino)

    def entries(self, folder: str, is_deep: bool) -> list[Entry]:
        def kind_at(found: os.DirEntry[str]) -> Kind:
            if found.is_file():
                return "file"
            return "folder" if found.is_dir() else "other"

        with os.scandir(folder) as listed:
            return [Entry(each.path, kind_at(each), below=each.name) for each in listed]


class Arrow(Backend):
    def __init__(self, filesystem: Any, url: Url | None) -> None:
        self._clients = Clients(filesystem, url)
        self.is_flat = kind_of(filesystem) in _OBJECT_STORES
        if kind_of(filesystem) == "local":
            self.disk_root = getattr(filesystem, "base_path", "")

    def info(self, path: str) -> Entry:
        info = self._clients.get().get_file_info(path)
        if info.type.name == "NotFound":
            raise FileNotFoundError(path)
        return self._entry_of(path, info)

    def entries(self, folder: str, is_deep: bool) -> list[Entry]:
        selector = import_pyarrow().fs.FileSelector(folder, recursive=is_deep)
        listed = self._clients.get().get_file_info(selector)
        return [self._entry_of(info.path, info, _below(folder, info.path)) for info in listed]

    def _entry_of(self, path: str, info: Any, below: str = "") -> Entry:
        kind = _KINDS.get(info.type.name, "other")
        return Entry(path, kind, info.size, info.mtime_ns, below=below)

    def reader(self, path: str) -> Callable[[int, int], bytes]:
        handle = self._clients.get().open_input_file(path)
        return lambda position, count: handle.read_at(count, position)


class Fsspec(Backend):
    """The paths of a web server lack the login and query of `url`, which only requests get."""

    def __init__(self, filesystem: Any, url: Url) -> None:
        self._clients = Clients(filesystem)
        self._url = url
        self._kind = kind_of(filesystem)
        self.is_flat = self._kind.removeprefix("fsspec+") in _OBJECT_STORES
        if self._kind == "fsspec+file":
            self.disk_root = ""
        # fsspec hands out the same instance again, with what it has listed before.
        filesystem.invalidate_cache()

    def path_of(self, url: Url) -> str:
        if url.is_web:
            url = url._replace(login="", query="")
        # Azure has its container in the place of a user, with no password.
        if ":" in url.login:
            url = url._replace(login="")
        text = url.with_secrets.removeprefix("fsspec+")
        return str(self._clients.get()._strip_protocol(text))  # noqa: SLF001

    def info(self, path: str, **options: Any) -> Entry:
        try:
            facts = self._clients.get().info(self._address(path), **options)
        except FileNotFoundError as error:
            raise _true_cause(error) from None
        entry = _entry_of(path, facts)
        if entry.modified is None:
            entry.version = next((str(facts[key]) for key in _VERSION_KEYS if key in facts), None)
        return entry

    def current_info(self, path: str) -> Entry:
        if self._kind != "fsspec+hf":
            self._clients.get().invalidate_cache()
            return self.info(path)
        # The Hub limits requests, and without these options would list the file's whole folder.
        if _COMMIT.search(path):
            return self.info(path)
        return self.info(path, refresh=True, expand_info=True)

    def entries(self, folder: str, is_deep: bool) -> list[Entry]:
        client = self._clients.get()
        if is_deep:
            listed = client.find(folder, withdirs=True, detail=True).values()
        else:
            # Most stores' own find() passes over a folder that cannot be listed.
            listed = client.ls(self._address(folder), detail=True)
        top = client._strip_protocol(folder)  # noqa: SLF001
        entries = {}
        for facts in listed:
            # A bucket may have an empty object for a folder, besides the folder itself.
            if facts["name"].endswith("/"):
                facts = {**facts, "type": "directory"}
            path = facts["name"].rstrip("/")
            if self._url.is_web:
                path = self.path_of(Url.parse(path))
            if path.strip("/") != top.strip("/"):
                below = _below(top, path) if is_deep else posixpath.basename(path)
                entries[path] = _entry_of(path, facts, below)
        return list(entries.values())

    def reader(self, path: str) -> Callable[[int, int], bytes]:
        client = self._clients.get()
        address = self._address(path)
        # An open file of fsspec's would read far beyond the range.
        return lambda position, count: bytes(client.cat_file(address, position, position + count))

    def _address(self, path: str) -> str:
        if not self._url.is_web:
            return path
        scheme, _, rest = path.partition("://")
        return self._url._replace(scheme=scheme, path=rest).with_secrets


def _entry_of(path: str, facts: dict[str, Any], below: str = "") -> Entry:
    kind = _KINDS.get(facts["type"], "other")
    # The time may be a number or a datetime, and is part of the name of an index.
    modified = import_pyarrow().fs.FileInfo("", mtime=facts.get("mtime")).mtime_ns
    return Entry(path, kind, facts.get("size"), modified, inode=facts.get("ino"), below=below)


def _true_cause(error: FileNotFoundError) -> BaseException:
    """fsspec reports any failure of a web server as a missing file."""
    cause: Any = error.__cause__
    is_of_web = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    is_gone = getattr(cause, "status", None) in (404, 410)
    return cause if is_of_web and not is_gone else error


def _below(folder: str, path: str) -> str:
    return path.strip("/").removeprefix(folder.strip("/")).lstrip("/")
