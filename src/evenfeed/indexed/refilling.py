"""Goes on from a state in whose buckets samples wait, even if a mixture's weights are new."""

from collections.abc import Callable
from typing import Any

import numpy as np

from evenfeed.cursor import Cursor
from evenfeed.plan.cut import Cut
from evenfeed.plan.filling import FilledBatches
from evenfeed.plan.plan import Plan, PlanPosition
from evenfeed.state import Notes


def refill(plan_at: Callable[[Cursor], Plan], notes: Notes, position: PlanPosition) -> Any:
    """Return the `extra` of a cursor at the saved position."""
    epoch, step, _ = position
    filled = notes["filled"]

    def go_on_with(history: Any) -> tuple[Any, Plan]:
        extra = history
        if "cut" in filled:
            extra = Cut(epoch, *filled["cut"])._replace(history=history)
        plan = plan_at(Cursor(extra=extra))
        buckets_of(plan).restore(filled, epoch)
        return extra, plan

    # The state has the old weights as far as its steps depend on them.
    order = plan_at(Cursor()).order
    extra, old = go_on_with(order.restore(notes.get("order"), epoch, filled["drawn"]))
    if not order.settings:
        return extra

    # The present weights take over sooner, after the last sample that a step has had.
    cut = buckets_of(old).cut_before(epoch, step)
    history = order.restore(old.order.save(epoch, cut.start, cut.start), epoch, cut.start)
    extra, new = go_on_with(history)
    ahead = np.arange(cut.start, filled["drawn"])
    if np.array_equal(old.order.ids(epoch, ahead), new.order.ids(epoch, ahead)):
        return extra
    return cut._replace(history=history)


def buckets_of(plan: Plan) -> FilledBatches:
    assert isinstance(plan.batching, FilledBatches)
    return plan.batching


def for_whole_epoch(extra: Any, epoch: int) -> Any:
    """A cut knows no step before it, so it goes if its epoch or an earlier one begins again."""
    return extra.history if isinstance(extra, Cut) and epoch <= extra.epoch else extra
