"""Finds the samples that keep a batch from being made, by making small batches of them.

Trying needs no knowledge of the collation, so it serves the default, `Pad` and the caller's own.
"""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from evenfeed.errors import SampleError
from evenfeed.fetch.fields import is_record
from evenfeed.util import tree
from evenfeed.util.arrays import Ids

# This many samples are tried at the full batch size, where each try costs a whole batch.
_TRIED_AT_FULL_SIZE = 3


def find_culprits(count: int, size: int, make: Callable[[Ids], Any]) -> dict[int, SampleError]:
    """By row, the errors of the samples that fail by themselves or do not go with most others.

    There are `count` samples in a batch of `size` rows, and `make` makes a batch of some rows.
    """

    def fails(rows: list[int], size: int) -> SampleError | None:
        try:
            make(np.resize(rows, size))
        except SampleError as error:
            return error
        return None

    # A sample is tried beside itself, since a function that mixes rows may refuse a single one.
    alone = {row: error for row in range(count) if (error := fails([row], min(size, 2)))}
    rest = [row for row in range(count) if row not in alone]
    if not rest:
        # The function may only need a full batch.
        return alone if all(fails([row], size) for row in list(alone)[:_TRIED_AT_FULL_SIZE]) else {}

    # This is Boyer and Moore's vote. If most samples go together, it ends at one of them.
    usual = rest[0]
    lead = 1
    for row in rest[1:]:
        if not lead:
            usual = row
        lead += -1 if fails([usual, row], 2) else 1
    kept = [row for row in rest if row == usual or not fails([usual, row], 2)]
    # If more than a third differ, the data has several forms, and none of them is a fault.
    if 3 * len(kept) < 2 * len(rest) or fails(kept, size):
        return {}

    # Pairs give only suspects: a function may need, say, a box in some row of each batch.
    culprits = {}
    for row in sorted(set(range(count)) - set(kept)):
        if error := fails(sorted([*kept, row]), size):
            culprits[row] = alone.get(row, error)
    return culprits


def spare(value: Any) -> Any:
    """A copy of a sample's containers and arrays, which a `collate_fn` may edit in place.

    A deep copy would take all of the tensor that a sample is a view of, and fail on an open file.
    """
    if type(value) is dict:
        return {key: spare(part) for key, part in value.items()}
    if type(value) is list and value and type(value[0]) in (int, float, str):
        return value.copy()
    if isinstance(value, np.ndarray):
        return copy.copy(value)
    if hasattr(type(value), "clone"):
        return value.clone()
    if type(value) is list or isinstance(value, tuple | MutableMapping) or is_record(value):
        parts = tree.children(value) or {}
        return tree.rebuild(value, {key: spare(part) for key, part in parts.items()})
    return value
