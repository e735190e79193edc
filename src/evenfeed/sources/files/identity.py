"""Tells the contents of files apart, at the cost of a bounded read of each.

A **fingerprint** is a hash of a file's start, middle and end. It is the same wherever the file is
copied, so a state can hold it. It is taken again whenever the store reports any change.
"""

from typing import Any

from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.files.parallel import for_each_file
from evenfeed.sources.files.store import File


def fingerprint_of(file: File, cache: Cache) -> str:
    """Of those who share the cache, one reads the file."""
    if file.fingerprint:
        return file.fingerprint
    entry = cache.get(
        name_of("fingerprint", file.key),
        lambda sink: _write(sink, [file.read_fingerprint()]),
        is_quick=file.store.is_local,
    )
    return str(entry, "ascii")


def take_fingerprints(files: list[File], cache: Cache) -> None:
    """Give each file its fingerprint."""
    # Nothing else shows whether a file of a store without times is still the same.
    if timeless := [file for file in files if not file.has_version]:
        found = for_each_file("Checking", timeless, lambda at, _: timeless[at].read_fingerprint())
        for file, fingerprint in zip(timeless, found, strict=True):
            file.fingerprint = fingerprint

    # One entry for all files spares a later start from opening one for each.
    name = name_of("fingerprints", [file.key for file in files])
    entry = cache.find(name)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the files.
        found = for_each_file("Checking", files, lambda at, _: fingerprint_of(files[at], cache))
        entry = cache.get(name, lambda sink: _write(sink, found))
    for file, fingerprint in zip(files, str(entry, "ascii").split(), strict=True):
        file.fingerprint = fingerprint


def needs_fingerprint(file: File) -> bool:
    """Whether its store's word is too little to name it by. A disk's moves with a chmod too."""
    return file.store.is_local or not file.has_version


def entry_key(file: File) -> tuple[object, ...]:
    """As `File.key`, but without a local file's time of change, which a chmod moves too.

    A rewrite that keeps the size and the time of modification shows in the fingerprint instead.
    """
    version = None if file.store.is_local else file.version
    return file.store.root, str(file), file.size, file.modified, version


def _write(sink: Any, fingerprints: list[str]) -> None:
    sink.write(" ".join(fingerprints).encode())
