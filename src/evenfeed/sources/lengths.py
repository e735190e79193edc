"""The lengths of the documents that `Packed` packs. They are measured once, in parallel."""

import copy
import logging
import os
import random
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from evenfeed.arrays import Allocate, Array, Ids
from evenfeed.bar import Bar
from evenfeed.engine import open_engine
from evenfeed.engine.base import Job, MachineBound, Made, Producer, WorkerOptions
from evenfeed.engine.progress import Costs, Progress
from evenfeed.engine.resources import cores_of_rank
from evenfeed.errors import ConfigError
from evenfeed.plan.seeds import digest
from evenfeed.sources.documents import Document, Documents
from evenfeed.sources.files.base import FileDataset
from evenfeed.sources.files.cache import Cache, name_of, read_table, write_table

LENGTH = np.dtype(np.uint32)
# This is the length of a document that could not be read.
FAILED = np.iinfo(LENGTH).max

_PART_DOCUMENTS = 4096
_READ_AT_ONCE = 256
_PROBES = 8
# Documents that are read together cost little more than one, since they share a block.
_NEIGHBOURS = 16
_MOST_VERSIONS = 16
_SECONDS_WORTH_WORKERS = 3.0
_ALL = name_of("all")

_log = logging.getLogger("evenfeed")


def cut_after(sizes: Ids, is_enough: Callable[[int, int], bool]) -> Ids:
    """Joins neighbouring blocks until `is_enough(first, stop)`. Returns the groups' bounds."""
    bounds = [0]
    for stop in np.cumsum(sizes).tolist():
        if is_enough(bounds[-1], stop):
            bounds.append(stop)
    total = int(sizes.sum())
    # What is left over joins the last group.
    return np.array([*(bounds[:-1] or bounds), total], np.int64)


class Lengths(MachineBound):
    """The length at each place. Those of files are measured once, cached, and then mapped."""

    def __init__(self, documents: Documents, given: Array | None) -> None:
        self._documents = documents
        self._cache: Cache | None = None
        self._values: Array | None
        if given is not None:
            self.remedy = "Correct lengths=, or leave it out."
            facts, self._values = {"digest": digest(given), "failures": ""}, given
        elif documents.files is None:
            self.remedy = "Make its tokens the same each time."
            facts, self._values = _measure_all(documents, None)
        else:
            self._cache = _find_cache(documents, documents.files)
            self.remedy = (
                f"To measure again, remove {self._cache.folder}. A state from the middle of an "
                "epoch will not fit the new rows."
            )
            facts, self._values = _load(documents, self._cache)
        self.digest: str = facts["digest"]
        if facts["failures"]:
            _log.warning(
                '%s\nEach has a row of its own. If it fails again, on_error="skip" leaves it out.',
                facts["failures"],
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_values": None if self._cache else self._values}

    def for_other_machine(self) -> "Lengths":
        """Without the cache, that machine would measure every document again."""
        if self._cache is None:
            return self
        lengths = copy.copy(self)
        vars(lengths).update(_cache=None, _values=self.values)
        return lengths

    @property
    def values(self) -> Array:
        if self._values is None:
            assert self._cache is not None
            self._values = _load(self._documents, self._cache)[1]
        return self._values


def _find_cache(documents: Documents, files: FileDataset) -> Cache:
    """A function cannot be compared with an earlier one, so what it gives is compared."""
    key = [files.cache_key, documents.blocks.name, documents.key]
    if documents.are_as_stored:
        return Cache(os.path.join(files.index_cache.folder, name_of(*key)))
    first = _read_each(documents, np.arange(min(_PROBES, documents.count)))
    key += [digest(each.tokens.astype(np.int64)) for each in first if isinstance(each, Document)]
    for _ in range(_MOST_VERSIONS):
        cache = Cache(os.path.join(files.index_cache.folder, name_of(*key)))
        is_new = cache.find(_ALL) is None
        facts, lengths = _load(documents, cache)
        places = np.array(facts["probes"])
        found = _lengths_of(_read_each(documents, places))
        if ((found == lengths[places]) | (found == FAILED)).all():
            return cache
        if is_new:
            break
        key.append(found.tolist())
    raise ConfigError("tokens= gives other tokens each time. Make it deterministic.")


def _load(documents: Documents, cache: Cache) -> tuple[dict[str, Any], Array]:
    entry = cache.find(_ALL)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the parts.
        measured = _measure_all(documents, cache)
        entry = cache.get(_ALL, lambda sink: write_table(sink, *measured))
    return read_table(entry)


def _measure_all(documents: Documents, cache: Cache | None) -> tuple[dict[str, Any], Array]:
    """Facts about the lengths, and the lengths. `cache` keeps each part as it is done."""
    _require_some_tokens(documents)
    parts = list(_Measuring(documents, cache).in_order())
    lengths = np.concatenate([lengths for lengths, _ in parts])
    error = next((error for _, error in parts if error), "")
    failed = int((lengths == FAILED).sum())
    # A few failures are the documents' fault, and many are the fault of `tokens`.
    if failed > len(lengths) / 2:
        if cache is not None:
            shutil.rmtree(cache.folder, ignore_errors=True)
        raise ConfigError(f"Most documents give no tokens. {error}")
    failures = error and f"{failed:,} document(s) gave no tokens when they were measured. {error}"
    return {"digest": digest(lengths), "failures": failures, "probes": _probes(lengths)}, lengths


def _require_some_tokens(documents: Documents) -> None:
    """This reports a wrong `tokens` at once, rather than after all documents have failed."""
    for place in np.linspace(0, documents.count - 1, 2 * _PROBES).astype(np.int64):
        [result] = _read_each(documents, np.array([place]))
        if isinstance(result, Document):
            return
        error = result
    raise ConfigError(f"Most documents give no tokens. {error}") from error


def _probes(lengths: Array) -> list[int]:
    """The longest document shows a change in truncation, and the empty ones a change of filter."""
    longest = int(np.argmax(np.where(lengths == FAILED, 0, lengths)))
    stretches = np.array_split(np.flatnonzero(lengths == 0), _PROBES)
    return [longest, *np.concatenate([empty[:_NEIGHBOURS] for empty in stretches]).tolist()]


class _Measuring(Producer):
    """Measures the documents in parts, in worker processes if that takes long."""

    owner = "Packed"

    def __init__(self, documents: Documents, cache: Cache | None) -> None:
        self._documents = documents
        self._cache = cache
        if documents.files is None:
            self._bounds = np.array([*range(0, documents.count, _PART_DOCUMENTS), documents.count])
        else:
            sizes = documents.blocks.sizes
            self._bounds = cut_after(sizes, lambda first, stop: stop - first >= _PART_DOCUMENTS)
        # Ranks that start together take the parts in different orders, and so share the work.
        count = len(self._bounds) - 1
        self._turns = random.Random().sample(range(count), count) if cache else list(range(count))

    def in_order(self) -> Iterator[tuple[Array, str]]:
        count = len(self._turns)
        bar = Bar(f"Measuring {self._documents.count:,} documents", count)
        found = {}
        began = time.monotonic()
        engine = None
        try:
            for turn, part in enumerate(self._turns):
                seconds_left = (time.monotonic() - began) / max(turn, 1) * (count - turn)
                if engine is None and seconds_left > _SECONDS_WORTH_WORKERS:
                    engine = self._open_engine()
                lengths, error = self._measure(part) if engine is None else engine.get(turn)
                # A copy frees the worker's memory.
                found[part] = np.array(lengths), error
                bar.show(turn + 1)
        finally:
            if engine is not None:
                engine.close()
        return (found[part] for part in range(count))

    def _open_engine(self) -> Any:
        import multiprocessing

        cores = cores_of_rank()
        workers = 0 if cores == 1 or multiprocessing.current_process().daemon else cores
        options = WorkerOptions(range(workers), 1, "process", None, None, None, None, None, {})
        return open_engine(self, options, Costs())

    def _measure(self, part: int) -> tuple[Array, str]:
        measure = partial(_measure, self._documents, *self._bounds[part : part + 2])
        if self._cache is None:
            return measure()

        def make(sink: Any) -> None:
            lengths, error = measure()
            write_table(sink, {"error": error}, lengths)

        facts, lengths = read_table(self._cache.get(name_of(part), make))
        return lengths, facts["error"]

    def start(self, worker: int, workers: int, first: Job, *, in_process: bool) -> None:
        pass

    def make(self, job: Job, allocate: Allocate, progress: Progress) -> Made:
        return Made(*self._measure(self._turns[job]))

    def after(self, job: Job) -> Job | None:
        return job + 1 if job + 1 < len(self._turns) else None

    def describe(self, job: Job, *, with_ids: bool = False) -> str:
        return f"the lengths of the documents from {self._bounds[self._turns[job]]}"


def _measure(documents: Documents, first: int, stop: int) -> tuple[Array, str]:
    """The lengths, and the first error if some are `FAILED`."""
    lengths = []
    error = ""
    for start in range(first, stop, _READ_AT_ONCE):
        results = _read_each(documents, np.arange(start, min(start + _READ_AT_ONCE, stop)))
        lengths.append(_lengths_of(results))
        error = error or next((str(each) for each in results if isinstance(each, ValueError)), "")
    return np.concatenate(lengths), error


def _lengths_of(results: list[Document | ValueError]) -> Array:
    lengths = [len(each.tokens) if isinstance(each, Document) else FAILED for each in results]
    return np.array(lengths, LENGTH)


def _read_each(documents: Documents, places: Ids) -> list[Document | ValueError]:
    try:
        return [*documents.read(places)]
    except ConfigError:
        # This is a ValueError too, but a fault of the files rather than of one document.
        raise
    except ValueError as error:
        if len(places) == 1:
            return [error]
    return [_read_each(documents, one)[0] for one in places.reshape(-1, 1)]
