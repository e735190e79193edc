"""Which documents fill each row of a fixed length, by best-fit decreasing.

A document gives as many whole rows as it can, and its **rest** is packed with others. The packing
works on a histogram of the rests' lengths, and fills all rows that are alike at once. Its time
therefore depends on the number of distinct lengths rather than of documents.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from evenfeed.plan.permutation import permute_ragged
from evenfeed.plan.seeds import hash_counters
from evenfeed.util.arrays import Array, Ids, index_type, segment_of, starts_of


class Piece(NamedTuple):
    """The tokens `start:stop` of a document, which has `length` of them."""

    document: int
    start: int
    stop: int
    length: int


class _Placement(NamedTuple):
    """Each of some consecutive rows gets `each` rests of one length."""

    first_row: int
    stop_row: int
    length: int
    each: int
    first_rest: int  # This counts the rests of that length that were placed earlier.


class Packing:
    """The rows of some documents. The packed rows come first, and the whole ones after them."""

    def __init__(self, lengths: Array, row_length: int) -> None:
        self._lengths = lengths
        self._row_length = row_length
        rests = (lengths % row_length).astype(np.min_scalar_type(row_length))
        self._counts = np.bincount(rests, minlength=1)
        self._class_starts = starts_of(self._counts)
        self._by_rest = np.argsort(rests, kind="stable").astype(index_type(len(lengths)))

        placements, self._packed_rows = _best_fit(self._counts, row_length)
        self._placements = np.array(placements, np.int64).reshape(-1, len(_Placement._fields))
        self._first_rows = self._placements[:, 0].copy()
        self._stop_rows = self._placements[:, 1].copy()

        self._empty = np.flatnonzero(lengths == 0)
        self._long = np.flatnonzero(lengths >= row_length)
        whole_rows = lengths[self._long].astype(np.int64) // row_length
        self._first_whole_rows = starts_of(whole_rows)
        self.rows = self._packed_rows + int(whole_rows.sum())

    def counts(self) -> Ids:
        """For each row, its real tokens and its pieces. These are the same in every epoch."""
        _, _, length, each, _ = self._placements.T
        added = np.column_stack([length * each, each])
        changes = np.zeros((self.rows + 1, 2), np.int64)
        np.add.at(changes, self._first_rows, added)
        np.subtract.at(changes, self._stop_rows, added)
        changes[self._packed_rows] += (self._row_length, 1)
        return changes[:-1].cumsum(axis=0)

    def empty_documents(self, row: int) -> Ids:
        """They are in no row, so they are dealt among the rows for whoever wants to check them."""
        return self._empty[row :: self.rows]

    def pieces(self, row: int, key: int | None = None) -> list[Piece]:
        """With a `key`, rests of equal length trade places as that key decides."""
        if row >= self._packed_rows:
            whole_row = row - self._packed_rows
            which = segment_of(self._first_whole_rows, np.array(whole_row))
            document = int(self._long[which])
            start = (whole_row - int(self._first_whole_rows[which])) * self._row_length
            return [Piece(document, start, start + self._row_length, int(self._lengths[document]))]

        rests: list[int] = []
        numbers: list[int] = []
        for placed in self._placements_in(row):
            first = placed.first_rest + (row - placed.first_row) * placed.each
            rests += [placed.length] * placed.each
            numbers += range(first, first + placed.each)
        classes = np.array(rests)
        places = np.array(numbers)
        if key is not None:
            places = permute_ragged(places, self._counts[classes], hash_counters(key, classes))
        documents = self._by_rest[self._class_starts[classes] + places]
        found = zip(documents.tolist(), rests, self._lengths[documents].tolist(), strict=True)
        return [Piece(document, length - rest, length, length) for document, rest, length in found]

    def _placements_in(self, row: int) -> list[_Placement]:
        found = self._placements[(self._first_rows <= row) & (row < self._stop_rows)]
        return list(map(_Placement._make, found.tolist()))


def _best_fit(counts: Ids, row_length: int) -> tuple[list[_Placement], int]:
    """Place `counts[n]` rests of each length n. Also returns the number of rows."""
    placements = []
    rows = 0
    # These are the stretches of rows that have each amount of room left, and those amounts, sorted.
    stretches: defaultdict[int, list[range]] = defaultdict(list)
    rooms: list[int] = []

    def keep(stretch: range, room: int) -> None:
        if stretch and room:
            if not stretches[room]:
                bisect.insort(rooms, room)
            stretches[room].append(stretch)

    for length in (np.flatnonzero(counts[1:])[::-1] + 1).tolist():
        count = int(counts[length])
        placed = 0
        while placed < count:
            tightest = bisect.bisect_left(rooms, length)
            room = rooms[tightest] if tightest < len(rooms) else row_length
            each = min(room // length, count - placed)
            wanted = (count - placed) // each
            if room == row_length:
                stretch = range(rows, rows + wanted)
                rows += wanted
            else:
                stretch = stretches[room].pop()
                if not stretches[room]:
                    del rooms[tightest]
            filled = stretch[:wanted]
            placements.append(_Placement(filled.start, filled.stop, length, each, placed))
            placed += each * len(filled)
            keep(stretch[wanted:], room)
            keep(filled, room - each * length)
    return placements, rows
