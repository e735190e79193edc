"""What a packed row holds, and the arguments of `Packed` that decide it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.fetch.joining import Carried, JoinError, PerToken, join
from evenfeed.fetch.reader import Refusal
from evenfeed.sources.tokenizing import Document

Strategy = Literal["best_fit", "concat"]
Overflow = Literal["split", "truncate", "drop"] | None


class RowForm(NamedTuple):
    length: int
    pad_id: int = 0
    strategy: Strategy = "best_fit"
    overflow: Overflow = None

    @property
    def refuses_masks(self) -> bool:
        """Whether a document that has a loss mask is refused, whatever its length."""
        return self.strategy == "concat" and self.overflow != "split"

    @property
    def kept_of_long(self) -> int | None:
        """How many tokens stay of a document that is longer than a row. None means all."""
        return {"truncate": self.length, "drop": 0}.get(self.overflow or "split")

    def build(self, segments: Sequence[Document]) -> dict[str, Any]:
        """Return a row of these documents, or parts of documents, and padding after them."""
        tokens = np.full(self.length, self.pad_id, np.int64)
        labels = np.full(self.length, IGNORED_LABEL, np.int64)
        # The padding counts its positions too, which makes it one more sequence to attention.
        counting = np.arange(self.length, dtype=np.int64)
        positions = np.empty_like(counting)
        numbers = np.zeros(self.length, np.int64)
        start = 0
        for number, segment in enumerate(segments, 1):
            stop = start + len(segment.tokens)
            tokens[start:stop] = segment.tokens
            # Models shift the labels, so a first label would be predicted from another document.
            labels[start + 1 : stop] = segment.labels[1:]
            positions[start:stop] = counting[: stop - start]
            numbers[start:stop] = number
            start = stop
        positions[start:] = counting[: self.length - start]
        return {
            "input_ids": tokens,
            "labels": labels,
            "position_ids": positions,
            "segment_ids": numbers,
        }

    def carry(self, keys: Sequence[Carried], segments: Sequence[Document]) -> dict[str, Any]:
        """Return the rest of that row: those of the `keys` which any of its documents has."""
        values: dict[str, Any] = {}
        for key in keys:
            column = [segment.carried.get(key) for segment in segments]
            if all(value is None for value in column):
                continue
            if isinstance(key, PerToken):
                values[key] = self._lay_along(segments, column)
                continue
            try:
                values[key] = join(column)
            except JoinError as error:
                raise Refusal(
                    f"A row's documents differ in {key!r}: {error}. Make tokens= give it a first "
                    "axis that counts its items, and pad those to one size."
                ) from error
        return values

    def _lay_along(self, segments: Sequence[Document], column: list[Any]) -> Any:
        laid = np.zeros(self.length, np.int64)
        start = 0
        for segment, values in zip(segments, column, strict=True):
            if values is not None:
                laid[start : start + len(values)] = values
            start += len(segment.tokens)
        return laid

    def refuse_parting(self, name: object, length: int) -> None:
        """Raise if a document that carries values and has `length` tokens would be cut."""
        if length > self.length and self.overflow != "drop":
            raise Refusal(
                f"Document {name} has carried values and {length:,} tokens, and a row has "
                f"{self.length:,}. It cannot be cut, since nothing says which tokens those values "
                'belong to. Raise row_length, shorten it in tokens=, or pass overflow="drop".'
            )

    def refuse_cut(self, name: object, length: int) -> None:
        """Raise if a document that has a loss mask and `length` tokens may be cut unasked."""
        if self.refuses_masks:
            raise Refusal(
                f'Document {name} has a loss mask, and strategy="concat" cuts documents where rows '
                "end, so its answer could be trained without its prompt. Use "
                'strategy="best_fit", or pass overflow="split".'
            )
        if self.overflow is None and length > self.length:
            raise Refusal(
                f"Document {name} has a loss mask and {length:,} tokens, and a row has "
                f"{self.length:,}. Cut into pieces, its answer would be trained without its "
                'prompt. Raise row_length, or pass overflow="truncate", "drop" or "split".'
            )
