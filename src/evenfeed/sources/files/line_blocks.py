"""Cuts JSON Lines into blocks, each of which is the lines that begin in a range of the text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import UnreadableError
from evenfeed.sources.files import lines
from evenfeed.sources.files.cache import read_table, write_heading
from evenfeed.sources.files.format import Samples
from evenfeed.sources.files.kinds import HEAD_BYTES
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


@dataclass(eq=False)
class Lines(Samples):
    """Whole lines of the file `source`, from byte `offset` of its text."""

    source: File
    text: memoryview
    bounds: Ids  # This has the start of each sample in `text`, and then the end.
    offset: int
    first_row: int  # This counts from where the file was entered.
    is_only_line: bool  # With this, the file has one sample, and it is here.
    # In a compressed file, these are about its own bytes from which the text begins and ends.
    stored: Sequence[int] = (0, 0)

    def __post_init__(self) -> None:
        super().__init__(len(self.bounds) - 1)
        # Indexing a memoryview gives Python's integers, several times faster than NumPy does.
        self._bounds = self.bounds.data

    def write(self, sink: Any) -> None:
        facts = {
            "cut": self.bounds.nbytes,
            "rest": [self.offset, self.first_row, self.is_only_line, self.stored],
        }
        write_heading(sink, facts, np.dtype(np.uint8), (self.bounds.nbytes + len(self.text),))
        sink.write(self.bounds.view(np.uint8))
        sink.write(self.text)

    @classmethod
    def read(cls, file: File, entry: memoryview) -> "Lines":
        facts, table = read_table(entry)
        bounds, text = np.split(table, [facts["cut"]])
        return cls(file, text.data, bounds.view(np.int64), *facts["rest"])

    def __getitem__(self, row: int) -> Any:
        data = self.text[self._bounds[row] : self._bounds[row + 1]]
        try:
            return lines.parse(data)
        except lines.BadLine as bad:
            # Only a file's last line can lack its end.
            may_be_cut = data[-1] not in b"\r\n"
            raise bad.at(f"{self.source}, {self.place_of(row)}", may_be_cut=may_be_cut) from None

    def place_of(self, row: int) -> str:
        return _place_at(self.offset + int(self.bounds[row]))


class LineReader:
    """Takes blocks from a stream of text, which stands at byte `offset` of it."""

    def __init__(self, rules: LineRules, read: Callable[[int], bytes], offset: int = 0) -> None:
        """`read` gives fewer bytes than it is asked for only at the end."""
        self._rules = rules
        self._read = read
        self.offset = offset
        # While this holds, no blank line has come before a sample, so rows and lines count alike.
        self.is_dense = True
        self._is_from_start = offset == 0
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
        count = stop - self.offset
        self._fill(count + _TAIL_BYTES)
        end = _LINE_END.search(self._pending)
        self._cut(min(end.end(), count) if end else count)

    def take(self, stop: int) -> Lines:
        """Check and return the lines that begin before byte `stop`."""
        file = self._rules.file
        offset = self.offset
        text = self._take_text(stop)
        lines.refuse_holes(file, text, offset)
        starts, kept = lines.find_lines(text)
        self._refuse_long_lines(offset + starts)
        first_row = self._rows
        self._rows += len(kept)
        if len(kept) and self._lines + kept[-1] + 1 != self._rows:
            self.is_dense = False
        self._lines += len(starts)
        lines.refuse_bombs(file, text, self._lines)
        is_only_line = offset == 0 and len(kept) == 1 and self._has_only_blanks_left()
        if is_only_line:
            lines.refuse_a_document(file, text.lstrip(lines.BLANK), has_one_line=True)
        bounds = np.append(starts[kept], len(text))
        return Lines(file, memoryview(text), bounds, offset, first_row, is_only_line)

    def count_rows(self, stop: int) -> int:
        """Count the samples before byte `stop`. Faults among them do not matter here."""
        rows = 0
        while self.offset < stop and not self.is_exhausted:
            text = self._take_text(min(self.offset + BLOCK_BYTES, stop))
            rows += len(lines.find_lines(text)[1])
        return rows

    def _has_only_blanks_left(self) -> bool:
        return not self.peek(_TAIL_BYTES).strip(lines.BLANK) and self._has_read_all

    def _refuse_long_lines(self, starts: Ids) -> None:
        """`starts` has the first byte of each line that has just been taken."""
        file, longest = self._rules
        too_long = np.flatnonzero(np.diff(starts, append=self.offset) > longest + len(b"\r\n"))
        if not too_long.size:
            return
        place = _place_at(starts[too_long[0]])
        if self._is_from_start:
            place = f"line {self._lines + too_long[0] + 1}"
        raise UnreadableError(
            f"{file}, {place}, is longer than max_line_bytes={longest:,}. Check that the file is "
            "JSON Lines, or raise that limit."
        )

    def _take_text(self, stop: int) -> bytes:
        """It ends where a line does, or else in a line that is too long."""
        count = stop - self.offset
        if count <= 0:
            return b""
        tail = _TAIL_BYTES
        longest = self._rules.longest + len(b"\r\n")
        while True:
            self._fill(count + tail)
            if end := _LINE_END.search(self._pending, count - 1):
                return self._cut(end.end())
            if self._has_read_all or tail > longest:
                return self._cut(len(self._pending))
            tail = min(2 * tail, longest + 1)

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
        self.offset += len(text)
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
