"""Refuses Delta, Iceberg and Hudi tables, whose folders keep the files of deleted rows too."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

from evenfeed.errors import FileError
from evenfeed.sources.files.choosing import Choice
from evenfeed.sources.files.store import Store

# A table's folder has one of these marks. Hudi also has one in each partition.
_KINDS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    ".hoodie_partition_metadata": "Hudi",
    "metadata": "Iceberg",
}
_MARKED = re.compile(rf"(|.*?/)({'|'.join(map(re.escape, _KINDS))})(?:/|$)")


def refuse_tables(choices: list[Choice]) -> None:
    """A file that is named directly is the user's own choice."""
    # Each folder that may be a table's mark is looked at once, however many paths lead to it.
    suspects = {
        (choice.covered.store, path): choice.covered
        for choice in choices
        if choice.covered.seen
        for path in (*_marks_within(choice), *_marks_above(choice))
    }
    for (store, path), covered in suspects.items():
        if _is_mark(store, path):
            folder, mark = posixpath.split(path)
            raise FileError(
                f"{covered} has files of the {_KINDS[mark]} table at {store.name_of(folder)}, "
                "which keeps files whose rows were deleted or replaced. Export the table to plain "
                "Parquet. Or, if it marks no single rows as deleted, pass a list of its current "
                "files, as its own library gives them."
            )


def _marks_within(choice: Choice) -> Iterator[str]:
    """Those that were listed, in a folder that has some of the data."""
    found = filter(None, (_MARKED.match(entry.below) for entry in choice.covered.seen))
    for folder, mark in sorted({each.groups() for each in found}):
        if any(file.below.startswith(folder) for file in choice.files):
            yield posixpath.join(choice.covered.top, folder, mark)


def _marks_above(choice: Choice) -> Iterator[str]:
    """Those in the parent, and further up for as long as the names are those of a table's parts."""
    store = choice.covered.store
    folder = choice.covered.top
    if store.is_local:
        folder = store.real_path(folder)
    # What is above a bucket is other buckets.
    while not store.url.is_web and (folder := posixpath.dirname(folder)).strip("/"):
        yield from (posixpath.join(folder, mark) for mark in _KINDS)
        name = posixpath.basename(folder)
        if not ("=" in name or name == "data" or name.isdigit()):
            return


def _is_mark(store: Store, path: str) -> bool:
    # The user may not have named this folder, and may have no right to look into it.
    with contextlib.suppress(Exception):
        if posixpath.basename(path) != "metadata":
            return bool(store.backend.info(path))
        entries = store.backend.entries(path, is_deep=False)
        return any(".metadata.json" in entry.name for entry in entries)
    return False
