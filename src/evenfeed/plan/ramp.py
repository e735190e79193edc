"""A plan whose global batch changes at given updates. The order stays as under a fixed size."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import Batching, FixedBatches, Ramp, Span
from evenfeed.plan.plan import Layout, Plan, PlanPosition
from evenfeed.plan.sharding import Split


class _Stage(NamedTuple):
    """A plan of one size that begins where the stage does, and so has the stage's updates."""

    plan: Plan
    # The ramp gives that plan's first step this number in its epoch.
    first_step: int

    def start(self) -> tuple[int, int]:
        return self.plan.origin.epoch, self.first_step

    def shift_in(self, epoch: int) -> int:
        """Return how much higher the plan numbers an epoch's steps than the ramp does."""
        return self.plan.first_step - self.first_step if epoch == self.plan.origin.epoch else 0


class RampPlan(Plan):
    """Each stage goes on at the position where the last one stopped.

    `batching` is that of the largest stage, and `parts` has the micro-batches of each stage.
    """

    epochs_differ = True

    def __init__(
        self,
        layout: Layout,
        batching: Batching,
        split: Split,
        ramp: Ramp,
        parts: list[int],
        origin: PlanPosition | None = None,
    ) -> None:
        super().__init__(layout, batching, split._replace(micro_batches=max(parts)), origin)
        self.ramp = ramp
        self._parts = parts
        self._first_updates = [update for update, _ in ramp]
        # These count a rank's batches from the start of training to each stage.
        self._first_batches = [0]
        for count, (first, stop) in zip(parts, pairwise(self._first_updates), strict=False):
            self._first_batches.append(self._first_batches[-1] + count * (stop - first))

        self._regular_steps = 0
        self.first_step = self._count_steps_before(self.origin)
        self._stages = [self._stage_from(self.origin, self.first_step)]
        for first_update in self._first_updates:
            if first_update > self.origin.update:
                self._stages.append(self._next_stage(first_update))

    @property
    def steps(self) -> int:
        self._refuse_listing()

    def keeping_last(self) -> Plan:
        self._refuse_listing()

    def steps_in(self, epoch: int) -> int:
        return self.update(epoch + 1, 0) - self.update(epoch, 0)

    def index_of(self, epoch: int, step: int) -> int:
        first_update = self.update(epoch, 0)
        return self._batches_before(first_update + step) - self._batches_before(first_update)

    def step_of(self, epoch: int, index: int) -> tuple[int, int]:
        first_update = self.update(epoch, 0)
        batch = self._batches_before(first_update) + index
        number = _last_begun(self._first_batches, batch)
        updates, part = divmod(batch - self._first_batches[number], self._parts[number])
        return self._first_updates[number] + updates - first_update, part

    def span(self, epoch: int, step: int) -> Span:
        stage = self._stage_at(epoch, step)
        return stage.plan.span(epoch, step + stage.shift_in(epoch))

    def update(self, epoch: int, step: int) -> int:
        stage = self._stage_at(epoch, step)
        return stage.plan.update(epoch, step + stage.shift_in(epoch))

    def find(self, update: int) -> tuple[int, int]:
        number = _last_begun(self._stages, update, lambda stage: stage.plan.origin.update)
        stage = self._stages[number]
        epoch, step = stage.plan.find(update)
        return epoch, step - stage.shift_in(epoch)

    def _offset(self, epoch: int, step: int) -> int:
        return self.span(epoch, step).start

    def _batching_at(self, update: int) -> Batching:
        _, size = self.ramp[_last_begun(self._first_updates, update)]
        return FixedBatches(self.batching.samples, size, self.batching.last_batch)

    def _split_in(self, epoch: int, step: int) -> Split:
        number = _last_begun(self._first_updates, self.update(epoch, step))
        return self.split._replace(micro_batches=self._parts[number])

    def _counted_from(self, origin: PlanPosition) -> Plan:
        return RampPlan(self.layout, self.batching, self.split, self.ramp, self._parts, origin)

    def _batches_before(self, update: int) -> int:
        number = _last_begun(self._first_updates, update)
        updates = update - self._first_updates[number]
        return self._first_batches[number] + updates * self._parts[number]

    def _stage_at(self, epoch: int, step: int) -> _Stage:
        return self._stages[_last_begun(self._stages, (epoch, step), _Stage.start)]

    def _stage_from(self, start: PlanPosition, first_step: int) -> _Stage:
        plan = Plan(self.layout, self._batching_at(start.update), self.split, start)
        return _Stage(plan, first_step)

    def _next_stage(self, update: int) -> _Stage:
        """The size of the coming step decides whether the epoch has room for it."""
        epoch, step = self.find(update - 1)
        last = self.span(epoch, step)
        offset = last.start + last.size
        if self._batching_at(update).steps_after(offset):
            return self._stage_from(PlanPosition(epoch, offset, update), step + 1)
        return self._stage_from(PlanPosition(epoch + 1, 0, update), 0)

    def _count_steps_before(self, position: PlanPosition) -> int:
        """Count back through the stages, so that a resume keeps the numbers of an epoch's steps."""
        _, offset, update = position
        steps = 0
        for first_update, size in reversed(self.ramp[1:]):
            taken = max(update - first_update, 0)
            if taken * size > offset:
                break
            steps += taken
            offset -= taken * size
            update -= taken
        batching = self._batching_at(update - 1)
        return steps + batching.steps_after(0) - batching.steps_after(offset)

    def _refuse_listing(self) -> NoReturn:
        raise ConfigError(
            "With a ramp in global_batch_size, the epochs have steps of their own, which a "
            "loader's sampler and batch_sampler cannot list. Use loader.ids_at(update) for the "
            "ids, and loader.seek(update) to skip batches."
        )


def _last_begun(stages: Sequence[Any], at: Any, start: Callable[[Any], Any] | None = None) -> int:
    """The first stage also serves what lies before it, as in an epoch that was resized."""
    return max(bisect_right(stages, at, key=start) - 1, 0)
