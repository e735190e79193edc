"""All that a loader needs from a framework."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evenfeed.distributed.group import Group, TorchGroup
from evenfeed.engine.base import Lender, MemoryHook
from evenfeed.engine.transfer import Transfer
from evenfeed.fetch.collate import LARGE, collate
from evenfeed.util import private, small_floats
from evenfeed.util.arrays import Allocate, Array, Ids, is_zarr

PLAIN_ARRAYS = (np.ndarray, np.memmap)
# Up to here malloc reuses its memory, and checking the indices would cost more than a copy.
_SMALL_GATHER = 128 << 10


class Worker(NamedTuple):
    id: int
    num_workers: int
    seed: int


class Backend:
    """Collation, worker set-up, transfer to a device, and the ranks' group.

    These are NumPy's answers, which PyTorch's and JAX's backends override.
    """

    group: Group = TorchGroup()
    sets_worker_info = False  # This says whether `get_worker_info()` works in its processes.
    sets_up_workers = False  # This says whether `init_worker` does anything.

    # Collation

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        return collate(samples, allocate)

    def adopt(self, column: Any) -> Any:
        """A batch's array, list or dict, as the caller wants it, without a copy."""
        return small_floats.for_numpy(column)

    def empty_batch(self, value: Any, rows: int, allocate: Allocate) -> Any:
        """Room to stack `rows` values like this one, if it is a large array; else None."""
        is_large = type(value) in PLAIN_ARRAYS and value.nbytes >= LARGE
        if not is_large or value.dtype.kind not in "biufc":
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
        return dataset if type(dataset) in PLAIN_ARRAYS or is_zarr(dataset) else None

    def gather(self, column: Any, indices: Ids, allocate: Allocate) -> Any:
        """These rows of one column, collated."""
        if type(column) is np.memmap:
            column = np.asarray(column)
        if type(column) is not np.ndarray or column.dtype.hasobject:
            return self._gather_other(column, indices, allocate)
        flags = column.flags
        if not (flags.c_contiguous and flags.aligned):
            # np.take would first copy the whole column.
            return column[indices]
        # Without reused memory, `take` may as well make its own result.
        if allocate is np.empty or column.strides[0] * len(indices) < _SMALL_GATHER:
            return column.take(indices, 0)
        if indices.max() >= len(column):
            raise IndexError("the column has shrunk")
        out = allocate((len(indices), *column.shape[1:]), column.dtype)
        # The default mode checks the indices too, but goes through a buffer.
        return column.take(indices, axis=0, out=out, mode="clip")

    def _gather_other(self, column: Any, indices: Ids, allocate: Allocate) -> Any:
        if not is_zarr(column):
            return self.collate([cell(column, index) for index in indices.tolist()], allocate)
        # One call decodes each chunk once, however many of its rows are asked for.
        rows = column.oindex[indices]
        return rows if rows.dtype.kind in "biufc" else self.collate(list(rows), allocate)

    # Workers

    def enter_process(self, worker: Worker, dataset: Any) -> None:
        """Tell the framework which worker this process is."""

    def init_worker(self, worker: Worker) -> None:
        """Run the caller's set-up in a new worker process or thread."""

    # Devices

    def convert(self, array: Array) -> Any:
        """One of a step's arrays, of the caller's kind and on the caller's device."""
        return array

    def open_transfer(self) -> Transfer | None:
        """What takes batches to the device, if they are not to stay where they are made."""
        return None

    def memory_hook(self) -> MemoryHook | None:
        return None

    def lender(self) -> Lender | None:
        return None

    def on_host(self) -> "Backend":
        """This backend without its device, for workers. It must be possible to pickle it."""
        return self

    def on_device(self, device: Any) -> "Backend":
        """This backend with a device that an adapter offers, if it can use one and has none."""
        return self


def cell(column: Any, index: int) -> Any:
    if is_zarr(column):
        # A plain index would give an array of no dimensions in place of a number or a string.
        return column[index : index + 1 or None][0]
    # Without iloc, pandas would look up a label.
    return getattr(column, "iloc", column)[index]


def set_torch_worker_info(worker: Worker, dataset: Any) -> None:
    """Decides what `torch.utils.data.get_worker_info()` returns in this process."""
    module = importlib.import_module("torch.utils.data._utils.worker")
    private.require(module, "_worker_info", "PyTorch", "set get_worker_info()")
    vars(module)["_worker_info"] = module.WorkerInfo(**worker._asdict(), dataset=dataset)


@contextlib.contextmanager
def acting_as_worker(place: tuple[int, int] | None, dataset: Any) -> Iterator[None]:
    """For a while, `get_worker_info()` gives this id and count of workers, or None."""
    name = "torch.utils.data._utils.worker"
    if place is None and getattr(sys.modules.get(name), "_worker_info", None) is None:
        yield
        return
    members = vars(importlib.import_module(name))
    own = members["_worker_info"]
    members["_worker_info"] = None
    if place is not None:
        set_torch_worker_info(Worker(*place, getattr(own, "seed", 0)), dataset)
    try:
        yield
    finally:
        members["_worker_info"] = own
