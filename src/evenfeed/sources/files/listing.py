"""Turns paths, folders, patterns and URLs into a list of files that is the same on every rank."""

import fnmatch
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from evenfeed.errors import ConfigError, FileError, warn
from evenfeed.sources.files.store import File, Store, import_pyarrow

COMPRESSED_SUFFIXES = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")

# Options such as an endpoint follow the question mark. Without an equals sign, it is a wildcard.
_URL = re.compile(r"([a-zA-Z][\w+.-]*)://(?:([^/]*)@)?(.*?)(\?\w+=.*)?", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
# macOS, Spark and Hadoop keep their own files among the data, under names that begin so.
_HIDDEN = (".", "_")
_THREADS = 16

# A format's files have one of these endings. If a folder has files of several, the first wins.
Suffixes = tuple[tuple[str, ...], ...]


def list_files(
    paths: Any, filesystem: Any, suffixes: Suffixes, *, warns: bool = True
) -> list[File]:
    """In the order of `paths`, and sorted by name within a folder or pattern."""
    stores: dict[object, Store] = {}
    resolved = [_resolve(text, filesystem, stores) for text in _as_texts(paths)]
    patterns = [(store, each) for store, path in resolved for each in _expand(store, path)]
    with ThreadPoolExecutor(_THREADS) as threads:
        found = list(threads.map(lambda pair: _files_at(pair[0], pair[1], suffixes), patterns))
    files = [file for some, _ in found for file in some]
    if not warns:
        return files
    if left_out := [name for _, names in found for name in names]:
        warn(
            f"{len(left_out)} file(s), such as {left_out[0]}, are left out, because their folder "
            f"also has files that end in {suffixes[0][0]}. To choose the files, pass a pattern."
        )
    if timeless := [file for file in files if file.modified is None and file.version is None]:
        warn(
            f"The store of {timeless[0]} gives no time or checksum, so a file that is replaced by "
            "one of the same size is still read from the cache. Pass a new cache_dir after that."
        )
    [(name, count)] = Counter(map(_uncompressed_name, files)).most_common(1)
    if count > 1:
        warn(
            f"{name} is listed {count} times, compressed copies included, so each epoch has its "
            "samples that often. To choose the files, pass a pattern."
        )
    return files


def _uncompressed_name(file: File) -> str:
    stem, suffix = posixpath.splitext(str(file))
    return stem if suffix in COMPRESSED_SUFFIXES else str(file)


def relative_names(files: list[File]) -> list[str]:
    """Names that stay the same when all files move to another folder or bucket."""
    paths = [posixpath.join("/", file.path) for file in files]
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return [posixpath.relpath(path, folder) for path in paths]


def _as_texts(paths: Any) -> list[str]:
    is_one = isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable)
    listed = [paths] if is_one else list(paths)
    if not listed or not all(isinstance(path, str | os.PathLike) and path for path in listed):
        raise ConfigError(
            f"paths must be a file, folder, pattern or URL, or a list of them, not {paths!r:.100}."
        )
    texts = [os.fsdecode(path) for path in listed]
    # The order of a set differs between processes, and that of a folder's iterator between disks.
    return texts if is_one or hasattr(paths, "__getitem__") else sorted(texts)


def _resolve(text: str, filesystem: Any, stores: dict[object, Store]) -> tuple[Store, str]:
    """The store that `text` is in, and its path there. `stores` has those made so far."""
    url = _URL.fullmatch(text)
    scheme, login, path, options = url.groups("") if url else ("", "", text, "")
    if filesystem is not None:
        if scheme not in stores:
            stores[scheme] = Store(filesystem, f"{scheme}://" if url else "")
        store = stores[scheme]
        if store.is_fsspec:
            path = filesystem._strip_protocol(text) if url else text  # noqa: SLF001
            # Some of fsspec's paths keep their scheme.
            store.prefix = "" if "://" in path else store.prefix
        return store, os.path.abspath(path) if store.is_local else path

    fs = import_pyarrow().fs
    if scheme in ("", "file"):
        store = stores.setdefault("", Store(fs.LocalFileSystem()))
        return store, os.path.abspath(os.path.expanduser(path))

    host, _, rest = path.partition("/")
    address = f"{scheme}://{login + '@' if login else ''}{host}/x{options}"
    if address not in stores:
        try:
            client, probe = fs.FileSystem.from_uri(address)
        except (OSError, ValueError, NotImplementedError) as error:
            reason = str(error).replace(login, "...") if login else error
            raise FileError(
                f"pyarrow cannot open {scheme}://{path}: {reason}. Check the URL, or pass "
                "filesystem=, which may be one of fsspec's."
            ) from None
        store = stores[address] = Store(client, f"{scheme}://")
        # Some file systems keep the host in their paths, as S3 does its bucket.
        store.folder = probe.removesuffix("x")
    return stores[address], stores[address].folder + rest


def _expand(store: Store, path: str) -> list[str]:
    """Braces work as in a shell: `{000..012}` counts, and `{a,b}` lists."""
    braces = _BRACES.search(path)
    if braces is None or (store.is_local and os.path.exists(path)):
        return [path]
    first, last, listed = braces.groups()
    if listed is None:
        width = len(first) if first.startswith("0") else 0
        numbers = range(min(int(first), int(last)), max(int(first), int(last)) + 1)
        choices = [f"{number:0{width}}" for number in numbers]
    else:
        choices = listed.split(",")
    before, after = path[: braces.start()], path[braces.end() :]
    return [each for choice in choices for each in _expand(store, before + choice + after)]


def _files_at(store: Store, path: str, suffixes: Suffixes) -> tuple[list[File], list[str]]:
    """The files, and the names of any that may be data but are left out."""
    kinds = import_pyarrow().fs.FileType
    path = path.rstrip("/") or path
    is_pattern = _WILDCARD.search(path) and not (store.is_local and os.path.exists(path))
    matches = list(_matching(store, path)) if is_pattern else [store.info(path)]
    if not matches or (not is_pattern and matches[0].type == kinds.NotFound):
        raise FileError(f"There is no file at {store.prefix}{path}. Check the path.")

    # A pattern that matches files is not meant to bring in the folders beside them.
    infos = [info for info in matches if info.type != kinds.Directory]
    left_out: list[Any] = []
    if not infos:
        inside = [info for folder in matches for info in _visible_files(store, folder.path)]
        by_suffix = [[i for i in inside if i.path.lower().endswith(ends)] for ends in suffixes]
        if not any(by_suffix):
            raise FileError(
                f"{store.prefix}{path} has no file that ends in {' or '.join(suffixes[0][:2])}. "
                "Check the path, or pass a pattern that matches the files."
            )
        infos, *others = filter(None, by_suffix)
        left_out = [info for other in others for info in other]
    infos.sort(key=lambda info: info.path)
    files = [store.file(info) for info in infos]
    named = posixpath.dirname(_WILDCARD.split(path)[0]) if is_pattern else path
    for file in files:
        file.below = "/".join(_parts_below(named, file.path))
    return files, [info.path for info in left_out]


def _visible_files(store: Store, folder: str) -> Iterator[Any]:
    directory = import_pyarrow().fs.FileType.Directory
    for info in store.entries(folder, recursive=True):
        if info.type != directory and not any(map(_is_hidden, _parts_below(folder, info.path))):
            yield info


def _is_hidden(name: str) -> bool:
    # A name such as _day=3 is a partition of the data.
    return name.startswith(_HIDDEN) and "=" not in name


def _parts_below(folder: str, path: str) -> list[str]:
    """fsspec may have made the folder absolute, so it is looked for rather than cut off."""
    below = path.removeprefix(folder) if path.startswith(folder) else path.partition(folder)[2]
    return [part for part in below.split("/") if part]


def _matching(store: Store, pattern: str) -> Iterator[Any]:
    wildcard = _WILDCARD.search(pattern)
    assert wildcard is not None
    folder = posixpath.dirname(pattern[: wildcard.start()])
    wanted = _parts_below(folder, pattern)
    for info in store.entries(folder, recursive=len(wanted) > 1):
        if _matches(_parts_below(folder, info.path), wanted):
            yield info


def _matches(parts: list[str], wanted: list[str]) -> bool:
    """`**` stands for any number of folders. A wildcard matches no hidden name."""
    if not parts or not wanted:
        return not parts and wanted in ([], ["**"])
    if wanted[0] == "**":
        goes_deeper = not _is_hidden(parts[0]) and _matches(parts[1:], wanted)
        return goes_deeper or _matches(parts, wanted[1:])
    is_shown = not _is_hidden(parts[0]) or wanted[0].startswith(_HIDDEN)
    return is_shown and fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
