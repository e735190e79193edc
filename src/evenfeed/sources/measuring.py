"""Counts the tokens of documents in parts, in worker processes if that takes long."""

import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine import open_engine
from evenfeed.engine.base import Job, Made, Producer, WorkerOptions
from evenfeed.engine.progress import Costs, Progress
from evenfeed.engine.resources import cores_of_rank
from evenfeed.sources.documents import Documents
from evenfeed.sources.files.cache import read_table, write_table
from evenfeed.sources.tokenizing import Document
from evenfeed.util.arrays import Allocate, Array, Ids, segment_of, starts_of
from evenfeed.util.progress import QUIET_SECONDS, Bar

LENGTH = np.dtype(np.uint32)
# This is the length of a document that could not be read.
FAILED = np.iinfo(LENGTH).max
# A measurement is a length, to which these are added for a loss mask and for carried values.
MASKED = 1 << 31
CARRYING = 1 << 30
PART_DOCUMENTS = 4096

_READ_AT_ONCE = 256
# A document's pixels may take many megabytes.
_CARRYING_READ_AT_ONCE = 4
_SECONDS_WORTH_WORKERS = 3.0


class Part(NamedTuple):
    """Documents that one process measures in one go."""

    places: range | Ids
    name: str | None = None  # The measurements are cached under this name, if there is one.


def measure(documents: Documents, places: range | Ids) -> tuple[Array, str]:
    """The measurements, none of which is cached, and the first error if some are `FAILED`."""
    starts = range(0, len(places), PART_DOCUMENTS)
    parts = [Part(places[start : start + PART_DOCUMENTS]) for start in starts]
    found = list(_Measuring(documents, parts).results())
    error = next((error for _, _, error in found if error), "")
    return np.concatenate([measured for _, measured, _ in found]), error


def measure_together(documents: Documents, parts: list[Part]) -> Iterator[tuple[Part, Array]]:
    """Ranks that start together take the parts in different orders, and so share the work."""
    shuffler = random.Random()
    starts = starts_of(documents.blocks.sizes)
    blocks = segment_of(starts, np.array([part.places[0] for part in parts], np.int64))
    # A block may have many parts. Only a few blocks are in use at a time, so each is fetched once.
    waves = np.array(shuffler.sample(range(len(starts)), len(starts))) // cores_of_rank()
    turns = np.argsort(waves[blocks] + [shuffler.random() for _ in parts])
    for part, measured, _ in _Measuring(documents, [parts[turn] for turn in turns]).results():
        yield part, measured


class _Measuring(Producer):
    owner = "Packed"

    def __init__(self, documents: Documents, parts: list[Part]) -> None:
        self._documents = documents
        self._parts = parts

    def results(self) -> Iterator[tuple[Part, Array, str]]:
        count = sum(len(part.places) for part in self._parts)
        bar = Bar(f"Measuring {count:,} documents", count, delay=QUIET_SECONDS)
        done = 0
        began = time.monotonic()
        engine = None
        try:
            for turn, part in enumerate(self._parts):
                seconds_left = (time.monotonic() - began) / max(done, 1) * (count - done)
                if engine is None and done and seconds_left > _SECONDS_WORTH_WORKERS:
                    engine = self._open_engine()
                measured, error = self._measure(part) if engine is None else engine.get(turn)
                # A copy frees the worker's memory.
                yield part, np.array(measured), error
                done += len(part.places)
                bar.update(len(part.places))
        finally:
            bar.close()
            if engine is not None:
                engine.close()

    def _open_engine(self) -> Any:
        import multiprocessing

        cores = cores_of_rank()
        workers = 0 if cores == 1 or multiprocessing.current_process().daemon else cores
        options = WorkerOptions(range(workers), 1, "process", None, None, None, None, None, {})
        return open_engine(self, options, Costs())

    def _measure(self, part: Part) -> tuple[Array, str]:
        if part.name is None:
            return _measure(self._documents, part.places)

        def make(sink: Any) -> None:
            write_table(sink, {}, _measure(self._documents, part.places)[0])

        return read_table(self._documents.cache.get(part.name, make))[1], ""

    def start(self, worker: int, workers: int, first: Job, *, in_process: bool) -> None:
        pass

    def make(self, job: Job, allocate: Allocate, progress: Progress) -> Made:
        return Made(*self._measure(self._parts[job]))

    def after(self, job: Job) -> Job | None:
        return job + 1 if job + 1 < len(self._parts) else None

    def describe(self, job: Job, *, with_ids: bool = False) -> str:
        return f"the lengths of the documents from {self._parts[job].places[0]}"


def _measure(documents: Documents, places: range | Ids) -> tuple[Array, str]:
    measured = []
    error = ""
    at_once = _CARRYING_READ_AT_ONCE if documents.tokenizing.carry else _READ_AT_ONCE
    for start in range(0, len(places), at_once):
        for result in documents.try_each(np.array(places[start : start + at_once])):
            if isinstance(result, Document):
                length = documents.tokenizing.own_length(result)
                if result.carried and result.has_joined_values:
                    length += CARRYING
                measured.append(length + MASKED * result.has_loss_mask)
            else:
                measured.append(FAILED)
                error = error or str(result)
    return np.array(measured, LENGTH), error
