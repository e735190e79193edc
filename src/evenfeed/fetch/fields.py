"""Splits samples into a column for each field, and names the field whose values do not go together.

Every collation goes by this, so that none takes its first row's word for the others.
"""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from operator import countOf
from typing import Any

import numpy as np

from evenfeed.errors import EvenfeedError, SampleError, shown_ids
from evenfeed.fetch.joining import JoinError, column_of, has_carried
from evenfeed.util import small_floats, tree


class Unstacked(list[Any]):
    """A list in a sample, of any length, that is one value. A batch has a list of them."""


# These are sequences, but a batch lists them whole.
WHOLE = (str, bytes, bytearray, Unstacked)
# A union would be built anew for each field of each batch. Abstract classes are slow, so come last.
MAPPINGS = (dict, Mapping)
CONTAINERS = (dict, tuple, list, Mapping)


class UnlikeError(ValueError, TypeError, RuntimeError):
    """Values differ in form. NumPy and PyTorch raise any of these types for that."""


@dataclasses.dataclass(eq=False)
class FieldError(Exception):
    """Collating the `column` at `path` in the samples raised `cause`."""

    path: tuple[str, ...]
    column: Sequence[Any] = dataclasses.field(repr=False)
    cause: Exception

    @classmethod
    def of(cls, error: Exception, column: Sequence[Any]) -> "FieldError":
        return error if isinstance(error, cls) else cls((), column, error)


def map_fields(rows: Sequence[Any], function: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    """Call `function` with the key and the column of each field. An error says where it arose."""
    results = {}
    for key, column in _split(rows).items():
        try:
            results[key] = function(key, column)
        except EvenfeedError:
            raise
        except Exception as error:
            inner = FieldError.of(error, column)
            access = f".{key}" if is_record(rows[0]) else f"[{key!r}]"
            raise FieldError((access, *inner.path), inner.column, inner.cause) from None
    return results


def _split(rows: Sequence[Any]) -> dict[Any, Sequence[Any]]:
    """The columns of mappings, sequences or dataclasses that are all of one kind."""
    first = rows[0]
    if type(first) is dict or isinstance(first, Mapping):
        if type(first) is not dict:
            # A `defaultdict` would make up a value for a key that it lacks.
            require_alike(rows)
        elif sum(map(len, rows)) != len(first) * len(rows) or has_carried(first):
            # Looking up a key that a row lacks raises, as it does in PyTorch, unless it is carried.
            keys = dict.fromkeys(key for row in rows for key in row)
            return {key: column_of(rows, key) for key in keys}
        return {key: [row[key] for row in rows] for key in first}
    if isinstance(first, Sequence):
        require_equal_lengths(rows)
        return dict(enumerate(zip(*rows, strict=True)))
    names = [field.name for field in dataclasses.fields(first)]
    return {name: [getattr(row, name) for row in rows] for name in names}


def has_one_type(column: Sequence[Any]) -> bool:
    # This runs for each field of each batch, and counting is quicker than a set.
    return countOf(map(type, column), type(column[0])) == len(column)


def require_equal_lengths(rows: Sequence[Any]) -> None:
    if countOf(map(len, rows), len(rows[0])) != len(rows):
        raise UnlikeError("each element in list of batch should be of equal size")


def require_alike(column: Sequence[Any]) -> None:
    if len(set(_forms(column))) > 1:
        raise UnlikeError("the values differ in kind or shape")


def is_array(value: Any) -> bool:
    """Whether this is a number, or an array of any library."""
    if isinstance(value, WHOLE):
        return False
    is_number = isinstance(value, int | float | complex)
    return is_number or hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def holds_numbers(value: Any) -> bool:
    """Whether this is a list or array of numbers, which can be padded."""
    if isinstance(value, WHOLE):
        return False
    while isinstance(value, list | tuple) and value:
        if isinstance(value[0], numbers.Number | np.bool_):
            return None not in value
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and small_floats.holds_plain_numbers(value)
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _forms(column: Sequence[Any]) -> list[str]:
    """For each value, what must be equal for them to be collated."""
    if all(map(tree.is_named_tuple, column)):
        return [f"the items {value._fields}" for value in column]
    has_array = any(map(is_array, column))
    return [_form(value, beside_array=has_array) for value in column]


def _form(value: Any, *, beside_array: bool) -> str:
    if isinstance(value, Mapping):
        return f"keys [{', '.join(sorted(map(repr, value)))}]"
    if is_record(value):
        return f"fields {sorted(field.name for field in dataclasses.fields(value))}"
    if isinstance(value, Sequence) and not isinstance(value, WHOLE):
        if not beside_array:
            return f"length {len(value)}"
        try:
            value = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            return "a list that is no array"
    if not is_array(value):
        return "text or objects"
    if not hasattr(value, "shape"):
        value = np.asarray(value, object if isinstance(value, int) else None)
    # NumPy would turn a number beside these into one of them.
    is_numpy = isinstance(value, np.ndarray | np.generic)
    content = _CONTENTS.get(value.dtype.kind, "") if is_numpy else ""
    return f"{content}shape {tuple(value.shape)}"


_CONTENTS = {"U": "text of ", "S": "bytes of ", "M": "dates of ", "m": "durations of "}


def _forms_for_pad(column: Sequence[Any]) -> list[str]:
    """As `_forms`, but sequences of numbers need only as many axes, and an empty one fits any."""
    forms = _forms(column)
    axes = {}
    for row, value in enumerate(column):
        with contextlib.suppress(ValueError, TypeError):
            if holds_numbers(value):
                axes[row] = np.ndim(value) if len(value) else 0
    usual = next(filter(None, axes.values()), 1)
    for row, count in axes.items():
        forms[row] = f"{count or usual} dimension(s) of numbers"
    return forms


def explain(
    error: Exception, samples: Sequence[Any], ids: Sequence[int], *, padded: bool = False
) -> SampleError:
    """The error for users, when collating or padding `samples` has raised `error`."""
    error = FieldError.of(error, samples)
    field = f"sample{''.join(error.path)}"
    column = error.column
    forms = _forms(column)
    remedy = "a collate_fn of your own"
    # Pad goes one level into dicts and tuples.
    depth = 1 if isinstance(samples[0], Mapping | tuple) else 0
    pads_field = len(error.path) <= depth
    if pads_field and not padded and len(set(_forms_for_pad(column))) == 1:
        remedy = "a collate_fn that pads them, such as evenfeed.Pad()"
    elif pads_field and padded and not isinstance(error.cause, UnlikeError):
        forms = _forms_for_pad(column)

    if len(set(forms)) == 1 or isinstance(error.cause, JoinError):
        shown = shown_ids(ids)
        explained = SampleError(
            f"Collating samples {shown} raised {type(error.cause).__name__} at {field}: "
            f"{error.cause}\nChange that value in the dataset or a transform, or pass a collate_fn "
            "of your own.",
            tuple(ids),
        )
    else:
        usual = forms.index(max(dict.fromkeys(forms), key=forms.count))
        odd = next(row for row, form in enumerate(forms) if form != forms[usual])
        one, other = sorted((usual, odd))
        explained = SampleError(
            f"Samples {ids[one]} and {ids[other]} cannot be stacked: {field} has "
            f"{_describe(column[one], forms[one])} in one and "
            f"{_describe(column[other], forms[other])} in the other. Make them alike in the "
            f"dataset or a transform, or pass {remedy}.",
            (ids[one], ids[other]),
        )
    explained.__cause__ = error.cause
    return explained


def _describe(value: Any, form: str) -> str:
    if form == "text or objects":
        return "text" if isinstance(value, str | bytes) else f"type {type(value).__name__}"
    return "a number" if form == "shape ()" else form
