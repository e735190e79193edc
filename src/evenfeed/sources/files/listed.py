"""Keeps a source's list of files in a few bytes each, since a scan may have millions."""

import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from evenfeed.sources.files.store import File

_PAGE_FILES = 128


class Listed:
    """The files in order. Only one that is taken by its number becomes an object that lasts.

    That object keeps what is learned of the file. Iterating gives each as it was listed.
    """

    def __init__(self, files: list[File]) -> None:
        self.sizes = np.array([file.size for file in files], np.int64)
        self._stores = list(dict.fromkeys(file.store for file in files))
        numbers = {store: number for number, store in enumerate(self._stores)}
        self._pages = []
        for start in range(0, len(files), _PAGE_FILES):
            page = files[start : start + _PAGE_FILES]
            rows = [(numbers[file.store], _facts_of(file)) for file in page]
            self._pages.append(zlib.compress(pickle.dumps(rows), 1))
        self._taken: dict[int, File] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A thread that reads ahead may take another file while this is being pickled.
        return {**self.__dict__, "_taken": self._taken.copy()}

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[File]:
        for page in range(len(self._pages)):
            yield from self._unpack(page)

    def __getitem__(self, number: int) -> File:
        if number not in self._taken:
            page, place = divmod(number, _PAGE_FILES)
            # Threads that come together must get the same object.
            self._taken.setdefault(number, self._unpack(page)[place])
        return self._taken[number]

    def take_all(self) -> list[File]:
        return [self._taken.setdefault(number, file) for number, file in enumerate(self)]

    def _unpack(self, page: int) -> list[File]:
        # These bytes were made by `__init__`, and never come from a file.
        rows = pickle.loads(zlib.decompress(self._pages[page]))
        return [_file_from(self._stores[store], facts) for store, facts in rows]


def _facts_of(file: File) -> tuple[Any, ...]:
    sidecar = file.sidecar and _facts_of(file.sidecar)
    listed = file.path, file.size, file.modified, file.version, file.inode, file.below
    return listed, sidecar, file.surroundings


def _file_from(store: Any, facts: tuple[Any, ...]) -> File:
    listed, sidecar, surroundings = facts
    file = File(store, *listed)
    file.sidecar = sidecar and _file_from(store, sidecar)
    file.surroundings = surroundings
    return file
