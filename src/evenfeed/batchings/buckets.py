"""Steps whose samples share a key, such as an aspect ratio."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from evenfeed.batchings.base import Keyed, bucket_type, check_sizes
from evenfeed.errors import ConfigError
from evenfeed.util import checks
from evenfeed.util.arrays import Array, pieces


class Buckets(Keyed):
    """All samples of a step have the same key, which is the step's `spec`.

    Args:
        keys: Each sample's key: a number, a string or a tuple of them. Or the name of a column of
            numbers in the loader's files.
        global_batch_sizes: Rows per update over all ranks, by key, or one number for all keys.

    Examples:
        >>> import evenfeed
        >>> batching = evenfeed.Buckets(["wide", "tall", "wide", "tall"], 2)
        >>> loader = evenfeed.Loader(range(4), batching=batching)
        >>> {step.spec: batch.tolist() for batch, step in loader.steps()}
        {'wide': [0, 2], 'tall': [1, 3]}
    """

    _given = "keys"

    def __init__(self, keys: Iterable[Any], global_batch_sizes: Mapping[Any, int] | int) -> None:
        self._table: dict[Any, int] | int
        if isinstance(global_batch_sizes, Mapping):
            self._table = check_sizes(global_batch_sizes)
        else:
            name = "global_batch_sizes, if not a mapping,"
            self._table = checks.integer(name, global_batch_sizes, 1)
        super().__init__(keys)

    def _sort(self, values: Any) -> None:
        distinct, assigned = _number(values)
        table = self._table
        if isinstance(table, int):
            table = dict.fromkeys(distinct, table)
        for bucket, key in enumerate(distinct):
            is_nan = key != key
            if is_nan or key not in table:
                id = int(np.argmax(assigned == bucket))
                raise ConfigError(
                    f"Sample {id} has the key {key!r}, for which there is no batch size. Correct "
                    f"the key, or add it to global_batch_sizes, which has {list(table)!r:.200}."
                )
        sizes = {key: table[key] for key in distinct}
        self._set_buckets(assigned, sizes, f"Buckets of {len(sizes)} keys")


def _number(keys: Any) -> tuple[list[Any], Array]:
    """The distinct keys as they first appear, and each sample's index among them."""
    if not isinstance(keys, Iterable) or isinstance(keys, bytes | Mapping):
        raise ConfigError(f"keys must be a list with one key for each sample, not {keys!r:.100}.")
    if hasattr(keys, "__array__"):
        keys = np.asarray(keys)
        if keys.ndim == 1 and not keys.dtype.hasobject:
            return _number_array(keys)
    numbers: dict[Any, int] = {}
    try:
        listed = [numbers.setdefault(_hashable(key), len(numbers)) for key in keys]
    except TypeError as error:
        raise ConfigError(f"Each key must be a number, a string or a tuple: {error}.") from error
    return list(numbers), np.array(listed, np.int64)


def _number_array(keys: Array) -> tuple[list[Any], Array]:
    firsts = [np.zeros(0, np.int64)]
    for piece in pieces(len(keys)):
        firsts.append(np.unique(keys[piece], return_index=True)[1] + piece.start)
    candidates = np.concatenate(firsts)
    values, earliest = np.unique(keys[candidates], return_index=True)
    appearance = np.argsort(candidates[earliest])
    numbers = np.argsort(appearance)
    assigned = np.empty(len(keys), bucket_type(len(values)))
    for piece in pieces(len(keys)):
        assigned[piece] = numbers[np.searchsorted(values, keys[piece])]
    return values[appearance].tolist(), assigned


def _hashable(key: Any) -> Any:
    if hasattr(key, "tolist"):
        key = key.tolist()
    # A named tuple is left as it is, so that it keeps its names.
    is_plain = isinstance(key, list) or type(key) is tuple
    return tuple(map(_hashable, key)) if is_plain else key
