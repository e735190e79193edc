"""Makes one batch: reads its samples, transforms them, and collates them.

The same code runs in the trainer, in a thread and in a worker process.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.config import Config
from evenfeed.engine.base import Job, Made
from evenfeed.engine.progress import Progress, Stage
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch import wrappers
from evenfeed.fetch.backend import Worker
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.culprits import find_culprits
from evenfeed.fetch.epochs import DatasetEpochs
from evenfeed.fetch.followers import Followers
from evenfeed.fetch.generators import RandomGenerator
from evenfeed.fetch.reader import Reader, is_sample_list, is_samples_fault
from evenfeed.fetch.search import search
from evenfeed.fetch.skipping import Skipped, try_each
from evenfeed.fetcher import BaseFetcher, Rows, with_filler
from evenfeed.plan.plan import BatchRecord
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.sources.scan.anchors import Trail
from evenfeed.step import MaskWatch, Step
from evenfeed.util.arrays import Allocate, Ids

# After the first search for culprits, each further one can rule out another substitute.
_MOST_SEARCHES = 16


class BatchNotes(NamedTuple):
    """What a `Fetcher` has to tell about a batch, if there is anything."""

    skipped: Skipped | None = None
    mask_seen: bool = False
    trail: Trail | None = None


class Steps(ABC):
    """Says which rows each batch has: a plan, or one iteration of a sampler.

    A job begins with its batch's epoch and index. It brings along whatever a worker process cannot
    work out from its copy of this object.
    """

    @abstractmethod
    def after(self, job: Job) -> Job | None:
        """Return the job that follows, or None if that is not known ahead."""

    @abstractmethod
    def record(self, job: Job) -> BatchRecord: ...

    @abstractmethod
    def rows(self, job: Job, reader: Reader) -> tuple[Reader, Ids, Ids]:
        """Return a reader that knows the batch's ids, and those ids and their draws."""

    @abstractmethod
    def substitutes(self, job: Job, reader: Reader) -> Iterator[tuple[int, int]]:
        """Yield ids and draws to make filler from, if all of the batch's own samples fail."""

    def replacements(self, job: Job) -> Callable[[int, int], Iterator[int]] | None:
        """Under `on_error="replace"`, this gives the ids to try for a row's id and draw."""
        return None

    def for_process(self, job: Job) -> Job:
        return job

    def upcoming_ids(self, job: Job) -> Ids | None:
        """Return ids that will be read soon, if the reader gains from knowing them."""
        return None


class Fetcher(BaseFetcher):
    """The producer for a dataset that is read by id."""

    def __init__(
        self, config: Config, split: Split, steps: Steps, reader: Reader, epochs: DatasetEpochs
    ) -> None:
        """`config.calls_set_epoch` says whether to tell the dataset its epoch."""
        super().__init__(config, split)
        # The trainer keeps these two up to date. No later epoch's batches are made ahead.
        self.steps = steps
        self.last_epoch = 0
        self._has_made_a_batch = False
        self._reader = reader.sample_by_sample() if config.unbatched else reader
        self._watch = MaskWatch()
        with_epochs = wrappers.epoch_followers(reader.dataset)
        self.has_epochs = bool(with_epochs)
        self.followers = Followers(with_epochs if config.calls_set_epoch else [])
        self._epochs = epochs
        self._dataset_epoch: int | None = None
        # In a worker process, these are the owned generators as the last `set_epoch` left them.
        self._owned_states: list[tuple[RandomGenerator, Any]] | None = None
        # Threads share one dataset, which can be in only one epoch at a time.
        self.prepares_shared_state = self.has_epochs and config.uses_threads
        self._may_gather = not (config.transform or config.collate_fn)
        self._needs_step = self.reuses_objects or bool(config.transform or config.mask_key)
        self._stages = config.collate_fn is None

    def after(self, job: Job) -> Job | None:
        following = self.steps.after(job)
        if following is not None and following[0] > max(self.last_epoch, job[0]):
            return None
        return following

    def for_process(self, job: Job) -> Job:
        return self.steps.for_process(job)

    def start(self, worker: int, workers: int, first: Job, *, in_process: bool) -> None:
        host = self._split.host
        owner = Label.WORKER_OF_RANK.format(self._split.rank)
        if host is not None:
            owner = Label.WORKER_OF_HOST.format(host)
        seed = derive_key(self._seed, first[0], owner, Label.WORKER) >> 2
        info = Worker(worker, workers, seed + worker)
        if in_process:
            self._enter_process(info, self._reader.dataset)
            self._dataset_epoch = None
            self._owned_states = []
        self._backend.init_worker(info)

    @property
    def runs_callers_code(self) -> bool:
        return self._reader.runs_callers_code or self._config.has_functions

    def started_thread_pools(self) -> list[str]:
        return search(self._owners(), _name_if_started_pool)

    def _owners(self) -> dict[str, Any]:
        return {"dataset": self._reader.dataset, **self._functions()}

    def describe(self, job: Job, *, with_ids: bool = False) -> str:
        text = f"batch {job[1]} of epoch {job[0]}"
        if with_ids:
            _, ids, _ = self.steps.rows(job, self._reader)
            text += f", whose ids start with {ids[:16].tolist()}"
        return text

    # Epochs

    def prepare(self, job: Job, progress: Progress | None = None) -> None:
        """Tell this process's copy of the dataset the epoch, and find the generators it owns."""
        epoch = job[0]
        if epoch == self._dataset_epoch:
            return
        for shelf in self._reader.shelves:
            shelf.epoch = epoch
        if self.followers:
            # Each worker has seeded these for other samples, and `set_epoch` may draw from them.
            for generator, state in self._owned_states or ():
                generator.set_state(state)
            self._bring_dataset_to(job, progress)
        owned = self._seeding.find_owned(self._owners())
        if self._owned_states is not None:
            self._owned_states = [(generator, generator.get_state()) for generator in owned]
        self._dataset_epoch = epoch

    def _bring_dataset_to(self, job: Job, progress: Progress | None) -> None:
        current, index = job[:2]
        is_whole = index == 0 and self._split.world_size == 1
        for epoch in self._epochs.take_due(self.followers, current):
            before = self._reader.length()
            must_repeat = epoch == current and not is_whole
            self._epochs.tell(self.followers, epoch, self._config.seed, must_repeat=must_repeat)
            if self._reader.length() != before:
                raise ConfigError(
                    f"The dataset's set_epoch({epoch}) changed its length from {before} to "
                    f"{self._reader.length()}, after the epoch was planned. Call it yourself "
                    "before each epoch starts, and pass calls_set_epoch=False."
                )
            if progress is not None:
                progress.note_replay()

    def forget_data(self) -> None:
        """What any worker has kept of the data is read again."""
        for shelf in self._reader.shelves:
            shelf.clear()

    def forget_epoch(self) -> None:
        """The dataset is looked at again before the next batch."""
        self._dataset_epoch = None

    # Batches

    def make(self, job: Job, allocate: Allocate, progress: Progress) -> Made:
        # Nothing competes with the first batch, for which the trainer is waiting.
        if self._has_made_a_batch and (upcoming := self.steps.upcoming_ids(job)) is not None:
            self._reader.read_ahead(upcoming)
        self._has_made_a_batch = True

        progress.enter(Stage.READING)
        if job[0] != self._dataset_epoch:
            self.prepare(job, progress)
        step = self._step(job) if self._needs_step else None
        reader, ids, draws = self.steps.rows(job, self._reader)
        rows = Rows(job[0], ids, draws, allocate, progress, step)
        if progress.hints.one_by_one:
            with contextlib.suppress(SampleError):
                self._seeding.run(lambda: self._try_each(job, reader, rows, {}))
        try:
            progress.refuse_fatal(ids)
            if reader.gathers and not self.reuses_objects and self._may_gather:
                # This runs none of the caller's code, so nothing can draw random numbers.
                batch = self._gather(reader, rows)
            else:
                batch = self._seeding.run(lambda: self._make_batch(reader, rows))
        except SampleError:
            if not self._config.skips:
                raise
        else:
            self.add_mask(batch, step)
            if not (self._watch.seen or reader.trail):
                return Made(batch)
            return Made(batch, BatchNotes(None, self._watch.seen, reader.trail))
        return self._seeding.run(lambda: self._make_skipping(job, reader, rows))

    def _step(self, job: Job, skipped: Skipped | None = None) -> Step:
        record = self.steps.record(job)
        if skipped is not None:
            record = record.with_rows(skipped.ids, skipped.draws, skipped.real, skipped.gaps)
        loss_scale = self._config.loss_scale(self._split)
        return Step(record, self._backend.convert, loss_scale, self._watch)

    def _make_batch(self, reader: Reader, rows: Rows, samples: Any = None) -> Any:
        gathers = reader.gathers and self._may_gather
        if samples is None and not gathers:
            staging = None
            if self._stages:
                count = len(rows.ids)
                staging = Staging(lambda one: self._backend.empty_batch(one, count, rows.allocate))
            samples = self._read_and_transform(reader, rows, staging)
            # Staging stops for good once a batch has had no use for it.
            self._stages = staging is not None and staging.helped
        if not self.reuses_objects:
            return self._gather(reader, rows) if gathers else self._collate(samples, rows)

        # A batch sampler may give a batch no keys at all.
        reseed = self._seeding.begin(Label.BATCH, rows.epoch, np.resize(rows.draws, 1))
        if reseed is not None:
            reseed(0)
        batch = self._gather(reader, rows) if gathers else self._collate(samples, rows)
        rows.progress.enter(Stage.TRANSFORMING)
        batch = self.transform_batch(batch, rows)
        self._seeding.end(Label.BATCH)
        return batch

    def _read_and_transform(
        self, reader: Reader, rows: Rows, staging: Staging | None = None
    ) -> Any:
        config = self._config
        transforms = config.transform is not None
        rows.progress.enter(Stage.READING)
        reader = reader.for_rows(rows.epoch, rows.draws)
        # One sample is read in the usual way, which notes its id in case it kills the worker.
        if reader.builds_batches and len(rows.ids) > 1:
            reseed = self._seeding.begin(Label.READ, rows.epoch, rows.draws, len(rows.ids))
            samples = reader.read_whole(rows.ids, reseed)
        else:
            reseed = self._seeding.begin(Label.READ, rows.epoch, rows.draws)
            samples = reader.read(rows.ids, rows.progress, reseed, None if transforms else staging)
        self._seeding.end(Label.READ)
        if transforms:
            rows.progress.enter(Stage.TRANSFORMING)
            reseed = self._seeding.begin(Label.TRANSFORM, rows.epoch, rows.draws)
            samples = self._transform(samples, rows, reseed, staging, reader.sources_of(rows.ids))
            self._seeding.end(Label.TRANSFORM)
        return samples

    def _gather(self, reader: Reader, rows: Rows) -> Any:
        try:
            return reader.gather(rows.ids, rows.allocate)
        except Exception as error:
            if not is_samples_fault(error):
                raise
            # Reading sample by sample meets the same fault, and can name its sample.
            return self._collate(reader.read(rows.ids, rows.progress), rows)

    # Skipping

    def _make_skipping(self, job: Job, reader: Reader, rows: Rows) -> Made:
        """Do without the samples that cannot be read, and then those that spoil the batch."""
        culprits: dict[int, SampleError] = {}
        good, results = self._try_each(job, reader, rows, culprits)
        errors = []
        for _ in range(_MOST_SEARCHES):
            count = self._split.rows_kept(len(rows.ids), good.real)
            try:
                batch, skipped, step = self._make_of(job, reader, rows, good, results, count)
            except SampleError as error:
                errors.append(error)
            else:
                self.add_mask(batch, step)
                return Made(batch, BatchNotes(skipped, self._watch.seen, reader.trail))

            make_some = partial(self._make_trial, job, reader, rows, good, results)
            found = find_culprits(len(results), count, make_some)
            if not found:
                break
            culprits |= {int(good.ids[row]): error for row, error in found.items()}
            try:
                good, results = self._try_each(job, reader, rows, culprits)
            except SampleError:
                # If no sample at all makes a batch, the function is at fault.
                break
        raise errors[0]

    def _make_of(
        self, job: Job, reader: Reader, rows: Rows, good: Skipped, results: list[Any], count: int
    ) -> tuple[Any, Skipped, Step]:
        """A batch of `count` rows, of the `good` ones and filler."""
        if not self._config.keeps_rows or self._split.trims_filler:
            good = good._replace(gaps=())
        skipped, places = good.with_filler(count)
        step = self._step(job, skipped)
        rows = rows._replace(ids=skipped.ids, draws=skipped.draws, step=step)
        # A dataset that builds whole batches is asked again, for the rows that are left.
        samples = None
        gathers = reader.gathers and self._may_gather
        is_read_again = reader.builds_batches or gathers
        if not is_read_again and all(is_sample_list(result, 1) for result in results):
            samples = with_filler(self._spares([result[0] for result in results]), count)
            samples = [samples[place] for place in places]
        return self._make_batch(reader, rows, samples), skipped, step

    def _make_trial(
        self, job: Job, reader: Reader, rows: Rows, good: Skipped, results: list[Any], some: Ids
    ) -> None:
        tried = Skipped(good.ids[some], good.draws[some], len(some), {})
        chosen = [results[row] for row in some]
        self._make_of(job, reader, rows._replace(allocate=np.empty), tried, chosen, len(some))

    def _try_each(
        self, job: Job, reader: Reader, rows: Rows, culprits: dict[int, SampleError]
    ) -> tuple[Skipped, list[Any]]:
        def read(id: Ids, draw: Ids) -> Any:
            if error := culprits.get(int(id[0])):
                raise error
            rows.progress.refuse_fatal(id)
            return self._read_and_transform(reader, rows._replace(ids=id, draws=draw))

        real = self.steps.record(job).real
        pairs = zip(rows.ids[:real].tolist(), rows.draws[:real].tolist(), strict=True)
        substitutes = self.steps.substitutes(job, self._reader)
        return try_each(pairs, substitutes, read, self.steps.replacements(job))


def _name_if_started_pool(name: str, value: Any) -> str | None:
    # If Python keeps a pool's threads elsewhere, taking it as started is the safe choice.
    is_started = issubclass(type(value), ThreadPoolExecutor) and getattr(value, "_threads", True)
    return name if is_started else None
