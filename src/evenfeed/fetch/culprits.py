"""Finds the samples that keep a batch from being made, by making small batches of them.

Trying needs no knowledge of the collation, so it serves the default, `Pad` and the caller's own.
"""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from evenfeed import tree
from evenfeed.arrays import Ids
from evenfeed.errors import SampleError
from evenfeed.fetch.fields import is_record

# This many samples are tried at the full batch size, where each try costs a whole batch.
_TRIED_AT_FULL_SIZE = 3


def find_culprits(count: int, size: int, make: Callable[[Ids], Any]) -> dict[int, SampleError]:
    """By row, the errors of the samples that fail by themselves or do not go with most others.

    There are `count` samples in a batch of `size` rows, and `make` makes a batch of some rows.
    """

    def try_rows(*rows: int) -> SampleError | None:
        try:
            make(np.array(rows))
        except SampleError as error:
            return error
        return None

    # A sample is tried beside itself, since a function that mixes rows may refuse a single one.
    width = min(size, 2)
    culprits = {row: error for row in range(count) if (error := try_rows(*[row] * width))}
    rest = [row for row in range(count) if row not in culprits]
    if not rest:
        needs_full_size = any(
            try_rows(*[row] * size) is None for row in range(min(count, _TRIED_AT_FULL_SIZE))
        )
        return {} if needs_full_size else culprits

    # This is Boyer and Moore's vote. If most samples go together, it ends at one of them.
    usual = rest[0]
    lead = 1
    for row in rest[1:]:
        if not lead:
            usual = row
        lead += -1 if try_rows(usual, row) else 1
    odd = {row: error for row in rest if row != usual and (error := try_rows(usual, row))}
    return culprits | odd if 2 * len(odd) < len(rest) else culprits


def spare(value: Any) -> Any:
    """A copy of a sample's containers and arrays, which a `collate_fn` may edit in place.

    A deep copy would take all of the tensor that a sample is a view of, and fail on an open file.
    """
    if isinstance(value, np.ndarray):
        return copy.copy(value)
    if hasattr(type(value), "clone"):
        return value.clone()
    if type(value) is list and value and isinstance(value[0], int | float):
        return value.copy()
    if type(value) is list or isinstance(value, tuple | MutableMapping) or is_record(value):
        parts = tree.children(value) or {}
        return tree.rebuild(value, {key: spare(part) for key, part in parts.items()})
    return value
