"""A collate function that pads sequences to their step's length."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError, EvenfeedError, SampleError, of_its_causes_type
from evenfeed.fetch.collate import as_exact_array
from evenfeed.fetch.context import batch_context
from evenfeed.fetch.fields import explain, has_one_type, holds_numbers, map_fields, require_alike
from evenfeed.util import checks, tree
from evenfeed.util.arrays import Array

# PyTorch's cross-entropy leaves out the tokens that have this label.
IGNORED_LABEL = -100

_TOKENS = "input_ids"
_MASK = "attention_mask"
# Losses and models ignore these values.
_VALUES = {"labels": IGNORED_LABEL, _MASK: 0}
_NO_TOKENS = "Pad found no sequence of numbers in the samples. Tokenise them first"
# Whisper's features have their channels first, and are padded already.
_WHISPERS_SHAPES = ((80, 3000), (128, 3000))
_MOST_CHANNELS = 4


class _Tokens(NamedTuple):
    """The sequence that the others follow: its key, each row's length, and the padded length."""

    key: Any
    lengths: list[int]
    length: int


class Pad:
    """A `collate_fn` that pads a sample's tokens to the step's `spec`, if that is an integer.

    A sample is a sequence of numbers, or a dict or tuple that holds some. Its tokens are its
    `input_ids`, or else its first sequence. Sequences with an item for each token are padded
    alike, and any other axis that differs to its longest. A dict with tokens gains an
    `attention_mask` if it has none. Labels, images and Whisper's features do not give it one.

    Args:
        value: Pads the tokens.
        values: Pads other sequences, by key or place, if not with 0, or -100 for `labels`.
            None stacks one as it is, and for `attention_mask` adds none.
        side: Where the padding goes.
        to: A length of its own, or `"longest"`, in place of the spec.

    Examples:
        >>> import evenfeed
        >>> samples = [{"input_ids": [5, 6, 7]}, {"input_ids": [8]}]
        >>> (batch,) = evenfeed.Loader(samples, batch_size=2, collate_fn=evenfeed.Pad())
        >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
        ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]])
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
        sequences = map_fields(samples, _sequences_in)
        tokens = self._find_tokens(sequences)
        _, backend, allocate, _ = batch_context.get()

        def collate_field(key: Any, column: Sequence[Any]) -> Any:
            if self._pads(key, sequences[key]):
                return self._pad(key, sequences[key], tokens)
            if not sequences[key] and any(isinstance(value, list) for value in column):
                return list(column)  # These are words, for example.
            return backend.collate(sequences[key] or list(column), allocate)

        batch = map_fields(samples, collate_field)
        if is_tuple:
            return tree.like(first, list(batch.values()))
        if _MASK not in batch and self._needs_mask(tokens.key, sequences.get(tokens.key, [])):
            places = np.arange(tokens.length)[:: -1 if self._left else 1]
            mask = places < np.array(tokens.lengths)[:, None]
            batch[_MASK] = backend.adopt(mask.astype(np.int64))
        return batch

    def _pads(self, key: Any, rows: list[Array]) -> bool:
        is_fixed = all(row.shape in _WHISPERS_SHAPES for row in rows)
        return not is_fixed and self._values.get(key, 0) is not None

    def _find_tokens(self, sequences: dict[Any, list[Array]]) -> _Tokens:
        if not any(sequences.values()):
            raise ValueError(_NO_TOKENS)
        keys = [key for key, rows in sequences.items() if self._pads(key, rows)]
        if not keys:
            return _Tokens(None, [], 0)
        key = min(keys, key=lambda key: (key != _TOKENS, _is_not_tokens(key), _is_target(key)))
        rows = sequences[key]
        if key == _TOKENS and all(map(_is_batch_of_one, rows)):
            raise ValueError(
                f"The tokens have shape {rows[0].shape}, as return_tensors gives. Take their row 0"
            )

        lengths = list(map(len, rows))
        longest = max(lengths)
        length = self._given_length()
        if length is None:
            return _Tokens(key, lengths, longest)
        if _later_axes_differ(rows):
            raise ValueError(
                f"Pad would pad the first axis of {key!r} to {length}, but its other axes differ "
                'too. Put the axis of its length first, or pass Pad(to="longest", '
                f"values={{{_MASK!r}: None}})"
            )
        if longest > length:
            id = _ids_of(lengths)[lengths.index(longest)]
            raise SampleError(
                f"Sample {id} has {longest} tokens, too many to pad to {length}. Cut it, or give "
                "TokenBudget the lengths that samples have after the transform. If the spec is no "
                f'length, pass Pad(to="longest"). If {key!r} holds no tokens, pass '
                f"Pad(values={{{key!r}: None}}).",
                (id,),
            )
        return _Tokens(key, lengths, length)

    def _given_length(self) -> int | None:
        length: Any = self._to
        if length == "spec":
            step = batch_context.get().step
            length = None if step is None else step.spec
        is_integer = isinstance(length, int | np.integer) and not isinstance(length, bool)
        return int(length) if is_integer else None

    def _needs_mask(self, key: Any, rows: list[Array]) -> bool:
        """The answer must not depend on the rows' lengths, or batches would differ in keys."""
        if not rows or self._values[_MASK] is None or _is_target(key) or _is_not_tokens(key):
            return False
        is_image = max(row.ndim for row in rows) == 3 and self._given_length() is None
        is_unclear = _later_axes_differ(rows)
        if is_image:
            # Images differ in any axis, but if only the first does, it may be a length.
            is_unclear = len(set(map(len, rows))) > 1 and not is_unclear
        if is_unclear:
            raise ValueError(
                f"Pad cannot tell which axis of {key!r} an {_MASK} would be for. Give each sample "
                f"its own, or pass Pad(values={{{_MASK!r}: None}}) to have none"
            )
        return not is_image

    def _pad(self, key: Any, rows: list[Array], tokens: _Tokens) -> Any:
        _, backend, allocate, _ = batch_context.get()
        value = self._values.get(key, self._value if key == tokens.key else 0)
        axes = max(row.ndim for row in rows)
        # An empty list cannot show how many axes it has.
        shapes = [(0,) * axes if row.shape == (0,) else row.shape for row in rows]

        is_image = axes > 2 or str(key).startswith("pixel_")
        widths = []
        from_left = []
        for axis, sizes in enumerate(map(list, zip(*shapes, strict=True))):
            may_be_channels = axes == 3 and max(sizes) <= _MOST_CHANNELS and key != tokens.key
            is_length = axis == 0 and not may_be_channels
            # If all rows have one length, an axis such as an image's may have it by chance.
            follows_tokens = sizes == tokens.lengths and (is_length or len(set(sizes)) > 1)
            widths.append(tokens.length if follows_tokens else max(sizes))
            from_left.append(self._left and (follows_tokens or not is_image))

        dtype = _common_type(rows, value)
        shape = (len(rows), *widths)
        padded = np.empty(shape, dtype) if dtype.hasobject else allocate(shape, dtype)
        padded.fill(value)
        for out, row in zip(padded, rows, strict=True):
            if row.size:
                out[tuple(map(_place, row.shape, widths, from_left))] = row
        return backend.adopt(padded)


# These two go by the names that transformers uses.


def _is_target(key: Any) -> bool:
    return key == "labels" or str(key).startswith("decoder_")


def _is_not_tokens(key: Any) -> bool:
    return key == _MASK or str(key).startswith("pixel_")


def _is_batch_of_one(row: Array) -> bool:
    return row.ndim == 2 and len(row) == 1 and row.dtype.kind == "i"


def _later_axes_differ(rows: list[Array]) -> bool:
    return len({row.shape[1:] for row in rows if row.ndim > 1}) > 1


def _sequences_in(key: Any, column: Sequence[Any]) -> list[Array]:
    """The rows of a field of sequences of numbers, or none for any other field."""
    numeric = list(filter(holds_numbers, column))
    if len(numeric) < len(column):
        # One faulty row must not turn a field of numbers into a list that is left as it is.
        has_other_lists = any(isinstance(row, list) and not holds_numbers(row) for row in column)
        if not any(map(len, numeric)) or (has_other_lists and key != _TOKENS):
            return []
    return _as_arrays(column)


def _as_arrays(column: Sequence[Any]) -> list[Array]:
    rows = []
    for value in column:
        if not isinstance(value, list | tuple):
            row = np.asarray(value)
        elif value:
            row = as_exact_array(value)
        else:
            row = np.empty(0, np.int64)
        is_huge = row.dtype.hasobject and all(isinstance(item, int) for item in row.flat)
        if not row.ndim or not (row.dtype.kind in "biufc" or is_huge):
            raise ValueError(_NO_TOKENS)
        rows.append(row)
    return rows


def _place(size: int, width: int, from_left: bool) -> slice:
    return slice(width - size, width) if from_left else slice(size)


def _common_type(rows: list[Array], value: Any) -> np.dtype[Any]:
    """One that holds the rows and the padding."""
    filled = [row for row in rows if row.size]
    types = {row.dtype for row in filled or rows}
    dtype: np.dtype[Any] = np.result_type(*types)
    with np.errstate(invalid="ignore"):
        # The padding may not fit the type, as -100 does not fit uint16.
        holds_padding = dtype.kind not in "biu" or np.array(value).astype(dtype) == value
    if holds_padding and (len(types) == 1 or not filled):
        return dtype
    extremes = [extreme for row in filled for extreme in (row.min(), row.max())]
    return as_exact_array(extremes if holds_padding else [*extremes, value]).dtype


def _ids_of(rows: Sequence[Any]) -> list[int]:
    """Outside a loader, or if a wrapper has left some out, samples go by their places."""
    ids = batch_context.get().ids
    if ids is None or len(ids) != len(rows):
        return list(range(len(rows)))
    return [int(id) for id in ids]
