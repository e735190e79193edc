"""Documents of any length, packed into rows of one length."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.reader import Refusal
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.packing import Piece
from evenfeed.plan.seeds import derive_key
from evenfeed.sources.base import MayHaveSource
from evenfeed.sources.blocked import BlockDataset
from evenfeed.sources.carrying import keys_to_carry
from evenfeed.sources.documents import Documents
from evenfeed.sources.groups import Groups
from evenfeed.sources.lengths import Lengths
from evenfeed.sources.long_documents import LongDocuments
from evenfeed.sources.measuring import FAILED
from evenfeed.sources.rows import Overflow, RowForm, Strategy
from evenfeed.sources.scan.source import Scan, packed
from evenfeed.sources.tokenizing import Document, Tokenizing
from evenfeed.util import arrays, checks
from evenfeed.util.arrays import Array, Ids, ceil_div, starts_of
from evenfeed.util.recent import Recent

# A document of this many rows is kept, so that it is not tokenized again for each.
_LONG_ROWS = 2
# These two decide the order, which saved states rely on. Never change them.
_TOKENS_OF_A_BOOK = 16384
_BOOKS_IN_RUN = 4
_ANNOUNCED_KEPT = 256
_LONG_DOCUMENTS_TRIED = 8


class Packed(MayHaveSource, BlockDataset):
    """Rows of documents, with what padding-free attention needs to keep those apart.

    A sample has `input_ids`, `labels`, `position_ids` and `segment_ids`, each `int64[row_length]`.
    The labels are not shifted, and are -100 at the start of each document and in the padding.
    Images, audio and other arrays are refused, unless `carry` names them or `tokens` omits them.

    Args:
        dataset: A `Scan`, or a dataset or a file source, or a `Ranges` or `Subset` of one.
        row_length: The tokens in a row.
        tokens: The key of a sample's token ids, or a function from a sample to them or to a dict
            with `input_ids`. The labels and masks of that dict, or else of the sample, are applied.
        lengths: Each document's count of tokens, without `eos_id`, or the name of that column in
            the files. None takes those of a `Megatron`, and else measures them and caches those of
            files.
        pad_id: The token that fills the end of a row.
        strategy: `"best_fit"` cuts no document that fits a row. When a loader shuffles all rows,
            documents of equal length trade places from its second epoch on. `"concat"` lays the
            documents end to end as they are stored, and cuts full rows, the same in each epoch.
            Only the last row is padded. It refuses a loss mask, unless `overflow="split"`.
        eos_id: A token to append to each document that has any.
        overflow: `"split"`, `"truncate"` or `"drop"`, for a document that is longer than a row.
            None splits plain text, and refuses a document that has a loss mask.
        carry: Keys, such as `pixel_values`, of the dict that `tokens` gives or else of the sample.
            A row has the values of its documents, joined along their first axis, and a batch has
            those of its rows. A document that has any is never cut. With these, `token_type_ids`
            and `mm_token_type_ids` are packed like the tokens.
        batched: Whether `tokens` takes many samples, as in `datasets.map(batched=True)`. It then
            gets a dict of lists, and returns a list, or a dict of lists, with an item for each.
        tokens_version: A name for what `tokens` gives. Lengths are then cached under this name,
            rather than under the function's code and all that it uses.

    Examples:
        >>> import evenfeed
        >>> row = evenfeed.Packed([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], 5)[0]
        >>> row["input_ids"], row["position_ids"]
        (array([5, 6, 7, 8, 9]), array([0, 1, 2, 0, 1]))
        >>> documents = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
        >>> rows = evenfeed.Packed(documents, 3, strategy="concat", eos_id=1)
        >>> [row["input_ids"].tolist() for row in rows]
        [[5, 6, 7], [1, 8, 9], [1, 0, 0]]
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
        carry: Sequence[str] | None = None,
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
        self.carry = keys_to_carry(carry)
        tokenizing = Tokenizing(tokens, checks.flag("batched", batched), eos_id, self.carry)
        if self.carry and strategy == "concat":
            raise ConfigError(
                'carry= cannot go with strategy="concat", which cuts documents where rows end, and '
                'so would part images from their tokens. Use strategy="best_fit".'
            )
        if isinstance(dataset, Scan):
            if self.carry:
                raise ConfigError(
                    "carry= cannot go with a Scan, which makes its rows ahead and keeps only their "
                    "tokens. Pack the files themselves, with lengths= if you have them."
                )
            if lengths is not None:
                raise ConfigError("A Scan finds each length as it reads. Remove lengths=.")
            if type(self).__getitem__ is not Packed.__getitem__:
                raise ConfigError(
                    f"A Scan's rows have no index, so it cannot call {type(self).__name__}."
                    "__getitem__. Do that work in the loader's transform=."
                )
            self.source = packed(dataset, tokenizing, self._form, tokens_version)
            return
        self._documents = documents = Documents(dataset, tokenizing)
        self.shelves = documents.shelves
        if not documents.count:
            raise ConfigError("There are no documents to pack. Check the path, split or filter.")
        self._lengths = Lengths(documents, lengths, tokens_version)
        self._long = LongDocuments(documents.cache_for_tokens)
        self._check_long_documents()
        # A mask that would make the count wrong is refused when its document is read.
        is_plain = self._lengths.rule_out_masks or self._form.refuses_masks
        self.counts_labels = is_plain and not self._lengths.failed
        self._plan_rows()

    @property
    def _length(self) -> int:  # type: ignore[override]
        """Over a `Scan` this raises, and so does all that needs a row's index."""
        return self._rows if self.source is None else len(self.source)

    def __bool__(self) -> bool:
        return self.source is not None or len(self) > 0

    def __repr__(self) -> str:
        if self.source is not None:
            return f"<Packed: rows of {self.row_length:,} tokens from {self.dataset!r}>"
        return (
            f"<Packed: {self._documents.count:,} documents in {len(self):,} rows of "
            f"{self.row_length:,} tokens>"
        )

    def documents_in(self, id: int, epoch: int = 0) -> list[tuple[int, int, int]]:
        """For each segment of a row, its sample of `dataset` and the tokens `start:stop` of that.

        Pass `epoch` only if the loader shuffles all rows. In a `Mix` it is not `step.epoch`, but
        the source's own epoch: the number of times that this row has come before.
        """
        row = range(self._length)[id]
        pieces = self._groups.pieces(row, epoch)
        ids = self._documents.ids(np.array([piece.document for piece in pieces])).tolist()
        return [(id, piece.start, piece.stop) for id, piece in zip(ids, pieces, strict=True)]

    # Planning

    def _check_long_documents(self) -> None:
        """Given lengths say nothing of masks or images, so a few are tried, and the rest later."""
        for (length, place), refuse in (
            (self._lengths.longest_carrying, self._form.refuse_parting),
            (self._lengths.longest_masked, self._form.refuse_cut),
        ):
            if length:
                with_end = self._documents.tokenizing.with_end(np.array(length))
                refuse(self._id_at(place), int(with_end))
        is_decided = self.overflow == "drop" or (self.overflow and not self.carry)
        if not self._lengths.are_given or self._lengths.rule_out_masks or is_decided:
            return
        lengths = self._lengths.values
        too_long = (
            some.start + int(place)
            for some in arrays.pieces(len(lengths))
            for place in np.flatnonzero(lengths[some] > self.row_length)
        )
        for place in itertools.islice(too_long, _LONG_DOCUMENTS_TRIED):
            self._try_document(place)

    def _try_document(self, place: int) -> None:
        [result] = self._documents.try_each(np.array([place]))
        if not isinstance(result, Document):
            return
        if self._documents.tokenizing.own_length(result) == self._lengths.values[place]:
            self._check(place, result)
            if self._is_long(len(result.tokens)):
                self._long.recall(place, len(result.tokens), lambda: result)

    def _id_at(self, place: int) -> int:
        return int(self._documents.ids(np.array([place]))[0])

    def _plan_rows(self) -> None:
        documents = self._documents
        stored = documents.blocks
        name = self._name_rows()
        self._groups = Groups(documents, self._lengths, self._form, name + stored.name)
        rows = self._groups.sizes
        self._rows = int(rows.sum())
        if self.overflow == "drop" and not self._length:
            raise ConfigError(
                f'overflow="drop" leaves nothing, as no document fits in {self.row_length:,} '
                "tokens. Raise row_length."
            )
        # The state of a `Weighted` has no name for its data, and tells other rows by this alone.
        contents = f"{derive_key(name, stored.contents):016x}"
        self.blocks = Blocks(name + stored.name, rows, stored.lanes, contents=contents)
        self._lanes = stored.lanes or 1
        blocks_per_group = ceil_div(len(stored.sizes), len(rows))
        if stored.most_lanes:
            # A lane of rows is in all blocks of a group at once, and takes as much more room.
            most = max(stored.most_lanes // blocks_per_group, self._lanes)
            self.blocks = self.blocks._replace(most_lanes=most, run=self._choose_run())
        self._announced: Recent[None] = Recent(_ANNOUNCED_KEPT)
        if documents.files is not None:
            self.reads_ahead = documents.files.reads_ahead
            documents.files.expect_blocks_per_lane(blocks_per_group)

    def _choose_run(self) -> int:
        """If rows were shuffled singly, nearly each would need another book to be tokenized."""
        rows_each = self._length // self._documents.count
        are_books = rows_each >= _LONG_ROWS and rows_each * self.row_length >= _TOKENS_OF_A_BOOK
        if are_books and callable(self._documents.tokenizing.tokens):
            return _BOOKS_IN_RUN * rows_each
        return 1

    def _name_rows(self) -> str:
        """States hold this name, so an option is in it only if it is not the default."""
        choices = [self._lengths.digest]
        if self._form.kept_of_long is not None:
            choices.append(str(self.overflow))
        if self._form.strategy != "best_fit":
            choices.append(self._form.strategy)
        if (eos_id := self._documents.tokenizing.eos_id) is not None:
            choices.append(f"eos_id={eos_id}")
        return f"rows of {self.row_length} tokens ({', '.join(choices)}) from "

    # Reading

    def tokens_of(self, ids: Ids) -> Ids:
        return self._groups.tokens_of(ids)

    def labels_of(self, ids: Ids) -> Ids:
        """Without masks, only the first token of each segment has no label."""
        return self.tokens_of(ids) - self._groups.segments_of(ids)

    def expect_lanes(self, count: int) -> None:
        # Another loader may be reading these rows in more lanes.
        if count > self._lanes:
            self._lanes = count
            self._groups.keep_for_lanes(count)
            self._announced = Recent(max(3 * count, _ANNOUNCED_KEPT))
        if self._documents.files is not None:
            self._documents.files.expect_lanes(count)

    def read_ahead(self, ids: Ids) -> None:
        """A row's documents are anywhere in its group, so all of that group's blocks are begun."""
        if len(self._groups.sizes) == 1 or self.blocks.lanes is None:
            return
        for group in set(self._groups.groups_of(ids).tolist()):
            self._announced.recall(group, partial(self._announce, group))

    def _announce(self, group: int) -> None:
        starts = starts_of(self._documents.blocks.sizes)
        first, stop = starts.searchsorted(self._groups.bounds[group : group + 2])
        self._documents.read_ahead(starts[first:stop])

    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        epoch_of_each = np.broadcast_to(epochs, len(ids)).tolist()
        rows = list(map(self._groups.pieces, ids.tolist(), epoch_of_each))
        if self.reads_ahead:
            self._documents.read_ahead(np.array([piece.document for row in rows for piece in row]))
        return map(self._build_row, ids.tolist(), rows)

    def _build_row(self, id: int, pieces: list[Piece]) -> dict[str, Array]:
        self._check_empty_documents(id)
        short = [piece.document for piece in pieces if not self._is_long(piece.length)]
        found = self._read_documents(short) if short else {}
        segments = []
        for place, start, stop, length in pieces:
            document = found[place] if place in found else self._read_long(place, length)
            segments.append(document.part(start, stop))
        row = self._form.build(segments)
        if self.carry:
            row |= self._form.carry(self.carry, segments)
        return row

    def _is_long(self, length: int) -> bool:
        return length >= _LONG_ROWS * self.row_length

    def _read_long(self, place: int, length: int) -> Document:
        return self._long.recall(place, length, lambda: self._read_documents([place])[place])

    def _read_documents(self, places: list[int]) -> dict[int, Document]:
        documents = dict(zip(places, self._documents.read(np.array(places)), strict=True))
        for place, document in documents.items():
            self._check(place, document)
        return documents

    def _check(self, place: int, document: Document) -> None:
        if document.carried and document.has_joined_values:
            self._form.refuse_parting(self._id_at(place), len(document.tokens))
        if document.has_loss_mask:
            id = self._id_at(place)
            self._form.refuse_cut(id, len(document.tokens))
            if self._lengths.rule_out_masks:
                raise Refusal(
                    f"Document {id} has a loss mask, and none had one when they were measured, so "
                    "step.global_labels would be wrong. Pass a new tokens_version= to measure "
                    "again, or pass lengths=."
                )
        self._check_length(place, document)

    def _check_empty_documents(self, id: int) -> None:
        """Otherwise one that has tokens after all would be left out without a word."""
        places = self._groups.empty_documents(id)
        if len(places):
            for place, result in zip(places, self._documents.try_each(places), strict=True):
                # One that fails has nothing to give, and must not cost this row.
                if isinstance(result, Document):
                    self._check_length(place, result)

    def _check_length(self, place: int, document: Document) -> None:
        found = self._documents.tokenizing.own_length(document)
        planned = self._lengths.values[place]
        # A document whose measuring failed for a passing reason can use the row that it was given.
        fits = len(document.tokens) <= self.row_length or self.overflow == "truncate"
        if found == planned or (planned == FAILED and fits):
            return
        fault = f"Document {self._id_at(place)} has {found:,} tokens"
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
