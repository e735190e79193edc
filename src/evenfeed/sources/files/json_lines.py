"""Files with one JSON value on each line."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from evenfeed.errors import DamagedError, FileError, warn
from evenfeed.sources.files.base import Block, FileIndex
from evenfeed.sources.files.kinds import HEAD_BYTES, JSON, refuse_other_kinds
from evenfeed.sources.files.limits import ROWS
from evenfeed.sources.files.listing import COMPRESSED_SUFFIXES
from evenfeed.sources.files.records import CHUNK_BYTES, RecordFiles, decompressed
from evenfeed.sources.files.store import File
from evenfeed.util import checks
from evenfeed.util.arrays import Ids

_LF = ord("\n")
_CR = ord("\r")
# Files that were joined with `cat` have byte order marks between their lines.
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_MAY_BE_BLANK = np.isin(np.arange(256), list(_BLANK))
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\x00|.\x00", re.DOTALL)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# No text has this many zeros in a row. They stand for any number of lines, not for one bad one.
_HOLE = bytes(8)
# A JSON document that is spread over lines begins with a bracket alone, or has a comma after each.
_DOCUMENT = re.compile(rb"[\[{][ \t]*[\r\n]|\[\s*\{[^\r\n]*,[ \t]*[\r\n]")
_decode_start = json.JSONDecoder().raw_decode
_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")


class JsonLines(RecordFiles):
    """A sample is the value on one line. Text is UTF-8, and blank lines are not samples.

    Args:
        paths: A file, folder, pattern or URL, or a list of them. Files may be compressed.
        max_line_bytes: A file with a longer line is refused.
        lanes: How many blocks a shuffle reads side by side. None shuffles uniformly.
        cache_dir: Where indexes and fetched or decoded blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, pathlib
        >>> _ = pathlib.Path("part-0.jsonl").write_text('{"text": "Hello"}')
        >>> evenfeed.JsonLines("part-*.jsonl")[0]
        {'text': 'Hello'}
    """

    format = "JSON Lines"
    suffixes = tuple(
        tuple(name + compressed for name in names for compressed in COMPRESSED_SUFFIXES)
        for names in (_SUFFIXES, (".json",))
    )

    def __init__(
        self,
        paths: Any,
        *,
        max_line_bytes: int = 256 << 20,
        lanes: int | None = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        self._longest = checks.integer("max_line_bytes", max_line_bytes, 1)
        super().__init__(paths, (self._longest,), lanes, cache_dir, cache_bytes, filesystem)
        if 0 < self._length == len(np.unique(self._block_files)):
            self._look_for_a_table()

    def _look_for_a_table(self) -> None:
        """Each file has one line. That may be a sample, or a table that lacks its line ends."""
        try:
            value = next(super().read(np.zeros(1, np.int64)))
        except ValueError:
            # The loader reports a bad line, and can skip it.
            return
        parts = list(value.values()) if isinstance(value, dict) else value
        kinds = set(map(type, parts)) if isinstance(parts, list) else set()
        file = self._block(0).file
        advice = 'write a row on each line, as pandas does with orient="records", lines=True.'
        is_document = self._length == 1 and not _has_suffix(file) and kinds & {dict, list}
        # By default, pandas writes each column as a dict of the rows' numbers.
        is_of_pandas = kinds == {dict} and all("".join(part).isdigit() for part in parts)
        if is_document or is_of_pandas:
            raise FileError(
                f"{file} has a whole table on one line. If it is one sample, write it as "
                f'{{"name": ...}} in a file that ends in .jsonl. Otherwise {advice}'
            )
        if kinds in ({dict}, {list}) and (self._length == 1 or isinstance(value, list)):
            warn(f"{file} has one line, which is one sample. If that is a whole table, {advice}")

    def _trusts_released(self, index: FileIndex) -> bool:
        # Their later streams may have been passed over.
        return index.facts["compression"] not in ("bzip2", "xz")

    def describe_sample(self, id: int) -> str:
        return f"{super().describe_sample(id)} (line {_line_number(*self._find(id))})"

    def _parse(self, data: bytes, block: Block, row: int) -> Any:
        try:
            text = data.strip(_BLANK).decode()
            # This saves json.loads its search for blanks. It is called only to name what follows.
            value, end = _decode_start(text)
            return value if end == len(text) else json.loads(text)
        except UnicodeDecodeError as error:
            fault = f"is not UTF-8 ({error.reason}, at byte {error.start + 1}). Save it as UTF-8"
        except json.JSONDecodeError as error:
            is_last = block.first_row + row + 2 == len(block.file_index.table)
            hint = " The file may be cut short." if is_last and data[-1] not in b"\r\n" else ""
            fault = f"is not JSON ({error.msg}, at column {error.colno}).{hint} Fix or remove it"
        except (ValueError, RecursionError) as error:
            fault = f"cannot be read ({error}). Fix or remove it"
        raise ValueError(f"{block.file}, line {_line_number(block, row)}, {fault}.")

    def _find_records(self, file: File, stream: Any, tick: Callable[[], None]) -> FileIndex:
        starts = [np.zeros(0, np.int64)]
        offset = rows = lines = 0
        # While this holds, a row's number gives its line's, with no need to count.
        is_dense = True
        first_text = b""
        for chunk in self._whole_lines(file, stream):
            found, line_numbers, count = _find_lines(chunk, file, self._longest, lines)
            first_text = first_text or chunk.lstrip(_BLANK)[:CHUNK_BYTES]
            rows += len(found)
            is_dense &= not len(found) or int(line_numbers[-1]) == rows
            starts.append(offset + found)
            offset += len(chunk)
            lines += count
            # Only a chunk that ends a very long line is worth counting in.
            values = sum(map(chunk.count, b",[{")) if len(chunk) > 2 * CHUNK_BYTES else 0
            ROWS.require(file, max(lines, values), file.size, "decompress it yourself")
            tick()
        is_one_list = rows == 1 and first_text[:1] == b"[" and not _has_suffix(file)
        if is_one_list or _DOCUMENT.match(first_text):
            raise FileError(
                f"{file} is one JSON document, not JSON Lines. Write each sample on a line of its "
                f"own, as `jq -c '.[]'` does, or load it with json.load and pass the list."
            )
        return FileIndex({"is_dense": is_dense}, np.concatenate([*starts, [offset]]))

    def _whole_lines(self, file: File, stream: Any) -> Iterator[bytes]:
        """The content in chunks that end where a line does, or else in a line that is too long."""
        pending: list[bytes] = []
        pending_bytes = 0
        chunk = stream.read(CHUNK_BYTES)
        _require_text(file, chunk[:HEAD_BYTES])
        offset = 0
        while chunk:
            # The search for one byte is by far the quicker.
            if b"\0" in chunk and _HOLE in chunk:
                raise DamagedError(
                    f"{file} is damaged: zeros begin at byte {offset + chunk.index(_HOLE):,} of "
                    "its text, as in an unfinished download. Copy it again. If its writer crashed "
                    "there, remove them with `tr -d '\\0'`."
                )
            offset += len(chunk)
            # A CR at the very end may be half of a CRLF, so it waits for the next chunk.
            end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r", 0, -1) + 1)
            if end or pending_bytes > self._longest:
                yield b"".join([*pending, chunk[:end]])
                pending = []
                pending_bytes = 0
            pending.append(chunk[end:])
            pending_bytes += len(chunk) - end
            chunk = stream.read(CHUNK_BYTES)
        if pending_bytes:
            yield b"".join(pending)


def _require_text(file: File, head: bytes) -> None:
    refuse_other_kinds(file, head, "JSON Lines", JSON)
    text = head.partition(_HOLE)[0]
    if _WIDE_TEXT.match(text):
        raise FileError(f"{file} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    # One in ten of random bytes is a control character, and JSON has none.
    if len(_CONTROL.findall(text)) > 8 + len(text) // 20:
        raise FileError(
            f"{file} is not text, and does not begin as gzip, zstd, bzip2 or xz do. Check that it "
            "is JSON Lines, and decompress it."
        )


def _find_lines(chunk: bytes, file: File, longest: int, before: int) -> tuple[Ids, Ids, int]:
    """The starts and numbers of the lines that are not blank, and the count of all lines."""
    data = np.frombuffer(chunk, np.uint8)
    ends = np.flatnonzero(data == _LF)
    if b"\r" in chunk:
        returns = np.flatnonzero(data == _CR)
        following = data[np.minimum(returns + 1, len(data) - 1)]
        ends = np.union1d(ends, returns[following != _LF])
    starts = np.concatenate([[0], ends + 1])
    starts = starts[starts < len(chunk)]
    stops = np.append(starts[1:], len(chunk))

    too_long = np.flatnonzero(stops - starts > longest + len(b"\r\n"))
    if too_long.size:
        raise FileError(
            f"{file}, line {before + too_long[0] + 1}, is longer than max_line_bytes={longest:,}. "
            "Check that the file is JSON Lines, or raise that limit."
        )
    first_bytes = data[starts]
    is_kept = (first_bytes != _LF) & (first_bytes != _CR)
    for line in np.flatnonzero(is_kept & _MAY_BE_BLANK[first_bytes]).tolist():
        is_kept[line] = bool(chunk[starts[line] : stops[line]].strip(_BLANK))
    return starts[is_kept], before + 1 + np.flatnonzero(is_kept), len(starts)


def _line_number(block: Block, row: int) -> int:
    """Counted from 1, as editors do."""
    row += block.first_row
    if block.file_index.facts["is_dense"]:
        return row + 1
    left = int(block.file_index.table[row])
    lines = 1
    last = b""
    with decompressed(block.file) as (stream, _, _):
        while chunk := stream.read(min(left, CHUNK_BYTES)):
            pairs = chunk.count(b"\r\n") + (last + chunk[:1] == b"\r\n")
            lines += chunk.count(b"\n") + chunk.count(b"\r") - pairs
            left -= len(chunk)
            last = chunk[-1:]
    return lines


def _has_suffix(file: File) -> bool:
    return any(suffix in file.path.lower().rpartition("/")[2] for suffix in _SUFFIXES)
