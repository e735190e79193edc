"""Which documents fill each row of a fixed length, when they lie end to end."""

import numpy as np

from evenfeed.plan.packing import Piece
from evenfeed.util.arrays import Array, Ids, ceil_div


class Concatenation:
    """The rows that begin in the first `own` documents. The later ones only fill the last row.

    `taken` counts the tokens at the start that an earlier row holds. The documents in `apart` have
    no length here, and get a row each. Those rows come first.
    """

    def __init__(self, lengths: Array, row_length: int, own: int, taken: int, apart: Ids) -> None:
        self._lengths = lengths
        self._row_length = row_length
        self._apart = apart
        self._empty = np.setdiff1d(np.flatnonzero(lengths[:own] == 0), apart)
        self._stops = np.cumsum(lengths, dtype=np.int64) - taken
        self._cut_rows = ceil_div(int(self._stops[own - 1]), row_length)
        self.rows = len(apart) + self._cut_rows

    def counts(self) -> Ids:
        """For each row, its real tokens and its pieces."""
        cuts = np.minimum(np.arange(self._cut_rows + 1) * self._row_length, self._stops[-1])
        stops = self._stops[self._lengths > 0]
        pieces = 1 + stops.searchsorted(cuts[1:]) - stops.searchsorted(cuts[:-1], side="right")
        apart = np.tile([self._row_length, 1], (len(self._apart), 1))
        return np.concatenate([apart, np.column_stack([np.diff(cuts), pieces])])

    def empty_documents(self, row: int) -> Ids:
        """They are in no row, so they are dealt among the rows for whoever wants to check them."""
        return self._empty[row :: self.rows]

    def pieces(self, row: int, key: int | None = None) -> list[Piece]:
        """No `key` changes them, since documents that traded places would move every later cut."""
        size = self._row_length
        if row < len(self._apart):
            return [Piece(int(self._apart[row]), 0, size, size)]

        cut = (row - len(self._apart)) * size
        first = int(self._stops.searchsorted(cut, side="right"))
        last = int(self._stops.searchsorted(cut + size))
        found = []
        for document, length in enumerate(self._lengths[first : last + 1].tolist(), first):
            start = cut - (int(self._stops[document]) - length)
            if length:
                found.append(Piece(document, max(start, 0), min(start + size, length), length))
        return found
