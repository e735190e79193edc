"""Turns paths, folders, patterns and URLs into a list of files that is the same on every rank.

Whatever they cover is read once or is named. What may lose or repeat samples is an error, unless
the user has named each of those files.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from evenfeed.errors import ConfigError, FileError, warn
from evenfeed.sources.files.backends import Entry, Fsspec
from evenfeed.sources.files.choosing import (
    COMPRESSED_SUFFIXES,
    Choice,
    Suffixes,
    choose,
    without_compression,
)
from evenfeed.sources.files.clients import open_url
from evenfeed.sources.files.patterns import THREADS, Covered, expand_braces, find_covered
from evenfeed.sources.files.store import File, Store, import_pyarrow
from evenfeed.sources.files.tables import refuse_tables
from evenfeed.sources.files.urls import Url

__all__ = ["COMPRESSED_SUFFIXES", "Suffixes", "list_files", "relative_names"]

_NAMES_SHOWN = 5
_IN_SNAPSHOT = re.compile(r".*/snapshots/[^/]+/(.*)", re.DOTALL)


class _Listing(NamedTuple):
    covered: Covered
    choice: Choice
    files: list[File]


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

    def list_one(store: Store, path: str) -> _Listing:
        covered = find_covered(store, path)
        choice = choose(covered, suffixes)
        found = [store.file(entry) for entry in choice.data]
        if sidecar:
            _find_sidecars(covered, found, *sidecar)
        return _Listing(covered, choice, found)

    stores = _Stores(filesystem)
    resolved = [stores.resolve(text) for text in _as_texts(paths)]
    patterns = [(store, each) for store, path in resolved for each in expand_braces(store, path)]
    with ThreadPoolExecutor(THREADS) as threads:
        listings = list(threads.map(lambda pair: list_one(*pair), patterns))
    files = [file for listing in listings for file in listing.files]
    if not warns:
        return files

    if ".parquet" in suffixes[0]:
        refuse_tables([(listing.covered, listing.choice.data) for listing in listings])
    remarks = [*_check_left_out(listings, files), *_check_repeats(files), *_check_files(files)]
    if remarks:
        warn("\n".join(remarks))
    return files


def _find_sidecars(covered: Covered, files: list[File], ending: str, sidecar_ending: str) -> None:
    """A listing shows them, so only a file that was named costs a request."""
    seen = {entry.path: entry for entry in covered.seen}
    for file in files:
        if file.path.endswith(ending):
            path = file.path.removesuffix(ending) + sidecar_ending
            entry = covered.store.info(path) if covered.named else seen.get(path)
            if entry and entry.is_file:
                file.sidecar = covered.store.file(entry)


def _check_left_out(listings: list[_Listing], files: list[File]) -> Iterable[str]:
    taken = set(map(str, files))
    doubtful = []
    others = []
    for covered, choice, _ in listings:
        store = covered.store
        doubtful += [
            store.name_of(each.path) for each in choice.doubtful if _holds_any(store, each)
        ]
        others += [store.name_of(entry.path) for entry in choice.others]
    if doubtful := sorted(set(doubtful) - taken):
        raise FileError(
            f"{_some(doubtful)} may be data too, but would be left out for the ending. To read "
            "them, add them to paths, by name or by a pattern. To leave them out, add "
            f"/**/*{_endings_of(files)} to the folder's path."
        )
    if others := sorted(set(others) - taken):
        yield (
            f"{_some(others)} are left out, for the ending or a leading _. To read any of them, "
            "add it to paths. If none is data, pass a pattern that does not cover them."
        )


def _holds_any(store: Store, entry: Entry) -> bool:
    """An empty file, such as a mark that a job is done, has nothing to lose."""
    if entry.size is None:
        # This raises for a link that leads nowhere.
        return store.file(entry).size > 0
    return entry.size > 0


def _endings_of(files: list[File]) -> str:
    """As a pattern that matches them all."""
    stems = [posixpath.splitext(without_compression(file.path))[0] for file in files]
    endings = sorted({file.path[len(stem) :] for file, stem in zip(files, stems, strict=True)})
    return endings[0] if len(endings) == 1 else "{" + ",".join(endings) + "}"


def _check_repeats(files: list[File]) -> Iterable[str]:
    by_name = defaultdict(list)
    by_target = defaultdict(list)
    real_folder = cache(Store.real_path)
    for file in filter(lambda file: file.size, files):
        folder, name = posixpath.split(file.path)
        path = posixpath.join(real_folder(file.store, folder), name)
        by_name[file.store.selector, file.store.name_of(without_compression(path))].append(file)
        if file.store.backend.disk_root is not None:
            by_target[_target_of(path)].append(file)
    repeated = [group for group in (*by_name.values(), *by_target.values()) if len(group) > 1]
    if not repeated:
        return

    # Only a file that was named directly is below nothing.
    unmeant = [group for group in repeated if any(file.below for file in group)]
    count = len({group[0] for group in repeated})
    first, *again = (unmeant or repeated)[0]
    fact = (
        f"{first} is listed {len(again) + 1} times, counting links and compressed copies: again as "
        f"{again[0]}. {count:,} file(s) are listed more than once, and each epoch repeats their "
        "samples."
    )
    if unmeant:
        raise FileError(
            f"{fact} Pass paths that cover each file once, or, if this is meant, a list that "
            "names every file."
        )
    yield f"{fact} To weight some data more without this warning, use a Mix."


def _target_of(path: str) -> tuple[str, str]:
    """What a symbolic link leads to. A hard link is how a copy is stored, so it counts apart."""
    if not os.path.islink(path):
        return path, ""
    target = os.path.realpath(path)
    # Hugging Face's cache links separate files to one blob, if their contents are equal.
    in_snapshot = _IN_SNAPSHOT.fullmatch(path)
    return target, in_snapshot[1] if in_snapshot and "/blobs/" in target else ""


def _check_files(files: list[File]) -> Iterable[str]:
    if empty := [str(file) for file in files if not file.size]:
        yield (
            f"{_some(empty)} are empty, and give no samples. If a copy failed, make it again. "
            "Otherwise remove them."
        )
    if timeless := [file for file in files if not file.has_version]:
        yield (
            f"The store of {timeless[0]} gives no time or checksum, so nothing that is cached can "
            "be trusted, and each rank indexes and fetches its files anew at every start. Copy "
            "them to another store to save that."
        )


def _some(names: list[str]) -> str:
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return f"{len(names):,} file(s) ({', '.join(names[:_NAMES_SHOWN])}{more})"


def relative_names(files: list[File]) -> list[str]:
    """Names that stay the same when all files move to another folder or bucket."""
    paths = [posixpath.join("/", file.path) for file in files]
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return [posixpath.relpath(path, folder) for path in paths]


def _as_texts(paths: Any) -> list[str]:
    is_one = isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable)
    listed = [paths] if is_one else list(paths)
    wrong = [path for path in listed if not (isinstance(path, str | os.PathLike) and path)]
    if wrong or not listed:
        # A container of paths may hold a signed URL, so only its type is shown.
        kinds = [type(path).__name__ for path in wrong if not isinstance(path, str)]
        shown = kinds[0] if kinds else "empty"
        raise ConfigError(
            f"paths must be a file, folder, pattern or URL, or a list of them, not {shown}."
        )
    texts = [os.fsdecode(path) for path in listed]
    # The order of a set differs between processes, and that of a folder's iterator between disks.
    return texts if is_one or hasattr(paths, "__getitem__") else sorted(texts)


class _Stores:
    """The stores of one source, each made once."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        # Each is kept with what its paths have in the place of a URL's host.
        self._made: dict[Url, tuple[Store, str]] = {}

    def resolve(self, text: str) -> tuple[Store, str]:
        """The store that `text` is in, and its path there."""
        url = Url.parse(text)
        if self._filesystem is None and url.scheme in ("", "file"):
            url = Url(path=os.path.expanduser(url.path))
        host, _, rest = url.path.partition("/")
        is_from_url = self._filesystem is None and bool(url.scheme)
        place = url._replace(path=host if is_from_url else "")
        if place not in self._made:
            self._made[place] = self._open(url, host) if is_from_url else self._given(url)
        store, folder = self._made[place]

        if store.is_local:
            return store, os.path.abspath(url.path)
        if isinstance(store.backend, Fsspec) and url.scheme:
            return store, store.backend.path_of(url)
        return store, folder + rest if is_from_url else url.path

    def _given(self, url: Url) -> tuple[Store, str]:
        if self._filesystem is None:
            return Store(import_pyarrow().fs.LocalFileSystem(), url), ""
        return Store(self._filesystem, url), ""

    def _open(self, url: Url, host: str) -> tuple[Store, str]:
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
            f"pyarrow cannot open {url!r}: {reason}. Check the URL, or pass filesystem=, which "
            "may be one of fsspec's."
        )
