"""The documents that `Packed` packs: a dataset's samples, as tokens and labels."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, Ids
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.engine.progress import Costs, Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Refusal, is_sample_list, is_samples_fault
from evenfeed.fetch.wrappers import selects
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.order import IndexOrder
from evenfeed.sources.base import Indexed, as_source
from evenfeed.sources.blocked import Blocked
from evenfeed.sources.files.base import FileDataset
from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.ranges import Ranges

_LOSS_MASKS = ("completion_mask", "assistant_masks")
_PACKED_KEYS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)

# Under these keys, numbers and bytes are a model's input however few they are.
_INPUT_KEY = re.compile(
    r"pixel_values.*|input_features|input_values|loss_mask|(image|audio|video)s?"
    r"|(.*\.)?(jpe?g|png|webp|wav|flac|mp3|mp4)"
)
# Files of pictures, sound and video begin like this. Other bytes may be text or the tokens.
_MEDIA = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF|fLaC|OggS|ID3[\x02-\x04]|\0\0..ftyp", re.S
)
_NUMBER_TYPE = re.compile(r"(torch\.)?[ub]?(int|float|bool)\d*")
_SCALARS = (type(None), str, int, float, np.generic)
# Metadata may be as large as a list of spans with their scores, or an embedding.
_MOST_COLUMNS = 4
_MOST_FLOATS = 4096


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
                if dataset is not self.files and _only_selects(dataset):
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
        """Each document, or else its own fault. A fault of the store is raised."""
        ids = self.ids(places)
        try:
            samples = self._reader.read(ids, Progress(Costs()))
        except SampleError as error:
            if len(ids) == 1:
                return [_failure(int(ids[0]), error.__cause__)]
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
            if not is_samples_fault(error):
                raise
            return _failure(id, error)
        return _refuse_losses(id, tokens, columns) or document

    def _look_up(self, sample: Any) -> Any:
        try:
            return sample[self.tokens]
        except (KeyError, IndexError, TypeError):
            form = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(
                f"The sample ({form}) has no {self.tokens!r}. Pass tokens=, as the key of its "
                "token ids or as a function that gives them."
            ) from None


def _only_selects(dataset: Any) -> bool:
    """Whether no view is of a subclass, which may change the samples."""
    subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
    while type(dataset) in (Ranges, subset):
        dataset = dataset.dataset
    return not selects(dataset)


def _as_columns(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    return dict(enumerate(sample)) if isinstance(sample, tuple) else {}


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


def _failure(id: int, cause: BaseException | None) -> ValueError:
    error = ValueError(f"Document {id} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


# What a row has no place for


def _refuse_losses(id: int, tokens: Any, columns: Mapping[Any, Any]) -> Refusal | None:
    lost = [
        key
        for key, value in columns.items()
        if value is not tokens and key not in _PACKED_KEYS and _is_input(key, value)
    ]
    if not lost:
        return None
    return Refusal(
        f"Document {id} has {' and '.join(map(repr, lost))}, which a packed row has no place for. "
        "To train on that, batch the documents with Pad instead. To leave it out, make tokens= a "
        'function that returns a dict with only "input_ids", and any of '
        f"{', '.join(map(repr, _PACKED_KEYS[1:]))} that apply."
    )


def _is_input(key: Any, value: Any) -> bool:
    """Whether it is something for a model to take in, such as an image, rather than metadata."""
    if isinstance(value, _SCALARS):
        return False
    is_named = isinstance(key, str) and bool(_INPUT_KEY.fullmatch(key))
    if isinstance(value, bytes):
        return bool(value) and (is_named or bool(_MEDIA.match(value)))
    if isinstance(value, Mapping):
        return any(_is_input(key if is_named else name, each) for name, each in value.items())
    shape, kind = _shape_and_kind(value)
    if _NUMBER_TYPE.fullmatch(kind):
        return bool(shape) and 0 not in shape and (is_named or _is_large(shape, kind))
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return any(_is_input(key, each) for each in value)
    return (is_named and not isinstance(value, os.PathLike)) or _is_picture(value)


def _is_large(shape: list[int], kind: str) -> bool:
    # A tokenizer that is asked for tensors gives a batch of one.
    if len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) == 1:
        return "float" in kind and shape[0] > _MOST_FLOATS
    return len(shape) > 2 or shape[1] > _MOST_COLUMNS


def _is_picture(value: Any) -> bool:
    """PIL's images have this, and are no arrays."""
    return hasattr(type(value), "__array_interface__") and not isinstance(value, np.ndarray)


def _shape_and_kind(value: Any) -> tuple[list[int], str]:
    """Of an array, a tensor or nested lists, of which only the first on each axis is looked at."""
    shape = []
    while isinstance(value, list | tuple) and value:
        shape.append(len(value))
        value = value[0]
    if hasattr(value, "dtype"):
        return [*shape, *value.shape], str(value.dtype)
    return shape, type(value).__name__
