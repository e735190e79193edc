"""Finds the samples in a batch of any form, and which of them are marked as filler."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.step import Step
from evenfeed.util.arrays import Array

_MASK_KEYS = ("mask", "weight", "weights", "valid")


class Numbers:
    """The audit's dataset: sample i is i."""

    def __init__(self, length: int) -> None:
        self._numbers = range(length)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return list(self._numbers[index]) if isinstance(index, slice) else self._numbers[int(index)]


def real_samples(batch: Any, step: Step | None, length: int) -> list[int]:
    """Return the batch's first numeric array, without the masked and the negative values."""
    leaves = list(_leaves(batch, ""))
    numeric = (leaf for key, leaf in leaves if leaf.dtype.kind in "iuf" and key not in _MASK_KEYS)
    values = next(numeric, None)
    if values is None or (values != np.floor(values)).any() or (values >= length).any():
        raise ConfigError(
            f"Cannot tell the samples in this batch: {batch!r:.200}. Its first numbers must be "
            "the dataset's samples themselves, so leave out transforms that change them."
        )
    masks = [leaf for key, leaf in leaves if leaf.dtype.kind == "b" or key in _MASK_KEYS]
    if step is not None:
        masks.append(_one_value_per_row(step.mask))
    real = values >= 0
    for mask in masks:
        if mask.shape == values.shape:
            real &= mask.astype(bool)
    samples: list[int] = values[real].astype(np.int64).tolist()
    return samples


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, str(name))
    elif isinstance(value, tuple | list) and not all(map(_is_number, value)):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, _one_value_per_row(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or getattr(value, "shape", None) == ()


def _one_value_per_row(value: Any) -> Array:
    array = np.atleast_1d(np.asarray(value.tolist() if hasattr(value, "tolist") else value))
    return array.reshape(len(array), -1)[:, 0] if array.size else array.ravel()
