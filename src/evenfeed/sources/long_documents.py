"""Keeps the documents that fill several rows, so that they are not tokenized again for each."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.sources.files.cache import Cache, name_of, read_table, write_table
from evenfeed.sources.tokenizing import Document
from evenfeed.util.arrays import narrowed

_TOKENS_IN_MEMORY = 1 << 22
# Fewer tokens are made about as quickly as a file is.
_FEWEST_TOKENS_SHARED = 4096


class LongDocuments:
    """The latest are in memory. With a `cache`, they are there too, and workers share them."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        # Nothing says what made the tokens, so they serve only this object and its copies.
        self._owner = os.urandom(16)
        self._latest: dict[int, Document] = {}
        self._tokens_kept = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": {}, "_tokens_kept": 0}

    def recall(self, place: int, length: int, read: Callable[[], Document]) -> Document:
        """Return the document, and read it first if it is not kept."""
        document = self._latest.get(place)
        if document is not None:
            return document
        if self._cache is not None and length >= _FEWEST_TOKENS_SHARED:
            document = self._share(self._cache, place, read)
        else:
            document = read()
        # Threads share this with no lock. At worst, the count is a little off.
        if self._tokens_kept >= _TOKENS_IN_MEMORY:
            self._latest = {}
            self._tokens_kept = 0
        self._latest[place] = document
        self._tokens_kept += length
        return document

    def _share(self, cache: Cache, place: int, read: Callable[[], Document]) -> Document:
        def make(sink: Any) -> None:
            tokens, labels, _ = read()
            table = np.array([tokens] if labels is tokens else [tokens, labels], np.int64)
            write_table(sink, {}, narrowed(table))

        table = list(read_table(cache.get(name_of("document", self._owner, place), make))[1])
        return Document(table[0], table[-1])
