"""Makes one batch. The same code runs in the caller, in a thread and in a worker process."""

from typing import Any

from evenfeed.errors import ConfigError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.reader import Reader
from evenfeed.fetch.recipe import Recipe
from evenfeed.fetch.seeding import NoSeeding, Seeding
from evenfeed.fetch.staging import Staging
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan
from evenfeed.plan.step import Step, StepStyle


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
        self._seeding = Seeding(plan.seed, borrowed=True) if seeded else NoSeeding()
        self._epoch: int | None = None
        self._gathers = reader.gathers and not (recipe.transform or recipe.collate_fn)
        self._stages = recipe.collate_fn is None  # until a batch turns out to have no use for it

    def fetch(self, number: int, allocate: Allocate) -> Any:
        epoch, index = divmod(number, self.plan.batches)
        self.enter_epoch(epoch)
        step = Step(epoch, index, self.plan, self.style)
        ids, draws = self.plan.ids_and_draws(epoch, index)
        if self._gathers and self._recipe.batch_transform is None:
            batch = self._gather(ids, allocate)  # runs none of the caller's code, so cannot draw
        else:
            batch = self._seeding.run(lambda: self._make(step, ids, draws, allocate))
        self._recipe.add_mask(batch, step)
        return batch

    def enter_epoch(self, epoch: int) -> None:
        """Tell this process's copy of the dataset, if it wants to know."""
        if self.follows_epochs and epoch != self._epoch:
            # A dataset that rearranges itself here must do so alike in every worker and rank.
            dataset, length = self.reader.dataset, len(self.reader)
            self._seeding.run_seeded(lambda: dataset.set_epoch(epoch), "set_epoch", epoch)
            if len(self.reader) != length:
                raise ConfigError(
                    f"The dataset's set_epoch({epoch}) changed its length from {length} to "
                    f"{len(self.reader)}, after the epoch was planned. Call it yourself before "
                    "each epoch starts, with persistent_workers=False."
                )
            self._epoch = epoch

    def claim_generators(self) -> None:
        """In a worker process nobody else draws, so the generators need not be put back."""
        self._seeding = Seeding(self.plan.seed, borrowed=False)

    def start_pass(self) -> None:
        """Have the dataset told its epoch again: a loader that shares it may have moved it."""
        self._epoch = None

    def _make(self, step: Step, ids: Ids, draws: Ids, allocate: Allocate) -> Any:
        recipe, seeding = self._recipe, self._seeding
        samples = None if self._gathers else self._samples(step, ids, draws, allocate)
        if self.builds_batches:
            return recipe.collate(samples, ids, self.framework, allocate)

        if reseed := seeding.begin("batch", step.epoch, draws[:1]):
            reseed(0)
        if self._gathers:
            batch = self._gather(ids, allocate)
        else:
            batch = recipe.collate(samples, ids, self.framework, allocate, step)
        batch = recipe.transform_batch(batch, ids, self.framework, allocate, step)
        seeding.end("batch")
        return batch

    def _samples(self, step: Step, ids: Ids, draws: Ids, allocate: Allocate) -> Any:
        recipe, seeding, epoch, staging = self._recipe, self._seeding, step.epoch, None
        if self._stages:
            staging = Staging(lambda value: self.framework.empty_batch(value, len(ids), allocate))
        indices, reseed = self.plan.order.indices(ids), seeding.begin("read", epoch, draws)
        samples = self.reader.read(indices, ids, reseed, None if recipe.transform else staging)
        seeding.end("read")
        if recipe.transform is not None:
            reseed = seeding.begin("transform", epoch, draws)
            samples = recipe.transform_samples(
                samples, ids, draws, self.plan.seed, epoch, step.spec, reseed, staging
            )
            seeding.end("transform")
        self._stages = staging is not None and staging.helped
        return samples

    def _gather(self, ids: Ids, allocate: Allocate) -> Any:
        indices = self.plan.order.indices(ids)
        try:
            return self.reader.gather(indices, allocate)
        except WorkerError:
            raise
        except Exception:  # sample by sample, the same fault gets a name
            samples = self.reader.read(indices, ids)
            return self._recipe.collate(samples, ids, self.framework, allocate)
