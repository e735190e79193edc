"""A collate function that pads sequences to their step's length."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.collate import Allocate, Array, like
from evenfeed.fetch.collating import collating
from evenfeed.fetch.framework import Framework

_TOKENS, _MASK = "input_ids", "attention_mask"
_VALUES = {"labels": -100}  # what losses ignore


class Pad:
    """A `collate_fn` that pads to the step's `spec`, or to the longest row if that is no length.

    A sample is a sequence of numbers, or a dict or tuple of sequences and other things. Each
    sequence is padded along its first axis. A dict gains an `attention_mask` if it has none.

    Args:
        value: Pads the tokens: the sample's `input_ids`, or else its first sequence.
        values: Pads other sequences, by key or place, if not with 0, or -100 for `labels`.
            None leaves one as it is.
        side: Where the padding goes.
    """

    def __init__(
        self,
        value: float = 0,
        *,
        values: Mapping[Any, float | None] | None = None,
        side: Literal["right", "left"] = "right",
    ) -> None:
        is_number = isinstance(value, int | float | np.number)
        if not (is_number and isinstance(values or {}, Mapping)):
            raise ConfigError(
                f"Pad takes a number, and a mapping as values=, not {value!r:.50} and {values!r}. "
                "Pass collate_fn=Pad(pad_token_id); if a tokenizer has none, use its eos_token_id."
            )
        self._value, self._values = value, {**_VALUES, **(values or {})}
        self._left = options.one_of("side", side, ("right", "left")) == "left"

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            return self._collate({key: [s[key] for s in samples] for key in first}, masked=True)
        if isinstance(first, tuple) and any(map(_is_sequence, first)):
            columns = dict(enumerate(map(list, zip(*samples, strict=True))))
            return like(first, list(self._collate(columns, masked=False).values()))
        return self._collate({_TOKENS: list(samples)}, masked=False)[_TOKENS]

    def _collate(self, columns: dict[Any, list[Any]], *, masked: bool) -> dict[Any, Any]:
        now = collating.get()
        framework, allocate = (now.framework, now.allocate) if now else (Framework(), np.empty)
        sequences = {
            key: [np.asarray(row) for row in column]
            for key, column in columns.items()
            if self._values.get(key, 0) is not None and all(map(_is_sequence, column))
        }
        if not sequences:
            raise ValueError("Pad found no sequence of numbers in the samples. Tokenise them first")
        tokens = _TOKENS if _TOKENS in sequences else next(iter(sequences))
        if masked and _MASK not in columns:
            columns[_MASK] = sequences[_MASK] = [
                np.ones(len(r), np.int64) for r in sequences[tokens]
            ]
        length, batch = _padded_length(sequences), {}
        for key, column in columns.items():
            if key in sequences:
                value = self._value if key == tokens else self._values.get(key, 0)
                batch[key] = framework.adopt(self._pad(sequences[key], length, value, allocate))
            else:
                batch[key] = framework.collate(column, allocate)
        return batch

    def _pad(self, rows: list[Array], length: int, value: Any, allocate: Allocate) -> Array:
        filled = [row for row in rows if len(row)]  # an empty list has no dtype of its own
        dtype = np.result_type(*{row.dtype for row in filled} or {np.dtype(np.int64)})
        if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
            dtype = np.result_type(dtype, np.array(value).dtype)  # such as -100 for uint16
        padded = allocate((len(rows), length, *(filled or rows)[0].shape[1:]), dtype)
        padded.fill(value)
        for out, row in zip(padded, rows, strict=True):
            if len(row):
                start = length - len(row) if self._left else 0
                out[start : start + len(row)] = row.reshape(len(row), *out.shape[1:])
        return padded


def _is_sequence(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        if isinstance(value[0], numbers.Number):
            return True
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _padded_length(sequences: dict[Any, list[Array]]) -> int:
    longest, key, row = max(
        (
            (len(array), key, row)
            for key, rows in sequences.items()
            for row, array in enumerate(rows)
        ),
        key=lambda found: found[0],
    )
    now = collating.get()
    step = now and now.step
    if not step or not isinstance(spec := step.spec, numbers.Integral):
        return longest
    if longest > int(spec):
        id = int(step.ids[row])
        raise SampleError(
            f"Sample {id} has {longest} items in {key!r}, but its step is padded to {spec}. Give "
            "TokenBudget the lengths that samples have after the transform, or cut them to "
            f"context.spec. If this is no sequence to pad, pass Pad(values={{{key!r}: None}}).",
            (id,),
        )
    return int(spec)
