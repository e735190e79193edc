"""Files in which each sample is a range of bytes, and which may be compressed as a whole."""

import contextlib
import io
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from evenfeed.sources.files.compression import Decompressed, compression_of
from evenfeed.sources.files.format import Block, FileIndex, Format, Samples, equal_blocks
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.util.arrays import Ids

CHUNK_BYTES = 1 << 20
_BUFFER_BYTES = 128 << 10


class RecordFormat(Format):
    """A file's index is the byte at which each sample begins, and then the end of the last.

    In a compressed file those count the bytes after decompression, and the file is one block.
    """

    @abstractmethod
    def find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        """Index the decompressed `stream`, and call `tick` every now and then."""

    @abstractmethod
    def parse(self, data: bytes, block: Block, row: int) -> Any:
        """A sample, from its bytes. `row` counts from the start of the block."""

    def index(self, file: OpenFile) -> FileIndex:
        stream, compression = _content_of(file)
        facts, offsets = self.find_records(file.listed, stream, lambda: file.report(file.tell()))
        fits_32_bits = offsets[-1] <= np.iinfo(np.uint32).max
        narrow = offsets.astype(np.uint32 if fits_32_bits else np.uint64)
        return FileIndex({**facts, "compression": compression}, narrow)

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        rows = len(index.table) - 1
        if rows and index.facts["compression"]:
            return [rows]
        return equal_blocks(file, rows, usual_bytes)

    def decoded_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        bounds = index.table[np.append(0, np.cumsum(sizes))]
        return np.asarray(np.diff(bounds), np.int64)

    def span_of(self, block: Block) -> tuple[int, int]:
        if block.facts["compression"]:
            return 0, block.file.size
        offsets = block.file_index.table
        return int(offsets[block.first_row]), int(offsets[block.first_row + block.rows])

    def uses_cache(self, file: File, index: FileIndex) -> bool:
        return bool(index.facts["compression"]) or not file.store.is_local

    def fetch(self, block: Block, sink: Any, *, retries: bool) -> None:
        if block.facts["compression"]:
            with decompressed(block.file, retries=retries) as stream:
                shutil.copyfileobj(stream, sink, CHUNK_BYTES)
        else:
            super().fetch(block, sink, retries=retries)

    def decode(self, block: Block) -> Samples:
        offsets = block.file_index.table[block.first_row : block.first_row + block.rows + 1]
        return _Records(block, offsets, self.parse)


class _Records(Samples):
    """`offsets` has the byte of the file at which each sample begins, and then the last's end."""

    def __init__(
        self, block: Block, offsets: Ids, parse: Callable[[bytes, Block, int], Any]
    ) -> None:
        super().__init__(block.rows)
        self._block = block
        self._parse = parse
        self._read: Callable[[int, int], bytes] = block.file.read
        if block.cached is not None:
            self._read = block.read
            offsets = offsets - offsets.dtype.type(block.start)
        # Indexing a memoryview gives Python's integers, several times faster than NumPy does.
        self._offsets = offsets.data

    def __getitem__(self, row: int) -> Any:
        offsets = self._offsets
        return self._parse(self._read(offsets[row], offsets[row + 1]), self._block, row)


@contextlib.contextmanager
def decompressed(file: File, *, retries: bool = True) -> Iterator[Any]:
    """A stream of the file's content."""
    with file.open(retries=retries) as raw:
        yield _content_of(raw)[0]


def _content_of(raw: OpenFile) -> tuple[Any, str | None]:
    """Return a stream of the file's content, and the name of its compression."""
    compression = compression_of(raw.peek(1))
    if compression is None:
        return raw, None
    return io.BufferedReader(Decompressed(raw.listed, raw, compression), _BUFFER_BYTES), compression
