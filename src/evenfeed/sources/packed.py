"""Documents of any length, packed into rows of one length."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from evenfeed import checks
from evenfeed.arrays import Array, Ids, ceil_div, segment_of, starts_of
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.errors import ConfigError
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.packing import Packing, Piece
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.blocked import BlockDataset
from evenfeed.sources.documents import Document, Documents
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.lengths import FAILED, LENGTH, Lengths, cut_after

# These decide the groups and so the rows, which saved states rely on. Never change them.
_GROUPS_WANTED = 512
_FEWEST_DOCUMENTS = 2000
_ENOUGH_DOCUMENTS = 16000
_FEWEST_ROWS = 400

# A document of many rows is kept for a while, so that it is not tokenized again for each.
_LONG_ROWS = 4
_LONG_TOKENS_KEPT = 1 << 22


class Packed(BlockDataset):
    """Rows of whole documents, with what padding-free attention needs to keep those apart.

    A sample has `input_ids`, `labels`, `position_ids` and `segment_ids`, each `int64[row_length]`.
    A document that is longer than a row is cut into pieces, and no token is dropped. When a loader
    shuffles all rows, documents of equal length trade places from its second epoch on.

    Args:
        dataset: A dataset or a file source, or a `Ranges` or `Subset` of one.
        row_length: The tokens in a row.
        tokens: The key of a sample's token ids, or a function from a sample to them or to a dict
            with `input_ids`. The labels and masks of that dict, or else of the sample, are applied.
        lengths: Each document's count of tokens. None measures them, and caches those of files.
        pad_id: The token that fills the end of a row.
    """

    counts_tokens = True

    def __init__(
        self,
        dataset: Any,
        row_length: int,
        *,
        tokens: str | Callable[[Any], Any] = "input_ids",
        lengths: Any = None,
        pad_id: int = 0,
    ) -> None:
        self.dataset = dataset
        self.row_length = checks.integer("row_length", row_length, 1)
        self.pad_id = checks.integer("pad_id", pad_id)
        self._documents = documents = Documents(dataset, tokens)
        if not documents.count:
            raise ConfigError("There are no documents to pack. Check the path, split or filter.")
        self._lengths = Lengths(documents, None if lengths is None else self._by_place(lengths))
        self._packings: dict[int, Packing] = {}
        self._long: dict[int, Document] = {}
        self._announced: dict[int, bool] = {}

        self._bounds, rows = self._find_groups()
        self._first_rows = starts_of(rows)
        self._length = int(rows.sum())
        stored = documents.blocks
        name = f"rows of {self.row_length} tokens ({self._lengths.digest}) from {stored.name}"
        self.blocks = Blocks(name, rows, stored.lanes)
        if documents.files is not None:
            self.reads_ahead = documents.files.reads_ahead
            documents.files.expect_blocks_per_lane(ceil_div(len(stored.sizes), len(rows)))

    def __repr__(self) -> str:
        return (
            f"<Packed: {self._documents.count:,} documents in {len(self):,} rows of "
            f"{self.row_length:,} tokens>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # The one packing of a plain dataset is costly, and workers share it.
        packings = self._packings if len(self._bounds) == 2 else {}
        return {**self.__dict__, "_packings": packings, "_long": {}, "_announced": {}}

    def documents_in(self, id: int, epoch: int = 0) -> list[tuple[int, int, int]]:
        """For each segment of a row, its sample of `dataset` and the tokens `start:stop` of that.

        Pass `epoch` only if the loader shuffles all rows. In a `Mix` it is not `step.epoch`, but
        the source's own epoch: the number of times that this row has come before.
        """
        pieces = self._pieces(range(self._length)[id], epoch)
        ids = self._documents.ids(np.array([piece.document for piece in pieces])).tolist()
        return [(id, piece.start, piece.stop) for id, piece in zip(ids, pieces, strict=True)]

    # Groups

    def _by_place(self, lengths: Any) -> Array:
        given = checks.uncopied_counts("lengths", lengths)
        documents = self._documents
        if len(given) != documents.count or given.max() >= FAILED:
            raise ConfigError(
                f"There are {len(given):,} lengths for {documents.count:,} documents. Give one "
                f"below {FAILED} for each, taken after any filter or split."
            )
        if documents.blocks.to_ids is not None:
            given = given[documents.ids(np.arange(documents.count))]
        return given.astype(LENGTH)

    def _find_groups(self) -> tuple[Ids, Ids]:
        """The places at which groups begin and end, and the rows of each."""
        documents = self._documents
        if documents.files is None or documents.blocks.lanes is None:
            whole = self._packings[0] = self._pack(0, documents.count)
            return np.array([0, documents.count]), np.array([whole.rows])

        def make(sink: Any) -> None:
            bounds = cut_after(documents.blocks.sizes, self._is_large_enough)
            rows = [self._pack(*pair).rows for pair in itertools.pairwise(bounds)]
            write_table(sink, {}, np.array([bounds, [*rows, 0]], np.int64))

        name = name_of("groups", documents.blocks.name, self._lengths.digest, self.row_length)
        bounds, rows = np.array(read_table(documents.files.index_cache.get(name, make))[1])
        return bounds, rows[:-1]

    def _is_large_enough(self, first: int, stop: int) -> bool:
        """Small groups keep reads local, but each ends in rows that nothing is left to fill."""
        wanted = self._documents.count // _GROUPS_WANTED
        if stop - first < min(max(wanted, _FEWEST_DOCUMENTS), _ENOUGH_DOCUMENTS):
            return False
        return int(self._lengths_of(first, stop).sum()) >= _FEWEST_ROWS * self.row_length

    def _lengths_of(self, first: int, stop: int) -> Array:
        lengths = self._lengths.values[first:stop]
        # A document that cannot be read gets a row of its own, so that skipping it loses no other.
        return np.where(lengths == FAILED, LENGTH.type(self.row_length), lengths)

    def _pack(self, first: int, stop: int) -> Packing:
        return Packing(self._lengths_of(first, stop), self.row_length)

    def _packing(self, group: int) -> Packing:
        packing = self._packings.get(group)
        if packing is None:
            packing = self._pack(*self._bounds[group : group + 2])
            # Threads share this cache. Replacing the dict needs no lock, unlike editing it.
            kept = 3 * (self._documents.blocks.lanes or 1)
            self._packings = dict([*self._packings.items(), (group, packing)][-kept:])
        return packing

    def _locate(self, id: int) -> tuple[int, int]:
        group = int(segment_of(self._first_rows, np.array(id)))
        return group, id - int(self._first_rows[group])

    def _pieces(self, id: int, epoch: int) -> list[Piece]:
        """Their documents are named by place."""
        group, row = self._locate(id)
        key = derive_key(Label.PACKING, epoch, group) if epoch else None
        first = int(self._bounds[group])
        return [Piece(first + each, *rest) for each, *rest in self._packing(group).pieces(row, key)]

    # Reading

    def tokens_of(self, ids: Ids) -> Ids:
        located = map(self._locate, ids.tolist())
        return np.array([self._packing(group).tokens(row) for group, row in located], np.int64)

    def read_ahead(self, ids: Ids) -> None:
        """A row's documents are anywhere in its group, so all of that group's blocks are begun."""
        if len(self._bounds) == 2:
            return
        for group in set(segment_of(self._first_rows, ids).tolist()) - self._announced.keys():
            self._announced = dict([*self._announced.items(), (group, True)][-256:])
            starts = starts_of(self._documents.blocks.sizes)
            first, stop = starts.searchsorted(self._bounds[group : group + 2])
            self._documents.read_ahead(starts[first:stop])

    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        rows = list(map(self._pieces, ids.tolist(), np.broadcast_to(epochs, len(ids)).tolist()))
        if self.reads_ahead:
            self._documents.read_ahead(np.array([piece.document for row in rows for piece in row]))
        return map(self._build_row, ids.tolist(), rows)

    def _build_row(self, id: int, pieces: list[Piece]) -> dict[str, Array]:
        self._check_empty_documents(id)
        tokens = np.full(self.row_length, self.pad_id, np.int64)
        labels = np.full(self.row_length, IGNORED_LABEL, np.int64)
        # The padding counts its positions too, which makes it one more sequence to attention.
        positions = np.arange(self.row_length, dtype=np.int64)
        segments = np.zeros(self.row_length, np.int64)
        start = 0
        documents = self._read_documents(pieces)
        for segment, (piece, document) in enumerate(zip(pieces, documents, strict=True), 1):
            own = document.tokens[piece.start : piece.stop]
            stop = start + len(own)
            tokens[start:stop] = own
            # Models shift the labels, so a first label would be predicted from another document.
            labels[start + 1 : stop] = document.labels[piece.start + 1 : piece.stop]
            positions[start:stop] -= start
            segments[start:stop] = segment
            start = stop
        positions[start:] -= start
        return {
            "input_ids": tokens,
            "labels": labels,
            "position_ids": positions,
            "segment_ids": segments,
        }

    def _read_documents(self, pieces: list[Piece]) -> list[Document]:
        long = self._long
        if len(pieces) == 1 and pieces[0].document in long:
            return [long[pieces[0].document]]
        documents = self._documents.read(np.array([piece.document for piece in pieces]))
        for piece, document in zip(pieces, documents, strict=True):
            self._check_length(piece.document, document)
            if piece.length >= _LONG_ROWS * self.row_length:
                has_room = sum(len(kept.tokens) for kept in long.values()) < _LONG_TOKENS_KEPT
                long = self._long = {**(long if has_room else {}), piece.document: document}
        return documents

    def _check_empty_documents(self, id: int) -> None:
        """Otherwise one that has tokens after all would be left out without a word."""
        group, row = self._locate(id)
        places = self._bounds[group] + self._packing(group).empty_documents(row)
        if len(places):
            for place, document in zip(places, self._documents.read(places), strict=True):
                self._check_length(place, document)

    def _check_length(self, place: int, document: Document) -> None:
        found = len(document.tokens)
        planned = self._lengths.values[place]
        # A document whose measuring failed for a passing reason can use the row that it was given.
        if found == planned or (planned == FAILED and found <= self.row_length):
            return
        [id] = self._documents.ids(np.array([place]))
        fault = "but failed when it was measured" if planned == FAILED else f"not {planned:,}"
        raise ValueError(f"Document {id} has {found:,} tokens, {fault}. {self._lengths.remedy}")
