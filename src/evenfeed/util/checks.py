"""Checks single arguments, so that a mistake is reported before any work starts."""

import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.util.arrays import Array, Ids


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise ConfigError(f"{name} must be an integer{bound}, not {value!r}.")
    return number


def counts(name: str, values: Any) -> Ids:
    """A new array of integers of at least 0."""
    return uncopied_counts(name, values).astype(np.int64)


def uncopied_counts(name: str, values: Any) -> Array:
    """Integers of at least 0, which may be the caller's own array, of any integer type."""
    array = np.asarray(values if hasattr(values, "__array__") else _listed(name, values))
    if array.dtype.hasobject and hasattr(values, "__array__"):
        array = np.asarray(_listed(name, values))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f"{name} must be a list of integers, not {values!r:.100}.")
    if array.min(initial=0) < 0:
        place = np.argmax(array < 0)
        raise ConfigError(f"{name}[{place}] is {array[place]}, and must be at least 0.")
    return array


def costs(name: str, values: Any) -> Array:
    """A new array of finite numbers of at least 0."""
    is_listed = isinstance(values, Iterable) and not hasattr(values, "__array__")
    try:
        array = np.array(list(values) if is_listed else np.asarray(values))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "iuf" or isinstance(values, Mapping):
        raise ConfigError(
            f"{name} must be a list with a number for each sample, not {values!r:.100}."
        )
    is_usable = np.isfinite(array) & (array >= 0)
    if not is_usable.all():
        place = is_usable.argmin()
        raise ConfigError(f"{name}[{place}] is {array[place]}, and must be finite and at least 0.")
    return array


def _listed(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise ConfigError(f"{name} must be a list of integers, not {values!r:.100}.")
    return [integer(f"Each of {name}", value) for value in values]


def seconds(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and float(value) > 0):
        raise ConfigError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    return bool(one_of(name, value, (False, True)))


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(f"{name} must be a function or None, not {value!r}.")
    return value


def keys(name: str, value: Any) -> tuple[Any, ...]:
    """Return the distinct keys of a list, in order. None has none."""
    if value is None:
        return ()
    if isinstance(value, list | tuple | set | frozenset):
        # A set has another order in each process.
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        if all(isinstance(key, str | int) for key in ordered):
            return tuple(dict.fromkeys(ordered))
    raise ConfigError(f'{name} must be a list of keys, as in ["pixel_values"], not {value!r:.60}.')
