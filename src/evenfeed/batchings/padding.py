"""A collate function that pads sequences to their step's length."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from evenfeed import checks, tree
from evenfeed.arrays import Array
from evenfeed.errors import ConfigError, EvenfeedError, SampleError, of_its_causes_type
from evenfeed.fetch.collate import FIRST_ROUNDED, exactly, integer_type
from evenfeed.fetch.context import batch_context
from evenfeed.fetch.fields import explain, has_one_type, holds_numbers, require_alike, split, within

# PyTorch's cross-entropy leaves out the tokens that have this label.
IGNORED_LABEL = -100

_TOKENS = "input_ids"
_MASK = "attention_mask"
# Losses and models ignore these values.
_VALUES = {"labels": IGNORED_LABEL, _MASK: 0}
_NO_TOKENS = "Pad found no sequence of numbers in the samples. Tokenise them first"


class _Role(IntEnum):
    """A sample's tokens are its first sequence of the lowest role."""

    TOKENS = 0
    INPUT = 1
    TARGET = 2
    OTHER = 3


class _Tokens(NamedTuple):
    """The sequence that the others follow: its key, each row's length, and the padded length."""

    key: Any
    lengths: list[int]
    length: int
    is_input: bool  # Only then would a model's attention_mask be about it.


class Pad:
    """A `collate_fn` that pads a sample's tokens to the step's `spec`, if that is an integer.

    A sample is a sequence of numbers, or a dict or tuple that holds some. Its tokens are its
    `input_ids`, or else its first sequence. Sequences with an item for each token are padded
    alike, and any other axis that differs to its longest. A dict with tokens gains an
    `attention_mask` if it has none. Labels, images and spectrograms do not give it one.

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
        try:
            return self._collate(samples)
        except EvenfeedError:
            raise
        except Exception as error:
            explained = explain(error, samples, _ids_of(samples), padded=True)
        raise of_its_causes_type(explained)

    def _collate(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        is_tuple = isinstance(first, tuple) and any(map(holds_numbers, first))
        if not (is_tuple or isinstance(first, Mapping)):
            rows = _as_arrays(samples)
            return self._pad(_TOKENS, rows, self._find_tokens({_TOKENS: rows}))

        if not has_one_type(samples):
            require_alike(samples)
        columns = split(samples)
        sequences = {}
        for key, column in columns.items():
            with _blaming(first, key, column):
                if _is_to_be_padded(key, column):
                    sequences[key] = _as_arrays(column)
        tokens = self._find_tokens(sequences)

        _, backend, allocate, _ = batch_context.get()
        batch = {}
        for key, column in columns.items():
            with _blaming(first, key, column):
                if key in sequences:
                    batch[key] = self._pad(key, sequences[key], tokens)
                elif any(isinstance(value, list) for value in column):
                    batch[key] = list(column)  # These are words, for example.
                else:
                    batch[key] = backend.collate(column, allocate)
        if is_tuple:
            return tree.like(first, list(batch.values()))
        if tokens.is_input and _MASK not in batch:
            ones = [np.ones(length, np.int64) for length in tokens.lengths]
            batch[_MASK] = self._pad(_MASK, ones, tokens)
        return batch

    def _find_tokens(self, sequences: dict[Any, list[Array]]) -> _Tokens:
        keys = [key for key in sequences if self._values.get(key, 0) is not None]
        if not keys:
            raise ValueError(_NO_TOKENS)
        key = min(keys, key=_role)
        rows = sequences[key]
        if key == _TOKENS and all(map(_is_batch_of_one, rows)):
            raise ValueError(
                f"The tokens have shape {rows[0].shape}, as return_tensors gives. Take their row 0"
            )

        lengths = list(map(len, rows))
        length = self._given_length()
        item_shapes = {row.shape[1:] for row in rows if row.ndim > 1}
        if len(item_shapes) > 1 and length is not None:
            raise ValueError(
                f"Pad would pad the first axis of {key!r} to {length}, but its other axes differ "
                'too. Put the axis of its length first, or pass Pad(to="longest")'
            )
        # The first axis of an image or spectrogram may be its channels, which have no mask.
        is_series = len(item_shapes) == 1 and (length is not None or len(set(lengths)) > 1)
        is_input = key == _TOKENS or (_role(key) == _Role.INPUT and (is_series or not item_shapes))
        if length is None:
            return _Tokens(key, lengths, max(lengths), is_input)
        _require_fit(key, lengths, length)
        return _Tokens(key, lengths, length, is_input)

    def _given_length(self) -> int | None:
        length: Any = self._to
        if length == "spec":
            step = batch_context.get().step
            length = None if step is None else step.spec
        is_integer = isinstance(length, int | np.integer) and not isinstance(length, bool)
        return int(length) if is_integer else None

    def _pad(self, key: Any, rows: list[Array], tokens: _Tokens) -> Any:
        _, backend, allocate, _ = batch_context.get()
        value = self._values.get(key, self._value if key == tokens.key else 0)
        if value is None:
            return backend.collate(rows, allocate)
        axes = max(row.ndim for row in rows)
        shapes = [row.shape for row in rows]
        if len(set(map(len, shapes))) > 1:
            # An empty list cannot show how many axes it has.
            shapes = [(0,) * axes if shape == (0,) else shape for shape in shapes]

        widths = []
        from_left = []
        for axis, sizes in enumerate(map(list, zip(*shapes, strict=True))):
            # If all rows have one length, an axis such as an image's may have it by chance.
            is_length = axis == 0 and (axes < 3 or key == tokens.key)
            follows_tokens = sizes == tokens.lengths and (is_length or len(set(sizes)) > 1)
            widths.append(tokens.length if follows_tokens else max(sizes))
            from_left.append(self._left and (is_length or follows_tokens or key == tokens.key))

        dtype = _common_type(rows, value)
        shape = (len(rows), *widths)
        padded = np.empty(shape, dtype) if dtype.hasobject else allocate(shape, dtype)
        padded.fill(value)
        for out, row in zip(padded, rows, strict=True):
            if row.size:
                out[tuple(map(_place, row.shape, widths, from_left))] = row
        return backend.adopt(padded)


@contextlib.contextmanager
def _blaming(sample: Any, key: Any, column: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except EvenfeedError:
        raise
    except Exception as error:
        raise within(sample, key, column, error) from None


def _role(key: Any) -> _Role:
    """What a field is by the names that transformers uses."""
    name = str(key)
    if name == _TOKENS:
        return _Role.TOKENS
    if name == "labels" or name.startswith("decoder_"):
        return _Role.TARGET
    if name == _MASK or name.startswith("pixel_"):
        return _Role.OTHER
    return _Role.INPUT


def _is_batch_of_one(row: Array) -> bool:
    return row.ndim == 2 and len(row) == 1 and row.dtype.kind == "i"


def _is_to_be_padded(key: Any, column: Sequence[Any]) -> bool:
    """One faulty row must not turn a field of numbers into a list that is left as it is."""
    numeric = [value for value in column if holds_numbers(value)]
    if len(numeric) == len(column):
        return True
    has_other_lists = any(isinstance(value, list) and not holds_numbers(value) for value in column)
    return any(map(len, numeric)) and (key == _TOKENS or not has_other_lists)


def _as_arrays(column: Sequence[Any]) -> list[Array]:
    rows = []
    for value in column:
        row = np.asarray(value)
        is_huge = row.dtype.hasobject and all(isinstance(item, int) for item in row.flat)
        if not row.ndim or not (row.dtype.kind in "biufc" or is_huge):
            raise ValueError(_NO_TOKENS)
        if isinstance(value, list | tuple):
            # An empty list has no dtype of its own.
            row = exactly(row, value) if row.size else row.astype(np.int64)
        rows.append(row)
    return rows


def _place(size: int, width: int, from_left: bool) -> slice:
    return slice(width - size, width) if from_left else slice(size)


def _common_type(rows: list[Array], value: Any) -> np.dtype[Any]:
    """One that holds the rows and the padding."""
    filled = [row for row in rows if row.size] or rows
    dtype: np.dtype[Any] = np.result_type(*{row.dtype for row in filled})
    padding = np.array(value)
    with np.errstate(invalid="ignore"):
        if dtype.kind in "biu" and padding.astype(dtype) != value:
            # The padding does not fit the type, as -100 does not fit uint16.
            dtype = np.result_type(dtype, padding.dtype)
    if dtype.kind not in "fc":
        return dtype
    integers = [row for row in filled if row.dtype.kind in "biu" and row.size]
    if not integers:
        return dtype

    least = min(int(row.min()) for row in integers)
    greatest = max(int(row.max()) for row in integers)
    if len(integers) == len(filled) and float(value).is_integer():
        # Beside other integers, NumPy promotes uint64 to floats.
        return integer_type(min(least, int(value)), max(greatest, int(value)))
    if max(-least, greatest) > FIRST_ROUNDED:
        raise ValueError("some integers are too large to stand beside floats")
    return dtype


def _require_fit(key: Any, lengths: list[int], length: int) -> None:
    longest = max(lengths)
    if longest > length:
        id = _ids_of(lengths)[lengths.index(longest)]
        raise SampleError(
            f"Sample {id} has {longest} tokens, too many to pad to {length}. Cut it, or give "
            "TokenBudget the lengths that samples have after the transform. If the spec is no "
            f'length, pass Pad(to="longest"). If {key!r} holds no tokens, pass '
            f"Pad(values={{{key!r}: None}}).",
            (id,),
        )


def _ids_of(rows: Sequence[Any]) -> list[int]:
    """Outside a loader, or if a wrapper has left some out, samples go by their places."""
    ids = batch_context.get().ids
    if ids is None or len(ids) != len(rows):
        return list(range(len(rows)))
    return [int(id) for id in ids]
