"""What a scan makes of a chunk's samples: the samples themselves, or rows of their tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.packing import Packing
from evenfeed.plan.permutation import permute
from evenfeed.sources.rows import RowForm
from evenfeed.sources.scan.route import Budget, Origin, Origins
from evenfeed.sources.tokenizing import Document, Tokenizing
from evenfeed.util.arrays import Array, Ids

# These decide the chunks and so the rows, which saved states rely on. Never change them.
_SAMPLE_BYTES = 1 << 20
_LEAST_TEXT_BYTES = 128 << 10
_JOINED_BYTES_A_TOKEN = 32
# Each chunk ends in a row that nothing is left to fill, so best fit needs larger ones.
_FITTED_BYTES_A_TOKEN = 256


class Pieces(NamedTuple):
    """A chunk's samples, or parts of them, and the units at which each starts and stops."""

    samples: Ids  # This is the number of each piece's sample in its chunk.
    starts: Ids
    stops: Ids
    tokens: Array = np.zeros(0, np.int64)
    # This is empty if the labels are the tokens themselves.
    labels: Array = np.zeros(0, np.int64)

    def within(self, start: int, stop: int) -> slice:
        """Return the pieces that have some of these units."""
        first = int(self.stops.searchsorted(start, side="right"))
        return slice(first, int(self.starts.searchsorted(stop)))


class Cut(NamedTuple):
    """The pieces of a chunk, its count of units, and the error of each sample that has failed."""

    pieces: Pieces
    units: int
    errors: dict[int, ValueError]


class Cutter(ABC):
    # Without this, a row is read from its block, which must therefore stay open.
    stores_rows: bool

    @property
    @abstractmethod
    def name(self) -> str:
        """This begins the name of the rows in a state."""

    @property
    @abstractmethod
    def budget(self) -> Budget: ...

    @property
    @abstractmethod
    def row_units(self) -> int: ...

    @abstractmethod
    def cut(self, samples: dict[int, Any], origins: Origins, key: int | None) -> Cut:
        """`samples` are those that are kept, by their number in `origins`. `key` shuffles."""

    @abstractmethod
    def take(self, pieces: Pieces, origins: Origins, start: int, stop: int) -> list[Any]:
        """Return the parts of a row that are these units of one chunk."""

    @abstractmethod
    def join(self, parts: list[Any]) -> Any:
        """Return the row that has these parts."""


class Samples(Cutter):
    """A row is a sample, as it is in its file."""

    stores_rows = False
    name = ""
    budget = Budget(_SAMPLE_BYTES)
    row_units = 1

    def cut(self, samples: dict[int, Any], origins: Origins, key: int | None) -> Cut:
        starts = np.arange(len(samples))
        return Cut(Pieces(np.array(list(samples), np.int64), starts, starts + 1), len(samples), {})

    def take(self, pieces: Pieces, origins: Origins, start: int, stop: int) -> list[Any]:
        number = pieces.samples.item(start)
        return origins.blocks[number].samples([origins.rows[number]])

    def join(self, parts: list[Any]) -> Any:
        [sample] = parts
        return sample


class _Segment(NamedTuple):
    sample: int
    start: int  # This is its first unit in the chunk.
    document: Document


@dataclass(frozen=True)
class Rows(Cutter):
    """A row is that of `Packed`. Units are its tokens, and padding lies between the pieces."""

    tokenizing: Tokenizing
    form: RowForm

    stores_rows = True

    @property
    def name(self) -> str:
        form = self.form
        choices = f"{form.strategy}, eos_id={self.tokenizing.eos_id}"
        if form.kept_of_long is not None:
            choices += f", {form.overflow}"
        return f"rows of {form.length} tokens ({choices}) from "

    @property
    def budget(self) -> Budget:
        if self.form.strategy == "concat":
            return Budget(max(_JOINED_BYTES_A_TOKEN * self.form.length, _LEAST_TEXT_BYTES))
        wanted = max(_FITTED_BYTES_A_TOKEN * self.form.length, _LEAST_TEXT_BYTES)
        return Budget(wanted, wanted // 2)

    @property
    def row_units(self) -> int:
        return self.form.length

    def cut(self, samples: dict[int, Any], origins: Origins, key: int | None) -> Cut:
        names = [origins[number] for number in samples]
        results = self.tokenizing.try_each(list(samples.values()), names)
        documents = {}
        errors = {}
        for number, name, result in zip(samples, names, results, strict=True):
            if isinstance(result, ValueError):
                errors[number] = result
            elif len((document := self._as_allowed(result, name)).tokens):
                documents[number] = document
        if self.form.strategy == "concat":
            segments, units = _end_to_end(documents)
        else:
            segments, units = _best_fit(documents, self.form.length, key)
        return Cut(_as_pieces(segments, units), units, errors)

    def _as_allowed(self, document: Document, name: Origin) -> Document:
        length = len(document.tokens)
        if document.has_loss_mask:
            self.form.refuse_cut(name, length)
        if length > self.form.length and self.form.kept_of_long is not None:
            return document.part(0, self.form.kept_of_long)
        return document

    def take(self, pieces: Pieces, origins: Origins, start: int, stop: int) -> list[Any]:
        whole = Document(pieces.tokens, pieces.labels if len(pieces.labels) else pieces.tokens)
        some = pieces.within(start, stop)
        bounds = zip(pieces.starts[some].tolist(), pieces.stops[some].tolist(), strict=True)
        return [whole.part(max(first, start), min(end, stop)) for first, end in bounds]

    def join(self, parts: list[Any]) -> Any:
        return self.form.build(parts)


def _end_to_end(documents: dict[int, Document]) -> tuple[list[_Segment], int]:
    segments = []
    units = 0
    for sample, document in documents.items():
        segments.append(_Segment(sample, units, document))
        units += len(document.tokens)
    return segments, units


def _best_fit(
    documents: dict[int, Document], row_length: int, key: int | None
) -> tuple[list[_Segment], int]:
    samples = list(documents)
    lengths = np.array([len(document.tokens) for document in documents.values()], np.int64)
    packing = Packing(lengths, row_length)
    rows = np.arange(packing.rows)
    # A packing has its rows by the lengths of their documents.
    if key is not None and packing.rows:
        rows = permute(rows, packing.rows, key)
    segments = []
    for turn, row in enumerate(rows.tolist()):
        unit = turn * row_length
        for piece in packing.pieces(row):
            sample = samples[piece.document]
            segments.append(_Segment(sample, unit, documents[sample].part(piece.start, piece.stop)))
            unit += piece.stop - piece.start
    return segments, packing.rows * row_length


def _as_pieces(segments: list[_Segment], units: int) -> Pieces:
    has_labels = any(document.labels is not document.tokens for _, _, document in segments)
    tokens = np.zeros(units, np.int64)
    labels = np.zeros(units if has_labels else 0, np.int64)
    table = []
    for sample, start, document in segments:
        stop = start + len(document.tokens)
        tokens[start:stop] = document.tokens
        if has_labels:
            labels[start:stop] = document.labels
        table.append((sample, start, stop))
    samples, starts, stops = np.array(table, np.int64).reshape(-1, 3).T
    return Pieces(samples, starts, stops, tokens, labels)
