"""Finds all that a path, a folder or a pattern covers, without judging what is data."""

import fnmatch
import math
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from evenfeed.errors import ConfigError
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.store import Store

THREADS = 16
# macOS, Spark and Hadoop keep their own files among the data, and so may a disk or evenfeed's
# cache. But a name such as _day=3 is a partition.
HIDDEN = re.compile(
    r"\..*|_[^=]*|lost\+found|evenfeed-usage|v\d+-[0-9a-f]{32}(\.lock|\.\w+\.part)?", re.DOTALL
)
_WILDCARD = re.compile(r"[*?[]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_CHOICES = 1_000_000


class Covered(NamedTuple):
    """What one path covers. Each entry's `below` counts from `top`."""

    store: Store
    path: str
    top: str  # This is the folder that was named, or the fixed start of the pattern.
    matched: list[Entry]  # The path names these files, or the pattern matches them.
    others: list[Entry]  # These are covered in another way, as by being in a folder that matches.
    seen: list[Entry]  # This is all that was listed on the way.

    def __str__(self) -> str:
        return self.store.url.hide(self.store.name_of(self.path))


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
    wildcard = _WILDCARD.search(path)
    top = path
    if wildcard and not _is_literal(store, path):
        top = posixpath.dirname(path[: wildcard.start()])
    elif (entry := store.info(path)).kind != "folder":
        return Covered(store, path, top, [entry], [], [])
    covered = Covered(store, path, top, [], [], [])
    _walk(covered, [part for part in path.removeprefix(top).split("/") if part])
    return covered


def _is_literal(store: Store, path: str) -> bool:
    return store.is_local and os.path.exists(path)


class _Pattern:
    """A path is matched part by part. Its places are the counts of parts that it may have used up.

    `**` stands for any number of folders. A wildcard matches no hidden name.
    """

    def __init__(self, parts: list[str]) -> None:
        self.end = len(parts)
        # The last two parts take all that is in a folder which matches.
        self._parts = [*parts, "*", "**"]
        self._skippable = [place for place, part in enumerate(parts) if part == "**"]
        self._of_folders = {"": self._with_skips({0})}

    def places_of(self, below: str, *, may_be_hidden: bool = False) -> set[int]:
        parent, _, name = below.rpartition("/")
        if parent not in self._of_folders:
            self._of_folders[parent] = self.places_of(parent)
        is_shown = may_be_hidden or not HIDDEN.fullmatch(name)
        places = set()
        for place in self._of_folders[parent]:
            part = self._parts[place]
            if part == "**" and is_shown:
                places.add(place)
            elif (is_shown or part.startswith((".", "_"))) and fnmatch.fnmatchcase(name, part):
                places.add(place + 1)
        return self._with_skips(places)

    def _with_skips(self, places: set[int]) -> set[int]:
        for place in self._skippable:
            if place in places:
                places.add(place + 1)
        return places


def _walk(covered: Covered, parts: list[str]) -> None:
    """Enter only the folders that the pattern can lead into, those of one level side by side."""
    store = covered.store
    pattern = _Pattern(parts)
    # Each folder comes with its real path, and those of the folders that led to it.
    level = [(Entry(covered.top, "folder"), {store.real_path(covered.top)})]
    is_deep = store.backend.is_flat and (len(parts) != 1 or parts == ["**"])

    with ThreadPoolExecutor(1 if store.is_local else THREADS) as threads:
        while level:
            folders, routes = zip(*level, strict=True)
            listings = threads.map(partial(store.entries, is_deep=is_deep), folders)
            level = []
            for entries, route in zip(listings, routes, strict=True):
                covered.seen.extend(entries)
                for entry in entries:
                    if entry.kind != "folder":
                        _note_file(covered, pattern, entry)
                    elif not is_deep and pattern.places_of(entry.below):
                        real_path = store.real_path(entry.path)
                        # A link to a parent folder would be followed without end.
                        if real_path not in route:
                            level.append((entry, {*route, real_path}))
            is_deep = store.backend.is_flat


def _note_file(covered: Covered, pattern: _Pattern, entry: Entry) -> None:
    places = pattern.places_of(entry.below)
    if pattern.end in places:
        covered.matched.append(entry)
        return
    # A file whose name begins with _ may be data, so it is kept to be judged.
    if not places and entry.name.startswith("_"):
        places = pattern.places_of(entry.below, may_be_hidden=True)
    # A link that leads nowhere may have been a folder on the pattern's way.
    if places and (max(places) >= pattern.end or entry.kind == "missing"):
        covered.others.append(entry)
