"""The shards of Mosaic's streaming library.

A shard is its count of samples, the byte at which each begins and the last ends, its settings as
JSON, and the samples. The numbers have 32 bits.
"""

import json
import os
import shutil
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import DamagedError, FileError
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.clients import import_pyarrow
from evenfeed.sources.files.columns import check_columns
from evenfeed.sources.files.compression import Decompressed
from evenfeed.sources.files.format import (
    Block,
    FileIndex,
    Format,
    Identity,
    Samples,
    copy_range,
    equal_blocks,
)
from evenfeed.sources.files.limits import DECOMPRESSED
from evenfeed.sources.files.mds_listing import Shard, columns_in, list_shards
from evenfeed.sources.files.mds_values import Columns, Rows, decoder_for
from evenfeed.sources.files.records import CHUNK_BYTES
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.util.arrays import Ids
from evenfeed.util.recent import Recent

_Read = Callable[[int, int], bytes]

_KINDS_KEPT = 16
# These give evenfeed's name, or pyarrow's, for each of Mosaic's compressions.
_STREAMED = {"gz": "gzip", "bz2": "bzip2", "zstd": "zstd"}
_WHOLE = {"br": "brotli", "snappy": "snappy"}


class Mds(Files):
    """A sample is a dict of its columns, with the values that Mosaic's own reader gives.

    The shards are those that `index.json` names. Pickled columns are refused.

    Args:
        paths: A folder with an `index.json`, a folder of such folders, or that file. It may be a
            pattern or URL, or a list of them.
        columns: The names of those to decode. None decodes all.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decompressed blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        Mosaic's `MDSWriter` writes such folders. This one has one sample.

        >>> import evenfeed, json, pathlib, struct
        >>> shard = {"format": "mds", "version": 2, "compression": None, "column_names": ["n"]}
        >>> shard |= {"column_encodings": ["int"], "column_sizes": [8]}
        >>> text = json.dumps(shard).encode()
        >>> head = struct.pack("<3I", 1, 12 + len(text), 20 + len(text))
        >>> size = pathlib.Path("0.mds").write_bytes(head + text + struct.pack("<q", 7))
        >>> shard |= {"samples": 1, "raw_data": {"basename": "0.mds", "bytes": size}}
        >>> _ = pathlib.Path("index.json").write_text(json.dumps({"shards": [shard]}))
        >>> evenfeed.Mds(".")[0]
        {'n': 7}
    """

    def __init__(
        self,
        paths: Any,
        *,
        columns: Iterable[str] | None = None,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        # A library that is missing must not pass for a bad shard, which could be skipped.
        import_pyarrow()
        format = MdsFormat(check_columns(columns))
        super().__init__(
            paths,
            format,
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )


class MdsFormat(Format):
    """`index.json` has counted the samples, so each block reads its own part of a shard's table."""

    def __init__(self, wanted: list[str] | None) -> None:
        self._wanted = wanted
        self._columns: Recent[Columns] = Recent(_KINDS_KEPT)

    def identify(self) -> Identity:
        return Identity("MDS file(s)", ("MDS", self._wanted), are_options_in_state=False)

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        files = list_shards(paths, filesystem)
        kinds = {(file.surroundings.compression, file.surroundings.columns): file for file in files}
        for file in kinds.values():
            self._require_readable(file, file.surroundings)
        return files

    def _require_readable(self, file: File, shard: Shard) -> None:
        if shard.compression not in (None, *_STREAMED, *_WHOLE):
            raise FileError(f"{file} is compressed with {shard.compression!r}. Write it with zstd.")
        encodings = {name: encoding for name, encoding, _ in shard.columns}
        for name in self._wanted or encodings:
            if name not in encodings:
                raise FileError(f"{file} has no column {name!r}. Choose among {list(encodings)}.")
            remedy = "Pass columns= without that name, or write it in another encoding."
            if encodings[name] == "pkl":
                raise FileError(
                    f"The column {name!r} of {file} is pickled, and reading it could run any code. "
                    + remedy
                )
            if decoder_for(encodings[name]) is None:
                raise FileError(
                    f"The column {name!r} of {file} has the unknown encoding {encodings[name]!r}. "
                    + remedy
                )

    def index(self, file: OpenFile) -> FileIndex:
        # A compressed shard is checked when it is decoded, so that a start need not fetch it.
        if not file.listed.surroundings.compression:
            _check_head(file.listed, partial(_read_from, file.sparing))
        return FileIndex({}, np.zeros(0))

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        shard: Shard = file.surroundings
        if shard.compression and shard.samples:
            return [shard.samples]
        return equal_blocks(file, shard.samples, usual_bytes)

    def decoded_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        shard: Shard = file.surroundings
        return sizes * shard.size // max(shard.samples, 1)

    def span_of(self, block: Block) -> tuple[int, int]:
        return 0, block.file.size

    def uses_cache(self, file: File, index: FileIndex) -> bool:
        return bool(file.surroundings.compression) or not file.store.is_local

    def fetch(self, block: Block, sink: Any, *, retries: bool) -> None:
        file = block.file
        compression = file.surroundings.compression
        with file.open(buffered=bool(compression), retries=retries) as stream:
            if compression in _STREAMED:
                content = Decompressed(file, stream, _STREAMED[compression])
                shutil.copyfileobj(content, sink, CHUNK_BYTES)
                return
            if compression in _WHOLE:
                sink.write(_decompress_whole(file, stream.read(file.size)))
                return
            bounds = _read_bounds(block, partial(_read_from, stream))
        # The entry holds the bounds, counted from its own start, and then the samples.
        sink.write((bounds - bounds[0] + bounds.nbytes).tobytes())
        copy_range(file, int(bounds[0]), int(bounds[-1]), sink, retries=retries)

    def decode(self, block: Block) -> Samples:
        file = block.file
        shard: Shard = file.surroundings
        columns = self._columns.recall(shard.columns, partial(Columns, shard.columns, self._wanted))
        if block.cached is None:
            bounds = _read_bounds(block, file.read)
            # A mapping spares each value a second copy.
            return Rows(file.map(int(bounds[0]), int(bounds[-1])), bounds - bounds[0], columns)
        if not shard.compression:
            return Rows(
                block.cached, np.frombuffer(block.cached, np.int64, block.rows + 1), columns
            )
        if len(block.cached) != shard.size:
            raise _damaged(file, f"it does not decompress to {shard.size:,} bytes")
        _check_head(file, block.read)
        return Rows(block.cached, _read_bounds(block, block.read), columns)


def _read_from(stream: Any, start: int, stop: int) -> bytes:
    stream.seek(start)
    return bytes(stream.read(stop - start))


def _check_head(file: File, read: _Read) -> None:
    """An index of other shards with the same sizes would give wrong values."""
    shard: Shard = file.surroundings
    end_of_table = 4 * (shard.samples + 2)
    count, first = struct.unpack("<2I", read(0, 8).ljust(8, b"\0"))
    if count != shard.samples or not end_of_table <= first <= shard.size:
        raise _damaged(file, f"it does not begin with a table of {shard.samples:,} samples")
    tail = read(end_of_table - 4, first)
    if int.from_bytes(tail[:4], "little") != shard.size:
        raise _damaged(file, "its samples do not end where it does")
    try:
        columns = columns_in(json.loads(tail[4:]))
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(file, "its settings cannot be read") from error
    if columns != shard.columns:
        raise _damaged(file, f"its columns are {columns}")


def _read_bounds(block: Block, read: _Read) -> Ids:
    """Return the byte at which each of the block's samples begins, and then the end of the last."""
    shard: Shard = block.file.surroundings
    start = 4 * (1 + block.first_row)
    bounds = np.frombuffer(read(start, start + 4 * (block.rows + 1)), "<u4").astype(np.int64)
    is_within = bounds[0] >= 4 * (shard.samples + 2) and bounds[-1] <= shard.size
    if not is_within or (bounds[1:] < bounds[:-1]).any():
        raise _damaged(block.file, "its table of samples is out of order")
    return bounds


def _decompress_whole(file: File, data: bytes) -> Any:
    shard: Shard = file.surroundings
    DECOMPRESSED.require(file, shard.size, file.size, "write it with no compression")
    pyarrow = import_pyarrow()
    try:
        return pyarrow.decompress(data, shard.size, _WHOLE[str(shard.compression)])
    except (OSError, pyarrow.ArrowInvalid) as error:
        raise _damaged(file, str(error)) from error


def _damaged(file: File, fault: str) -> DamagedError:
    return DamagedError(
        f"{file} is damaged, or is not what index.json describes: {fault}. Copy both again."
    )
