"""Makes jobs of a plan's batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.engine.base import Job
from evenfeed.feed import Wants
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.indexed.fetcher import Steps
from evenfeed.indexed.guide import Guide
from evenfeed.indexed.run import EpochSteps
from evenfeed.plan.plan import BatchRecord, Plan, constant
from evenfeed.plan.replacements import Replacements
from evenfeed.sources.base import Source
from evenfeed.sources.scan.anchors import Trail
from evenfeed.util.arrays import Ids


class _Sent(NamedTuple):
    """What a worker process cannot work out for a job, or only at great cost."""

    ids_and_draws: tuple[Ids, Ids] | None
    trail: Trail | None


class PlanSteps(EpochSteps):
    """A job is a batch's `(epoch, index)`, from which each worker computes the ids itself.

    On its way to a worker process, it may gain a `_Sent` as a third item.
    """

    def __init__(self, plan: Plan, source: Source, config: Config, guide: Guide | None) -> None:
        assert config.augmentation_seed is not None
        self.plan = plan
        self.crosses_epochs = config.persistent_workers and not plan.order.is_costly
        if not plan.batching.epochs_differ:
            self.batches = plan.batches_in(plan.origin.epoch)
        elif config.last_batch == "drop":
            # The next epoch may fill no bucket, and so have no first job.
            self.crosses_epochs = False
        self._guide = guide
        self._sends = plan.order.is_costly or guide is not None
        self._seed = config.augmentation_seed
        self._replacements = Replacements(plan) if config.replaces else None
        self._opening: tuple[Source, Backend] = (source, config.backend.on_host())

    def __getstate__(self) -> dict[str, Any]:
        """A worker has the open reader, and needs no source."""
        return {**self.__dict__, "_opening": None, "_guide": None}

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
        if self.plan.has_batch(epoch, index + 1):
            return epoch, index + 1
        return epoch + 1, 0

    def for_process(self, job: Job) -> Job:
        return (*job, self._sent_with(job)) if self._sends else job

    def _sent_with(self, job: Job) -> _Sent:
        if len(job) > 2:
            sent: _Sent = job[2]
            return sent
        rows = self.plan.ids_and_draws(*job) if self.plan.order.is_costly else None
        if self._guide is None:
            return _Sent(rows, None)
        return _Sent(rows, self._guide.trail_for(self.plan.ids_and_draws(*job)[0]))

    def learn(self, trail: Trail) -> None:
        assert self._guide is not None
        self._guide.learn(trail)

    def upcoming_ids(self, job: Job) -> Ids | None:
        if self.plan.layout.lookahead and not _has_rows(job):
            return self.plan.upcoming_ids(*job[:2])
        return None

    def record(self, job: Job) -> BatchRecord:
        record = self.plan.record(job[0], job[1], self._seed)
        if _has_rows(job):
            return record._replace(ids_and_draws=constant(*job[2].ids_and_draws))
        return record

    def rows(self, job: Job, reader: Reader) -> tuple[Reader, Ids, Ids]:
        if not self._sends:
            return reader, *self.plan.ids_and_draws(*job)
        rows, trail = self._sent_with(job)
        ids, draws = rows or self.plan.ids_and_draws(*job[:2])
        return reader if trail is None else reader.with_trail(trail), ids, draws

    def replacements(self, job: Job) -> Callable[[int, int], Iterator[int]] | None:
        if self._replacements is None:
            return None
        step, _ = self.plan.step_of(*job[:2])
        return self._replacements.in_step(job[0], step)

    def substitutes(self, job: Job, reader: Reader) -> Iterator[tuple[int, int]]:
        """These can be read by this rank, and are of the batch's bucket."""
        epoch, index = job[:2]
        step, _ = self.plan.step_of(epoch, index)
        span = self.plan.span(epoch, step)
        sharding = self.plan.sharding
        is_bucketed = self.plan.batching.assigned is not None
        if is_bucketed and not sharding.fixes_step_size:
            ids, draws = self.plan.order.ids_and_draws(epoch, sharding.step_positions(span))
            yield from zip(ids.tolist(), draws.tolist(), strict=True)
        whole = self.plan.from_start()
        batches = whole.batches_in(epoch)

        def of_earlier_batch(back: int) -> list[tuple[int, int]]:
            record = whole.record(epoch, (index - back) % batches)
            if is_bucketed and record.spec != span.spec:
                return []
            ids, draws = record.ids_and_draws()
            return list(zip(ids.tolist(), draws.tolist(), strict=True))

        if self.plan.order.has_scans:
            # A scan can only be read on, so the rows that come next are the nearest.
            for ahead in range(1, batches):
                yield from of_earlier_batch(-ahead)
        # The batches before this one have just been read, so they are likely to work. A damaged
        # block may span many of them, so one sample is first tried ever further back.
        for power in range(batches.bit_length()):
            yield from of_earlier_batch(2**power)[:1]
        for back in range(batches):
            yield from of_earlier_batch(back)


def _has_rows(job: Job) -> bool:
    return len(job) > 2 and job[2].ids_and_draws is not None
