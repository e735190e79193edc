"""The documents that `Packed` packs: a dataset's samples, as tokens and labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, Ids
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.engine.progress import Costs, Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import is_sample_list
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.order import IndexOrder
from evenfeed.sources.base import Indexed, as_source
from evenfeed.sources.blocked import Blocked
from evenfeed.sources.files.base import FileDataset

_LOSS_MASKS = ("completion_mask", "assistant_masks")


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
        found = self._tokens(sample) if callable(self._tokens) else self._look_up(sample)
        if isinstance(found, Mapping):
            return _labelled(_as_tokens(found["input_ids"]), found)
        return _labelled(_as_tokens(found), sample if isinstance(sample, Mapping) else {})

    def _look_up(self, sample: Any) -> Any:
        try:
            return sample[self._tokens]
        except (KeyError, IndexError, TypeError):
            form = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(
                f"The sample ({form}) has no {self._tokens!r}. Pass tokens=, as the key of its "
                "token ids or as a function that gives them."
            ) from None


def _labelled(tokens: Array, columns: Mapping[Any, Any]) -> Document:
    """Applies the labels and masks that tokenizers and TRL keep beside the tokens."""

    def for_each_token(key: str) -> Array | None:
        if key not in columns:
            return None
        values = np.asarray(columns[key])
        # A single label is the document's class, which has no place in a packed row. A mask of
        # ones changes nothing, and so may be shorter than tokens to which an end has been added.
        if values.ndim == 0 or (key != "labels" and values.all()):
            return None
        if values.size != len(tokens):
            raise ValueError(
                f"It has {len(tokens)} tokens, and {values.size} values in {key!r}. Make tokens= "
                f'a function that returns a dict of "input_ids" and, if wanted, as many {key!r}.'
            )
        return values.reshape(-1)

    given = for_each_token("labels")
    labels = tokens if given is None else _as_tokens(given)
    for key in _LOSS_MASKS:
        if (mask := for_each_token(key)) is not None:
            labels = np.where(mask, labels.astype(np.int64), IGNORED_LABEL)
    if (mask := for_each_token("attention_mask")) is not None:
        return Document(tokens[mask != 0], labels[mask != 0])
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
