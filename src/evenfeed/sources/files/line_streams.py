"""Reads compressed JSON Lines a block at a time, with decompressors that stay open in between."""

import io
import os
import threading
from dataclasses import replace
from typing import Any

from evenfeed.errors import UnreadableError
from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.files.compression import Decompressed
from evenfeed.sources.files.format import copy_range
from evenfeed.sources.files.line_blocks import BLOCK_BYTES, LineReader, LineRules, Lines
from evenfeed.sources.files.store import File
from evenfeed.util.recent import Recent

_PIECE_BYTES = 1 << 20
# Another thread or lane is likely to ask for the blocks just before the one that is wanted.
_PASSED_BLOCKS_KEPT = 4
_LOCKS_KEPT = 1024


class _Pieces:
    """A file's own bytes. It holds nothing open, so it can wait for long, and outlive a fork."""

    def __init__(self, file: File, cache: Cache) -> None:
        self.retries = True
        self._file = file
        self._cache = cache
        self._position = 0
        self._rest = memoryview(b"")

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        data = b""
        while len(data) < count and self._position < self._file.size:
            rest = self._rest or self._next_piece()
            part = rest[: count - len(data)]
            self._rest = rest[len(part) :]
            self._position += len(part)
            data += part
        return data

    def _next_piece(self) -> memoryview:
        file = self._file
        start = self._position
        stop = min(start + _PIECE_BYTES, file.size)
        if file.store.is_local:
            file.require_unchanged_while_open()
            return memoryview(file.read(start, stop))
        # Each process needs all bytes before its block, and the node should download them once.
        name = name_of("bytes", file.key, start, stop)
        return self._cache.get(
            name, lambda sink: copy_range(file, start, stop, sink, retries=self.retries)
        )


class _Stream:
    """A decompressor that stands before block `number`. It stays at a block that fails."""

    def __init__(self, rules: LineRules, compression: str, cache: Cache) -> None:
        self.pieces = _Pieces(rules.file, cache)
        # With no buffer to speak of, damage is met only by the read that reaches it.
        text = io.BufferedReader(Decompressed(rules.file, self.pieces, compression), 1)
        self.reader = LineReader(rules, text.read)
        self.number = 0
        self._stored = (0, 0)
        self.fault: UnreadableError | None = None

    def take(self) -> Lines | None:
        """None at the end, or at a fault."""
        if self.fault:
            return None
        try:
            if self.number == 0:
                self.reader.check_start()
            if not self.reader.peek(1):
                return None
            taken = self.reader.take((self.number + 1) * BLOCK_BYTES)
        except UnreadableError as error:
            # Its traceback would keep the block's text alive.
            self.fault = type(error)(f"{error} A scan cannot read this file any further.")
            return None
        self.number += 1
        self._stored = (self._stored[1], self.pieces.tell())
        return replace(taken, stored=self._stored)


class LineStreams:
    """A source's open decompressors. A copy or a pickle starts with none."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # One that is in use is not in here, so a fork never gets it in the middle of its work.
        self._waiting: dict[tuple[str, int], _Stream] = {}
        self._locks: Recent[threading.Lock] = Recent(_LOCKS_KEPT)

    def __reduce__(self) -> tuple[Any, ...]:
        return LineStreams, (self._cache,)

    def block(
        self,
        rules: LineRules,
        compression: str,
        name: str,
        number: int,
        *,
        most: int,
        retries: bool,
    ) -> Lines | None:
        """`name` stands for the file in the cache. At `most` that many decompressors stay open."""
        entry = self._cache.find(name_of(name, number))
        if entry is None:
            # A thread waits for the decompressor that is nearly there, rather than start another.
            with self._locks.recall((os.getpid(), name), threading.Lock):
                entry = self._cache.find(name_of(name, number))
                if entry is None:
                    stream = self._nearest(name, number) or _Stream(rules, compression, self._cache)
                    stream.pieces.retries = retries
                    entry = self._advance(stream, name, number, most)
        # An empty entry marks the end.
        return Lines.read(rules.file, entry) if entry else None

    def _nearest(self, name: str, number: int) -> _Stream | None:
        before = [key for key in self._waiting.copy() if key[0] == name and key[1] <= number]
        return self._waiting.pop(max(before), None) if before else None

    def _advance(self, stream: _Stream, name: str, number: int, most: int) -> memoryview | None:
        """If the store fails meanwhile, the stream is in no known state, and so is not kept."""
        entry = None
        while stream.number <= number and (taken := stream.take()) is not None:
            if stream.number > number - _PASSED_BLOCKS_KEPT:
                entry = self._cache.get(
                    name_of(name, stream.number - 1), taken.write, is_quick=True
                )
        end = name_of(name, stream.number)
        if stream.reader.is_exhausted and not stream.fault:
            self._cache.get(end, lambda _: None, is_quick=True)
        # If the cache could not note the end, only this stream knows it without another pass.
        if not stream.reader.is_exhausted or self._cache.find(end) is None:
            self._waiting[name, stream.number] = stream
            for key in list(self._waiting.copy())[:-most]:
                self._waiting.pop(key, None)
        if stream.fault and stream.number == number:
            raise type(stream.fault)(stream.fault)
        return entry if stream.number > number else None
