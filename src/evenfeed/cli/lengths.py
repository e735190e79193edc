"""Reads a file of lengths: a NumPy array, or text with one for each sample."""

import codecs
import csv
import re
from pathlib import Path

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.plan.hashing import Ids

_NAMES = re.compile(r"(.*[ _])?(len|lengths?|tokens)", re.IGNORECASE)
_VALUE = re.compile(r"[-+.]?\d\S*|#[A-Z].*|(?i:nan|n/?a|inf|null|none)")  # good or bad
_Row = tuple[int, list[str]]  # a line's number and its cells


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
    if array.size == max(array.shape, default=1):  # a single row or column
        array = array.reshape(-1)
    if array.dtype.kind == "f" and (np.isfinite(array) & (array == array.round())).all():
        array = array.astype(np.int64)
    return options.counts("lengths", array)


def _from_text(data: bytes, column: str | None) -> Ids:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig")
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):  # JSON, or a printed list
        text = text.strip()[1:-1].replace(",", " ").replace("\n", " ")
    rows = _split(text.splitlines())
    start = _count_headings(rows)
    header, rows = (rows[start - 1][1] if start else []), rows[start:]
    if len(rows) == 1 and len(header) < 2:
        return np.array([_length(rows[0][0], cell) for cell in rows[0][1]], np.int64)
    if not rows:
        return np.empty(0, np.int64)

    width = len(header) if len(header) > 1 else max(len(rows[0][1]), 1)
    at = _find_column(header, width, column)
    for line, cells in rows:
        if not at < len(cells) <= width:
            raise ValueError(
                f"line {line} has {len(cells)} column(s), not {width}: {cells}. Give each sample "
                "a length, with no thousands separator."
            )
    lengths = np.array([_length(line, cells[at]) for line, cells in rows], np.int64)
    if not header and rows[0][1] == ["0"] and lengths[1:].all():
        raise ValueError(
            f"line {rows[0][0]} is 0, which may be a length or the header that pandas gives an "
            "unnamed column. Begin the file with the line 'length', in place of it or above it."
        )
    return lengths


def _split(lines: list[str]) -> list[_Row]:
    """The lines that hold anything, but for comments."""
    kept = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if line.strip(" \t,;\x1a") and not re.match(r"\s*#(?![A-Z]+[/!?])", line)  # as in #N/A
    ]
    last = kept[-1][1].strip() if kept else ""
    delimiter = next((d for d in "\t;,|" if d in last), " " if " " in last else ",")
    cells = csv.reader(
        (line.strip(" ") for _, line in kept), delimiter=delimiter, skipinitialspace=True
    )
    rows = [
        (number, [cell.strip() for cell in row])
        for (number, _), row in zip(kept, cells, strict=False)
    ]
    for _, row in rows:
        while row and not row[-1]:
            row.pop()
    return rows


def _count_headings(rows: list[_Row]) -> int:
    """Titles and the header. Text below a header that names the lengths is a bad value."""
    named = 0
    for at, (_, cells) in enumerate(rows):
        unnamed_series = cells == ["", "0"]  # as pandas writes it
        if any(map(_VALUE.fullmatch, cells)) and not unnamed_series:
            return named or at
        if any(map(_NAMES.fullmatch, cells)):
            named = at + 1
    return named or len(rows)


def _find_column(header: list[str], width: int, wanted: str | None) -> int:
    if wanted is None:
        named = [at for at, name in enumerate(header) if _NAMES.fullmatch(name)]
        if width == 1 or header[:1] == [""] * (width - 1):  # pandas' index has no name
            return width - 1
        if len(named) == 1 and len(header) == width:
            return named[0]
    elif wanted in header:
        return header.index(wanted)
    elif wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    raise ValueError(
        f"there are {width} column(s){f', {header}' if header else ''}. Say which has the lengths "
        "with --column, by name or by number from 1."
    )


def _length(line: int, cell: str) -> int:
    try:
        if 0 <= (number := float(cell)) < 2**53 and number.is_integer():
            return int(number)
    except ValueError:
        pass
    raise ValueError(
        f"line {line} has {cell!r:.40} where a length should be. Write a whole number of at least "
        "0, with no thousands separator."
    )
