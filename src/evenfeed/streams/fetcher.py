"""Makes the batches of one shard of a stream, each with the place that follows it."""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.config import Config
from evenfeed.engine.base import Made
from evenfeed.engine.progress import Costs, Progress, Stage
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Worker, set_torch_worker_info
from evenfeed.fetch.culprits import find_culprits
from evenfeed.fetch.generators import global_generators
from evenfeed.fetch.seeding import CallersSeeds, NoSeeding, PrivateGenerators, Seeding, T
from evenfeed.fetch.skipping import MOST_SUBSTITUTES_TRIED, first_line, none_to_fill_with
from evenfeed.fetcher import BaseFetcher, Rows, with_filler
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.step import Step, record_of
from evenfeed.streams.bare import BareReader
from evenfeed.streams.opener import Opening
from evenfeed.streams.parts import PartsReader
from evenfeed.streams.reader import Shard, ShardPlace, ShardReader
from evenfeed.streams.traces import Reading
from evenfeed.util.arrays import Allocate, Ids


class Report(NamedTuple):
    """What a reader has seen, by which the trainer finds a stream that is not repeatable."""

    first_sample: int = 0
    reading: Reading | None = None
    replay_differs: bool = False


class ShardEnd(NamedTuple):
    """What a `StreamFetcher` gives for a job past its last batch."""

    state: Any
    report: Report


class ShardBatch(NamedTuple):
    """What a `StreamFetcher` tells about a batch. The batch is None if all its samples failed."""

    ids: Ids
    real: int
    skipped: dict[int, str]
    shard: int = 0
    after: ShardPlace = ShardPlace()
    report: Report = Report()


class StreamFetcher(BaseFetcher):
    """The producer for one shard. A job is `(epoch, the batch's number in the shard)`.

    It keeps the stream open from one job to the next. Otherwise it opens the stream at
    `resume_point`, and reads on to the job's block. The trainer keeps that point up to date, so a
    replacement worker inherits a recent one.
    """

    is_sequential = True

    def __init__(self, config: Config, split: Split, shard: Shard) -> None:
        super().__init__(config, split)
        self.reuses_objects = config.collate_fn is not None
        self.shard = shard
        self.resume_point = (0, ShardPlace())
        self._reader: ShardReader | PartsReader | None = None
        self._next_number = 0
        self._worker_epoch: int | None = None
        self._searched: NoSeeding | None = None
        self._callers_seeds: CallersSeeds | None = None

    def job_at(self, epoch: int, cursor: ShardPlace) -> tuple[int, int]:
        if cursor.parts is not None:
            return epoch, cursor.block
        return epoch, cursor.block * self.shard.block_batches + cursor.batches

    def after(self, job: tuple[int, int]) -> tuple[int, int]:
        return job[0], job[1] + 1

    def describe(self, job: tuple[int, int], *, with_ids: bool = False) -> str:
        return f"batch {job[1]} of the stream's shard {self.shard.workers.rank} in epoch {job[0]}"

    def start(self, worker: int, workers: int, first: Any, *, in_process: bool) -> None:
        epoch, _ = first
        follows_caller = in_process and self.shard.source.is_bare
        if follows_caller and self._config.persistent_workers:
            # After a resume, the worker is set up as the one that it stands in for was.
            epoch = 0
        if in_process:
            self._enter_epoch(epoch)
        init = partial(self._backend.init_worker, Worker(worker, workers, self._worker_seed(epoch)))
        if follows_caller:
            self._callers_seeds = CallersSeeds(init)
        else:
            init()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def make(self, job: tuple[int, int], allocate: Allocate, progress: Progress) -> Made:
        epoch, number = job
        progress.enter(Stage.READING)
        try:
            reader = self._reader_at(epoch, number)
            samples, ids, after = reader.batch(number, progress)
        except BaseException:
            self.close()
            raise
        self._next_number = number + 1
        report = Report(reader.first_sample, reader.reading(), reader.replay_differs)
        if len(ids) < (self.shard.rows if self._config.last_batch == "drop" else 1):
            return Made(None, ShardEnd(reader.end.state if reader.end.ended else None, report))

        count = self._count_rows(len(ids))
        if count > len(ids):
            ids = np.resize(ids, count)
        batch, info = self._make_seeded(samples, Rows(epoch, ids, ids, allocate, progress))
        return Made(batch, ShardBatch(*info[:3], self.shard.workers.rank, after, report))

    def run_in_trainer(self) -> None:
        """The trainer may seed the generators even if the workers are threads."""
        self._seeding = Seeding(self._seed, borrowed=True)

    def finish_in_trainer(self, batch: Any, step: Step, costs: Costs) -> Any:
        """Transform and mask. A worker cannot know the step before the ranks have counted."""
        if self._config.batch_transform is not None:
            progress = Progress(costs)
            progress.enter(Stage.TRANSFORMING)
            rows = Rows(step.epoch, *record_of(step).ids_and_draws(), np.empty, progress, step)
            rank = self.shard.ranks.rank
            stage = Label.STREAM_BATCH_TRANSFORM.format(rank=rank, index=step.index)
            batch = self.run_seeded(partial(self.transform_batch, batch, rows), step.epoch, stage)
            progress.enter(Stage.IDLE)
        self.add_mask(batch, step)
        return batch

    def run_seeded(self, work: Callable[[], T], epoch: int, stage: str) -> T:
        if self._searched is not self._seeding:
            # The dataset's own generators are left alone: they may decide its order.
            self._seeding.find_owned(self._functions())
            self._searched = self._seeding
        return self._seeding.run_seeded(work, self._seed, epoch, stage, owned=True)

    def _worker_seed(self, epoch: int) -> int:
        if self.shard.source.is_bare:
            # Datasets find the seed that all workers share as `info.seed - info.id`.
            return (derive_key(self._seed, epoch, Label.WORKER) >> 2) + self.shard.workers.rank
        place = (self.shard.ranks.rank, self.shard.workers.rank)
        return derive_key(self._seed, epoch, *place, Label.WORKER) >> 2

    def _enter_epoch(self, epoch: int) -> None:
        """A worker that is kept gets the seed of a new one, as it would after a resume."""
        source = self.shard.source
        worker = Worker(*self.shard.workers_to_split, self._worker_seed(epoch))
        self._worker_epoch = epoch
        self._enter_process(worker, source.dataset)
        if source.is_bare:
            self._seeding = Seeding(self._seed, borrowed=True)
        if source.needs_worker_info:
            set_torch_worker_info(worker, source.dataset)
        if self._callers_seeds is not None:
            self._callers_seeds.enter_epoch(epoch)

    def _reader_at(self, epoch: int, number: int) -> ShardReader | PartsReader:
        """One that has not yet passed that batch."""
        reader = self._reader
        if reader is not None and reader.epoch == epoch and number >= self._next_number:
            return reader
        self.close()
        is_repeat = reader is not None and self._callers_seeds is not None
        if is_repeat or self._worker_epoch not in (None, epoch):
            self._enter_epoch(epoch)

        resume_epoch, cursor = self.resume_point
        start = self.job_at(resume_epoch, cursor._replace(batches=0))
        if resume_epoch != epoch or start[1] > number:
            cursor = ShardPlace()
        if cursor.parts is not None:
            self._reader = PartsReader(self.shard, epoch, cursor, partial(self._new_reader, epoch))
        else:
            self._reader = self._new_reader(epoch, self.shard)
            self._reader.open(cursor)
        return self._reader

    def _new_reader(self, epoch: int, shard: Shard) -> ShardReader:
        # A worker's own generators are the dataset's to use, and the trainer's are not.
        seeds = {generator.name: self._seed for generator in global_generators()}
        is_in_trainer = not self._config.num_workers
        run = PrivateGenerators(seeds, epoch, Label.READ).run if is_in_trainer else operator.call
        seed = self._seed
        if self._callers_seeds is not None:
            seed = self._callers_seeds.mixed_into(seed)
        reader_class = BareReader if shard.source.is_bare else ShardReader
        return reader_class(shard, epoch, self._seeding, seed, run)

    def _count_rows(self, real: int) -> int:
        # Shards cannot know each other's sizes, so only a step's one and only batch can be short.
        if self._config.last_batch == "short" and self._split.batches == 1:
            return self._split.batch_rows(real)
        return self._split.rows_kept(self.shard.rows, real)

    def _make_seeded(self, samples: list[Any], rows: Rows) -> tuple[Any, ShardBatch]:
        if self._config.transform is None and self._config.collate_fn is None:
            return self._make_batch(samples, rows)
        stage = Label.STREAM_BATCH.format(first_id=rows.ids[0])
        return self.run_seeded(partial(self._make_batch, samples, rows), rows.epoch, stage)

    def _make_batch(self, samples: list[Any], rows: Rows) -> tuple[Any, ShardBatch]:
        real = len(samples)
        samples = with_filler(samples, len(rows.ids))
        rows.progress.enter(Stage.TRANSFORMING)
        if not self._config.skips:
            rows.progress.refuse_fatal(rows.ids)
            samples = self._transform(samples, rows)
            return self._collate(samples, rows), ShardBatch(rows.ids, real, {})

        good, errors = self._transform_each(samples, rows)
        # A stream cannot be asked again for a sample that a failed `collate_fn` has edited.
        spares = dict(zip(good, self._spares(list(good.values())), strict=True))
        try:
            return self._make_of(good, errors, real, rows)
        except SampleError:
            culprits = self._find_culprits({row: spares[row] for row in good if row < real}, rows)
            if not culprits:
                raise
        rest = {row: sample for row, sample in spares.items() if row not in culprits}
        return self._make_of(rest, errors | culprits, real, rows)

    def _make_of(
        self, good: dict[int, Any], errors: dict[int, SampleError], real: int, rows: Rows
    ) -> tuple[Any, ShardBatch]:
        """A batch of the `good` rows among the first `real` ones, and filler."""
        if not errors:
            return self._collate(list(good.values()), rows), ShardBatch(rows.ids, real, {})
        skipped = {int(rows.ids[row]): first_line(errors[row]) for row in errors if row < real}
        kept = [row for row in good if row < real]
        if not kept:
            return None, ShardBatch(rows.ids, 0, skipped)
        ids = np.resize(rows.ids[kept], self._split.rows_kept(len(rows.ids), len(kept)))
        samples = with_filler([good[row] for row in kept], len(ids))
        return self._collate(samples, rows._replace(ids=ids)), ShardBatch(ids, len(kept), skipped)

    def _find_culprits(self, samples: dict[int, Any], rows: Rows) -> dict[int, SampleError]:
        """The samples and the errors are by row."""
        places = np.array(list(samples))

        def collate(some: Ids) -> None:
            tried = self._spares([samples[row] for row in places[some]])
            self._collate(tried, rows._replace(ids=rows.ids[places[some]], allocate=np.empty))

        found = find_culprits(len(places), len(rows.ids), collate)
        return {int(places[index]): error for index, error in found.items()}

    def _transform_each(
        self, samples: list[Any], rows: Rows
    ) -> tuple[dict[int, Any], dict[int, SampleError]]:
        """The results and the errors, by row. No sample is tried twice: it may have been edited."""
        good = {}
        errors = {}
        for row, sample in enumerate(samples):
            id = rows.ids[row : row + 1]
            try:
                rows.progress.refuse_fatal(id)
                [good[row]] = self._transform([sample], rows._replace(ids=id, draws=id))
            except SampleError as error:
                errors[row] = error
        return good, errors

    # The trainer calls these two for a rank that has no batch of its own.

    def find_filler_sample(self) -> Any:
        """The stream's first usable sample, so that a resumed run has the same shapes."""
        seed = self.shard.seed
        return self._seeding.run_seeded(self._first_usable_sample, seed, 0, Label.STREAM_FILLER)

    def _first_usable_sample(self) -> Any:
        errors: list[SampleError] = []
        stream = self.shard.source.open(Opening())
        while len(errors) < MOST_SUBSTITUTES_TRIED and (samples := stream.take(1)):
            trial = copy.deepcopy(samples) if self._config.skips else []
            rows = self._filler_rows(0)
            good, failed = self._transform_each(trial, rows)
            if good:
                failed = self._find_culprits(good, rows)
            if not failed:
                stream.put_back()
                return samples[0]
            errors.append(failed[0])
        if errors:
            raise none_to_fill_with(errors)
        raise ConfigError(
            f"The stream of {self.owner} is empty, so it has nothing to make filler from. Give "
            "every rank at least one sample."
        )

    def make_filler(self, sample: Any, epoch: int) -> tuple[Any, Ids]:
        rows = self._filler_rows(epoch)
        batch, info = self._make_seeded([copy.deepcopy(sample)], rows)
        if not info.real:
            raise none_to_fill_with([SampleError(error) for error in info.skipped.values()])
        return batch, info.ids

    def _filler_rows(self, epoch: int) -> Rows:
        ids = np.zeros(self._split.rows_kept(self.shard.rows, 0), np.int64)
        return Rows(epoch, ids, ids, np.empty, Progress(Costs()))
