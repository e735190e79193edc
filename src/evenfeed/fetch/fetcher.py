"""Makes one batch. The same code runs in the caller, in a thread and in a worker process."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from evenfeed.errors import ConfigError, SampleError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.context import Context
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.mismatch import find_mismatch
from evenfeed.fetch.reader import Reader, failure, is_sample_list
from evenfeed.fetch.seeding import NoSeeding, Seeding
from evenfeed.fetch.staging import Staging
from evenfeed.plan.hashing import Ids, derive_key
from evenfeed.plan.plan import Plan
from evenfeed.plan.step import Step, StepStyle

Transform = Callable[[Any, Context], Any]


@dataclass(frozen=True)
class Recipe:
    """What the caller wants done to samples on their way into a batch."""

    transform: Transform | None
    collate_fn: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any, Step], Any] | None
    mask_key: str | None


class Fetcher:
    def __init__(
        self,
        reader: Reader,
        recipe: Recipe,
        framework: Framework,
        plan: Plan,
        style: StepStyle,
        *,
        seeded: bool,
    ) -> None:
        self.reader, self.framework, self.plan, self.style = reader, framework, plan, style
        self.follows_epochs = callable(getattr(reader.dataset, "set_epoch", None))
        self.builds_batches = recipe.collate_fn is None and recipe.batch_transform is None
        self._recipe = recipe
        self._seeding = Seeding(plan.order.seed, borrowed=True) if seeded else NoSeeding()
        self._epoch: int | None = None
        self._gathers = reader.has_columns and not (recipe.transform or recipe.collate_fn)
        self._stages = recipe.collate_fn is None  # until a batch turns out to have no use for it

    def fetch(self, number: int, allocate: Allocate) -> Any:
        epoch, index = divmod(number, self.plan.batches)
        self.enter_epoch(epoch)
        step, ids = Step(epoch, index, self.plan, self.style), self.plan.ids(epoch, index)
        if self._gathers and self._recipe.batch_transform is None:
            batch = self._gather(ids, allocate)  # runs none of the caller's code, so cannot draw
        else:
            batch = self._seeding.run(lambda: self._make(step, ids, allocate))
        if self._recipe.mask_key is not None:
            _add_mask(batch, self._recipe.mask_key, step)
        return batch

    def enter_epoch(self, epoch: int) -> None:
        """Tell this process's copy of the dataset, if it wants to know."""
        if self.follows_epochs and epoch != self._epoch:
            # A dataset that rearranges itself here must do so alike in every worker and rank.
            dataset = self.reader.dataset
            self._seeding.run_seeded(lambda: dataset.set_epoch(epoch), "set_epoch", epoch)
            self._epoch = epoch

    def claim_generators(self) -> None:
        """In a worker process nobody else draws, so the generators need not be put back."""
        self._seeding = Seeding(self.plan.order.seed, borrowed=False)

    def start_pass(self) -> None:
        """Have the dataset told its epoch again: a loader that shares it may have moved it."""
        self._epoch = None

    def _make(self, step: Step, ids: Ids, allocate: Allocate) -> Any:
        recipe, seeding = self._recipe, self._seeding
        samples = None if self._gathers else self._samples(step, ids, allocate)
        if self.builds_batches:
            return self._collate(samples, ids, allocate)

        if reseed := seeding.begin("batch", step.epoch, ids[:1]):
            reseed(0)
        if self._gathers:
            batch = self._gather(ids, allocate)
        elif recipe.collate_fn is None:
            batch = self._collate(samples, ids, allocate)
        else:
            batch = _call("collate_fn on", ids, recipe.collate_fn, samples)
        if recipe.batch_transform is not None:
            batch = _call("batch_transform on", ids, recipe.batch_transform, batch, step)
        seeding.end("batch")
        return batch

    def _samples(self, step: Step, ids: Ids, allocate: Allocate) -> Any:
        seeding, transform = self._seeding, self._recipe.transform
        staging = None
        if self._stages:
            staging = Staging(lambda value: self.framework.empty_batch(value, len(ids), allocate))
        reseed = seeding.begin("read", step.epoch, ids)
        samples = self.reader.read(ids.tolist(), reseed, None if transform else staging)
        seeding.end("read")
        if transform is not None:
            samples = self._transform(transform, samples, step, ids, staging)
        self._stages = staging is not None and staging.helped
        return samples

    def _transform(
        self, transform: Transform, samples: Any, step: Step, ids: Ids, staging: Staging | None
    ) -> list[Any]:
        _require_samples(samples, ids.tolist())
        reseed = self._seeding.begin("transform", step.epoch, ids)
        key, spec = derive_key(self.plan.order.seed, step.epoch, "context.rng"), step.spec
        transformed = []
        for row, id in enumerate(ids.tolist()):
            if reseed is not None:
                reseed(row)
            try:
                sample = transform(samples[row], Context(id, step.epoch, spec, key))
                transformed.append(sample if staging is None else staging.take(sample))
            except WorkerError:
                raise
            except Exception as error:
                raise failure("Transforming", [id], error) from error
        self._seeding.end("transform")
        return transformed

    def _gather(self, ids: Ids, allocate: Allocate) -> Any:
        try:
            return self.reader.gather(ids, allocate)
        except WorkerError:
            raise
        except Exception:  # sample by sample, the same fault gets a name
            return self._collate(self.reader.read(ids.tolist(), None, None), ids, allocate)

    def _collate(self, samples: Any, ids: Ids, allocate: Allocate) -> Any:
        if type(samples) is not list or len(samples) != len(ids):
            _require_samples(samples, ids.tolist())
        try:
            return self.framework.collate(samples, allocate)
        except WorkerError:
            raise
        except Exception as error:
            id_list = ids.tolist()
            raise find_mismatch(samples, id_list) or failure("Collating", id_list, error) from error


def _call(action: str, ids: Ids, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise failure(action, ids.tolist(), error) from error


def _require_samples(samples: Any, ids: list[int]) -> None:
    if not is_sample_list(samples, len(ids)):
        raise SampleError(
            f"The dataset's __getitems__ got {len(ids)} ids, starting with {ids[0]}, but did not "
            "return a list of as many samples. Return one, or, if it builds the batch itself, "
            "pass collate_fn=lambda batch: batch and no transform.",
            tuple(ids),
        )


def _add_mask(batch: Any, key: str, step: Step) -> None:
    if not isinstance(batch, MutableMapping):
        raise ConfigError(
            f"mask_key needs batches that are dicts, and this one is a {type(batch).__name__}. "
            "Return dicts from the dataset, or read step.mask from loader.steps()."
        )
    if key in batch:
        raise ConfigError(f"Batches already have a {key!r}. Choose another mask_key.")
    batch[key] = step.mask
