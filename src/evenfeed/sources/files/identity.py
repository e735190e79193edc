"""Tells the contents of files apart, at the cost of a bounded read of each.

A **fingerprint** is a hash of a file's start, middle and end. It is the same wherever the file is
copied, so a state can hold it. It is taken again whenever the store reports any change.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.files.parallel import for_each_file
from evenfeed.sources.files.store import File

# Saved states rely on this. Never change it.
_STRETCH_BYTES = 32 << 10


def fingerprints_of(files: list[File], cache: Cache) -> list[str]:
    def find(number: int, report: Callable[[int], None]) -> str:
        file = files[number]
        if not has_version(file):
            return _read_fingerprint(file)
        name = name_of("fingerprint", file.key)
        return str(cache.get(name, lambda sink: _write(sink, [_read_fingerprint(file)])), "ascii")

    if not all(map(has_version, files)):
        return for_each_file("Checking", files, find)

    # One entry for all files spares a later start from opening one for each.
    name = name_of("fingerprints", [file.key for file in files])
    entry = cache.find(name)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the files.
        found = for_each_file("Checking", files, find)
        entry = cache.get(name, lambda sink: _write(sink, found))
    return str(entry, "ascii").split()


def has_version(file: File) -> bool:
    """Whether its store would show that it has been replaced by a file of the same size."""
    return file.modified is not None or file.version is not None


def entry_key(file: File) -> tuple[object, ...]:
    """As `File.key`, but without a local file's time of change, which a chmod moves too.

    A rewrite that keeps the size and the time of modification shows in the fingerprint instead.
    """
    version = None if file.store.is_local else file.version
    return file.store.root, str(file), file.size, file.modified, version


def _read_fingerprint(file: File) -> str:
    stretches = [(0, file.size)]
    if file.size > 3 * _STRETCH_BYTES:
        last = file.size - _STRETCH_BYTES
        stretches = [(start, _STRETCH_BYTES) for start in (0, last // 2, last)]
    hashed = hashlib.sha256()
    with file.open(buffered=False) as stream:
        for start, size in stretches:
            stream.seek(start)
            hashed.update(stream.read(size))
    return hashed.hexdigest()[:16]


def _write(sink: Any, fingerprints: list[str]) -> None:
    sink.write(" ".join(fingerprints).encode())
