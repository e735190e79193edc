"""Finds, checks and parses lines of JSON, for an index and for a scan alike."""

import codecs
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, DamagedError, UnreadableError, warn
from evenfeed.sources.files.kinds import JSON, refuse_other_kinds
from evenfeed.sources.files.limits import ROWS
from evenfeed.sources.files.records import CHUNK_BYTES
from evenfeed.sources.files.store import File
from evenfeed.util import versions
from evenfeed.util.arrays import Ids

SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
# Files that were joined with `cat` have byte order marks between their lines.
BLANK = b" \t\r\n" + codecs.BOM_UTF8

_LF = ord("\n")
_CR = ord("\r")
_MAY_BE_BLANK = np.isin(np.arange(256), list(BLANK))
_WIDE_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|\x00|.\x00", re.DOTALL)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# No text has this many zeros in a row. They stand for any number of lines, not for one bad one.
_HOLE = bytes(8)
# A JSON document that is spread over lines begins with a bracket alone, or has a comma after each.
_DOCUMENT = re.compile(rb"[\[{][ \t]*[\r\n]|\[\s*\{[^\r\n]*,[ \t]*[\r\n]")


class BadLine(ValueError):
    """The message goes on from the line's place, which may take long to find."""

    def at(self, place: str, *, may_be_cut: bool) -> ValueError:
        fault, remedy = self.args
        hint = " The file may be cut short." if may_be_cut and "not JSON" in fault else ""
        return ValueError(f"{place}, {fault}.{hint} {remedy}.")


@cache
def strict_parser() -> Callable[[bytes | memoryview], Any]:
    """It gives the values that `json` does. orjson would make floats of large integers."""
    versions.require("files")
    try:
        import msgspec
    except ImportError as error:
        raise ConfigError(f"JsonLines needs msgspec: {error}. Install the files extra.") from error
    return msgspec.json.Decoder().decode


def parse(data: bytes | memoryview) -> Any:
    try:
        return strict_parser()(data)
    except Exception:
        # `json` has the last word. It also reads NaN, infinities and lone surrogates.
        pass
    try:
        return json.loads(bytes(data).strip(BLANK).decode())
    except UnicodeDecodeError as error:
        fault = f"is not UTF-8 ({error.reason}, at byte {error.start + 1})"
        raise BadLine(fault, "Save it as UTF-8") from None
    except json.JSONDecodeError as error:
        fault = f"is not JSON ({error.msg}, at column {error.colno})"
    except (ValueError, RecursionError) as error:
        fault = f"cannot be read ({error})"
    raise BadLine(fault, "Fix or remove it")


def find_lines(chunk: bytes) -> tuple[Ids, Ids]:
    """Where each line begins, and the numbers of those that are not blank, counted from 0."""
    data = np.frombuffer(chunk, np.uint8)
    ends = np.flatnonzero(data == _LF)
    if b"\r" in chunk:
        returns = np.flatnonzero(data == _CR)
        following = data[np.minimum(returns + 1, len(data) - 1)]
        ends = np.union1d(ends, returns[following != _LF])
    starts = np.concatenate([[0], ends + 1])
    starts = starts[starts < len(chunk)]
    stops = np.append(starts[1:], len(chunk))

    first_bytes = data[starts]
    is_kept = (first_bytes != _LF) & (first_bytes != _CR)
    for line in np.flatnonzero(is_kept & _MAY_BE_BLANK[first_bytes]).tolist():
        is_kept[line] = bool(chunk[starts[line] : stops[line]].strip(BLANK))
    return starts, np.flatnonzero(is_kept)


def require_text(file: File, head: bytes) -> None:
    refuse_other_kinds(file, head, "JSON Lines", JSON)
    text = head.partition(_HOLE)[0]
    if _WIDE_TEXT.match(text):
        raise UnreadableError(f"{file} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    # One in ten of random bytes is a control character, and JSON has none.
    if len(_CONTROL.findall(text)) > 8 + len(text) // 20:
        raise UnreadableError(
            f"{file} is not text, and does not begin as gzip, zstd, bzip2 or xz do. Check that it "
            "is JSON Lines, and decompress it."
        )


def refuse_holes(file: File, chunk: bytes, offset: int) -> None:
    # The search for one byte is by far the quicker.
    if b"\0" in chunk and _HOLE in chunk:
        raise DamagedError(
            f"{file} is damaged: zeros begin at byte {offset + chunk.index(_HOLE):,} of "
            "its text, as in an unfinished download. Copy it again. If its writer crashed "
            "there, remove them with `tr -d '\\0'`."
        )


def refuse_bombs(file: File, chunk: bytes, lines_so_far: int) -> None:
    # Only a chunk that ends a very long line is worth counting in.
    values = sum(map(chunk.count, b",[{")) if len(chunk) > 3 * CHUNK_BYTES else 0
    ROWS.require(file, max(lines_so_far, values), file.size, "decompress it yourself")


def refuse_a_document(file: File, first_text: bytes, *, has_one_line: bool) -> None:
    """`first_text` is the file's, from the first byte that is not blank."""
    is_one_list = has_one_line and first_text[:1] == b"[" and not _has_suffix(file)
    if is_one_list or _DOCUMENT.match(first_text):
        raise UnreadableError(
            f"{file} is one JSON document, not JSON Lines. Write each sample on a line of its "
            f"own, as `jq -c '.[]'` does, or load it with json.load and pass the list."
        )


def look_for_a_table(file: File, value: Any, *, is_only_sample: bool) -> None:
    """`value` is a file's one line. That may be a sample, or a table that lacks its line ends."""
    parts = list(value.values()) if isinstance(value, dict) else value
    kinds = set(map(type, parts)) if isinstance(parts, list) else set()
    advice = 'write a row on each line, as pandas does with orient="records", lines=True.'
    is_document = is_only_sample and not _has_suffix(file) and kinds & {dict, list}
    # By default, pandas writes each column as a dict of the rows' numbers.
    is_of_pandas = kinds == {dict} and all("".join(part).isdigit() for part in parts)
    if is_document or is_of_pandas:
        raise UnreadableError(
            f"{file} has a whole table on one line. If it is one sample, write it as "
            f'{{"name": ...}} in a file that ends in .jsonl. Otherwise {advice}'
        )
    if kinds in ({dict}, {list}) and (is_only_sample or isinstance(value, list)):
        warn(f"{file} has one line, which is one sample. If that is a whole table, {advice}")


def _has_suffix(file: File) -> bool:
    return any(suffix in file.path.lower().rpartition("/")[2] for suffix in SUFFIXES)
