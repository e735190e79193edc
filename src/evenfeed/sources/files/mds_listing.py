"""Finds Mosaic's shards by the `index.json` files that name them."""

import json
import posixpath
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.choosing import check_choices, some
from evenfeed.sources.files.listing import patterns_in
from evenfeed.sources.files.patterns import THREADS, Covered, find_covered
from evenfeed.sources.files.store import File

_INDEX = "index.json"


class Shard(NamedTuple):
    """What an index says of a shard. This is the `surroundings` of its file."""

    samples: int
    size: int  # This counts its bytes after decompression.
    compression: str | None
    columns: tuple[tuple[str, str, int | None], ...]  # Each is a name, an encoding and a size.


class _Copy(NamedTuple):
    """A file that may hold a shard. Mosaic's cache keeps it compressed, or not, or both."""

    path: str
    size: int
    shard: Shard


def list_shards(paths: Any, filesystem: Any) -> list[File]:
    """In the order of `paths`, then of the folders' names, and then of each index."""
    files = []
    with ThreadPoolExecutor(THREADS) as threads:
        for pattern in patterns_in(paths, filesystem):
            files += _shards_in(find_covered(*pattern), threads)
    if not files:
        raise FileError(f"These paths' {_INDEX} names no shard. Write the data again.")
    check_choices([], files)
    return files


def _shards_in(covered: Covered, threads: ThreadPoolExecutor) -> list[File]:
    store = covered.store
    for entry in covered.others:
        if entry.kind == "missing" and "." not in entry.name:
            raise FileError(f"{entry.path} is a link that leads nowhere. Mend it, or remove it.")
    entries = covered.matched + covered.others
    indexes = {posixpath.dirname(entry.path): entry for entry in entries if entry.name == _INDEX}
    if not indexes:
        raise FileError(
            f"There is no {_INDEX} at {covered}. Pass the folder that Mosaic's writer has filled, "
            "a folder of such folders, or that file."
        )
    # An index that was merged from those below it names their shards again.
    topmost = [indexes[folder] for folder in sorted(indexes) if not _is_below(folder, indexes)]
    read = threads.map(lambda entry: _read_index(store.file(entry)), topmost)
    shards = [copies for index in read for copies in index]

    named = {copy.path for copies in shards for copy in copies}
    if strays := [each.path for each in entries if ".mds" in each.name and each.path not in named]:
        raise FileError(
            f"{some(sorted(map(store.name_of, strays)))} are shards that {_INDEX} does not name, "
            f"as when a writer has died. To leave them out, pass each {_INDEX} that you want."
        )
    seen = {entry.path: entry for entry in covered.seen}
    found = list(threads.map(partial(_find, covered, seen), shards))
    if faults := [each for each in found if isinstance(each, str)]:
        raise DamagedError(f"{some(faults)} are not as their {_INDEX} says. Copy them again.")
    return [each for each in found if isinstance(each, File)]


def _is_below(folder: str, folders: dict[str, Entry]) -> bool:
    parent = posixpath.dirname(folder)
    return parent != folder and (parent in folders or _is_below(parent, folders))


def _read_index(index: File) -> list[list[_Copy]]:
    """Return the files that may hold each shard."""
    with index.open(buffered=False) as stream:
        text = stream.read()
    try:
        return [_copies_of(described, index) for described in json.loads(text)["shards"]]
    except FileError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise DamagedError(
            f"{index} is damaged, or is not Mosaic's index ({type(error).__name__}: {error}). "
            "Check it, or copy it again."
        ) from error


def _copies_of(described: dict[str, Any], index: File) -> list[_Copy]:
    if (described["format"], described["version"]) != ("mds", 2):
        raise FileError(
            f"{index} has shards of the format {described['format']!r} in version "
            f"{described['version']!r}. Write them with MDSWriter, whose version is 2."
        )
    raw = described["raw_data"]
    shard = Shard(int(described["samples"]), int(raw["bytes"]), None, columns_in(described))
    stored = [(raw, shard)]
    if described["compression"]:
        compression = str(described["compression"]).partition(":")[0]
        stored.insert(0, (described["zip_data"], shard._replace(compression=compression)))
    copies = []
    for file, its_shard in stored:
        name = posixpath.normpath(file["basename"])
        if name.startswith(("/", "../")):
            raise FileError(f"{index} names {name!r}, which is outside its folder. Mend it.")
        path = posixpath.join(posixpath.dirname(index.path), name)
        copies.append(_Copy(path, int(file["bytes"]), its_shard))
    return copies


def columns_in(described: dict[str, Any]) -> tuple[tuple[str, str, int | None], ...]:
    keys = ("column_names", "column_encodings", "column_sizes")
    return tuple(zip(*(described[key] for key in keys), strict=True))


def _find(covered: Covered, seen: dict[str, Entry], copies: list[_Copy]) -> File | str:
    """Return a shard's file, or what is wrong with it. One that was listed costs no request."""
    store = covered.store
    for path, size, shard in [copy for copy in copies if copy.path in seen] or copies:
        entry = seen.get(path) or store.info(path, is_optional=True)
        if entry.kind == "file":
            file = store.file(entry)
            if file.size != size:
                return f"{file} with {file.size:,} of {size:,} bytes"
            file.surroundings = shard
            # Like any file that was not named by itself, it must not be listed twice.
            file.below = file.below or entry.name
            return file
    return f"the missing {store.url.hide(store.name_of(copies[0].path))}"
