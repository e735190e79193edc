"""A collate function that pads sequences to their step's length."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from evenfeed.errors import (
    ConfigError,
    EvenfeedError,
    EvenfeedWarning,
    SampleError,
    of_its_causes_type,
    warn,
)
from evenfeed.fetch.collate import as_exact_array
from evenfeed.fetch.context import batch_context
from evenfeed.fetch.fields import explain, has_one_type, holds_numbers, map_fields, require_alike
from evenfeed.fetch.joining import Joined, as_tensors, is_lacking, join
from evenfeed.step import record_of
from evenfeed.util import checks, small_floats, tree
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
_NAME_THE_AXIS = "Pass Pad(axis=0) if time comes first, or Pad(axis=-1) if it comes last."
_MOST_CHANNELS = 4
_NUMPYS_NUMBERS = {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}


class _Tokens(NamedTuple):
    """The sequence that the others follow: its key, each row's length, and the padded length."""

    key: Any
    lengths: list[int]
    length: int
    axis: int = 0  # This is 0, or counts from the end.
    has_mask: bool = False


class Pad:
    """A `collate_fn` that pads a sample's tokens to the step's `spec`, if that is an integer.

    A sample is a sequence of numbers, or a dict or tuple that holds some. Its tokens are its
    `input_ids`, or else its first sequence. Sequences with an item for each token are padded
    alike, and any other axis that differs to its longest. A dict with tokens gains an
    `attention_mask` if it has none. Labels, images, packed rows and Whisper's features do not give
    it one.

    Args:
        value: Pads the tokens.
        values: Pads other sequences, by key or place, if not with 0, or -100 for `labels`.
            None stacks one as it is, and for `attention_mask` adds none.
        side: Where the padding goes.
        to: A length of its own, or `"longest"`, in place of the spec.
        axis: The tokens' axis of length, such as -1 for a spectrogram with time last. None takes
            the one with a `TokenBudget`'s lengths, or else the only one in which the rows differ.
            If there is none, the batch gets no mask, and a fixed length is an error.
        concat: Keys or places whose values are joined along their first axis, with the later
            axes padded. A sample may lack them. Those that `Packed` carries need not be named.

    Examples:
        >>> import evenfeed
        >>> samples = [{"input_ids": [5, 6, 7]}, {"input_ids": [8]}]
        >>> (batch,) = evenfeed.Loader(samples, batch_size=2, collate_fn=evenfeed.Pad())
        >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist()
        ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]])
        >>> samples[0]["boxes"] = [[0, 0, 2, 2], [1, 1, 3, 3]]
        >>> evenfeed.Pad(concat=["boxes"])(samples)["boxes"].shape
        (2, 4)
    """

    # An older pickle lacks these.
    _axis: int | None = None
    _concat: tuple[Any, ...] = ()

    def __init__(
        self,
        value: float = 0,
        *,
        values: Mapping[Any, float | None] | None = None,
        side: Literal["right", "left"] = "right",
        to: Literal["spec", "longest"] | int = "spec",
        axis: int | None = None,
        concat: Sequence[str | int] | None = None,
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
        self._axis = None if axis is None else checks.integer("axis", axis)
        self._concat = checks.keys("concat", concat)

    def __call__(self, samples: Sequence[Any]) -> Any:
        try:
            return self._collate(samples)
        except (EvenfeedError, EvenfeedWarning):
            raise
        except Exception as error:
            explained = explain(error, samples, _ids_of(samples), padded=True)
        raise of_its_causes_type(explained)

    def _collate(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        is_tuple = isinstance(first, tuple) and any(map(holds_numbers, first))
        if not (is_tuple or isinstance(first, Mapping)):
            rows = _as_arrays(samples)
            return self._pad(_TOKENS, rows, self._find_tokens({_TOKENS: rows}, lacks_mask=False))
        if self._concat and not is_tuple:
            samples = list(map(self._with_joined_keys, samples))
        if not has_one_type(samples):
            require_alike(samples)
        sequences = map_fields(samples, self._sequences_to_pad)
        tokens = self._find_tokens(sequences, lacks_mask=not (is_tuple or _MASK in sequences))
        _, backend, allocate, _ = batch_context.get()

        def collate_field(key: Any, column: Sequence[Any]) -> Any:
            if self._joins(key):
                return backend.adopt(join(column, allocate, self._values.get(key, 0)))
            if self._pads(key, sequences[key]):
                return self._pad(key, sequences[key], tokens)
            if not sequences[key] and any(isinstance(value, list) for value in column):
                return list(column)  # These are words, for example.
            return backend.collate(sequences[key] or list(column), allocate)

        batch = map_fields(samples, collate_field)
        if is_tuple:
            return tree.like(first, list(batch.values()))
        if tokens.has_mask:
            places = np.arange(tokens.length)[:: -1 if self._left else 1]
            mask = places < np.array(tokens.lengths)[:, None]
            batch[_MASK] = backend.adopt(mask.astype(np.int64))
        return backend.adopt(batch)

    def _with_joined_keys(self, sample: Mapping[Any, Any]) -> dict[Any, Any]:
        marked = {}
        for key, value in sample.items():
            if key not in self._concat:
                marked[key] = value
            elif not is_lacking(value):
                marked[Joined(key) if isinstance(key, str) else key] = value
        return marked

    def _joins(self, key: Any) -> bool:
        return type(key) is Joined or key in self._concat

    def _sequences_to_pad(self, key: Any, column: Sequence[Any]) -> list[Array]:
        return [] if self._joins(key) else _sequences_in(key, column)

    def _pads(self, key: Any, rows: list[Array]) -> bool:
        is_fixed = all(row.shape in _WHISPERS_SHAPES for row in rows)
        return not is_fixed and self._values.get(key, 0) is not None

    def _find_tokens(self, sequences: dict[Any, list[Array]], *, lacks_mask: bool) -> _Tokens:
        if not (any(sequences.values()) or self._concat):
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

        length = self._given_length()
        wants_mask = lacks_mask and self._wants_mask(key, sequences)
        found = self._told_axis(rows)
        if found is None:
            found = _shown_axis(key, rows, length, wants_mask=wants_mask)
        axis = found or 0
        has_mask = wants_mask and found is not None

        # An empty list cannot show how many axes it has.
        lengths = [row.shape[axis if len(row) else 0] for row in rows]
        longest = max(lengths)
        if length is None:
            return _Tokens(key, lengths, longest, axis, has_mask)
        if longest > length:
            id = _ids_of(lengths)[lengths.index(longest)]
            raise SampleError(
                f"Sample {id} has {longest} tokens, too many to pad to {length}. Cut it, or give "
                "TokenBudget the lengths that samples have after the transform. If the spec is no "
                f'length, pass Pad(to="longest"). If {key!r} holds no tokens, pass '
                f"Pad(values={{{key!r}: None}}).",
                (id,),
            )
        return _Tokens(key, lengths, length, axis, has_mask)

    def _told_axis(self, rows: list[Array]) -> int | None:
        if self._axis is not None:
            return self._axis - max(row.ndim for row in rows) if self._axis > 0 else self._axis
        if min(row.ndim for row in rows) == 1:
            return 0
        step = batch_context.get().step
        planned = None if step is None else record_of(step).lengths()
        axes = _sizes_by_axis(rows)
        if planned not in axes:
            return None
        return 0 if planned == axes[0] else axes.index(planned) - len(axes)

    def _given_length(self) -> int | None:
        length: Any = self._to
        if length == "spec":
            step = batch_context.get().step
            length = None if step is None else step.spec
        is_integer = isinstance(length, int | np.integer) and not isinstance(length, bool)
        return int(length) if is_integer else None

    def _wants_mask(self, key: Any, sequences: dict[Any, list[Array]]) -> bool:
        if self._values[_MASK] is None or _is_target(key) or _is_not_tokens(key):
            return False
        # With a mask, transformers would let the documents of a packed row see each other.
        return not _are_packed(sequences)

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
            is_length = axis == tokens.axis % axes and not may_be_channels
            # If all rows have one length, an axis such as an image's may have it by chance.
            follows_tokens = sizes == tokens.lengths and (is_length or len(set(sizes)) > 1)
            widths.append(tokens.length if follows_tokens else max(sizes))
            from_left.append(self._left and (follows_tokens or not is_image))

        shape = (len(rows), *widths)
        if all(type(row) is np.ndarray for row in rows):
            dtype = _common_type(rows, value)
            padded = np.empty(shape, dtype) if dtype.hasobject else allocate(shape, dtype)
            padded.fill(value)
        else:
            tensors = as_tensors(rows)
            padded = tensors[0].new_full(shape, value)
            rows = tensors
        is_plain = axes == 1 and not self._left
        for number, row in enumerate(rows):
            if is_plain:
                padded[number, : len(row)] = row
            elif len(row):
                padded[number][tuple(map(_place, row.shape, widths, from_left))] = row
        return backend.adopt(padded)


# These two go by the names that transformers uses.


def _is_target(key: Any) -> bool:
    return key == "labels" or str(key).startswith("decoder_")


def _is_not_tokens(key: Any) -> bool:
    return key == _MASK or str(key).startswith("pixel_")


def _are_packed(sequences: dict[Any, list[Array]]) -> bool:
    """BERT's samples may have these keys too, but their first segment is 0."""
    segments = sequences.get("segment_ids")
    if not segments or "position_ids" not in sequences:
        return False
    return all(row[:1].tolist() == [1] for row in segments)


def _is_batch_of_one(row: Array) -> bool:
    return row.ndim == 2 and len(row) == 1 and row.dtype.kind == "i"


def _sizes_by_axis(rows: list[Array]) -> list[list[int]]:
    return [list(sizes) for sizes in zip(*(row.shape for row in rows), strict=False)]


def _shown_axis(key: Any, rows: list[Array], length: int | None, *, wants_mask: bool) -> int | None:
    """The only axis in which the rows differ. Rows of one shape do not show which is time."""
    axes = _sizes_by_axis(rows)
    differing = [axis for axis, sizes in enumerate(axes) if len(set(sizes)) > 1]
    if length is None and len(axes) == 3:
        return None  # These are images.
    if differing == [0]:
        return 0
    if length is None and len(differing) == 1:
        return differing[0] - len(axes)

    if length is not None and (wants_mask or differing):
        raise ValueError(
            f"Pad cannot tell which axis of {key!r} to pad to {length}, since a row has shape "
            f'{rows[0].shape}. {_NAME_THE_AXIS} If {length} is no length, pass Pad(to="longest")'
        )
    if wants_mask:
        warn(
            f"A batch has no attention_mask, since its rows do not show which axis of {key!r} is "
            f'their length. {_NAME_THE_AXIS} For no masks, pass values={{"{_MASK}": None}}.'
        )
    return None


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
            row = small_floats.as_array(value)
        elif value:
            row = as_exact_array(value)
        else:
            row = np.empty(0, np.int64)
        if not row.ndim:
            raise ValueError(_NO_TOKENS)
        if type(row) is not np.ndarray or row.dtype.type not in _NUMPYS_NUMBERS:
            row = _as_numbers(row)
        rows.append(row)
    return rows


def _as_numbers(row: Any) -> Any:
    """For a dtype that is none of NumPy's numbers. Small floats become the loader's own kind."""
    if small_floats.is_small_tensor(row) or small_floats.is_small_array(row):
        return batch_context.get().backend.adopt(row)
    is_huge = row.dtype.hasobject and all(isinstance(item, int) for item in row.flat)
    if not is_huge:
        raise ValueError(_NO_TOKENS)
    return row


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
