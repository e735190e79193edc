"""The documents in Megatron-LM's pairs of `.bin` and `.idx` files."""

import contextlib
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import FileError
from evenfeed.sources.files import megatron_index
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.format import (
    Block,
    FileIndex,
    Format,
    Identity,
    Samples,
    copy_range,
    equal_blocks,
)
from evenfeed.sources.files.identity import entry_key
from evenfeed.sources.files.listing import as_texts, list_files
from evenfeed.sources.files.megatron_index import Header
from evenfeed.sources.files.patterns import THREADS
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.sources.files.tokens import count_tokens
from evenfeed.util.arrays import Array, Ids

_DOCUMENTS_AT_ONCE = 1 << 20


class Megatron(Files):
    """A sample is `{"input_ids": int64[n]}`: a document, with all of its sequences joined.

    `column("length")` gives each document's count of tokens, from the `.idx` files alone.

    Args:
        paths: A pair's prefix, either of its files, a folder, pattern or URL, or a list of them.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        Megatron-LM's `preprocess_data.py` writes such pairs. This one has two documents.

        >>> import evenfeed, numpy, pathlib, struct
        >>> numpy.arange(5, dtype="uint16").tofile("web.bin")
        >>> header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 2, 3)
        >>> tables = struct.pack("<2i2q3q", 2, 3, 0, 4, 0, 1, 2)
        >>> _ = pathlib.Path("web.idx").write_bytes(header + tables)
        >>> documents = evenfeed.Megatron("web")
        >>> documents[1], documents.column("length")
        ({'input_ids': array([2, 3, 4])}, array([2, 3]))
    """

    suffixes = ((".bin",),)
    lengths_column = "length"

    def __init__(
        self,
        paths: Any,
        *,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        super().__init__(
            paths,
            MegatronFormat(),
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )


class MegatronFormat(Format):
    def identify(self) -> Identity:
        return Identity("Megatron file(s)", ("Megatron",))

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        paths = _name_bin_files(paths, filesystem)
        files = list_files(paths, filesystem, Megatron.suffixes, sidecar=(".bin", ".idx"))
        for file in files:
            file.surroundings = entry_key(_index_of(file))
        return files

    def index(self, file: OpenFile) -> FileIndex:
        # The tables stay in the .idx file, and each block reads its own part of them.
        index = _index_of(file.listed)
        with index.open(buffered=False) as stream:
            header = megatron_index.read_header(index, stream)
            if header is None:
                raise FileError(f"{index} is not Megatron's index. For flat tokens, use Tokens.")
            megatron_index.require_plain_documents(index, stream, header)
        count_tokens(file.listed, 0, np.dtype(header.dtype), header.tokens)
        return FileIndex(header._asdict(), np.zeros(0))

    def read_column(self, file: File, index: FileIndex, name: str) -> Array:
        if name != Megatron.lengths_column:
            raise FileError(f'{file} has no column {name!r}. Its only one is "length".')
        header = Header(**index.facts)
        lengths = np.empty(header.documents, np.int64)
        for first in range(0, header.documents, _DOCUMENTS_AT_ONCE):
            stop = min(first + _DOCUMENTS_AT_ONCE, header.documents)
            bounds = _read_bounds(file, header, first, stop)
            lengths[first:stop] = np.diff(bounds) // np.dtype(header.dtype).itemsize
        return lengths

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        documents = Header(**index.facts).documents
        # A file of no bytes may still have documents, all empty, and each has a length.
        if documents and not file.size:
            return [documents]
        return equal_blocks(file, documents, usual_bytes)

    def span_of(self, block: Block) -> tuple[int, int]:
        # Only the .idx file has the bounds, and a block that is in the cache need not read it.
        return 0, block.file.size

    def fetch(self, block: Block, sink: Any, *, retries: bool) -> None:
        bounds = _bounds_of(block, retries=retries)
        # The entry holds the bounds, counted from its own start, and then the tokens.
        sink.write((bounds - bounds[0] + bounds.nbytes).tobytes())
        copy_range(block.file, int(bounds[0]), int(bounds[-1]), sink, retries=retries)

    def decode(self, block: Block) -> Samples:
        dtype = block.facts["dtype"]
        cached = block.cached
        if cached is not None:
            bounds = np.frombuffer(cached, np.int64, block.rows + 1)
            return _Documents(bounds, dtype, lambda start, stop: cached[start:stop])
        return _Documents(_bounds_of(block), dtype, block.file.read)


class _Documents(Samples):
    def __init__(self, bounds: Ids, dtype: str, read: Callable[[int, int], Any]) -> None:
        super().__init__(len(bounds) - 1)
        self._bounds = bounds
        self._dtype = np.dtype(dtype)
        self._read = read

    def __getitem__(self, row: int) -> Any:
        data = self._read(*self._bounds[row : row + 2].tolist())
        return {"input_ids": np.frombuffer(data, self._dtype).astype(np.int64)}


def _bounds_of(block: Block, *, retries: bool = True) -> Ids:
    header = Header(**block.facts)
    stop = block.first_row + block.rows
    return _read_bounds(block.file, header, block.first_row, stop, retries=retries)


def _read_bounds(file: File, header: Header, first: int, stop: int, *, retries: bool = True) -> Ids:
    index = _index_of(file)
    with index.open(buffered=False, retries=retries) as stream:
        return megatron_index.read_bounds(index, stream, header, first, stop)


def _index_of(file: File) -> File:
    if file.sidecar is None:
        raise FileError(
            f"{file} has no .idx file beside it to say where its documents are. Megatron reads "
            "pairs such as a.bin and a.idx. Copy the index too, or read flat tokens with Tokens."
        )
    return file.sidecar


def _name_bin_files(paths: Any, filesystem: Any) -> list[str]:
    texts = as_texts(paths)
    # A list of a folder's files names each pair twice.
    implied = {text.removesuffix(".bin") + ".idx" for text in texts if text.endswith(".bin")}
    texts = [text for text in texts if text not in implied]
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(partial(_name_bin_file, filesystem=filesystem), texts))


def _name_bin_file(path: str, filesystem: Any) -> str:
    """Turn a pair's index or prefix into its `.bin` file, and leave any other path as it is."""
    if path.endswith((".bin", ".idx")):
        return path.rpartition(".")[0] + ".bin"
    is_pattern = re.search(r"[*?[]", path)
    if not is_pattern:
        with contextlib.suppress(FileError):
            list_files(path + ".bin", filesystem, Megatron.suffixes, warns=False)
            return path + ".bin"
    return path
