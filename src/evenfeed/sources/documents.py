"""The documents that `Packed` packs: a dataset's samples, as tokens and labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, Ids
from evenfeed.engine.progress import Costs, Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import is_sample_list
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.order import IndexOrder
from evenfeed.sources.base import Indexed, as_source
from evenfeed.sources.blocked import Blocked
from evenfeed.sources.files.base import FileDataset


class Document(NamedTuple):
    tokens: Array
    labels: Array


class Documents:
    """A dataset's samples as tokens. A **place** numbers them in the order of their blocks."""

    def __init__(self, dataset: Any, tokens: Any) -> None:
        source = as_source(dataset)
        if not isinstance(source, Indexed):
            raise source.cannot_wrap("Packed")
        if not (callable(tokens) or isinstance(tokens, str | int)):
            raise ConfigError(f"tokens must be a key or a function of a sample, not {tokens!r}.")
        self.count = len(source)
        self._tokens = tokens
        self._reader = source.open(IndexOrder(self.count, 0, False), Backend())
        self.blocks = Blocks("a dataset", np.array([self.count]), None)
        self.files: FileDataset | None = None
        # Then the lengths follow from the files alone, with none of the caller's code.
        self.are_as_stored = False
        if isinstance(source, Blocked):
            self.blocks = source.selection.blocks
            if isinstance(source.stored, FileDataset):
                self.files = source.stored
                self.are_as_stored = source.is_as_stored and not callable(tokens)

    @property
    def key(self) -> object:
        return self._tokens if self.are_as_stored else None

    def ids(self, places: Ids) -> Ids:
        to_ids = self.blocks.to_ids
        return places if to_ids is None else to_ids(places).astype(np.int64)

    def read_ahead(self, places: Ids) -> None:
        self._reader.read_ahead(self.ids(places))

    def read(self, places: Ids) -> list[Document]:
        ids = self.ids(places)
        try:
            samples = self._reader.read(ids, Progress(Costs()))
        except SampleError as error:
            cause = error.__cause__
            raise ValueError(_failure(error.ids[0], cause)) from cause
        if not is_sample_list(samples, len(ids)):
            raise ValueError("The dataset's __getitems__ must return a list of samples.")
        documents = []
        for id, sample in zip(ids.tolist(), samples, strict=True):
            try:
                documents.append(self._document(sample))
            except Exception as error:
                raise ValueError(_failure(id, error)) from error
        return documents

    def _document(self, sample: Any) -> Document:
        if callable(self._tokens):
            sample = found = self._tokens(sample)
            if isinstance(found, Mapping):
                found = found["input_ids"]
        else:
            try:
                found = sample[self._tokens]
            except (KeyError, IndexError, TypeError):
                form = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
                raise ValueError(
                    f"The sample ({form}) has no {self._tokens!r}. Pass tokens=, as the key of its "
                    "token ids or as a function that gives them."
                ) from None
        tokens = _as_tokens(found)
        labels = sample.get("labels") if isinstance(sample, Mapping) else None
        # A single label is the document's class, which has no place in a packed row.
        if labels is None or np.ndim(labels) == 0:
            return Document(tokens, tokens)
        labels = _as_tokens(labels)
        if len(labels) != len(tokens):
            raise ValueError(f"It has {len(tokens)} tokens and {len(labels)} labels. Pair them up.")
        return Document(tokens, labels)


def _as_tokens(values: Any) -> Array:
    array = np.asarray(values)
    # A tokenizer that is asked for tensors gives a batch of one.
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{values!r:.60} is not a list of token ids. For text, pass a function that tokenizes "
            "a sample as tokens=."
        )
    return array


def _failure(id: int, error: BaseException | None) -> str:
    return f"Document {id} raised {type(error).__name__}: {error}"
