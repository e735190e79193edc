"""The lengths of the documents that `Packed` packs. They are measured once, in parallel."""

import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from evenfeed.arrays import Allocate, Array, Ids
from evenfeed.bar import Bar
from evenfeed.engine import open_engine
from evenfeed.engine.base import Job, Made, Producer, WorkerOptions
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
_MOST_VERSIONS = 16
_SECONDS_WORTH_WORKERS = 3.0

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


class Lengths:
    """The length at each place. Those of files are measured once, cached, and then mapped."""

    def __init__(self, documents: Documents, given: Array | None) -> None:
        self._documents = documents
        self._values = given
        self._cache: Cache | None = None
        self.source = "that lengths= gives"
        if given is None and documents.files is not None:
            facts = self._find_in_cache(documents.files)
        else:
            facts = {"failures": ""}
            if given is None:
                self.source = "that were measured. Tokens must be the same each time"
                parts = list(_Measuring(documents, None).in_order())
                self._values = np.concatenate([lengths for lengths, _ in parts])
                facts = _facts(self._values, [error for _, error in parts])
            facts["digest"] = digest(self.values)
        self.digest: str = facts["digest"]
        if facts["failures"]:
            _log.warning(
                '%s\nEach has a row of its own, which fails unless on_error="skip".',
                facts["failures"],
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_values": None if self._cache else self._values}

    @property
    def values(self) -> Array:
        if self._values is None:
            self._values = self._load()[1]
        return self._values

    def _find_in_cache(self, files: FileDataset) -> dict[str, Any]:
        """A function cannot be compared with an earlier one, so what it gives is compared."""
        documents = self._documents
        key = [files.cache_key, documents.blocks.name, documents.key]
        if not documents.are_as_stored:
            key += [self._probe(place) for place in range(min(_PROBES, documents.count))]
        for _ in range(_MOST_VERSIONS):
            folder = os.path.join(files.index_cache.folder, name_of(*key))
            self._cache = Cache(folder)
            self.source = f"that were measured. If tokens= has changed, remove {folder}"
            is_new = self._cache.find(name_of("all")) is None
            facts, self._values = self._load()
            # The longest document shows a change in how the function truncates.
            found = None if documents.are_as_stored else self._probe(facts["longest"])
            if found is None or found[0] == self._values[facts["longest"]]:
                return facts
            if is_new:
                break
            key.append(found)
        raise ConfigError("tokens= gives other tokens each time. Make it deterministic.")

    def _probe(self, place: int) -> tuple[int, str] | None:
        [result] = _read_each(self._documents, range(place, place + 1))
        if isinstance(result, ValueError):
            return None
        return len(result.tokens), digest(result.tokens.astype(np.int64))

    def _load(self) -> tuple[dict[str, Any], Array]:
        def make(sink: Any) -> None:
            write_table(sink, _facts(lengths, errors) | {"digest": digest(lengths)}, lengths)

        assert self._cache is not None
        name = name_of("all")
        if (entry := self._cache.find(name)) is None:
            # No lock is held meanwhile, so that ranks which start together share the parts.
            parts = list(_Measuring(self._documents, self._cache).in_order())
            lengths = np.concatenate([lengths for lengths, _ in parts])
            errors = [error for _, error in parts]
            entry = self._cache.get(name, make)
        return read_table(entry)


def _facts(lengths: Array, errors: list[str]) -> dict[str, Any]:
    has_failed = lengths == FAILED
    failures = ""
    if has_failed.any():
        first = next(filter(None, errors))
        failures = f"{has_failed.sum():,} document(s) give no tokens. {first}"
    return {"failures": failures, "longest": int(np.argmax(np.where(has_failed, 0, lengths)))}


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
        options = WorkerOptions(range(workers), 1, "process", None, None, None, None, None)
        return open_engine(self, options, Costs())

    def _measure(self, part: int) -> tuple[Array, str]:
        measure = partial(_measure, self._documents, range(*self._bounds[part : part + 2]))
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


def _measure(documents: Documents, places: range) -> tuple[Array, str]:
    """The lengths, and the first error if some are `FAILED`."""
    lengths: list[int] = []
    errors: list[ValueError] = []
    for first in range(0, len(places), _READ_AT_ONCE):
        for result in _read_each(documents, places[first : first + _READ_AT_ONCE]):
            if isinstance(result, ValueError):
                errors.append(result)
            lengths.append(FAILED if isinstance(result, ValueError) else len(result.tokens))
        # A few failures are the documents' fault, and many are the fault of `tokens`.
        if len(errors) > max(len(lengths), min(_READ_AT_ONCE, documents.count)) // 2:
            raise ConfigError(f"Most documents give no tokens. {errors[0]}") from errors[0]
    return np.array(lengths, LENGTH), str(errors[0]) if errors else ""


def _read_each(documents: Documents, places: range) -> list[Document | ValueError]:
    try:
        return [*documents.read(np.array(places))]
    except ConfigError:
        raise
    except ValueError as error:
        if len(places) == 1:
            return [error]
    return [_read_each(documents, range(place, place + 1))[0] for place in places]
