"""Flat files of token ids, read in windows of one length."""

import io
import os
import re
import struct
import tokenize
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, DamagedError, FileError
from evenfeed.sources.files.base import Files, Lanes
from evenfeed.sources.files.format import Block, FileIndex, Format, Identity, Samples, equal_blocks
from evenfeed.sources.files.identity import entry_key
from evenfeed.sources.files.kinds import HEAD_BYTES, JSON, NUMPY, WEB_PAGE, refuse_other_kinds
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES, list_files
from evenfeed.sources.files.megatron_index import read_header
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.sources.rows import RowForm
from evenfeed.sources.tokenizing import Document
from evenfeed.util import checks
from evenfeed.util.arrays import Allocate, Array, Ids

_INT64 = np.dtype(np.int64)
# The files of llm.c begin with 256 integers: one of these, a version and the count of tokens.
_LLM_C_TYPES: dict[int, np.dtype[Any]] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
_LLM_C_HEADER_BYTES = 1024


class Tokens(Files):
    """A sample is `{"input_ids": int64[length]}`, a window of one file.

    No window spans two files, so the tokens after a file's last whole window are not read.

    Args:
        paths: A `.bin` or `.npy` file, a folder, pattern or URL, or a list of them.
        length: The tokens in a window.
        dtype: The type of the tokens, for files that have no header or `.idx` file to say it.
        stride: How far each window begins after the one before. None means `length`.
        eos_id: The token that ends each document in the files. With it, a window also has the
            `labels`, `position_ids` and `segment_ids` of a row of `Packed`.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, numpy
        >>> numpy.arange(10, dtype="uint16").tofile("corpus.bin")
        >>> evenfeed.Tokens("corpus.bin", 4, dtype="uint16")[1]
        {'input_ids': array([4, 5, 6, 7])}
        >>> window = evenfeed.Tokens("corpus.bin", 4, dtype="uint16", eos_id=5)[1]
        >>> window["position_ids"].tolist(), window["labels"].tolist()
        ([0, 1, 0, 1], [-100, 5, -100, 7])
    """

    suffixes = ((".bin", ".npy"),)
    gathers = True
    counts_tokens = True

    def __init__(
        self,
        paths: Any,
        length: int,
        *,
        dtype: Any = None,
        stride: int | None = None,
        eos_id: int | None = None,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self.length = checks.integer("length", length, 1)
        self.stride = self.length if stride is None else checks.integer("stride", stride, 1)
        self.eos_id = None if eos_id is None else checks.integer("eos_id", eos_id, 0)
        if self.eos_id is not None:
            self.gathers = False
        format = TokensFormat(self.length, self.stride, _check_dtype(dtype), self.eos_id)
        super().__init__(
            paths,
            format,
            lanes=lanes,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            filesystem=filesystem,
        )

    def describe_sample(self, id: int) -> str:
        first = self.locate(id)[1] * self.stride
        return f"{super().describe_sample(id)} (tokens {first}:{first + self.length})"

    def tokens_of(self, ids: Ids) -> Ids:
        return np.full(len(ids), self.length)

    def gather(self, ids: Ids, allocate: Allocate) -> dict[str, Array]:
        blocks, rows = self._open_blocks_of(ids)
        batch = allocate((len(ids), self.length), _INT64)
        windows = [block.windows[row] for block, row in zip(blocks, rows, strict=True)]
        np.concatenate(windows, out=batch.reshape(-1), casting="unsafe")
        return {"input_ids": batch}

    def _inspect(self, first: Block, rows_by_file: Ids) -> None:
        _check_eos_id(first, self.eos_id)


class TokensFormat(Format):
    def __init__(
        self, length: int, stride: int, dtype: np.dtype[Any] | None, eos_id: int | None
    ) -> None:
        self.length = length
        self.stride = stride
        self._dtype = dtype
        self._eos_id = eos_id

    def identify(self) -> Identity:
        label = f"token file(s) in windows of {self.length} every {self.stride}"
        options = ("token", self.length, self.stride, str(self._dtype))
        return Identity(label, options, () if self._eos_id is None else (self._eos_id,))

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        files = list_files(paths, filesystem, Tokens.suffixes, sidecar=(".bin", ".idx"))
        for file in files:
            if file.sidecar:
                file.surroundings = entry_key(file.sidecar)
        return files

    def trusts_released(self, index: FileIndex) -> bool:
        # A header that was not known has been taken for tokens.
        return bool(index.facts["start"])

    def index(self, stream: OpenFile) -> FileIndex:
        file = stream.listed
        if file.path.lower().endswith(COMPRESSED_SUFFIXES[1:]):
            raise FileError(f"{file} is compressed, and Tokens reads plain files. Decompress it.")
        head = stream.sparing.read(HEAD_BYTES)
        start, dtype, promised = self._read_header(file, head)
        if self._dtype is not None and dtype != self._dtype:
            raise FileError(f"{file} holds {dtype}, and dtype is {self._dtype}. Leave dtype out.")
        count = count_tokens(file, start, dtype, promised)
        return FileIndex({"start": start, "dtype": dtype.str, "tokens": count}, np.zeros(0))

    def _read_header(self, file: File, head: bytes) -> tuple[int, np.dtype[Any], int | None]:
        """Where the tokens begin, their type, and their count if the file says it."""
        if file.sidecar:
            with file.sidecar.open(buffered=False) as stream:
                if header := read_header(file.sidecar, stream):
                    return 0, np.dtype(header.dtype), header.tokens
        if re.match(NUMPY.signature, head):
            return self._read_npy_header(file, head)
        magic, version, count = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
        if magic in _LLM_C_TYPES and version < 256:
            return _LLM_C_HEADER_BYTES, _LLM_C_TYPES[magic], count
        # Any text is the tokens of a model that reads bytes.
        reads_bytes = self._dtype is not None and self._dtype.itemsize == 1
        refuse_other_kinds(file, head, "flat tokens", *((JSON, WEB_PAGE) if reads_bytes else ()))
        if self._dtype is None and head:
            raise FileError(
                f"{file} has no header that gives the type of its tokens. Pass the dtype that it "
                'was written with, such as dtype="uint16".'
            )
        return 0, _INT64 if self._dtype is None else self._dtype, None

    def _read_npy_header(self, file: File, head: bytes) -> tuple[int, np.dtype[Any], int]:
        stream = io.BytesIO(head)
        npy: Any = np.lib.format
        try:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_by_column, dtype = read(stream)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise DamagedError(f"{file} has a damaged header: {error}. Copy it again.") from error
        if dtype.kind not in "iu":
            raise FileError(f"{file} holds {dtype}, not integers. Save the tokens as a flat array.")
        sides = [side for side in shape if side != 1]
        # Windows that are not the rows would run from one row into the next.
        is_rows = sides[-1:] == [self.length] == [self.stride] and not is_by_column
        if len(sides) > 1 and not is_rows:
            raise FileError(
                f"{file} has the shape {shape}. Save it flat, or to read its rows, save it in C "
                f"order and pass length={shape[-1]} and no stride."
            )
        return stream.tell(), dtype, int(np.prod(shape))

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        windows = (index.facts["tokens"] - self.length) // self.stride + 1
        return equal_blocks(file, max(windows, 0), usual_bytes)

    def decode(self, block: Block) -> Samples:
        # A scan inspects nothing, and a later file may have another type than the first.
        _check_eos_id(block, self._eos_id)
        dtype = np.dtype(block.facts["dtype"])
        strides = self.stride * dtype.itemsize, dtype.itemsize
        windows = np.ndarray((block.rows, self.length), dtype, block.map(), 0, strides)
        return _Windows(windows, self._eos_id)

    def span_of(self, block: Block) -> tuple[int, int]:
        facts = block.facts
        first = block.first_row * self.stride
        stop = first + (block.rows - 1) * self.stride + self.length
        itemsize = np.dtype(facts["dtype"]).itemsize
        return facts["start"] + first * itemsize, facts["start"] + stop * itemsize


def _check_eos_id(block: Block, eos_id: int | None) -> None:
    dtype = np.dtype(block.facts["dtype"])
    if eos_id is not None and eos_id > np.iinfo(dtype).max:
        raise ConfigError(
            f"{block.file} holds {dtype}, so none of its tokens can be eos_id={eos_id}. "
            "Pass that of the tokenizer which wrote the file, and check dtype."
        )


class _Windows(Samples):
    def __init__(self, windows: Array, eos_id: int | None) -> None:
        super().__init__(len(windows))
        self.windows = windows
        self._eos_id = eos_id

    def __getitem__(self, row: int) -> Any:
        tokens = self.windows[row].astype(_INT64)
        if self._eos_id is None:
            return {"input_ids": tokens}
        # No document begins after the window's last token, even if that ends one.
        starts = np.flatnonzero(tokens[:-1] == self._eos_id) + 1
        documents = [Document(part, part) for part in np.split(tokens, starts)]
        return RowForm(len(tokens)).build(documents)


def count_tokens(file: File, start: int, dtype: np.dtype[Any], promised: int | None) -> int:
    """Count those from the byte `start`, and raise if they are not whole or not as promised."""
    count, extra = divmod(file.size - start, dtype.itemsize)
    header = file.sidecar or "its header"
    if promised is not None and count < promised:
        raise DamagedError(
            f"{file} is cut short: it ends at byte {file.size:,}, which does not make "
            f"{promised:,} tokens of {dtype}, as {header} says. Copy it again."
        )
    if promised is not None and (count > promised or extra):
        raise FileError(
            f"{file} goes on after the {promised:,} tokens that {header} gives. If files or "
            "arrays were joined, save each in a file of its own. Otherwise copy it again."
        )
    if extra:
        raise FileError(
            f"{file} ends at byte {file.size:,}, which does not make whole tokens of {dtype}. "
            "It may be cut short. Copy it again, or check dtype."
        )
    return count


def _check_dtype(given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    try:
        # NumPy does not know PyTorch's types, but their names are its own.
        is_torch = type(given).__module__ == "torch"
        dtype: np.dtype[Any] = np.dtype(str(given).removeprefix("torch.") if is_torch else given)
        if dtype.kind in "iu":
            return dtype
    except TypeError:
        pass
    raise ConfigError(f'dtype must be a type of integers, such as "uint16", not {given!r}.')
