"""Refuses Delta, Iceberg and Hudi tables, whose folders keep the files of deleted rows too."""

import contextlib
import posixpath
from collections.abc import Iterator

from evenfeed.errors import FileError
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.patterns import Covered
from evenfeed.sources.files.store import Store

# A table's folder has one of these. Hudi also marks each of its partitions.
_FOLDERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_MARKS = {**_FOLDERS, ".hoodie_partition_metadata": "Hudi"}
_LIVE_FILES = {
    "Delta": "DeltaTable(path).file_uris() gives them",
    "Hudi": "HudiTable(path).get_file_slices() gives them",
    "Iceberg": "table.scan().plan_files() gives them",
}


def refuse_tables(listings: list[tuple[Covered, list[Entry]]]) -> None:
    """Each path comes with the data that it gives. A file that is named directly is the user's."""
    probed: set[tuple[Store, str]] = set()
    for covered, data in listings:
        if covered.named is not None:
            continue
        store = covered.store
        marks = list(_marks_within(covered, data))
        for folder in _folders_above(store, covered.top):
            if (store, folder) not in probed:
                probed.add((store, folder))
                marks += _marks_in(store, folder)
        for folder, name in marks:
            if name != "metadata" or _is_of_iceberg(store, posixpath.join(folder, name)):
                kind = _MARKS[name]
                raise FileError(
                    f"{covered} has files of the {kind} table at {store.name_of(folder)}, which "
                    "keeps files whose rows were deleted or replaced. Export the table to plain "
                    "Parquet. Or, if it marks no single rows as deleted, pass a list of its "
                    f"current files: {_LIVE_FILES[kind]}."
                )


def _marks_within(covered: Covered, data: list[Entry]) -> Iterator[tuple[str, str]]:
    """The folders at or below the top that have both a mark and some of the data."""
    marks = set()
    for entry in covered.seen:
        parts = entry.below.split("/")
        for name in _MARKS.keys() & parts:
            marks.add(("".join(f"{part}/" for part in parts[: parts.index(name)]), name))
    for below, name in sorted(marks):
        if any(entry.below.startswith(below) for entry in data):
            yield posixpath.join(covered.top, below).rstrip("/"), name


def _folders_above(store: Store, top: str) -> Iterator[str]:
    """The parent, and further folders for as long as the names are those of a table's parts."""
    if store.url.is_web:
        return
    folder = store.real_path(top) if store.is_local else top
    # What is above a bucket is other buckets.
    while (folder := posixpath.dirname(folder)).strip("/"):
        yield folder
        name = posixpath.basename(folder)
        if not ("=" in name or name == "data" or name.isdigit()):
            return


def _marks_in(store: Store, folder: str) -> Iterator[tuple[str, str]]:
    for name in _FOLDERS:
        path = posixpath.join(folder, name)
        # The user did not name this folder, and may have no right to look into it.
        with contextlib.suppress(Exception):
            if store.backend.info(path).is_folder:
                yield folder, name


def _is_of_iceberg(store: Store, metadata: str) -> bool:
    # This too may be a folder that is not the user's, or a file.
    with contextlib.suppress(Exception):
        entries = store.backend.entries(metadata, is_deep=False)
        return any(".metadata.json" in entry.below for entry in entries)
    return False
