"""Turns samples into the documents that `Packed` packs: tokens, and their labels."""

import contextlib
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.errors import ConfigError
from evenfeed.fetch.fields import MAPPINGS
from evenfeed.fetch.joining import Carried, Joined, PerToken
from evenfeed.fetch.reader import Refusal, is_samples_fault
from evenfeed.sources.carrying import find_carried
from evenfeed.util.arrays import Array

_LOSS_MASKS = ("completion_mask", "assistant_masks")
_PACKED_KEYS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)
_LABELS_AND_MASKS = frozenset(_PACKED_KEYS[1:])
# Tokenizers add these, and they say nothing that a row lacks.
_BYPRODUCTS = ("token_type_ids", "special_tokens_mask", "offset_mapping")
_SCALARS = (str, float, int, NoneType, np.generic, Number, date, time, timedelta, UUID, os.PathLike)
# Under such a key, even whole numbers are for the model.
_INPUT_KEY = re.compile("mask|image|pixel|audio|video")


class Document(NamedTuple):
    tokens: Array
    labels: Array
    carried: Mapping[Carried, Any] = {}

    @property
    def has_joined_values(self) -> bool:
        """Such a document is never cut."""
        return Joined in map(type, self.carried)

    @property
    def has_loss_mask(self) -> bool:
        """The first token is never predicted, so its label makes no difference."""
        return self.labels is not self.tokens and bool((self.labels[1:] == IGNORED_LABEL).any())

    def part(self, start: int, stop: int) -> "Document":
        if start == 0 and stop == len(self.tokens):
            return self
        tokens = self.tokens[start:stop]
        labels = tokens if self.labels is self.tokens else self.labels[start:stop]
        if not self.carried:
            return Document(tokens, labels)
        return Document(tokens, labels, _of_tokens(self.carried, slice(start, stop)))


def _of_tokens(carried: Mapping[Carried, Any], which: Any) -> dict[Carried, Any]:
    """Select among the values that have an item for each token, and keep the others whole."""
    return {key: each[which] if type(key) is PerToken else each for key, each in carried.items()}


@dataclass(frozen=True)
class Tokenizing:
    """The arguments of `Packed` that decide a document's tokens."""

    tokens: str | int | Callable[[Any], Any]
    batched: bool = False
    eos_id: int | None = None
    carry: tuple[Carried, ...] = ()

    def __post_init__(self) -> None:
        if not (callable(self.tokens) or isinstance(self.tokens, str | int)):
            raise ConfigError(
                f"tokens must be a key or a function of a sample, not {self.tokens!r}."
            )
        if self.batched and not callable(self.tokens):
            raise ConfigError("batched=True needs a function as tokens=. Pass one, or remove it.")
        if self.batched and self.carry:
            raise ConfigError(
                "carry= cannot go with batched=True: a processor joins the images of all samples "
                "that it gets, and nothing says whose each is. Remove batched=True."
            )

    def own_length(self, document: Document) -> int:
        """Lengths, given or measured, do not count the end that is added to a document."""
        return max(len(document.tokens) - (self.eos_id is not None), 0)

    def with_end(self, lengths: Array) -> Array:
        """Return a new array, of the lengths that these documents have once their end is added."""
        return lengths.copy() if self.eos_id is None else lengths + (lengths > 0)

    def try_each(
        self, samples: Sequence[Any], names: Sequence[object]
    ) -> list[Document | ValueError]:
        """Return each sample's document, or else its own fault. Messages use the `names`."""
        if not self.batched or len(samples) < 2:
            return [self._try(*pair) for pair in zip(samples, names, strict=True)]
        try:
            results = self._call_on_batch(samples)
        except Refusal:
            raise
        except Exception:
            # Calls on single samples find those that are at fault.
            return [self._try(*pair) for pair in zip(samples, names, strict=True)]
        return [self._try(*triple) for triple in zip(samples, names, results, strict=True)]

    def _try(self, sample: Any, name: object, found: Any = None) -> Document | ValueError:
        try:
            if found is None:
                found = self._call_on_one(sample)
            if type(found) is not np.ndarray and isinstance(found, MAPPINGS):
                tokens, columns = found["input_ids"], found
            else:
                tokens, columns = found, _as_columns(sample)
            ids = _as_tokens(tokens)
            carried = {}
            if self.carry and len(ids):
                # A function that only tokenizes must not lose the sample's images.
                carried = find_carried(
                    name, self.carry, {**_as_columns(sample), **columns}, len(ids)
                )
            document = _labelled(ids, columns, carried)
        except Exception as error:
            return document_failure(name, error)
        # A document without tokens has been left out on purpose.
        if not len(document.tokens):
            return document
        _refuse_losses(name, tokens, columns, self.carry)
        return document if self.eos_id is None else _ended_with(document, self.eos_id)

    def _call_on_one(self, sample: Any) -> Any:
        if self.batched:
            return self._call_on_batch([sample])[0]
        if callable(self.tokens):
            return self.tokens(sample)
        try:
            return sample[self.tokens]
        except (KeyError, IndexError, TypeError):
            form = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
            raise ValueError(
                f"The sample ({form}) has no {self.tokens!r}. Pass tokens=, as the key of its "
                "token ids or as a function that gives them."
            ) from None

    def _call_on_batch(self, samples: Sequence[Any]) -> list[Any]:
        """Dicts are given as a dict of lists, so that one function serves both kinds of call."""
        assert callable(self.tokens)
        batch: Any = list(samples)
        if all(isinstance(sample, Mapping) for sample in samples):
            keys = dict.fromkeys(key for sample in samples for key in sample)
            batch = {key: [sample.get(key) for sample in samples] for key in keys}
        found = self.tokens(batch)
        if isinstance(found, Mapping):
            rows = zip(*found.values(), strict=True)
            found = [dict(zip(found, row, strict=True)) for row in rows]
        if len(found) != len(samples):
            raise Refusal(
                f"With batched=True, tokens= got {len(samples)} sample(s) and gave {len(found)} "
                "result(s). Return one for each, with no tokens for a sample to be left out."
            )
        return list(found)


def _ended_with(document: Document, eos_id: int) -> Document:
    """The end is learned only if the token before it is."""
    # A plain number would take the tokens' dtype in a later NumPy, and may not fit that.
    tokens = np.append(document.tokens, np.int64(eos_id))
    if document.labels is document.tokens:
        return Document(tokens, tokens, document.carried)
    is_ignored = document.labels[-1] == IGNORED_LABEL
    labels = np.append(document.labels, np.int64(IGNORED_LABEL if is_ignored else eos_id))
    return Document(tokens, labels, document.carried)


def _as_columns(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, MAPPINGS):
        return sample
    # A list of integers is the tokens themselves, and too long to look at one by one.
    if isinstance(sample, list | tuple) and set(map(type, sample)) != {int}:
        return dict(enumerate(sample))
    return {}


def _labelled(tokens: Array, columns: Mapping[Any, Any], carried: dict[Carried, Any]) -> Document:
    """Applies the labels and masks that tokenizers and TRL keep beside the tokens."""
    if _LABELS_AND_MASKS.isdisjoint(columns):
        return Document(tokens, tokens, carried)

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
        return Document(tokens[mask != 0], labels[mask != 0], _of_tokens(carried, mask != 0))
    return Document(tokens, labels, carried)


def _as_tokens(values: Any) -> Array:
    if isinstance(values, list) and values and type(values[0]) is int:
        # NumPy takes six times as long. This refuses all but integers, which the check below names.
        with contextlib.suppress(struct.error, TypeError):
            values = np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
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


def document_failure(name: object, cause: BaseException) -> ValueError:
    """Rows must follow from the data and the function alone, so a fault that may pass is raised."""
    if isinstance(cause, MemoryError | OSError):
        cause.add_note(
            f"This came while reading document {name}. Start again once the cause is gone. If the "
            "document itself is at fault, catch this error and raise a ValueError instead."
        )
        raise cause
    if not is_samples_fault(cause):
        raise cause
    error = ValueError(f"Document {name} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _refuse_losses(
    name: object, tokens: Any, columns: Mapping[Any, Any], carry: tuple[Carried, ...]
) -> None:
    lost = [
        key
        for key, value in columns.items()
        if value is not tokens
        and key not in _PACKED_KEYS
        and key not in carry
        and not _is_metadata(key, value)
    ]
    if lost:
        kept = ["input_ids", *(key for key in (*_PACKED_KEYS[1:], *carry) if key in columns)]
        raise Refusal(
            f"Document {name} has {' and '.join(map(repr, lost))}, which a packed row has no place "
            "for. To train on that, name it in carry=, or batch the documents with Pad instead. To "
            "leave it out, make tokens= a function that returns a dict with only "
            f"{', '.join(map(repr, kept))}."
        )


def _is_metadata(key: Any, value: Any, *, is_row: bool = False) -> bool:
    """Whether it is only text, single values and flat lists of ids, so no image, sound or mask."""
    if isinstance(value, _SCALARS) or key in _BYPRODUCTS:
        return True
    if isinstance(value, bytes):
        return value.decode(errors="ignore").encode() == value
    if isinstance(value, Mapping):
        return all(_is_metadata(f"{key}.{inner}", each) for inner, each in value.items())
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
