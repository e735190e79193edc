"""Files with one JSON value on each line."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from evenfeed.sources.files import lines
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.cache import name_of
from evenfeed.sources.files.compression import compression_of
from evenfeed.sources.files.decoder import OpenBlock
from evenfeed.sources.files.format import Block, FileIndex, Identity
from evenfeed.sources.files.kinds import HEAD_BYTES
from evenfeed.sources.files.line_blocks import (
    BLOCK_BYTES,
    LineReader,
    LineRules,
    Lines,
    read_range,
    rows_before,
)
from evenfeed.sources.files.line_streams import LineStreams
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES, list_files
from evenfeed.sources.files.portions import Portion, ScannedBlock
from evenfeed.sources.files.records import CHUNK_BYTES, RecordFormat, decompressed
from evenfeed.sources.files.store import File
from evenfeed.util import checks
from evenfeed.util.arrays import Ids, ceil_div
from evenfeed.util.recent import Recent

_STARTS_KEPT = 1024
# A lane may be in one file while its next one is being read ahead.
_STREAMS_PER_LANE = 2


class JsonLines(Files):
    """A sample is the value on one line. Text is UTF-8, and blank lines are not samples.

    Args:
        paths: A file, folder, pattern or URL, or a list of them. Files may be compressed.
        max_line_bytes: A file with a longer line is refused.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decoded blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, pathlib
        >>> _ = pathlib.Path("part-0.jsonl").write_text('{"text": "Hello"}')
        >>> evenfeed.JsonLines("part-*.jsonl")[0]
        {'text': 'Hello'}
    """

    suffixes = tuple(
        tuple(name + compressed for name in names for compressed in COMPRESSED_SUFFIXES)
        for names in (lines.SUFFIXES, (".json",))
    )

    def __init__(
        self,
        paths: Any,
        *,
        max_line_bytes: int = 256 << 20,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        # A library that is missing must not pass for a bad line, which could be skipped.
        lines.strict_parser()
        self._longest = checks.integer("max_line_bytes", max_line_bytes, 1)
        format = JsonLinesFormat(self._longest)
        super().__init__(
            paths,
            format,
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )
        self._compressions: Recent[str] = Recent(_STARTS_KEPT)
        self._streams = LineStreams(self.block_cache)

    # Lines can be found from any byte, so a scan needs no index even of one file.

    def count_blocks(self, portion: Portion) -> int | None:
        if self._compression_of(self._portions.enter(portion), retries=True):
            return None
        return _count_ranges(portion)

    def open_scanned(
        self, portion: Portion, number: int, *, retries: bool = True
    ) -> ScannedBlock | None:
        file = self._portions.enter(portion)
        if compression := self._compression_of(file, retries=retries):
            return self._open_streamed(portion, number, compression, retries=retries)
        count = _count_ranges(portion)
        if number >= count:
            return None

        length = portion.stop - portion.start
        start = portion.start + length * number // count
        stop = portion.start + length * (number + 1) // count
        name = name_of(self._decoder.name_by_version(file), "range", start, stop)
        rules = self._rules_for(file)
        read = partial(read_range, rules, start, stop, retries=retries)
        if file.store.is_local:
            found = read()
        else:
            found = Lines.read(file, self.block_cache.get(name, lambda sink: read().write(sink)))
        first_row = cache(partial(rows_before, rules, found.offset))
        return self._scanned(name, file, found, range(found.rows), lambda row: first_row() + row)

    def _open_streamed(
        self, portion: Portion, number: int, compression: str, *, retries: bool
    ) -> ScannedBlock | None:
        file = self.listed[portion.file]
        name = self._decoder.name_by_version(file)
        rules = self._rules_for(file)
        most = _STREAMS_PER_LANE * self._lanes_in_use()
        found = self._streams.block(rules, compression, name, number, most=most, retries=retries)
        if found is None:
            return None
        share = portion.share_of(found.rows, file.size)
        name = name_of(name, number, share.start, share.stop)
        return self._scanned(name, file, found, share, lambda row: found.first_row + row)

    def _scanned(
        self, name: str, file: File, found: Lines, share: range, row_in_file: Callable[[int], int]
    ) -> ScannedBlock:
        opened = OpenBlock(found)
        if found.is_only_line:
            _look_for_a_table(file, opened, is_only_sample=len(self.listed) == 1)
        nbytes = int(found.bounds[share.stop] - found.bounds[share.start])
        place = found.place_of
        return ScannedBlock(name, nbytes, file, opened, share, row_in_file, place, found.stored)

    def _rules_for(self, file: File) -> LineRules:
        return LineRules(file, self._longest)

    def _compression_of(self, file: File, *, retries: bool) -> str:
        """By its first bytes, whatever its name. It is empty for plain text, which is checked."""

        def look(sink: Any) -> None:
            with file.open(buffered=False, retries=retries) as stream:
                reader = LineReader(self._rules_for(file), stream.read)
                compression = compression_of(reader.peek(HEAD_BYTES))
                if compression:
                    sink.write(compression.encode())
                else:
                    reader.check_start()

        name = name_of(self._decoder.name_by_version(file), "compression")
        return self._compressions.recall(
            name, lambda: str(self.block_cache.get(name, look), "ascii")
        )

    # The index

    def _inspect(self, first: Block, rows_by_file: Ids) -> None:
        if rows_by_file.max() == 1:
            opened = self._decoder.open(first, self._decoder.name_of_file(first.file))
            _look_for_a_table(first.file, opened, is_only_sample=rows_by_file.sum() == 1)

    def describe_sample(self, id: int) -> str:
        return f"{super().describe_sample(id)} (line {_line_number(*self._index.find(id))})"


class JsonLinesFormat(RecordFormat):
    def __init__(self, longest: int) -> None:
        self._longest = longest

    def identify(self) -> Identity:
        options = ("JSON Lines", self._longest)
        return Identity("JSON Lines file(s)", options, are_options_in_state=False)

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        return list_files(paths, filesystem, JsonLines.suffixes)

    def trusts_released(self, index: FileIndex) -> bool:
        # Their later streams may have been passed over.
        return index.facts["compression"] not in ("bzip2", "xz")

    def parse(self, data: bytes, block: Block, row: int) -> Any:
        try:
            return lines.parse(data)
        except lines.BadLine as bad:
            is_last = block.first_row + row + 2 == len(block.file_index.table)
            place = f"{block.file}, line {_line_number(block, row)}"
            raise bad.at(place, may_be_cut=is_last and data[-1] not in b"\r\n") from None

    def find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        reader = LineReader(LineRules(file, self._longest), stream.read)
        reader.check_start()
        found = []
        while reader.peek(1):
            taken = reader.take(reader.offset + CHUNK_BYTES)
            found.append(taken.offset + taken.bounds[:-1])
            tick()
        return FileIndex({"is_dense": reader.is_dense}, np.concatenate([*found, [reader.offset]]))


def _count_ranges(portion: Portion) -> int:
    return ceil_div(portion.stop - portion.start, BLOCK_BYTES)


def _look_for_a_table(file: File, opened: OpenBlock, *, is_only_sample: bool) -> None:
    [value] = opened.try_each([0])
    # The loader reports a bad line, and can skip it.
    if not isinstance(value, Exception):
        lines.look_for_a_table(file, value, is_only_sample=is_only_sample)


def _line_number(block: Block, row: int) -> int:
    """Counted from 1, as editors do."""
    row += block.first_row
    if block.facts["is_dense"]:
        return row + 1
    left = int(block.file_index.table[row])
    number = 1
    last = b""
    with decompressed(block.file) as stream:
        while chunk := stream.read(min(left, CHUNK_BYTES)):
            pairs = chunk.count(b"\r\n") + (last + chunk[:1] == b"\r\n")
            number += chunk.count(b"\n") + chunk.count(b"\r") - pairs
            left -= len(chunk)
            last = chunk[-1:]
    return number
