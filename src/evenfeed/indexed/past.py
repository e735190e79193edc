"""What a plan must know of the run before a resume, since a mixture's weights may be new."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from evenfeed.cursor import Cursor
from evenfeed.plan.cut import Cut
from evenfeed.plan.filling import FilledBatches
from evenfeed.plan.plan import Plan, PlanPosition
from evenfeed.state import Notes


class Past(NamedTuple):
    history: Any = None  # This is what the order's `restore` has given.
    cut: Cut | None = None

    def for_whole_epoch(self, epoch: int) -> "Past":
        """A cut knows no step before it, so it goes if its epoch or an earlier one begins again."""
        return Past(self.history) if self.cut and epoch <= self.cut.epoch else self


NO_PAST = Past()


def past_at(at: Cursor) -> Past:
    return at.extra or NO_PAST


def read_past(notes: Notes, position: PlanPosition, plan_with: Callable[[Past], Plan]) -> Past:
    """Return the past of a state, from the notes that `Plan.save` gave."""
    if "filled" in notes:
        return _read_filled(notes, position, plan_with)
    if "order" not in notes:
        return NO_PAST
    plan = plan_with(NO_PAST)
    return Past(plan.order.restore(notes["order"], position.epoch, plan.samples_before(position)))


def _read_filled(notes: Notes, position: PlanPosition, plan_with: Callable[[Past], Plan]) -> Past:
    """Samples wait in the buckets of this state."""
    epoch, step, _ = position
    filled = notes["filled"]
    saved_cut = Cut(epoch, *filled["cut"]) if "cut" in filled else None

    def refill(history: Any) -> FilledBatches:
        batching = plan_with(Past(history, saved_cut)).batching
        assert isinstance(batching, FilledBatches)
        batching.restore(filled, epoch)
        return batching

    # The state has the old weights as far as its steps depend on them.
    order = plan_with(NO_PAST).order
    history = order.restore(notes.get("order"), epoch, filled["drawn"])
    old = refill(history)
    if not order.settings:
        return Past(history, saved_cut)

    # The present weights take over sooner, after the last sample that a step has had.
    cut = old.cut_before(epoch, step)
    history = order.restore(old.order.save(epoch, cut.start, cut.start), epoch, cut.start)
    new = refill(history)
    ahead = np.arange(cut.start, filled["drawn"])
    if np.array_equal(old.order.ids(epoch, ahead), new.order.ids(epoch, ahead)):
        return Past(history, saved_cut)
    return Past(history, cut)
