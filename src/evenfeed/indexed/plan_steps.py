"""Makes jobs of a plan's batches."""

from collections.abc import Iterator
from typing import Any

from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.engine.base import Job
from evenfeed.feed import Wants
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.indexed.fetcher import Steps
from evenfeed.indexed.run import EpochSteps
from evenfeed.plan.order import BucketOrder
from evenfeed.plan.plan import BatchRecord, Plan, constant
from evenfeed.sources.base import Source
from evenfeed.util.arrays import Ids


class PlanSteps(EpochSteps):
    """A job is a batch's `(epoch, index)`, from which each worker computes the ids itself.

    If the order is too costly for that, the ids and draws go to a worker process as a third item.
    """

    def __init__(self, plan: Plan, source: Source, config: Config) -> None:
        assert config.augmentation_seed is not None
        self.plan = plan
        self.batches = plan.batches_in(plan.origin.epoch)
        self.crosses_epochs = config.persistent_workers and not plan.order.is_costly
        self._seed = config.augmentation_seed
        self._opening: tuple[Source, Backend] = (source, config.backend.on_host())

    def __getstate__(self) -> dict[str, Any]:
        """A worker has the open reader, and needs no source."""
        return {**self.__dict__, "_opening": None}

    def open(self) -> Reader:
        source, backend = self._opening
        return source.open(self.plan.order.as_laid_out, backend)

    def can_replace(self, other: Steps) -> bool:
        return isinstance(other, PlanSteps) and other.plan is self.plan

    def job(self, at: Cursor, wants: Wants) -> tuple[Job, BatchRecord, Cursor]:
        job = at[:2]
        record = self.plan.record(at.epoch, at.index, self._seed)
        return job, record, Cursor(*self.after(job), at.origin, at.extra)

    def after(self, job: Job) -> tuple[int, int]:
        epoch, index = job
        if index + 1 < self.plan.batches_in(epoch):
            return epoch, index + 1
        return epoch + 1, 0

    def for_process(self, job: Job) -> Job:
        if self.plan.order.is_costly:
            return (*job, self.plan.ids_and_draws(*job))
        return job

    def upcoming_ids(self, job: Job) -> Ids | None:
        if self.plan.layout.lookahead and len(job) == 2:
            return self.plan.upcoming_ids(*job)
        return None

    def record(self, job: Job) -> BatchRecord:
        record = self.plan.record(job[0], job[1], self._seed)
        if len(job) > 2:
            return record._replace(ids_and_draws=constant(*job[2]))
        return record

    def rows(self, job: Job, reader: Reader) -> tuple[Reader, Ids, Ids]:
        ids, draws = job[2] if len(job) > 2 else self.plan.ids_and_draws(*job)
        return reader, ids, draws

    def substitutes(self, job: Job, reader: Reader) -> Iterator[tuple[int, int]]:
        """These can be read by this rank, and are of the batch's bucket."""
        epoch, index = job[:2]
        step, _ = self.plan.step_of(epoch, index)
        spec = self.plan.span(epoch, step).spec
        is_bucketed = isinstance(self.plan.order, BucketOrder)
        if is_bucketed:
            yield from ((id, id) for id in self.plan.step_ids(epoch, step).tolist())
        whole = self.plan.from_start()
        batches = whole.batches_in(epoch)

        def of_earlier_batch(back: int) -> list[tuple[int, int]]:
            record = whole.record(epoch, (index - back) % batches)
            if is_bucketed and record.spec != spec:
                return []
            ids, draws = record.ids_and_draws()
            return list(zip(ids.tolist(), draws.tolist(), strict=True))

        # The batches before this one have just been read, so they are likely to work. A damaged
        # block may span many of them, so one sample is first tried ever further back.
        for power in range(batches.bit_length()):
            yield from of_earlier_batch(2**power)[:1]
        for back in range(batches):
            yield from of_earlier_batch(back)
