"""Documents of any length, packed into rows of one length."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.reader import Refusal
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.packing import Packing, Piece
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.blocked import BlockDataset
from evenfeed.sources.documents import Documents
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.lengths import Lengths
from evenfeed.sources.measuring import FAILED, LENGTH
from evenfeed.sources.rows import Overflow, RowForm, Strategy
from evenfeed.sources.tokenizing import Document, Tokenizing
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, ceil_div, segment_of, starts_of
from evenfeed.util.recent import Recent

# These decide the groups and so the rows, which saved states rely on. Never change them.
_GROUPS_WANTED = 512
_FEWEST_DOCUMENTS = 2000
_ENOUGH_DOCUMENTS = 16000
_FEWEST_ROWS = 400

# A document of many rows is kept for a while, so that it is not tokenized again for each.
_LONG_ROWS = 4
_LONG_TOKENS_KEPT = 1 << 22
_ANNOUNCED_KEPT = 256
_LONG_DOCUMENTS_TRIED = 8


class Packed(BlockDataset):
    """Rows of whole documents, with what padding-free attention needs to keep those apart.

    A sample has `input_ids`, `labels`, `position_ids` and `segment_ids`, each `int64[row_length]`.
    When a loader shuffles all rows, documents of equal length trade places from its second epoch
    on. Images, audio and other arrays are refused, unless `tokens` returns a dict without them.

    Args:
        dataset: A dataset or a file source, or a `Ranges` or `Subset` of one.
        row_length: The tokens in a row.
        tokens: The key of a sample's token ids, or a function from a sample to them or to a dict
            with `input_ids`. The labels and masks of that dict, or else of the sample, are applied.
        lengths: Each document's count of tokens. None measures them, and caches those of files.
        pad_id: The token that fills the end of a row.
        overflow: `"split"`, `"truncate"` or `"drop"`, for a document that is longer than a row.
            None splits plain text, and refuses a document that has a loss mask.
        tokens_version: A name for what `tokens` gives. Lengths are then cached under this name,
            rather than under the function's code and all that it uses.

    Examples:
        >>> import evenfeed
        >>> row = evenfeed.Packed([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], 5)[0]
        >>> row["input_ids"], row["position_ids"]
        (array([5, 6, 7, 8, 9]), array([0, 1, 2, 0, 1]))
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
        strategy: Strategy = "best_fit",
        eos_id: int | None = None,
        overflow: Overflow = None,
        batched: bool = False,
        tokens_version: str | None = None,
    ) -> None:
        self.dataset = dataset
        self.row_length = checks.integer("row_length", row_length, 1)
        self.pad_id = checks.integer("pad_id", pad_id)
        self.overflow = checks.one_of("overflow", overflow, (None, "split", "truncate", "drop"))
        if not isinstance(tokens_version, str | None):
            raise ConfigError(f"tokens_version must be a string or None, not {tokens_version!r}.")
        strategy = checks.one_of("strategy", strategy, ("best_fit", "concat"))
        self._form = RowForm(self.row_length, self.pad_id, strategy, self.overflow)
        eos_id = None if eos_id is None else checks.integer("eos_id", eos_id, 0)
        tokenizing = Tokenizing(tokens, checks.flag("batched", batched), eos_id)
        self._documents = documents = Documents(dataset, tokenizing)
        if not documents.count:
            raise ConfigError("There are no documents to pack. Check the path, split or filter.")
        given = None if lengths is None else self._by_place(lengths)
        self._lengths = Lengths(documents, given, tokens_version)
        self._long: dict[int, Document] = {}
        self._refuse_cut(*self._lengths.longest_masked)
        if given is not None and overflow is None:
            self._try_long_documents()
        self._plan_rows()

    def __repr__(self) -> str:
        return (
            f"<Packed: {self._documents.count:,} documents in {len(self):,} rows of "
            f"{self.row_length:,} tokens>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_long": {}}

    def documents_in(self, id: int, epoch: int = 0) -> list[tuple[int, int, int]]:
        """For each segment of a row, its sample of `dataset` and the tokens `start:stop` of that.

        Pass `epoch` only if the loader shuffles all rows. In a `Mix` it is not `step.epoch`, but
        the source's own epoch: the number of times that this row has come before.
        """
        pieces = self._pieces(range(self._length)[id], epoch)
        ids = self._documents.ids(np.array([piece.document for piece in pieces])).tolist()
        return [(id, piece.start, piece.stop) for id, piece in zip(ids, pieces, strict=True)]

    # Documents that are longer than a row

    def _refuse_cut(self, length: int, place: int) -> None:
        """For a document with a loss mask."""
        if length:
            [id] = self._documents.ids(np.array([place]))
            self._form.refuse_cut(id, length)

    def _try_long_documents(self) -> None:
        """Given lengths say nothing of masks. The other long documents are checked when read."""
        lengths = self._lengths.values
        for place in np.flatnonzero(lengths > self.row_length)[:_LONG_DOCUMENTS_TRIED].tolist():
            [result] = self._documents.try_each(np.array([place]))
            if isinstance(result, Document) and len(result.tokens) == lengths[place]:
                self._accept(place, result)

    # Groups

    def _plan_rows(self) -> None:
        documents = self._documents
        stored = documents.blocks
        # The one packing of a plain dataset is costly, so it is kept, and workers share it.
        self._only_packing: Packing | None = None
        self._packings: Recent[Packing] = Recent(3 * (stored.lanes or 1))
        self._announced: Recent[None] = Recent(_ANNOUNCED_KEPT)
        choice = f", {self.overflow}" if self.overflow in ("truncate", "drop") else ""
        name = f"rows of {self.row_length} tokens ({self._lengths.digest}{choice}) from "
        self._bounds, rows = self._find_groups(name + stored.name)
        self._first_rows = starts_of(rows)
        self._length = int(rows.sum())
        if self.overflow == "drop" and not self._length:
            raise ConfigError(
                f'overflow="drop" leaves nothing, as no document fits in {self.row_length:,} '
                "tokens. Raise row_length."
            )
        # The state of a `Weighted` has no name for its data, and tells other rows by this alone.
        contents = f"{derive_key(name, stored.contents):016x}"
        self.blocks = Blocks(name + stored.name, rows, stored.lanes, contents=contents)
        if documents.files is not None:
            self.reads_ahead = documents.files.reads_ahead
            documents.files.expect_blocks_per_lane(ceil_div(len(stored.sizes), len(rows)))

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

    def _find_groups(self, name: str) -> tuple[Ids, Ids]:
        """The places at which groups begin and end, and the rows of each."""
        documents = self._documents
        if documents.files is None or documents.blocks.lanes is None:
            whole = self._only_packing = self._pack(0, documents.count)
            return np.array([0, documents.count]), np.array([whole.rows])

        def make(sink: Any) -> None:
            bounds = _cut_after(documents.blocks.sizes, self._is_large_enough)
            rows = [self._pack(*pair).rows for pair in itertools.pairwise(bounds)]
            write_table(sink, {}, np.array([bounds, [*rows, 0]], np.int64))

        bounds, rows = np.array(read_table(documents.cache.get(name_of("groups", name), make))[1])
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
        lengths = np.where(lengths == FAILED, LENGTH.type(self.row_length), lengths)
        if self.overflow == "truncate":
            lengths[lengths > self.row_length] = self.row_length
        elif self.overflow == "drop":
            lengths[lengths > self.row_length] = 0
        return lengths

    def _pack(self, first: int, stop: int) -> Packing:
        return Packing(self._lengths_of(first, stop), self.row_length)

    def _packing(self, group: int) -> Packing:
        if self._only_packing is not None:
            return self._only_packing
        return self._packings.recall(group, lambda: self._pack(*self._bounds[group : group + 2]))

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
        for group in set(segment_of(self._first_rows, ids).tolist()):
            self._announced.recall(group, partial(self._announce, group))

    def _announce(self, group: int) -> None:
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
        pairs = zip(pieces, self._read_documents(pieces), strict=True)
        return self._form.build(document.part(piece.start, piece.stop) for piece, document in pairs)

    def _read_documents(self, pieces: list[Piece]) -> list[Document]:
        long = self._long
        if len(pieces) == 1 and pieces[0].document in long:
            return [long[pieces[0].document]]
        documents = self._documents.read(np.array([piece.document for piece in pieces]))
        for piece, document in zip(pieces, documents, strict=True):
            self._accept(piece.document, document)
        return documents

    def _accept(self, place: int, document: Document) -> None:
        length = len(document.tokens)
        if length > self.row_length and document.has_loss_mask:
            self._refuse_cut(length, place)
        self._check_length(place, document)
        if length >= _LONG_ROWS * self.row_length and self.overflow != "truncate":
            long = self._long
            has_room = sum(len(kept.tokens) for kept in long.values()) < _LONG_TOKENS_KEPT
            self._long = {**(long if has_room else {}), place: document}

    def _check_empty_documents(self, id: int) -> None:
        """Otherwise one that has tokens after all would be left out without a word."""
        group, row = self._locate(id)
        places = self._bounds[group] + self._packing(group).empty_documents(row)
        if len(places):
            for place, result in zip(places, self._documents.try_each(places), strict=True):
                # One that fails has nothing to give, and must not cost this row.
                if isinstance(result, Document):
                    self._check_length(place, result)

    def _check_length(self, place: int, document: Document) -> None:
        found = len(document.tokens)
        planned = self._lengths.values[place]
        # A document whose measuring failed for a passing reason can use the row that it was given.
        fits = found <= self.row_length or self.overflow == "truncate"
        if found == planned or (planned == FAILED and fits):
            return
        [id] = self._documents.ids(np.array([place]))
        fault = f"Document {id} has {found:,} tokens"
        if planned == FAILED:
            raise ValueError(f"{fault}, but one row, as it failed when measured. Start afresh.")
        if self._lengths.are_given:
            raise ValueError(f"{fault}, not {planned:,}. Correct lengths=, or leave it out.")
        # Other lengths are probably wrong too, and skipping their rows would lose sound documents.
        raise Refusal(
            f"{fault}, not {planned:,} as measured. Make its tokens the same each time. If what "
            "decides them has changed, pass a new tokens_version= to measure again. A state from "
            "the middle of an epoch will not fit the new rows."
        )


def _cut_after(sizes: Ids, is_enough: Callable[[int, int], bool]) -> Ids:
    """Joins neighbouring blocks until `is_enough(first, stop)`. Returns the groups' bounds."""
    bounds = [0]
    for stop in np.cumsum(sizes).tolist():
        if is_enough(bounds[-1], stop):
            bounds.append(stop)
    total = int(sizes.sum())
    # What is left over joins the last group.
    return np.array([*(bounds[:-1] or bounds), total], np.int64)
