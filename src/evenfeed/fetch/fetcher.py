"""Makes one batch: reads its samples, transforms them, and collates them.

The same code runs in the trainer, in a thread and in a worker process.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Allocate, Ids
from evenfeed.config import Config
from evenfeed.engine.base import Made, Producer
from evenfeed.engine.progress import Progress, Stage
from evenfeed.errors import ConfigError, EvenfeedError, SampleError, WorkerError
from evenfeed.fetch.backend import Worker
from evenfeed.fetch.collate import Staging, find_mismatch
from evenfeed.fetch.context import BatchContext, Context, batch_context
from evenfeed.fetch.reader import Reader, failure, is_sample_list
from evenfeed.fetch.seeding import NoSeeding, Reseed, Seeding, seed_all
from evenfeed.fetch.skipping import Skipped, try_each
from evenfeed.plan.order import BucketOrder
from evenfeed.plan.plan import Plan
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.step import MaskWatch, Step


class Rows(NamedTuple):
    """The rows that are being made, and the worker's means to make them."""

    epoch: int
    ids: Ids
    draws: Ids
    allocate: Allocate
    progress: Progress
    step: Step | None = None


class BaseFetcher(Producer):
    """Runs the caller's functions on samples and batches, and names the sample that fails."""

    def __init__(self, config: Config, seed: int, split: Split) -> None:
        self.owner = split.process_name
        self.reuses_objects = config.collate_fn is not None or config.batch_transform is not None
        self._config = config.for_workers()
        self._backend = self._config.backend
        self._seed = seed
        self._split = split
        self._seeding = NoSeeding() if config.uses_threads else Seeding(seed, borrowed=True)

    def transform_batch(self, batch: Any, rows: Rows) -> Any:
        if self._config.batch_transform is None:
            return batch
        return self._call("batch_transform", self._config.batch_transform, rows, batch, rows.step)

    def add_mask(self, batch: Any, step: Step | None) -> None:
        key = self._config.mask_key
        if key is None or step is None:
            return
        if not isinstance(batch, MutableMapping):
            raise ConfigError(
                f"mask_key needs batches that are dicts, and this one is a {type(batch).__name__}. "
                "Return dicts from the dataset, or read step.mask from loader.steps()."
            )
        if key in batch:
            raise ConfigError(f"Batches already have a {key!r}. Choose another mask_key.")
        batch[key] = step.mask

    def _enter_process(self, worker: Worker, dataset: Any) -> None:
        seed_all(worker.seed)
        self._backend.enter_process(worker, dataset)
        # Nobody else draws in this process, so the generators need not be put back.
        self._seeding = Seeding(self._seed, borrowed=False)

    def _transform(
        self, samples: Any, rows: Rows, reseed: Reseed | None = None, staging: Staging | None = None
    ) -> Any:
        transform = self._config.transform
        if transform is None:
            return samples
        _require_sample_list(samples, rows.ids)
        epoch = rows.epoch
        spec = None if rows.step is None else rows.step.spec
        key = derive_key(self._seed, epoch, Label.CONTEXT_RNG) << 64
        ids = rows.ids.tolist()
        draws = rows.draws.tolist()
        transformed = []
        for row in rows.progress.follow(rows.ids):
            if reseed is not None:
                reseed(row)
            try:
                sample = transform(samples[row], Context(ids[row], epoch, spec, key | draws[row]))
                transformed.append(sample if staging is None else staging.take(sample))
            except WorkerError:
                # Staging found no memory, which is not the sample's fault.
                raise
            except Exception as error:
                raise failure("Transforming", [ids[row]], error) from error
        return transformed

    def _collate(self, samples: Any, rows: Rows) -> Any:
        rows.progress.enter(Stage.COLLATING)
        if self._config.collate_fn is not None:
            return self._call("collate_fn", self._config.collate_fn, rows, samples)
        _require_sample_list(samples, rows.ids)
        try:
            return self._backend.collate(samples, rows.allocate)
        except WorkerError:
            raise
        except Exception as error:
            ids = rows.ids.tolist()
            raise find_mismatch(samples, ids) or failure("Collating", ids, error) from error

    def _call(self, name: str, function: Callable[..., Any], rows: Rows, *arguments: Any) -> Any:
        outer = batch_context.set(BatchContext(rows.step, self._backend, rows.allocate))
        try:
            return function(*arguments)
        except EvenfeedError:
            # evenfeed's own functions have named the cause already.
            raise
        except Exception as error:
            raise failure(f"{name} on", rows.ids.tolist(), error) from error
        finally:
            batch_context.reset(outer)


class BatchNotes(NamedTuple):
    """What a `Fetcher` has to tell about a batch, if there is anything."""

    skipped: Skipped | None = None
    mask_seen: bool = False


class Fetcher(BaseFetcher):
    """The producer for data that has a plan. A job is a batch's `(epoch, index)`."""

    def __init__(self, config: Config, plan: Plan, reader: Reader) -> None:
        super().__init__(config, plan.order.seed, plan.split)
        self.plan = plan
        self._reader = reader
        self._watch = MaskWatch()
        self._follows_epochs = callable(getattr(reader.dataset, "set_epoch", None))
        self._dataset_epoch: int | None = None
        # Threads share one dataset, which can be in only one epoch at a time.
        self.prepares_shared_state = self._follows_epochs and config.uses_threads
        self._crosses_epochs = config.persistent_workers and not self.prepares_shared_state
        self._gathers = reader.gathers and not (config.transform or config.collate_fn)
        self._needs_step = self.reuses_objects or bool(config.transform or config.mask_key)
        self._stages = config.collate_fn is None

    def start(self, worker: int, workers: int, first: Any, *, in_process: bool) -> None:
        epoch, _ = first
        host = self._split.host
        owner = Label.WORKER_OF_RANK.format(self._split.rank)
        if host is not None:
            owner = Label.WORKER_OF_HOST.format(host)
        seed = derive_key(self._seed, epoch, owner, Label.WORKER) >> 2
        info = Worker(worker, workers, seed + worker)
        if in_process:
            self._enter_process(info, self._reader.dataset)
        self._backend.init_worker(info)

    def after(self, job: tuple[int, int]) -> tuple[int, int] | None:
        epoch, index = job
        if index + 1 < self.plan.batches:
            return epoch, index + 1
        return (epoch + 1, 0) if self._crosses_epochs else None

    def describe(self, job: tuple[int, int], *, with_ids: bool = False) -> str:
        text = f"batch {job[1]} of epoch {job[0]}"
        if with_ids:
            text += f", whose ids start with {self.plan.ids_and_draws(*job)[0][:16].tolist()}"
        return text

    def prepare(self, job: tuple[int, int]) -> None:
        """Tell this process's copy of the dataset the epoch, if it wants to know."""
        epoch, _ = job
        if not self._follows_epochs or epoch == self._dataset_epoch:
            return
        dataset = self._reader.dataset
        length = len(self._reader)
        # A dataset that rearranges itself here must do so alike in every worker and rank.
        self._seeding.run_seeded(lambda: dataset.set_epoch(epoch), Label.SET_EPOCH, epoch)
        if len(self._reader) != length:
            raise ConfigError(
                f"The dataset's set_epoch({epoch}) changed its length from {length} to "
                f"{len(self._reader)}, after the epoch was planned. Call it yourself before "
                "each epoch starts, with persistent_workers=False."
            )
        self._dataset_epoch = epoch

    def start_pass(self) -> None:
        """Have the dataset told its epoch again: a loader that shares it may have moved it."""
        self._dataset_epoch = None

    def make(self, job: tuple[int, int], allocate: Allocate, progress: Progress) -> Made:
        progress.enter(Stage.READING)
        self.prepare(job)
        step = self._step(job) if self._needs_step else None
        rows = Rows(job[0], *self.plan.ids_and_draws(*job), allocate, progress, step)
        if progress.hints.one_by_one:
            with contextlib.suppress(SampleError):
                self._seeding.run(lambda: self._try_each(job, rows))
        try:
            progress.refuse_fatal(rows.ids)
            if self._gathers and self._config.batch_transform is None:
                # This runs none of the caller's code, so nothing can draw random numbers.
                batch = self._gather(rows)
            else:
                batch = self._seeding.run(lambda: self._make_batch(rows))
        except SampleError:
            if not self._config.skips:
                raise
        else:
            self.add_mask(batch, step)
            return Made(batch, BatchNotes(mask_seen=True) if self._watch.seen else None)
        return self._seeding.run(lambda: self._make_skipping(job, rows))

    def _step(self, job: tuple[int, int], skipped: Skipped | None = None) -> Step:
        record = self.plan.record(*job)
        if skipped is not None:
            record = record.with_rows(skipped.ids, skipped.draws, skipped.real)
        loss_scale = self._config.loss_scale(self._split)
        return Step(record, self._backend.convert, loss_scale, self._watch)

    def _make_batch(self, rows: Rows, samples: Any = None) -> Any:
        if samples is None and not self._gathers:
            staging = None
            if self._stages:
                count = len(rows.ids)
                staging = Staging(lambda one: self._backend.empty_batch(one, count, rows.allocate))
            samples = self._read_and_transform(rows, staging)
            # Staging stops for good once a batch has had no use for it.
            self._stages = staging is not None and staging.helped
        if not self.reuses_objects:
            return self._gather(rows) if self._gathers else self._collate(samples, rows)

        reseed = self._seeding.begin(Label.BATCH, rows.epoch, rows.draws[:1])
        if reseed is not None:
            reseed(0)
        batch = self._gather(rows) if self._gathers else self._collate(samples, rows)
        rows.progress.enter(Stage.TRANSFORMING)
        batch = self.transform_batch(batch, rows)
        self._seeding.end(Label.BATCH)
        return batch

    def _read_and_transform(self, rows: Rows, staging: Staging | None = None) -> Any:
        transforms = self._config.transform is not None
        rows.progress.enter(Stage.READING)
        reseed = self._seeding.begin(Label.READ, rows.epoch, rows.draws)
        samples = self._reader.read(
            rows.ids, rows.progress, reseed, None if transforms else staging
        )
        self._seeding.end(Label.READ)
        if transforms:
            rows.progress.enter(Stage.TRANSFORMING)
            reseed = self._seeding.begin(Label.TRANSFORM, rows.epoch, rows.draws)
            samples = self._transform(samples, rows, reseed, staging)
            self._seeding.end(Label.TRANSFORM)
        return samples

    def _gather(self, rows: Rows) -> Any:
        try:
            return self._reader.gather(rows.ids, rows.allocate)
        except WorkerError:
            raise
        except Exception:
            # Reading sample by sample meets the same fault, and can name its sample.
            return self._collate(self._reader.read(rows.ids, rows.progress), rows)

    # Skipping

    def _make_skipping(self, job: tuple[int, int], rows: Rows) -> Made:
        good, results = self._try_each(job, rows)
        count = self._split.rows_kept(len(rows.ids), good.real)
        skipped = good._replace(ids=np.resize(good.ids, count), draws=np.resize(good.draws, count))
        rows = rows._replace(ids=skipped.ids, draws=skipped.draws, step=self._step(job, skipped))
        # A dataset that builds whole batches is asked again, for the rows that are left.
        samples = None
        if not self._gathers and is_sample_list(results[0], 1):
            samples = with_filler([result[0] for result in results], count)
        batch = self._make_batch(rows, samples)
        self.add_mask(batch, rows.step)
        return Made(batch, BatchNotes(skipped, self._watch.seen))

    def _try_each(self, job: tuple[int, int], rows: Rows) -> tuple[Skipped, list[Any]]:
        def read(id: Ids, draw: Ids) -> Any:
            rows.progress.refuse_fatal(id)
            return self._read_and_transform(rows._replace(ids=id, draws=draw))

        real = self.plan.record(*job).real
        pairs = zip(rows.ids[:real].tolist(), rows.draws[:real].tolist(), strict=True)
        return try_each(pairs, self._substitutes(*job), read)

    def _substitutes(self, epoch: int, index: int) -> Iterator[tuple[int, int]]:
        """Ids and draws that this rank can read, and that are of the batch's bucket."""
        step = index // self._split.micro_batches
        spec = self.plan.span(epoch, step).spec
        is_bucketed = isinstance(self.plan.order, BucketOrder)
        if is_bucketed:
            yield from ((id, id) for id in self.plan.step_ids(epoch, step).tolist())
        whole = self.plan.from_start()
        # The batches before this one have just been read, so they are likely to work.
        for back in range(whole.batches):
            record = whole.record(epoch, (index - back) % whole.batches)
            if not is_bucketed or record.spec == spec:
                ids, draws = record.ids_and_draws()
                yield from zip(ids.tolist(), draws.tolist(), strict=True)


def with_filler(samples: list[Any], count: int) -> list[Any]:
    """Repeats samples up to `count`. Filler is copied, because later code may edit in place."""
    filler = (samples[row % len(samples)] for row in range(len(samples), count))
    return samples + [copy.deepcopy(sample) for sample in filler]


def _require_sample_list(samples: Any, ids: Ids) -> None:
    if not is_sample_list(samples, len(ids)):
        raise SampleError(
            f"The dataset's __getitems__ got {len(ids)} ids, starting with {ids[0]}, but did not "
            "return a list of as many samples. Return one, or, if it builds the batch itself, "
            "pass collate_fn=lambda batch: batch and no transform.",
            tuple(ids.tolist()),
        )
