"""Turns paths, folders, patterns and URLs into a list of files that is the same on every rank."""

import os
import posixpath
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from evenfeed.errors import ConfigError, FileError
from evenfeed.sources.files.backends import Fsspec
from evenfeed.sources.files.choosing import Choice, Suffixes, check_choices, choose
from evenfeed.sources.files.clients import open_url
from evenfeed.sources.files.patterns import THREADS, expand_braces, find_covered
from evenfeed.sources.files.store import File, Store
from evenfeed.sources.files.tables import refuse_tables
from evenfeed.sources.files.urls import Url

COMPRESSED_SUFFIXES = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")


def list_files(
    paths: Any,
    filesystem: Any,
    suffixes: Suffixes,
    *,
    warns: bool = True,
    sidecar: tuple[str, str] | None = None,
) -> list[File]:
    """In the order of `paths`, and sorted by name within a folder or pattern.

    Without `warns`, nothing is said of what is left out or repeated. `sidecar` is an ending of
    data, and that of the files which describe it.
    """

    def list_one(pattern: tuple[Store, str]) -> Choice:
        choice = choose(find_covered(*pattern), suffixes)
        if sidecar:
            _find_sidecars(choice, *sidecar)
        return choice

    with ThreadPoolExecutor(THREADS) as threads:
        choices = list(threads.map(list_one, patterns_in(paths, filesystem)))
    files = [file for choice in choices for file in choice.files]
    if warns:
        if ".parquet" in suffixes[0]:
            refuse_tables(choices)
        check_choices(choices, files)
    return files


def patterns_in(paths: Any, filesystem: Any) -> list[tuple[Store, str]]:
    """Return each path with its store, after braces are expanded."""
    stores: dict[Url, tuple[Store, str]] = {}
    resolved = [_resolve(Url.parse(text), filesystem, stores) for text in as_texts(paths)]
    return [(store, each) for store, path in resolved for each in expand_braces(store, path)]


def _find_sidecars(choice: Choice, ending: str, sidecar_ending: str) -> None:
    """A listing shows them, so only a file that was named costs a request."""
    store = choice.covered.store
    seen = {entry.path: entry for entry in choice.covered.seen}
    for file in choice.files:
        if file.path.endswith(ending):
            path = file.path.removesuffix(ending) + sidecar_ending
            entry = seen.get(path) if seen else store.info(path, is_optional=True)
            if entry and entry.kind == "file":
                file.sidecar = store.file(entry)


def relative_names(files: Iterable[File]) -> list[str]:
    """Names that stay the same when all files move to another folder or bucket."""
    paths = [posixpath.split(posixpath.join("/", file.path)) for file in files]
    folders = {folder for folder, _ in paths}
    top = posixpath.commonpath(list(folders))
    # This is too slow to be done for each file.
    below = {folder: posixpath.relpath(folder, top) for folder in folders}
    return [posixpath.normpath(f"{below[folder]}/{name}") for folder, name in paths]


def as_texts(paths: Any) -> list[str]:
    is_one = isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable)
    listed = [paths] if is_one else list(paths)
    if not listed or not all(isinstance(path, str | os.PathLike) and path for path in listed):
        # What was passed may hold a signed URL, so it is not shown.
        raise ConfigError("paths must be a file, folder, pattern or URL, or a flat list of them.")
    texts = [os.fsdecode(path) for path in listed]
    # The order of a set differs between processes, and that of a folder's iterator between disks.
    return texts if is_one or hasattr(paths, "__getitem__") else sorted(texts)


def _resolve(url: Url, filesystem: Any, stores: dict[Url, tuple[Store, str]]) -> tuple[Store, str]:
    """The store that `url` is in, and its path there.

    `stores` has those made so far, each with what its paths have in the place of a URL's host.
    """
    if filesystem is None and url.scheme in ("", "file"):
        if Url() not in stores:
            stores[Url()] = Store(None, Url()), ""
        return stores[Url()][0], os.path.abspath(os.path.expanduser(url.path))
    host, _, rest = url.path.partition("/")
    place = url._replace(path=host if filesystem is None else "")
    if place not in stores:
        stores[place] = _open(url, host) if filesystem is None else (Store(filesystem, url), "")
    store, folder = stores[place]

    if store.is_local:
        return store, os.path.abspath(url.path)
    if isinstance(store.backend, Fsspec) and url.scheme:
        return store, store.backend.path_of(url)
    return store, folder + rest if filesystem is None else url.path


def _open(url: Url, host: str) -> tuple[Store, str]:
    # pyarrow would take a wildcard or a space in the path for part of the URL's own syntax.
    probe = url if url.is_web else url._replace(path=f"{host}/x")
    try:
        client, path = open_url(probe)
    except (OSError, ValueError, NotImplementedError, ImportError) as error:
        reason = url.hide(str(error))
    else:
        # Some file systems keep the host in their paths, as S3 does its bucket.
        return Store(client, probe, is_from_url=True), path.removesuffix("x")
    # This is raised out here, so that it does not carry pyarrow's error, which quotes the URL.
    raise FileError(
        f"pyarrow cannot open {url!r}: {reason}. Check the URL, or pass filesystem=, which may be "
        "one of fsspec's."
    )
