"""Cuts JSON Lines into blocks with no index. A block is the lines that begin in a range of text."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from evenfeed.sources.files import lines
from evenfeed.sources.files.cache import read_table, write_table
from evenfeed.sources.files.kinds import HEAD_BYTES
from evenfeed.sources.files.portions import OpenBlock
from evenfeed.sources.files.records import CHUNK_BYTES
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Ids

# These decide the blocks, and which of them meets damage. Saved states rely on them.
BLOCK_BYTES = 2 << 20
_TAIL_BYTES = 16 << 10

# A CR at the very end may be half of a CRLF, so it waits for what follows.
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")


class LineRules(NamedTuple):
    """What a source asks of one of its files."""

    file: File
    longest: int
    is_only_file: bool


class Lines(OpenBlock):
    """Whole lines, from byte `offset` of a file's text. `bounds` has each start, then the end."""

    def __init__(self, file: File, text: Any, bounds: Ids, offset: int, first_row: int) -> None:
        """`first_row` counts from where the file was entered."""
        self._file = file
        self._text = memoryview(text)
        self.bounds = bounds
        self.offset = offset
        self.first_row = first_row
        self.rows = len(bounds) - 1

    def write(self, sink: Any) -> None:
        facts = {"offset": self.offset, "first_row": self.first_row, "cut": self.bounds.nbytes}
        write_table(sink, facts, np.concatenate([self.bounds.view(np.uint8), self._text]))

    @classmethod
    def read(cls, file: File, entry: memoryview) -> "Lines":
        facts, table = read_table(entry)
        bounds, text = np.split(table, [facts["cut"]])
        return cls(file, text, bounds.view(np.int64), facts["offset"], facts["first_row"])

    def sample(self, row: int) -> Any:
        bounds = self.bounds.data
        data = self._text[bounds[row] : bounds[row + 1]].tobytes()
        try:
            return lines.parse(data)
        except lines.BadLine as bad:
            # Only a file's last line can lack its end.
            may_be_cut = data[-1] not in b"\r\n"
            raise bad.at(f"{self._file}, {self.place_of(row)}", may_be_cut=may_be_cut) from None

    def place_of(self, row: int) -> str:
        return _place_at(self.offset + int(self.bounds[row]))


class LineReader:
    """Takes blocks from a stream of text, which stands at byte `offset` of it."""

    def __init__(self, rules: LineRules, read: Callable[[int], bytes], offset: int = 0) -> None:
        """`read` gives fewer bytes than it is asked for only at the end."""
        self._rules = rules
        self._read = read
        self._offset = offset
        self._pending = bytearray()
        self._has_read_all = False
        self._lines = self._rows = 0

    @property
    def is_exhausted(self) -> bool:
        return self._has_read_all and not self._pending

    def peek(self, count: int) -> bytes:
        self._fill(count)
        return bytes(self._pending[:count])

    def check_start(self) -> None:
        """Refuse a file whose first bytes show that it is something else."""
        file = self._rules.file
        head = self.peek(HEAD_BYTES)
        lines.require_text(file, head)
        # Only the end of a first line that opens a list tells whether the list goes on.
        if head.lstrip(lines.BLANK)[:1] in (b"", b"["):
            head = self.peek(CHUNK_BYTES)
        lines.refuse_a_document(file, head.lstrip(lines.BLANK), has_one_line=False)

    def skip_line(self, stop: int) -> None:
        """Pass over the line that has begun already, but not beyond byte `stop`."""
        count = stop - self._offset
        self._fill(count + _TAIL_BYTES)
        end = _LINE_END.search(self._pending)
        self._cut(min(end.end(), count) if end else count)

    def take(self, stop: int) -> Lines:
        """The lines that begin before byte `stop`, checked as an index would check them."""
        file, longest, _ = self._rules
        offset = self._offset
        text = self._take_text(stop)
        lines.refuse_holes(file, text, offset)
        starts, kept = lines.find_lines(text)
        lines.refuse_long_lines(
            file, text, starts, longest, lambda n: _place_at(offset + starts[n])
        )
        self._lines += len(starts)
        lines.refuse_bombs(file, text, self._lines)
        if offset == 0 and len(kept) == 1 and self._has_only_blanks_left():
            self._check_only_line(text)
        taken = Lines(file, text, np.append(starts[kept], len(text)), offset, self._rows)
        self._rows += taken.rows
        return taken

    def count_rows(self, stop: int) -> int:
        """Count the samples before byte `stop`. Faults among them do not matter here."""
        rows = 0
        while self._offset < stop and not self.is_exhausted:
            text = self._take_text(min(self._offset + BLOCK_BYTES, stop))
            rows += len(lines.find_lines(text)[1])
        return rows

    def _has_only_blanks_left(self) -> bool:
        return not self.peek(_TAIL_BYTES).strip(lines.BLANK) and self._has_read_all

    def _check_only_line(self, text: bytes) -> None:
        file, _, is_only_file = self._rules
        lines.refuse_a_document(file, text.lstrip(lines.BLANK), has_one_line=True)
        # A bad line fails as a sample, which can be skipped.
        with contextlib.suppress(lines.BadLine):
            lines.look_for_a_table(file, lines.parse(text), is_only_sample=is_only_file)

    def _take_text(self, stop: int) -> bytes:
        """It ends where a line does, or else in a line that is too long."""
        count = stop - self._offset
        if count <= 0:
            return b""
        tail = _TAIL_BYTES
        while True:
            self._fill(count + tail)
            if end := _LINE_END.search(self._pending, count - 1):
                return self._cut(end.end())
            if self._has_read_all or tail > self._rules.longest + len(b"\r\n"):
                return self._cut(len(self._pending))
            tail *= 2

    def _fill(self, count: int) -> None:
        missing = count - len(self._pending)
        if missing > 0 and not self._has_read_all:
            data = self._read(missing)
            self._pending += data
            self._has_read_all = len(data) < missing

    def _cut(self, count: int) -> bytes:
        text = bytes(memoryview(self._pending)[:count])
        # A new array gives back the memory of the block, which a reader that waits does not need.
        self._pending = self._pending[count:]
        self._offset += len(text)
        return text


def read_range(rules: LineRules, start: int, stop: int, *, retries: bool) -> Lines:
    """The lines of a plain file that begin in a range of its bytes."""
    with rules.file.open(buffered=False, retries=retries) as stream:
        # The byte before tells whether a line begins at the first.
        reader = LineReader(rules, stream.read, stream.seek(max(start - 1, 0)))
        if start:
            reader.skip_line(stop)
        return reader.take(stop)


def rows_before(rules: LineRules, offset: int) -> int:
    with rules.file.open() as stream:
        return LineReader(rules, stream.read).count_rows(offset)


def _place_at(byte: int) -> str:
    return f"the line at byte {byte}"
