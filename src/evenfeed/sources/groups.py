"""Plans the rows of `Packed`, a group of neighbouring blocks at a time.

A process keeps the plans of only those groups that it is reading. What it must know of all rows is
in one table, which for files is cached and mapped.
"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from evenfeed.plan.concatenation import Concatenation
from evenfeed.plan.packing import Packing, Piece
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.documents import Documents
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.lengths import Lengths
from evenfeed.sources.measuring import FAILED
from evenfeed.sources.rows import RowForm
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of
from evenfeed.util.recent import Recent

# These decide the groups and so the rows, which saved states rely on. Never change them.
_GROUPS_WANTED = 512
_FEWEST_DOCUMENTS = 2000
_ENOUGH_DOCUMENTS = 16000
_FEWEST_ROWS = 400

_Rows = Packing | Concatenation


class Groups:
    """Says which documents each row holds, by their places.

    Attributes:
        bounds: The places at which groups begin and end.
        sizes: The rows of each group.
    """

    def __init__(self, documents: Documents, lengths: Lengths, form: RowForm, name: str) -> None:
        """`name` must change whenever the rows do."""
        self._documents = documents
        self._lengths = lengths
        self._form = form
        self._name = name
        self._joins = form.strategy == "concat"
        self.keep_for_lanes(documents.blocks.lanes or 1)
        # The one plan of a plain dataset is costly, so it is kept, and workers share it.
        self._only: _Rows | None = None
        if documents.files is None or (documents.blocks.lanes is None and not self._joins):
            bounds, taken = [0, documents.count], [0]
            self._only = self._plan(np.array(bounds), 0)
            sizes = [self._only.rows]
        else:
            facts, self._counts = self._load()
            bounds, taken, sizes = facts["bounds"], facts["taken"], facts["sizes"]
        self.bounds: Ids = np.array(bounds)
        self.sizes: Ids = np.array(sizes)
        self._taken = np.array(taken)
        self._first_rows = starts_of(self.sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_counts"}

    def keep_for_lanes(self, count: int) -> None:
        self._plans: Recent[_Rows] = Recent(3 * count)

    # Rows

    def groups_of(self, ids: Ids) -> Ids:
        return segment_of(self._first_rows, ids)

    def tokens_of(self, ids: Ids) -> Ids:
        return np.asarray(self._counts[ids, 0], np.int64)

    def segments_of(self, ids: Ids) -> Ids:
        return np.asarray(self._counts[ids, 1], np.int64)

    def pieces(self, id: int, epoch: int) -> list[Piece]:
        group, rows, row = self._locate(id)
        key = derive_key(Label.PACKING, epoch, group) if epoch else None
        first = int(self.bounds[group])
        found = rows.pieces(row, key)
        return [Piece(first + each, start, stop, length) for each, start, stop, length in found]

    def empty_documents(self, id: int) -> Ids:
        group, rows, row = self._locate(id)
        return int(self.bounds[group]) + rows.empty_documents(row)

    def _locate(self, id: int) -> tuple[int, _Rows, int]:
        group = int(self._first_rows.searchsorted(id, "right")) - 1
        rows = self._only or self._plans.recall(
            group, lambda: self._plan(self.bounds[group:], int(self._taken[group]))
        )
        return group, rows, id - int(self._first_rows[group])

    # Planning

    @cached_property
    def _counts(self) -> Array:
        """Every rank counts all rows of an update, and must not plan their groups for that."""
        return self._load()[1] if self._only is None else self._only.counts()

    def _load(self) -> tuple[dict[str, Any], Array]:
        return read_table(self._documents.cache.get(name_of("rows", self._name), self._write))

    def _write(self, sink: Any) -> None:
        row_length = self._form.length
        bounds = _cut_after(self._documents.blocks.sizes, self._is_large_enough)
        tokens = [
            self._lengths_of(*pair).sum(dtype=np.int64) for pair in itertools.pairwise(bounds)
        ]
        taken = (-starts_of(np.array(tokens)) % row_length).tolist()
        counts = [
            self._plan(bounds[group:], each).counts().astype(np.min_scalar_type(row_length))
            for group, each in enumerate(taken)
        ]
        facts = {"bounds": bounds.tolist(), "taken": taken, "sizes": list(map(len, counts))}
        write_table(sink, facts, np.concatenate(counts))

    def _plan(self, bounds: Ids, taken: int) -> _Rows:
        """Plan the group that `bounds` begin with."""
        first, stop = bounds[:2].tolist()
        if not self._joins:
            return Packing(self._lengths_of(first, stop), self._form.length)
        # The next group, if there is one, has tokens for many rows, so it can fill the last.
        lengths = self._lengths_of(first, bounds[:3][-1])
        failed = np.flatnonzero(self._lengths.values[first:stop] == FAILED)
        return Concatenation(lengths, self._form.length, stop - first, taken, failed)

    def _is_large_enough(self, first: int, stop: int) -> bool:
        """Small groups keep reads local, but each ends in rows that nothing is left to fill."""
        wanted = self._documents.count // _GROUPS_WANTED
        if stop - first < min(max(wanted, _FEWEST_DOCUMENTS), _ENOUGH_DOCUMENTS):
            return False
        return int(self._lengths_of(first, stop).sum()) >= _FEWEST_ROWS * self._form.length

    def _lengths_of(self, first: int, stop: int) -> Array:
        """The tokens that these documents bring into rows."""
        row_length = self._form.length
        own = self._lengths.values[first:stop]
        lengths = self._documents.tokenizing.with_end(own)
        # A document that cannot be read gets a row of its own, so that skipping it loses no other.
        lengths[own == FAILED] = 0 if self._joins else row_length
        if self._form.kept_of_long is not None:
            lengths[lengths > row_length] = self._form.kept_of_long
        return lengths


def _cut_after(sizes: Ids, is_enough: Callable[[int, int], bool]) -> Ids:
    """Joins neighbouring blocks until `is_enough(first, stop)`. Returns the groups' bounds."""
    bounds = [0]
    for stop in np.cumsum(sizes).tolist():
        if is_enough(bounds[-1], stop):
            bounds.append(stop)
    total = int(sizes.sum())
    # What is left over joins the last group.
    return np.array([*(bounds[:-1] or bounds), total], np.int64)
