"""Reads a file of lengths: a NumPy array, or text with one for each sample."""

import contextlib
import csv
import io
import json
import re
from pathlib import Path

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.util import checks
from evenfeed.util.arrays import Ids

_LENGTH_HEADER = re.compile(r"(.*[ _])?(len|lengths?|tokens)", re.IGNORECASE)
# Invalid values such as NaN and #N/A match too, so that they are not mistaken for headings.
_VALUE = re.compile(r"[-+.]?\d\S*|#[A-Z].*|(?i:nan|n/?a|inf|null|none)")
_COMMENT = re.compile(r"\s*#(?![A-Z]+[/!?])")  # A spreadsheet error such as #N/A is no comment.
_Row = tuple[int, list[str]]  # A row has a line number and cells.


def read_lengths(path: Path, column: str | None = None) -> Ids:
    try:
        with path.open("rb") as file:
            is_array = file.read(6) == b"\x93NUMPY"
        lengths = _from_array(path) if is_array else _from_text(path.read_bytes(), column)
    except UnicodeError as error:
        raise ConfigError(f"{path} is neither .npy nor UTF-8 text. Save it as either.") from error
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if not lengths.size:
        raise ConfigError(f"{path} holds no lengths. Write one whole number on each line.")
    return lengths


def _from_array(path: Path) -> Ids:
    array = np.load(path)
    if array.size == max(array.shape, default=1):  # The array is a single row or column.
        array = array.reshape(-1)
    if array.dtype.kind == "f" and (np.isfinite(array) & (array == array.round())).all():
        array = array.astype(np.int64)
    return checks.counts("lengths", array)


def _from_text(data: bytes, column: str | None) -> Ids:
    text = data.decode(json.detect_encoding(data))
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):  # The text is a JSON list.
        text = text.strip()[1:-1].replace(",", " ").replace("\n", " ")
    rows = _split_rows(text)
    start = _count_headings(rows)
    header = rows[start - 1][1] if start else []
    rows = rows[start:]
    if len(rows) == 1 and not header:
        return np.array([_parse_length(rows[0][0], cell) for cell in rows[0][1]], np.int64)
    if not rows:
        return np.empty(0, np.int64)

    width = len(header) if len(header) > 1 else max(len(rows[0][1]), 1)
    index = _find_column(header, width, column)
    for line, cells in rows:
        if not index < len(cells) <= width:
            raise ValueError(
                f"line {line} has {len(cells)} column(s), not {width}: {cells}. Give each sample "
                "a length, with no thousands separator."
            )
    lengths = np.array([_parse_length(line, cells[index]) for line, cells in rows], np.int64)
    # The row's label may be in any language or be missing, so only the sum gives it away.
    if len(lengths) > 3 and lengths[-1] == lengths[:-1].sum() > lengths[:-1].max():
        raise ValueError(
            f"line {rows[-1][0]} is the sum of all others, as a row of totals is. Remove it. If it "
            "is a sample's length, save the lengths as .npy."
        )
    if not header and rows[0][1] == ["0"] and lengths[1:].all():
        raise ValueError(
            f"line {rows[0][0]} is 0, which may be a length or the header that pandas gives an "
            "unnamed column. Begin the file with the line 'length', in place of it or above it."
        )
    return lengths


def _split_rows(text: str) -> list[_Row]:
    """Guess the delimiter, and return the rows that are neither empty nor comments."""
    sample = re.sub(r'"[^"]*"', "", text[: 1 << 20]).splitlines()[:200]
    lines = [line.strip(" ") for line in sample if line.strip() and not _COMMENT.match(line)]
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,| "}
    delimiter = next((mark for mark in counts if counts[mark] == len(lines)), None)
    delimiter = delimiter or max(counts, key=lambda mark: counts[mark] + (mark != " "))
    csv.field_size_limit(2**31 - 1)  # Another column may hold the samples' long texts.
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    for row in reader:
        cells = [cell.strip(" \t\x1a") for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        in_table = bool(rows) and len(cells) == len(rows[-1][1]) > 1
        is_comment = bool(cells) and _COMMENT.match(cells[0]) and not in_table
        # pandas writes a missing value in a single column as "", and that must be reported.
        is_missing = row == [""] and delimiter != " " and rows and len(rows[-1][1]) == 1
        if (cells and not is_comment) or (is_missing and '""' in text):
            rows.append((reader.line_num, cells))
    return rows


def _count_headings(rows: list[_Row]) -> int:
    """Count the title and header rows. Text below a header that names the lengths is a value."""
    header_end = 0
    for index, (_, cells) in enumerate(rows):
        is_pandas_header = cells == ["", "0"]  # pandas writes this above an unnamed Series.
        if any(map(_VALUE.fullmatch, cells)) and not is_pandas_header:
            return header_end or index
        if any(map(_LENGTH_HEADER.fullmatch, cells)):
            header_end = index + 1
    return header_end or len(rows)


def _find_column(header: list[str], width: int, wanted: str | None) -> int:
    if wanted is None:
        named = [index for index, name in enumerate(header) if _LENGTH_HEADER.fullmatch(name)]
        if width == 1 or header[:1] == [""] * (width - 1):  # The index of pandas has no name.
            return width - 1
        if len(named) == 1 and len(header) == width:
            return named[0]
    elif wanted in header:
        return header.index(wanted)
    elif wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    names = f", {header}" if header else ""
    raise ValueError(
        f"there are {width} column(s){names}. Say which has the lengths "
        "with --column, by name or by number from 1."
    )


def _parse_length(line: int, cell: str) -> int:
    with contextlib.suppress(ValueError):
        number = float(cell)
        if 0 <= number < 2**53 and number.is_integer():
            return int(number)
    raise ValueError(
        f"line {line} has {cell!r:.40} where a length should be. Write a whole number of at least "
        "0, with no thousands separator."
    )
