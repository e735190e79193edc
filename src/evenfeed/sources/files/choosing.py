"""Decides which of the files that paths cover are read, and says what is left out or repeated.

What a path names or a pattern matches is read, and so are a folder's files with the format's
ending. Any other file is named: in an error if it looks like more of the same, else in a warning.
Only hidden files, notes and indexes are passed over in silence.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from evenfeed.errors import FileError, warn
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.patterns import HIDDEN, Covered
from evenfeed.sources.files.store import File

# A format's files have one of these endings. If a folder has files of several, the first wins.
Suffixes = tuple[tuple[str, ...], ...]

# These hold no samples, although those of Hugging Face and Megatron end as data does.
_NOTES_AND_INDEXES = re.compile(
    r"(readme|licen[cs]e)(\.txt)?|.*\.(md|py|sh|ya?ml|md5|sha256|idx)"
    r"|dataset_(infos?|dict)\.json|.*(doc|document|sample|shuffle)_(idx|index)\.npy"
)
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|snappy)$")
_NUMBERED = re.compile(r"([^.]*[-_])?\d+")
_IN_SNAPSHOT = re.compile(r".*/snapshots/[^/]+/(.*)", re.DOTALL)
_NAMES_SHOWN = 5


class Choice(NamedTuple):
    covered: Covered
    endings: tuple[str, ...]  # These are all of the format's.
    files: list[File]
    left_out: list[Entry]


def choose(covered: Covered, suffixes: Suffixes) -> Choice:
    others = [entry for entry in covered.others if not _is_note(entry)]
    names = [entry.name.lower() for entry in covered.matched + others if _is_shown(entry)]
    found = (endings for endings in suffixes if any(name.endswith(endings) for name in names))
    endings = next(found, suffixes[0])

    notes = [entry.path for entry in covered.matched if _is_note(entry)]
    if notes and covered.seen and any(name.endswith(endings) for name in names):
        raise FileError(
            f"{covered} matches notes or indexes as well as data: {some(sorted(notes))}. Pass "
            "the folder instead, or a pattern that matches only the data."
        )
    data = list(covered.matched)
    left_out = []
    for entry in others:
        name = entry.name.lower()
        if name.endswith(endings) and _is_shown(entry):
            data.append(entry)
        elif name.endswith(endings + suffixes[0]) or _is_shown(entry):
            left_out.append(entry)
    if not data and covered.path != covered.top and not left_out:
        raise FileError(f"There is no file at {covered}. Check the path.")
    if not data:
        raise FileError(
            f"{covered} has no file that ends in {' or '.join(suffixes[0][:2])}. "
            "Check the path, or pass a pattern that matches the files."
        )
    data.sort(key=lambda entry: entry.path)
    return Choice(covered, sum(suffixes, ()), list(map(covered.store.file, data)), left_out)


def _is_note(entry: Entry) -> bool:
    return bool(_NOTES_AND_INDEXES.fullmatch(entry.name.lower()))


def _is_shown(entry: Entry) -> bool:
    return not HIDDEN.fullmatch(entry.name)


def check_choices(choices: list[Choice], files: list[File]) -> None:
    """Raise at what is likely to lose or repeat samples, and name the rest in one warning."""
    remarks = [*_check_left_out(choices, files), *_check_repeats(files)]
    if empty := [str(file) for file in files if not file.size]:
        remarks.append(
            f"{some(empty)} are empty, and give no samples. If a copy failed, make it again. "
            "Otherwise remove them."
        )
    if timeless := [file for file in files if not file.has_version]:
        remarks.append(
            f"The store of {timeless[0]} gives no time or checksum, so a change is noticed only "
            "in a file's size, start, middle or end. Pass a new cache_dir after any other."
        )
    if remarks:
        warn("\n".join(remarks))


def _check_left_out(choices: list[Choice], files: list[File]) -> Iterator[str]:
    left_out = {
        choice.covered.store.name_of(entry.path): (choice, entry)
        for choice in choices
        for entry in choice.left_out
    }
    # Another path may name what a folder leaves out.
    names = sorted(left_out.keys() - map(str, files))
    if not names:
        return
    likely = [name for name in names if _is_more_of_the_same(*left_out[name])]
    choice, _ = left_out[(likely or names)[0]]
    remedy = (
        "To read any of them, add it to paths, by name or by a pattern. To leave them out "
        f"without this message, pass a pattern such as folder/**/*{_endings_in(choice)}."
    )
    if likely:
        raise FileError(f"{some(likely)} may be data too, but have other endings. {remedy}")
    yield f"{some(names)} are left out, for their endings or a leading _. {remedy}"


def _is_more_of_the_same(choice: Choice, entry: Entry) -> bool:
    """Such names are a.parquet.gzip, a.jsonl.1 and Hive's 000000_0."""
    if entry.kind == "missing" and "." not in entry.name:
        raise FileError(f"{entry.path} is a link that leads nowhere. Mend it, or remove it.")
    name = entry.name.lower()
    stem = re.sub(r"\.\d+$", "", _COMPRESSION.sub("", name))
    is_alike = (stem != name and stem.endswith(choice.endings)) or _NUMBERED.fullmatch(stem)
    return bool(is_alike and _is_shown(entry) and choice.covered.store.file(entry).size)


def _endings_in(choice: Choice) -> str:
    """As a pattern that matches all of its files."""
    found = {
        file.path[-len(ending) :]
        for file in choice.files
        for ending in choice.endings
        if file.path.lower().endswith(ending)
    }
    listed = ",".join(sorted(found))
    return f"{{{listed}}}" if len(found) > 1 else listed


def _check_repeats(files: list[File]) -> Iterator[str]:
    files = [file for file in files if file.size]
    repeated = _sharing(files, lambda file: (file.store.selector, _COMPRESSION.sub("", str(file))))
    on_disk = [file for file in files if file.store.backend.disk_root is not None]
    # Following links is slow, so it is done only for files that are alike in all else.
    for alike in _sharing(on_disk, lambda file: (file.size, file.modified, file.inode)):
        repeated += _sharing(alike, _target_of)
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


def _sharing(files: list[File], key_of: Callable[[File], Hashable]) -> list[list[File]]:
    """The groups of two or more that have one key."""
    groups = defaultdict(list)
    for file in files:
        groups[key_of(file)].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _target_of(file: File) -> tuple[str, str]:
    """What symbolic links lead to. A hard link is how a copy is stored, so it counts apart."""
    target = file.store.real_path(file.path)
    # Hugging Face's cache links separate files to one blob, if their contents are equal.
    folder, name = posixpath.split(file.path)
    in_snapshot = _IN_SNAPSHOT.fullmatch(f"{file.store.real_path(folder)}/{name}")
    if in_snapshot and "/blobs/" in target:
        return target, in_snapshot[1]
    return target, ""


def some(names: list[str]) -> str:
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return f"{len(names):,} file(s) ({', '.join(names[:_NAMES_SHOWN])}{more})"
