"""The documents that `Packed` packs: a dataset's samples, as tokens and labels."""

import os
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.engine.progress import Costs, Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Refusal, is_sample_list, is_samples_fault
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.order import IndexOrder
from evenfeed.sources.base import Indexed, as_source
from evenfeed.sources.blocked import Blocked
from evenfeed.sources.files.base import FileDataset
from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.util.arrays import Array, Ids

_LOSS_MASKS = ("completion_mask", "assistant_masks")
_PACKED_KEYS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)
# Tokenizers add these, and they say nothing that a row lacks.
_BYPRODUCTS = ("token_type_ids", "special_tokens_mask", "offset_mapping")
_SCALARS = (str, float, int, NoneType, np.generic, Number, date, time, timedelta, UUID, os.PathLike)
# Under such a key, even whole numbers are for the model.
_INPUT_KEY = re.compile("mask|image|pixel|audio|video")


class Document(NamedTuple):
    tokens: Array
    labels: Array

    @property
    def has_loss_mask(self) -> bool:
        """The first token is never predicted, so its label makes no difference."""
        return self.labels is not self.tokens and bool((self.labels[1:] == IGNORED_LABEL).any())


class Documents:
    """A dataset's samples as tokens. A **place** numbers them in the order of their blocks."""

    def __init__(self, dataset: Any, tokens: Any) -> None:
        source = as_source(dataset)
        if not isinstance(source, Indexed):
            raise source.cannot_wrap("Packed")
        if not (callable(tokens) or isinstance(tokens, str | int)):
            raise ConfigError(f"tokens must be a key or a function of a sample, not {tokens!r}.")
        self.dataset = dataset
        self.tokens = tokens
        self.count = len(source)
        self._source = source
        self._reader = source.open(IndexOrder(self.count, 0, False), Backend())
        self.blocks = Blocks("a dataset", np.array([self.count]), None)
        self.files: FileDataset | None = None
        self._selected_from = None
        if isinstance(source, Blocked):
            self.blocks = source.selection.blocks
            if isinstance(source.stored, FileDataset):
                self.files = source.stored
                if dataset is not self.files and source.only_selects:
                    self._selected_from = Documents(self.files, tokens)

    def ids(self, places: Ids) -> Ids:
        to_ids = self.blocks.to_ids
        return places if to_ids is None else to_ids(places).astype(np.int64)

    # Files

    @property
    def cache(self) -> Cache:
        assert self.files is not None
        return self.files.index_cache

    @property
    def whole(self) -> "Documents":
        """All of the files' documents, if these are a selection of them."""
        return self._selected_from or self

    def places_in_whole(self, some: slice) -> Ids:
        places = np.arange(some.start, some.stop)
        if self._selected_from is None:
            return places
        assert isinstance(self._source, Blocked)
        return self._source.selection.to_stored(self.ids(places))

    def stretches(self) -> list[tuple[str, int]]:
        """For each file, a name that changes whenever its samples do, and their count."""
        assert self.files is not None
        by_file = self.files.samples_by_file()
        if self.dataset is not self.files:
            # A subclass of a view may make a sample of anything in the files.
            return [(name_of(by_file, self.blocks.name), self.count)]
        if type(self.files).__getitem__ is FileDataset.__getitem__:
            return by_file
        # A subclass's sample may depend on its id.
        stops = np.cumsum([count for _, count in by_file]).tolist()
        return [(name_of(*file, stop), file[1]) for file, stop in zip(by_file, stops, strict=True)]

    # Reading

    def read_ahead(self, places: Ids) -> None:
        self._reader.read_ahead(self.ids(places))

    def read(self, places: Ids) -> list[Document]:
        documents = []
        for result in self.try_each(places):
            if isinstance(result, ValueError):
                raise result
            documents.append(result)
        return documents

    def try_each(self, places: Ids) -> list[Document | ValueError]:
        """Each document, or else its own fault. One of the machine or the store is raised."""
        ids = self.ids(places)
        try:
            samples = self._reader.read(ids, Progress(Costs()))
        except SampleError as error:
            if len(ids) == 1:
                return [_failure(int(ids[0]), error.__cause__ or error)]
            return [self.try_each(one)[0] for one in places.reshape(-1, 1)]
        if not is_sample_list(samples, len(ids)):
            raise ConfigError("The dataset's __getitems__ must return a list of samples.")
        return list(map(self._try, ids.tolist(), samples))

    def _try(self, id: int, sample: Any) -> Document | ValueError:
        try:
            found = self.tokens(sample) if callable(self.tokens) else self._look_up(sample)
            if isinstance(found, Mapping):
                tokens, columns = found["input_ids"], found
            else:
                tokens, columns = found, _as_columns(sample)
            document = _labelled(_as_tokens(tokens), columns)
        except Exception as error:
            return _failure(id, error)
        # A document without tokens has been left out on purpose.
        if len(document.tokens):
            _refuse_losses(id, tokens, columns)
        return document

    def _look_up(self, sample: Any) -> Any:
        try:
            return sample[self.tokens]
        except (KeyError, IndexError, TypeError):
            form = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(
                f"The sample ({form}) has no {self.tokens!r}. Pass tokens=, as the key of its "
                "token ids or as a function that gives them."
            ) from None


def _as_columns(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    # A list of integers is the tokens themselves, and too long to look at one by one.
    if isinstance(sample, list | tuple) and set(map(type, sample)) != {int}:
        return dict(enumerate(sample))
    return {}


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


def _failure(id: int, cause: BaseException) -> ValueError:
    """Rows must follow from the data and the function alone, so a fault that may pass is raised."""
    if isinstance(cause, MemoryError | OSError):
        cause.add_note(
            f"Packed was reading document {id}. Start again once the cause is gone. If the "
            "document itself is at fault, catch this error and raise a ValueError instead."
        )
        raise cause
    if not is_samples_fault(cause):
        raise cause
    error = ValueError(f"Document {id} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _refuse_losses(id: int, tokens: Any, columns: Mapping[Any, Any]) -> None:
    lost = [
        key
        for key, value in columns.items()
        if value is not tokens and key not in _PACKED_KEYS and not _is_metadata(key, value)
    ]
    if lost:
        kept = ["input_ids", *(key for key in _PACKED_KEYS[1:] if key in columns)]
        raise Refusal(
            f"Document {id} has {' and '.join(map(repr, lost))}, which a packed row has no place "
            "for. To train on that, batch the documents with Pad instead. To leave it out, make "
            f"tokens= a function that returns a dict with only {', '.join(map(repr, kept))}."
        )


def _is_metadata(key: Any, value: Any, *, is_row: bool = False) -> bool:
    """Whether it is only text, single values and flat lists of ids, so no image, sound or mask."""
    if isinstance(value, _SCALARS) or key in _BYPRODUCTS:
        return True
    if isinstance(value, bytes):
        return value.decode(errors="ignore").encode() == value
    if isinstance(value, Mapping):
        return all(_is_metadata(f"{key}.{name}", each) for name, each in value.items())
    if hasattr(value, "tolist"):
        return np.ndim(value) <= 1 and _is_metadata(key, value.tolist(), is_row=is_row)
    if not isinstance(value, list | tuple | set | range):
        return False
    kinds = set(map(type, value))
    if not kinds or not all(issubclass(kind, Number | np.bool_) for kind in kinds):
        return all(_is_metadata(key, each, is_row=True) for each in value)
    # Sound has fractions or negative numbers, and an image has rows.
    are_ids = all(np.issubdtype(kind, np.integer) for kind in kinds) and min(value) >= 0
    return are_ids and not is_row and not _INPUT_KEY.search(str(key))
