"""Reads samples from a dataset by id, and names the one that fails."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from evenfeed.engine.progress import Progress, Stage
from evenfeed.errors import (
    ConfigError,
    EvenfeedError,
    FileError,
    SampleError,
    UnreadableError,
    WorkerError,
    shown_ids,
)
from evenfeed.fetch.backend import Backend, cell
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.shelf import Shelf
from evenfeed.fetch.wrappers import builds_batches
from evenfeed.util.arrays import Allocate, Array, Ids, is_zarr

# PyTorch raises the first if it notices the fork, and passes the second on from CUDA if not.
_SIGNS_OF_CUDA_IN_A_FORK = ("CUDA in forked subprocess", "CUDA error: initialization error")


class Refusal(ConfigError):
    """A sample is sound, and the arguments would lose some of it. Skipping it is no remedy."""


def is_samples_fault(error: BaseException) -> bool:
    """It is not if staging finds no memory, or if a whole file is out of reach or has changed."""
    is_elsewhere = isinstance(error, WorkerError | FileError | Refusal)
    return isinstance(error, UnreadableError) or not is_elsewhere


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


class Reader:
    """The data that this rank has open, and how to find an id in it.

    Arrays and dicts of arrays are **columns**, from which a batch is gathered in one call. Any
    other dataset is read through `__getitems__` if it has that, or else sample by sample.
    """

    # The reader of a scan needs the `Trail` of the batch that it reads.
    trail: Any = None
    # These hold data that was read for earlier batches.
    shelves: tuple[Shelf, ...] = ()

    def __init__(self, dataset: Any, backend: Backend, *, needs_length: bool = True) -> None:
        has_length = hasattr(dataset, "__len__") or is_zarr(dataset) or not needs_length
        is_indexable = has_length and hasattr(dataset, "__getitem__")
        if not is_indexable or isinstance(dataset, str | bytes | type):
            raise ConfigError(
                f"A {type(dataset).__name__} is not a dataset that can be read by id. Pass an "
                "object with __len__ and __getitem__, an array, or a dict of arrays. Give an "
                "iterable to the loader as evenfeed.Stream(dataset)."
            )
        self.dataset = dataset
        columns = backend.columns(dataset)
        self.has_columns = columns is not None
        self._is_columns = columns is dataset
        self.gathers = self.has_columns or isinstance(dataset, BatchDataset)
        self._backend = backend
        self._reads_many = isinstance(dataset, BatchDataset) or backend.reads_many(dataset)
        self.builds_batches = builds_batches(dataset)
        self._renumberings: tuple[Callable[[Ids], Array], ...] = ()

    def __len__(self) -> int:
        if self.has_columns:
            return count_rows(self._backend.columns(self.dataset))
        return len(self.dataset)

    def length(self) -> int | None:
        """A dataset that a sampler indexes need not have one."""
        return len(self) if self.has_columns else length_of(self.dataset)

    @property
    def runs_callers_code(self) -> bool:
        """Whether reading may start threads or open connections, after which a fork is unsafe."""
        columns = self._backend.columns(self.dataset) if self.has_columns else (self.dataset,)
        kinds: set[type] = set()
        _map_columns(lambda column: kinds.add(type(column)), columns)
        return any(kind.__module__ not in ("builtins", "numpy", "torch") for kind in kinds)

    def through(self, renumber: Callable[[Ids], Array]) -> "Reader":
        """A reader for other ids, which `renumber` turns into the keys of this one."""
        return self._with(_renumberings=(renumber, *self._renumberings))

    def sample_by_sample(self) -> "Reader":
        """A reader that uses neither a gather nor `__getitems__`."""
        return self._with(gathers=False, builds_batches=False, _reads_many=False)

    def without_columns(self) -> "Reader":
        """A reader that gives the dataset itself each key, whatever that is."""
        return self._with(gathers=False, has_columns=False)

    def _with(self, **changes: Any) -> "Reader":
        reader = copy.copy(self)
        vars(reader).update(changes)
        return reader

    def for_rows(self, epochs: Ids | int, draws: Ids) -> "Reader":
        """The reader for the ids that have these draws, if a sample depends on more than its id."""
        return self

    def with_trail(self, trail: Any) -> "Reader":
        return self._with(trail=trail)

    def origins_of(self, ids: Ids) -> dict[int, list[tuple[str, int]]]:
        """For each id that is a scan's, the file and the row there of each of its samples."""
        return {}

    def read_ahead(self, ids: Ids) -> None:
        """These ids will be read soon."""

    def sources_of(self, ids: Ids) -> list[Any] | None:
        """In a mixture, the name of each id's source."""
        return None

    def gather(self, ids: Ids, allocate: Allocate) -> Any:
        """A collated batch, straight from the dataset's columns."""
        backend = self._backend
        indices = self._indices(ids)
        if not self.has_columns:
            return _map_columns(backend.adopt, self.dataset.gather(indices, allocate))
        columns = self.dataset if self._is_columns else backend.columns(self.dataset)
        return _gather_columns(backend, columns, indices, allocate)

    def read_whole(self, ids: Ids, reseed: Reseed | None) -> Any:
        """One call of `__getitems__`, which may pad or pair its samples, so it is seeded once."""
        if reseed is not None:
            reseed(0)
        return self._read_many(ids)

    def read(
        self,
        ids: Ids,
        progress: Progress,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        """A list of samples, or the whole batch if the dataset's `__getitems__` builds its own."""
        if not self._reads_many:
            return self._read_each(ids, progress, reseed, staging)
        if reseed is None and len(ids) > 1:
            return self._read_many(ids)
        samples = []
        for row in progress.follow(ids):
            if reseed is not None:
                reseed(row)
            one = self._read_many(ids[row : row + 1])
            if len(ids) == 1:
                return one
            if reseed is not None and not is_sample_list(one, 1):
                # The dataset builds whole batches, so no single sample is being read.
                reseed(0)
                progress.enter(Stage.READING)
                return self._read_many(ids)
            samples.append(one[0])
        return samples

    def _indices(self, ids: Ids) -> Ids:
        for renumber in self._renumberings:
            ids = renumber(ids)
        return ids

    def _read_each(
        self, ids: Ids, progress: Progress, reseed: Reseed | None, staging: Staging | None
    ) -> list[Any]:
        dataset = self.dataset
        indices = self._indices(ids).tolist()
        try:
            if self.has_columns:
                columns = self._backend.columns(dataset)
                return [read_row(columns, indices[row]) for row in progress.follow(ids)]
            if reseed is None and staging is None:
                return progress.read_each(ids, dataset, indices)
            take = staging.take if staging else lambda sample: sample
            samples = []
            for row in progress.follow(ids):
                if reseed is not None:
                    reseed(row)
                samples.append(take(dataset[indices[row]]))
            return samples
        except Exception as error:
            if not is_samples_fault(error):
                raise
            raise failure("Reading", [progress.sample], error, can_skip=True) from error

    def _read_many(self, ids: Ids) -> Any:
        try:
            if isinstance(self.dataset, BatchDataset):
                batch = self.gather(ids, np.empty)
                return [{key: batch[key][row] for key in batch} for row in range(len(ids))]
            return self.dataset.__getitems__(self._indices(ids).tolist())
        except Exception as error:
            if not is_samples_fault(error):
                raise
            if len(ids) > 1:
                # This raises for the sample at fault, if it is a single one.
                for row in range(len(ids)):
                    self._read_many(ids[row : row + 1])
            raise failure("Reading", ids.tolist(), error, can_skip=True) from error


def length_of(sized: Any) -> int | None:
    """Samplers and datasets say that they have no length by raising all kinds of errors."""
    try:
        return len(sized)
    except Exception:
        return None


def is_sample_list(samples: Any, rows: int) -> bool:
    """Whether `__getitems__` returned one sample per id rather than a finished batch."""
    return isinstance(samples, (list, tuple)) and len(samples) == rows


def failure(
    action: str, ids: list[int], error: Exception, *, can_skip: bool = False
) -> SampleError:
    shown = shown_ids(ids)
    subject = f"sample {shown}" if len(ids) == 1 else f"samples {shown}"
    message = (
        f"{action} {subject} raised {type(error).__name__}: {error}\n"
        "The loader stays at this batch. Fix the cause and iterate again, or move on with "
        "set_epoch."
    )
    if any(sign in str(error) for sign in _SIGNS_OF_CUDA_IN_A_FORK):
        message += (
            ' A forked worker cannot use CUDA. Pass multiprocessing_context="spawn" or '
            'worker_type="thread", or keep the data on the CPU.'
        )
    elif can_skip and len(ids) == 1:
        message += ' on_error="skip" would leave the sample out.'
    return SampleError(message, tuple(ids))


def call_on_batch(name: str, call: Callable[[], Any], ids: Callable[[], Ids]) -> Any:
    """Run one of the caller's functions, and name it and the batch's samples if it fails."""
    try:
        return call()
    except EvenfeedError:
        # evenfeed's own functions have named the cause already.
        raise
    except Exception as error:
        distinct = list(dict.fromkeys(ids().tolist()))
        raise failure(f"{name} on", distinct, error) from error


def read_row(columns: Any, index: int) -> Any:
    """One sample, copied so that a transform that works in place cannot edit the dataset."""

    def read(column: Any) -> Any:
        value = cell(column, index)
        if isinstance(value, np.ndarray):
            # HDF5 may store big-endian numbers, which no framework takes.
            native = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
            return np.array(value, native, subok=np.ma.isMaskedArray(value))
        return value.clone() if hasattr(value, "clone") else value

    row = _map_columns(read, columns)
    return tuple(row) if isinstance(columns, tuple) else row


def _gather_columns(backend: Backend, columns: Any, indices: Ids, allocate: Allocate) -> Any:
    """As `_map_columns` would, whose calls cost as much as gathering a small batch does."""
    if not isinstance(columns, dict):
        return _map_columns(lambda column: backend.gather(column, indices, allocate), columns)
    batch = {}
    for key, column in columns.items():
        if isinstance(column, dict):
            batch[key] = _gather_columns(backend, column, indices, allocate)
        else:
            batch[key] = backend.gather(column, indices, allocate)
    return batch


def _map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    """Apply `function` to each column. A tuple of columns comes back as a list, as in PyTorch."""
    if isinstance(columns, tuple):
        return [function(column) for column in columns]
    if isinstance(columns, dict):
        return {
            key: _map_columns(function, item) if isinstance(item, dict) else function(item)
            for key, item in columns.items()
        }
    return function(columns)


def count_rows(columns: Any) -> int:
    lengths = dict(_column_lengths(columns, "dataset"))
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ConfigError(
            f"The dataset's columns differ in length: {listed}. Give each one row per sample."
        )
    return next(iter(lengths.values()), 0)


def _column_lengths(columns: Any, path: str) -> Iterator[tuple[str, int]]:
    is_list = isinstance(columns, Sequence) and not isinstance(columns, str | bytes)
    if isinstance(columns, dict):
        for key, item in columns.items():
            yield from _column_lengths(item, f"{path}[{key!r}]")
    elif isinstance(columns, tuple) and path == "dataset":
        for i, item in enumerate(columns):
            yield from _column_lengths(item, f"{path}[{i}]")
    elif is_list:
        yield path, len(columns)
    elif getattr(columns, "ndim", 0) > 0:
        # A Zarr array has no length.
        yield path, columns.shape[0]
    else:
        raise ConfigError(
            f"{path} is a {type(columns).__name__}, not an array or list with one row per sample. "
            "If the dataset is a dict of splits, pass one of them."
        )
