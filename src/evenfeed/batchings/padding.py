"""A collate function that pads sequences to their step's length."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from evenfeed import checks, tree
from evenfeed.arrays import Allocate, Array
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.collate import integer_type, keep_integers
from evenfeed.fetch.context import batch_context
from evenfeed.step import Step

# PyTorch's cross-entropy leaves out the tokens that have this label.
IGNORED_LABEL = -100

_TOKENS = "input_ids"
_MASK = "attention_mask"
# Losses and models ignore these values.
_VALUES = {"labels": IGNORED_LABEL, _MASK: 0}


class Pad:
    """A `collate_fn` that pads a sample's tokens to the step's `spec`, if that is an integer.

    A sample is a sequence of numbers, or a dict or tuple that holds some. Its tokens are its
    `input_ids`, or else its first sequence. Sequences with an item for each token are padded
    alike, and others to their longest row. A dict gains an `attention_mask` if it has none.

    Args:
        value: Pads the tokens.
        values: Pads other sequences, by key or place, if not with 0, or -100 for `labels`.
            None stacks one as it is.
        side: Where the padding goes.
        to: A length of its own, or `"longest"`, in place of the spec.
    """

    def __init__(
        self,
        value: float = 0,
        *,
        values: Mapping[Any, float | None] | None = None,
        side: Literal["right", "left"] = "right",
        to: Literal["spec", "longest"] | int = "spec",
    ) -> None:
        is_number = isinstance(value, int | float | np.number)
        if not (is_number and isinstance(values or {}, Mapping)):
            raise ConfigError(
                f"Pad takes a number, and a mapping as values=, not {value!r:.50} and {values!r}. "
                "Pass collate_fn=Pad(pad_token_id); if a tokenizer has none, use its eos_token_id."
            )
        self._value = value
        self._values = {**_VALUES, **(values or {})}
        self._left = checks.one_of("side", side, ("right", "left")) == "left"
        self._to = to if to in ("spec", "longest") else checks.integer("to, if no name,", to, 1)

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, Mapping):
            keys = dict.fromkeys(key for sample in samples for key in sample)
            return self._collate({key: [s[key] for s in samples] for key in keys}, masked=True)
        if isinstance(first, tuple) and any(map(_is_sequence, first)):
            columns = dict(enumerate(map(list, zip(*samples, strict=True))))
            return tree.like(first, list(self._collate(columns, masked=False).values()))
        return self._collate({_TOKENS: list(samples)}, masked=False)[_TOKENS]

    def _collate(self, columns: dict[Any, list[Any]], *, masked: bool) -> dict[Any, Any]:
        step, backend, allocate = batch_context.get()
        sequences = {
            key: [keep_integers(np.asarray(row), row) for row in column]
            for key, column in columns.items()
            if all(map(_is_sequence, column))
        }
        tokens = self._find_tokens(sequences)
        lengths = list(map(len, sequences[tokens]))
        length = _length_to_pad_to(lengths, self._to, step)
        if masked and _MASK not in columns:
            columns[_MASK] = sequences[_MASK] = [np.ones(n, np.int64) for n in lengths]

        batch = {}
        for key, column in columns.items():
            value = self._values.get(key, self._value if key == tokens else 0)
            if key not in sequences:
                # This is a label, for example, or a list of words.
                listed = isinstance(column[0], list)
                batch[key] = column if listed else backend.collate(column, allocate)
            elif value is None:
                batch[key] = backend.collate(sequences[key], allocate)
            else:
                own = list(map(len, column))
                width = length if own == lengths else max(own)
                batch[key] = backend.adopt(self._pad(sequences[key], width, value, allocate))
        return batch

    def _find_tokens(self, sequences: dict[Any, list[Array]]) -> Any:
        keys = [key for key in sequences if self._values.get(key, 0) is not None]
        if not keys:
            raise ValueError("Pad found no sequence of numbers in the samples. Tokenise them first")
        if _TOKENS not in keys:
            return min(keys, key=lambda key: key in _VALUES)
        rows = sequences[_TOKENS]
        if all(row.ndim == 2 and len(row) == 1 and row.dtype.kind == "i" for row in rows):
            raise ValueError(
                f"The tokens have shape {rows[0].shape}, as return_tensors gives. Take their row 0"
            )
        return _TOKENS

    def _pad(self, rows: list[Array], length: int, value: Any, allocate: Allocate) -> Array:
        # An empty list has no dtype of its own.
        filled = [row for row in rows if len(row)]
        types = {row.dtype for row in filled} or {np.dtype(np.int64)}
        dtype = np.result_type(*types)
        if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
            # The padding does not fit the type, as -100 does not fit uint16.
            dtype = np.array(value).dtype
        if dtype != np.uint64 and np.dtype(np.uint64) in types:
            dtype = _exact_type([np.array(value), *filled], dtype)
        shape = (len(rows), length, *(filled or rows)[0].shape[1:])
        padded = np.empty(shape, dtype) if dtype.hasobject else allocate(shape, dtype)
        padded.fill(value)
        for out, row in zip(padded, rows, strict=True):
            if len(row):
                start = length - len(row) if self._left else 0
                out[start : start + len(row)] = row.reshape(len(row), *out.shape[1:])
        return padded


def _exact_type(arrays: list[Array], otherwise: np.dtype[Any]) -> np.dtype[Any]:
    """Beside other integers, NumPy promotes uint64 to floats."""
    if any(array.dtype.kind not in "iu" for array in arrays):
        return otherwise
    return integer_type(min(int(a.min()) for a in arrays), max(int(a.max()) for a in arrays))


def _is_sequence(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        if isinstance(value[0], numbers.Number):
            return None not in value
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _length_to_pad_to(lengths: list[int], to: str | int, step: Step | None) -> int:
    longest = max(lengths)
    length = (step and step.spec) if to == "spec" else to
    if not isinstance(length, int | np.integer) or isinstance(length, bool):
        return longest
    if longest > length:
        ids = () if step is None else (int(step.ids[lengths.index(longest)]),)
        raise SampleError(
            f"{f'Sample {ids[0]}' if ids else 'A sample'} has {longest} tokens, too many to pad to "
            f"{length}. Cut it, or give TokenBudget the lengths that samples have after the "
            'transform. If the spec is no length, pass Pad(to="longest").',
            ids,
        )
    return int(length)
