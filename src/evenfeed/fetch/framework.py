"""The few places where fetching depends on the caller's kind of array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evenfeed.fetch.collate import SMALL, Allocate, Array, collate
from evenfeed.fetch.columns import cell
from evenfeed.fetch.staging import LARGE
from evenfeed.plan.hashing import Ids


class Worker(NamedTuple):
    id: int
    num_workers: int
    seed: int


class Framework:
    """NumPy's answers. An adapter overrides them; instances travel to workers."""

    sets_up_workers = False  # whether `init_worker` does anything

    def convert(self, array: Array) -> Any:
        """One of a step's arrays, as the caller wants it."""
        return array

    def adopt(self, column: Any) -> Any:
        """A batch's array or list, as the caller wants it, without a copy."""
        return column

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate)

    def empty_batch(self, value: Any, rows: int, allocate: Allocate) -> Any:
        """Room to stack `rows` values like this one, if it is a large array; else None."""
        large = type(value) in (np.ndarray, np.memmap) and value.nbytes >= LARGE
        if not large or value.dtype.kind not in "biufc":
            return None
        return allocate((rows, *value.shape), value.dtype)

    def reads_many(self, dataset: Any) -> bool:
        """Whether to ask the dataset for all of a batch's samples at once."""
        return callable(getattr(dataset, "__getitems__", None))

    def columns(self, dataset: Any) -> Any:
        """The array, or dict or tuple of arrays, that `dataset` amounts to; else None."""
        if isinstance(dataset, dict) and all(isinstance(key, str) for key in dataset):
            # A subclass with a length of its own is an ordinary dataset that happens to be a dict.
            return dataset if type(dataset).__len__ is dict.__len__ else None
        return dataset if type(dataset) in (np.ndarray, np.memmap) else None

    def gather(self, column: Any, ids: Ids, allocate: Allocate) -> Any:
        """Rows `ids` of one column, collated."""
        if type(column) not in (np.ndarray, np.memmap) or column.dtype.hasobject:
            return self.collate([cell(column, id) for id in ids.tolist()], allocate)
        if not ((flags := column.flags).c_contiguous and flags.aligned):
            return np.asarray(column[ids])  # np.take would first copy the whole column
        if column.strides[0] * len(ids) < SMALL:
            return np.asarray(column).take(ids, 0)
        out = allocate((len(ids), *column.shape[1:]), column.dtype)
        # The ids are in range, and the default mode would go through a buffer.
        return np.asarray(column).take(ids, axis=0, out=out, mode="clip")

    def enter_process(self, worker: Worker, dataset: Any) -> None:
        """Prepare a new worker process."""

    def init_worker(self, worker: Worker) -> None:
        """Run the caller's set-up in a new worker process or thread."""
