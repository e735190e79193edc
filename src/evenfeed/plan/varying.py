"""A plan whose epochs differ in their steps, since each draws other samples into the buckets."""

from functools import cached_property

from evenfeed.plan.filling import FilledBatches
from evenfeed.plan.plan import Plan, PlanPosition


class VaryingPlan(Plan):
    """Its `origin` is the start of an epoch. An epoch is counted only when that is asked for."""

    batching: FilledBatches
    epochs_differ = True

    @cached_property
    def _first_updates(self) -> dict[int, int]:
        """The update at which each epoch begins, as far as the epochs have been counted."""
        return {self.origin.epoch: self.origin.update}

    def steps_in(self, epoch: int) -> int:
        return self.batching.steps_in(epoch)

    def has_step(self, epoch: int, step: int) -> bool:
        return self.batching.has_step(epoch, step)

    def update(self, epoch: int, step: int) -> int:
        if epoch < self.origin.epoch:
            return self.from_start().update(epoch, step)
        firsts = self._first_updates
        for earlier in range(self.origin.epoch + len(firsts) - 1, epoch):
            firsts[earlier + 1] = firsts[earlier] + self.steps_in(earlier)
        return firsts[epoch] + step

    def find(self, update: int) -> tuple[int, int]:
        self._require_reached(update)
        epoch = self.origin.epoch
        while epoch + 1 in self._first_updates and self._first_updates[epoch + 1] <= update:
            epoch += 1
        while not self.has_step(epoch, update - self.update(epoch, 0)):
            epoch += 1
        return epoch, update - self.update(epoch, 0)

    def reaching(self, update: int) -> Plan:
        if update >= self.origin.update:
            return self
        whole = self.from_start()
        return whole if whole.update(self.origin.epoch, 0) == self.origin.update else self

    def resume(self, position: PlanPosition) -> Plan:
        # The earlier epochs would have to be counted to see whether this plan has that update.
        origin = PlanPosition(position.epoch, 0, position.update - position.offset)
        return self if origin == self.origin else self._counted_from(origin)
