"""Finds all that a path, a folder or a pattern covers, without judging what is data."""

import fnmatch
import math
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from evenfeed.errors import ConfigError
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.store import Store

THREADS = 16
_WILDCARD = re.compile(r"[*?[]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_CHOICES = 1_000_000


@dataclass
class Covered:
    """What one path covers. Each entry's `below` counts from `top`."""

    store: Store
    path: str
    top: str  # This is the folder that was named, or the fixed start of the pattern.
    last_part: str = ""  # Only a pattern has this.
    named: Entry | None = None  # This is the file, if the path names one.
    matched: list[Entry] = field(default_factory=list)
    inside: list[Entry] = field(default_factory=list)  # These are in folders that are covered.
    seen: list[Entry] = field(default_factory=list)  # This is all that was listed on the way.

    def __str__(self) -> str:
        return self.store.url.hide(self.store.name_of(self.path))


def is_hidden(name: str) -> bool:
    """macOS, Spark and Hadoop keep their own files among the data. But _day=3 is a partition."""
    return (name.startswith((".", "_")) and "=" not in name) or name == "lost+found"


def expand_braces(store: Store, path: str) -> list[str]:
    """Braces work as in a shell: `{000..012}` counts, and `{a,b}` lists."""
    braces = _BRACES.search(path)
    if braces is None or _is_literal(store, path):
        return [path]
    ranges = [(int(first), int(last)) for first, last, _ in _BRACES.findall(path) if first]
    if math.prod(abs(last - first) + 1 for first, last in ranges) > _MOST_CHOICES:
        raise ConfigError(
            f"{braces[0]} gives more than {_MOST_CHOICES:,} paths. Check it, or use a wildcard."
        )
    first, last, listed = braces.groups()
    if listed is None:
        width = len(first) if first.startswith("0") else 0
        low, high = sorted([int(first), int(last)])
        choices = [f"{number:0{width}}" for number in range(low, high + 1)]
    else:
        choices = listed.split(",")
    before, after = path[: braces.start()], path[braces.end() :]
    return [each for choice in choices for each in expand_braces(store, before + choice + after)]


def find_covered(store: Store, path: str) -> Covered:
    path = path.rstrip("/") or path
    wildcard = None if _is_literal(store, path) else _WILDCARD.search(path)
    if wildcard is None:
        entry = store.info(path, is_optional=False)
        if not entry.is_folder:
            return Covered(store, path, path, named=entry)
        covered = Covered(store, path, path)
        _walk(covered, _Pattern([]))
        return covered

    top = posixpath.dirname(path[: wildcard.start()])
    parts = [part for part in path.removeprefix(top).split("/") if part]
    covered = Covered(store, path, top, parts[-1])
    _walk(covered, _Pattern(parts))
    return covered


def _is_literal(store: Store, path: str) -> bool:
    return store.is_local and os.path.exists(path)


class _Pattern:
    """A path is matched part by part. Its places are the counts of parts that it may have used up.

    `**` stands for any number of folders. A wildcard matches no hidden name.
    """

    def __init__(self, parts: list[str]) -> None:
        self.parts = parts
        self.matched = len(parts)
        self.inside = len(parts) + 1
        self._of_folders = {"": self._with_skips({0})}

    def places_of(self, below: str, *, is_folder: bool) -> set[int]:
        parent, _, name = below.rpartition("/")
        if parent not in self._of_folders:
            self._of_folders[parent] = self.places_of(parent, is_folder=True)
        # A file whose name begins with _ may be data, so it is covered and judged later.
        is_shown = not is_hidden(name) or (not is_folder and name.startswith("_"))
        places = set()
        for place in self._of_folders[parent]:
            if place >= self.matched or self.parts[place] == "**":
                if is_shown:
                    places.add(self.inside if place >= self.matched else place)
                continue
            part = self.parts[place]
            if (is_shown or part.startswith((".", "_"))) and fnmatch.fnmatchcase(name, part):
                places.add(place + 1)
        return self._with_skips(places)

    def _with_skips(self, places: set[int]) -> set[int]:
        for place, part in enumerate(self.parts):
            if part == "**" and place in places:
                places.add(place + 1)
        return places


class _Folder(NamedTuple):
    path: str
    below: str
    real_paths: tuple[str, ...]  # These are of itself and of the folders that led to it.
    is_deep: bool  # Whether one listing gives all that is below it.


def _walk(covered: Covered, pattern: _Pattern) -> None:
    """Enter only the folders that the pattern can lead into, those of one level side by side."""
    store = covered.store
    is_flat = store.backend.is_flat
    is_one_level = len(pattern.parts) == 1 and pattern.parts != ["**"]
    top = covered.top
    level = [_Folder(top, "", (store.real_path(top),), is_flat and not is_one_level)]

    def entries_of(folder: _Folder) -> list[Entry]:
        return store.entries(folder.path, is_deep=folder.is_deep, may_be_missing=not folder.below)

    with ThreadPoolExecutor(1 if store.is_local else THREADS) as threads:
        while level:
            listings = threads.map(entries_of, level)
            parents, level = level, []
            for parent, entries in zip(parents, listings, strict=True):
                for entry in entries:
                    entry = entry._replace(below=posixpath.join(parent.below, entry.below))
                    if not _note(covered, pattern, entry) or parent.is_deep:
                        continue
                    real_path = store.real_path(entry.path)
                    # A link to a parent folder would be followed without end.
                    if real_path not in parent.real_paths:
                        real_paths = (*parent.real_paths, real_path)
                        level.append(_Folder(entry.path, entry.below, real_paths, is_flat))


def _note(covered: Covered, pattern: _Pattern, entry: Entry) -> bool:
    """Put an entry where it belongs, and say whether it is a folder to be entered."""
    covered.seen.append(entry)
    places = pattern.places_of(entry.below, is_folder=entry.is_folder)
    if entry.is_folder:
        return bool(places)
    if pattern.matched in places:
        covered.matched.append(entry)
    # A link that leads nowhere may have been a folder on the pattern's way.
    elif pattern.inside in places or (places and not entry.exists):
        covered.inside.append(entry)
    return False
