"""Files in which each sample is a range of bytes, and which may be compressed as a whole."""

import contextlib
import io
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from evenfeed.sources.files.base import Block, FileDataset, FileIndex, OpenBlock
from evenfeed.sources.files.compression import Decompressed, compression_of
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Array, Ids

CHUNK_BYTES = 1 << 20
_BUFFER_BYTES = 128 << 10


class RecordFiles(FileDataset):
    """A file's index is the byte at which each sample begins, and then the end of the last.

    In a compressed file those count the bytes after decompression, and the file is one block.
    """

    @abstractmethod
    def _find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        """Index the decompressed `stream`, and call `tick` every now and then."""

    @abstractmethod
    def _parse(self, data: bytes, block: Block, row: int) -> Any:
        """A sample, from its bytes. `row` counts from the start of the block."""

    def _scan(self, file: File, report: Callable[[int], None]) -> FileIndex:
        with decompressed(file) as (stream, raw, compression):
            facts, offsets = self._find_records(file, stream, lambda: report(raw.tell()))
        fits_32_bits = offsets[-1] <= np.iinfo(np.uint32).max
        narrow = offsets.astype(np.uint32 if fits_32_bits else np.uint64)
        return FileIndex({**facts, "compression": compression}, narrow)

    def _block_sizes(self, file: File, index: FileIndex) -> list[int]:
        rows = len(index.table) - 1
        return [rows] if rows and index.facts["compression"] else self._equal_blocks(file, rows)

    def _uncompressed_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        bounds = index.table[np.append(0, np.cumsum(sizes))]
        return np.asarray(np.diff(bounds), np.int64)

    def _uses_cache(self, file: File, index: FileIndex) -> bool:
        return bool(index.facts["compression"]) or not file.store.is_local

    def _write_block(self, block: Block, sink: Any, *, retries: bool) -> None:
        if block.file_index.facts["compression"]:
            with decompressed(block.file, retries=retries) as (stream, _, _):
                shutil.copyfileobj(stream, sink, CHUNK_BYTES)
        else:
            offsets = _offsets_of(block)
            copy_range(block.file, int(offsets[0]), int(offsets[-1]), sink, retries=retries)

    def _open_block(self, block: Block, cached: memoryview | None) -> OpenBlock:
        offsets = _offsets_of(block)
        if cached is None:
            return _OpenRecords(block, offsets, block.file.read, self._parse)
        if not block.file_index.facts["compression"]:
            offsets = offsets - offsets[0]
        return _OpenRecords(block, offsets, lambda a, b: cached[a:b].tobytes(), self._parse)


class _OpenRecords(OpenBlock):
    def __init__(
        self,
        block: Block,
        offsets: Array,
        read: Callable[[int, int], bytes],
        parse: Callable[[bytes, Block, int], Any],
    ) -> None:
        self._block = block
        # Indexing a memoryview gives Python's integers, several times faster than NumPy does.
        self._offsets = offsets.data
        self._read = read
        self._parse = parse

    def sample(self, row: int) -> Any:
        offsets = self._offsets
        return self._parse(self._read(offsets[row], offsets[row + 1]), self._block, row)


def _offsets_of(block: Block) -> Array:
    return block.file_index.table[block.first_row : block.first_row + block.rows + 1]


def copy_range(file: File, start: int, stop: int, sink: Any, *, retries: bool) -> None:
    with file.open(buffered=False, retries=retries) as stream:
        stream.seek(start)
        sink.write(stream.read(stop - start))


@contextlib.contextmanager
def decompressed(file: File, *, retries: bool = True) -> Iterator[tuple[Any, Any, str | None]]:
    """A stream of the file's content, the file itself, and the name of its compression."""
    with file.open(retries=retries) as raw:
        stream = raw
        compression = compression_of(raw.peek(1))
        if compression:
            stream = io.BufferedReader(Decompressed(file, raw, compression), _BUFFER_BYTES)
        yield stream, raw, compression
