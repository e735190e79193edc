"""Datasets that are arrays, or dicts and tuples of arrays, and so need no call per sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.collate import Allocate
from evenfeed.plan.hashing import Ids


class BatchDataset(ABC):
    """One of evenfeed's own datasets, which reads a whole batch at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, indices: Ids, allocate: Allocate) -> dict[str, Any]:
        """Arrays and lists, each with one row for each index."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self.gather(np.array([range(len(self))[index]]), np.empty)
        return {key: column[0] for key, column in batch.items()}


def map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    """Apply `function` to each column. A tuple of columns comes back as a list, as in PyTorch."""
    if isinstance(columns, tuple):
        return [function(column) for column in columns]
    if isinstance(columns, dict):
        return {
            key: map_columns(function, item) if isinstance(item, dict) else function(item)
            for key, item in columns.items()
        }
    return function(columns)


def cell(column: Any, index: int) -> Any:
    return getattr(column, "iloc", column)[index]  # pandas would look a label up


def read_row(columns: Any, id: int) -> Any:
    """One sample, copied so that a transform that works in place cannot edit the dataset."""

    def read(column: Any) -> Any:
        value = cell(column, id)
        if isinstance(value, np.ndarray):
            return np.array(value)
        return value.clone() if hasattr(value, "clone") else value

    row = map_columns(read, columns)
    return tuple(row) if isinstance(columns, tuple) else row


def count_rows(columns: Any) -> int:
    lengths = dict(_lengths(columns, "dataset"))
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ConfigError(
            f"The dataset's columns differ in length: {listed}. Give each one row per sample."
        )
    return next(iter(lengths.values()), 0)


def _lengths(columns: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(columns, dict):
        for key, item in columns.items():
            yield from _lengths(item, f"{path}[{key!r}]")
    elif isinstance(columns, tuple) and path == "dataset":
        for i, item in enumerate(columns):
            yield from _lengths(item, f"{path}[{i}]")
    elif getattr(columns, "ndim", 0) > 0 or (
        isinstance(columns, Sequence) and not isinstance(columns, str | bytes)
    ):
        yield path, len(columns)
    else:
        raise ConfigError(
            f"{path} is a {type(columns).__name__}, not an array or list with one row per sample. "
            "If the dataset is a dict of splits, pass one of them."
        )
