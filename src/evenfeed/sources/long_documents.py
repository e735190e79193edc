"""Keeps the documents that fill many rows, so that they are not tokenized again for each."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.sources.files.cache import Cache, name_of, read_table, write_table
from evenfeed.sources.tokenizing import Document

_TOKENS_IN_MEMORY = 1 << 22


class LongDocuments:
    """The latest are in memory. With a `cache`, all are there too, and workers share them."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        # Nothing says what made the tokens, so they serve only this object and its copies.
        self._owner = os.urandom(16)
        self._latest: dict[int, Document] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": {}}

    def recall(self, place: int, read: Callable[[], Document]) -> Document:
        """Return the document, and read it first if it is not kept."""
        latest = self._latest
        if place in latest:
            return latest[place]
        document = read() if self._cache is None else self._share(self._cache, place, read)
        has_room = sum(len(kept.tokens) for kept in latest.values()) < _TOKENS_IN_MEMORY
        # Threads share this dict. Replacing it needs no lock, unlike editing it.
        self._latest = {**(latest if has_room else {}), place: document}
        return document

    def _share(self, cache: Cache, place: int, read: Callable[[], Document]) -> Document:
        def make(sink: Any) -> None:
            tokens, labels = read()
            table = np.array([tokens] if labels is tokens else [tokens, labels], np.int64)
            narrow = table.astype(np.int32)
            write_table(sink, {}, narrow if np.array_equal(narrow, table) else table)

        table = list(read_table(cache.get(name_of("document", self._owner, place), make))[1])
        return Document(table[0], table[-1])
