"""What all fetchers share: they transform and collate samples, and name the one that fails."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from evenfeed.config import Config
from evenfeed.engine.base import Producer
from evenfeed.engine.progress import Progress, Stage
from evenfeed.errors import ConfigError, SampleError, WorkerError
from evenfeed.fetch import copying
from evenfeed.fetch.backend import Worker
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.context import BatchContext, Context, batch_context
from evenfeed.fetch.culprits import spare
from evenfeed.fetch.fields import explain
from evenfeed.fetch.reader import call_on_batch, failure, is_sample_list, is_samples_fault
from evenfeed.fetch.seeding import NoSeeding, Reseed, Seeding, seed_all
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.step import Step
from evenfeed.util.arrays import Allocate, Ids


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

    def __init__(self, config: Config, split: Split) -> None:
        """`config` has the seeds that are in force."""
        seed = config.augmentation_seed
        assert seed is not None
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

    def _functions(self) -> dict[str, Any]:
        """The caller's functions by name. They may own generators."""
        names = ("transform", "collate_fn", "batch_transform")
        return {name: getattr(self._config, name) for name in names}

    def _enter_process(self, worker: Worker, dataset: Any) -> None:
        seed_all(worker.seed)
        copying.enable()
        self._backend.enter_process(worker, dataset)
        # Nobody else draws in this process, so the generators need not be put back.
        self._seeding = Seeding(self._seed, borrowed=False)

    def _transform(
        self,
        samples: Any,
        rows: Rows,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
        sources: list[Any] | None = None,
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
            context = Context(ids[row], epoch, spec, key | draws[row], sources and sources[row])
            try:
                sample = transform(samples[row], context)
                transformed.append(sample if staging is None else staging.take(sample))
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                raise failure("Transforming", [ids[row]], error, can_skip=True) from error
        return transformed

    def _collate(self, samples: Any, rows: Rows) -> Any:
        rows.progress.enter(Stage.COLLATING)
        if self._config.collate_fn is not None:
            given = samples[0] if self._config.unbatched else samples
            return self._call("collate_fn", self._config.collate_fn, rows, given)
        _require_sample_list(samples, rows.ids)
        try:
            return self._backend.collate(samples, rows.allocate)
        except WorkerError:
            raise
        except Exception as error:
            explained = explain(error, samples, rows.ids.tolist())
        raise explained

    def _spares(self, samples: list[Any]) -> list[Any]:
        """Copies of the samples, if collating might edit them."""
        if self._config.collate_fn is None:
            return samples
        return list(map(spare, samples))

    def _call(self, name: str, function: Callable[..., Any], rows: Rows, *arguments: Any) -> Any:
        outer = batch_context.set(BatchContext(rows.step, self._backend, rows.allocate, rows.ids))
        try:
            return call_on_batch(name, lambda: function(*arguments), lambda: rows.ids)
        finally:
            batch_context.reset(outer)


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
