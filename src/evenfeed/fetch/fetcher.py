"""Makes one batch. The same code runs in the caller, in a thread and in a worker process."""

import contextlib
import copy
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError, SampleError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.mending import Mend, Mended, MendedPlan, mend
from evenfeed.fetch.reader import Reader, is_sample_list
from evenfeed.fetch.recipe import Recipe
from evenfeed.fetch.seeding import NoSeeding, Seeding
from evenfeed.fetch.staging import Staging
from evenfeed.fetch.tracker import Stage, Tracker
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan
from evenfeed.plan.step import Step, StepStyle


class _Job(NamedTuple):
    step: Step
    ids: Ids
    draws: Ids
    allocate: Allocate
    tracker: Tracker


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

    def fetch(self, number: int, allocate: Allocate, tracker: Tracker) -> Any:
        """The batch, or a `Mended` one if samples were skipped."""
        epoch, index = divmod(number, self.plan.batches)
        tracker.enter(Stage.READING)
        self.enter_epoch(epoch)
        step = Step(epoch, index, self.plan, self.style)
        job = _Job(step, *self.plan.ids_and_draws(epoch, index), allocate, tracker)
        if tracker.careful:
            with contextlib.suppress(SampleError):
                self._seeding.run(lambda: self._try_each(job))
        try:
            tracker.refuse_fatal(job.ids)
            if self._gathers and self._recipe.batch_transform is None:
                batch = self._gather(job)  # runs none of the caller's code, so cannot draw
            else:
                batch = self._seeding.run(lambda: self._make(job))
        except SampleError:
            if not self.style.skips:
                raise
        else:
            self._recipe.add_mask(batch, step)
            return batch
        return self._seeding.run(lambda: self._make_mended(job))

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

    def _make(self, job: _Job, samples: Any = None) -> Any:
        step, ids, draws, allocate, tracker = job
        recipe, seeding, staging = self._recipe, self._seeding, None
        if samples is None and not self._gathers:
            if self._stages:
                staging = Staging(lambda one: self.framework.empty_batch(one, len(ids), allocate))
            samples = self._samples(job, staging)
            self._stages = staging is not None and staging.helped

        if not self.builds_batches and (reseed := seeding.begin("batch", step.epoch, draws[:1])):
            reseed(0)
        if self._gathers:
            batch = self._gather(job)
        else:
            tracker.enter(Stage.COLLATING)
            batch = recipe.collate(samples, ids, self.framework, allocate, step)
        if not self.builds_batches:
            tracker.enter(Stage.TRANSFORMING)
            batch = recipe.transform_batch(batch, ids, self.framework, allocate, step)
            seeding.end("batch")
        return batch

    def _samples(self, job: _Job, staging: Staging | None = None) -> Any:
        step, ids, draws, _, tracker = job
        recipe, seeding, epoch = self._recipe, self._seeding, step.epoch
        tracker.enter(Stage.READING)
        indices, reseed = self.plan.order.indices(ids), seeding.begin("read", epoch, draws)
        samples = self.reader.read(
            indices, ids, tracker, reseed, None if recipe.transform else staging
        )
        seeding.end("read")
        if recipe.transform is not None:
            tracker.enter(Stage.TRANSFORMING)
            reseed = seeding.begin("transform", epoch, draws)
            samples = recipe.transform_samples(
                samples, ids, draws, self.plan.seed, epoch, step.spec, tracker, reseed, staging
            )
            seeding.end("transform")
        return samples

    def _gather(self, job: _Job) -> Any:
        indices = self.plan.order.indices(job.ids)
        try:
            return self.reader.gather(indices, job.allocate)
        except WorkerError:
            raise
        except Exception:  # sample by sample, the same fault gets a name
            samples = self.reader.read(indices, job.ids, job.tracker)
            return self._recipe.collate(samples, job.ids, self.framework, job.allocate)

    def _try_each(self, job: _Job) -> tuple[Mend, list[Any]]:
        def read(id: Ids, draw: Ids) -> Any:
            job.tracker.refuse_fatal(id)
            return self._samples(job._replace(ids=id, draws=draw))

        return mend(self.plan, job.step.epoch, job.step.index, read)

    def _make_mended(self, job: _Job) -> Mended:
        rows, good = self._try_each(job)
        step = Step(job.step.epoch, job.step.index, MendedPlan(self.plan, rows), self.style)
        samples = None  # if the dataset builds whole batches, it is asked again
        if is_sample_list(good[0], 1):
            filler = np.arange(len(good), len(rows.ids)) % len(good)
            samples = [*(one[0] for one in good), *(copy.deepcopy(good[at][0]) for at in filler)]
        batch = self._make(job._replace(step=step, ids=rows.ids, draws=rows.draws), samples)
        self._recipe.add_mask(batch, step)
        return Mended(batch, rows)
