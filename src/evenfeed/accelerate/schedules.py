"""Warns of a learning-rate schedule that Accelerate runs through too quickly."""

import contextlib
from typing import Any

from accelerate import Accelerator

from evenfeed.accelerate import private
from evenfeed.errors import warn
from evenfeed.handle import Handle
from evenfeed.util.arrays import ceil_div

_MOST_EPOCHS = 1000


class ScheduleCheck:
    """Accelerate steps a prepared scheduler once for each process.

    That suits a schedule sized for all ranks' batches. One that is sized from the length of a
    loader that is split already ends as many times too early as there are processes.
    """

    def __init__(self, accelerator: Accelerator, handle: Handle) -> None:
        self._accelerator = accelerator
        self._handle = handle
        self._is_done = accelerator.num_processes == 1
        # These are by scheduler: its step at this loader's first batch, and its last step.
        self._first_steps: dict[int, int] = {}
        self._ends: dict[int, int | None] = {}

    def __call__(self) -> None:
        """This runs when the caller is done with a batch."""
        for number, prepared in enumerate(private.prepared_schedulers(self._accelerator)):
            is_multiplied = getattr(prepared, "step_with_optimizer", False)
            if not self._is_done and is_multiplied and not prepared.split_batches:
                self._check(number, prepared.scheduler)

    def _check(self, number: int, scheduler: Any) -> None:
        step = getattr(scheduler, "last_epoch", 0)
        # An evaluation loader never sees the scheduler move from one batch to the next.
        has_moved = self._first_steps.get(number, step) != step
        self._first_steps[number] = step
        is_training = has_moved and self._handle.current.cursor.index >= 2
        if not is_training or not (updates := self._updates()):
            return
        if number not in self._ends:
            self._ends[number] = _last_step(scheduler, updates)
        end = self._ends[number]
        processes = self._accelerator.num_processes
        if end is None or end % updates or (end % (updates * processes) == 0 and step <= end):
            return
        self._is_done = True
        warn(
            f"The learning-rate schedule has {end} steps, and Accelerate takes {processes} of them "
            f"for each update, so it ends after {ceil_div(end, processes)} updates. len(loader) "
            f"counts this rank's batches only. Multiply the schedule by {processes}, or pass "
            "step_scheduler_with_optimizer=False to the Accelerator."
        )

    def _updates(self) -> int:
        with contextlib.suppress(TypeError):
            batches = self._handle.count_batches()
            return ceil_div(batches, self._accelerator.gradient_accumulation_steps)
        return 0


def _last_step(scheduler: Any, updates_per_epoch: int) -> int | None:
    """Where a schedule that decays has reached its end, if it says."""
    if hasattr(scheduler, "_schedulers") and hasattr(scheduler, "_milestones"):
        start = vars(scheduler)["_milestones"][-1]
        rest = _last_step(vars(scheduler)["_schedulers"][-1], 1)
        return None if rest is None else int(start + rest)
    if getattr(scheduler, "end_factor", 0) > getattr(scheduler, "start_factor", 0):
        return None
    for name in ("total_iters", "total_steps", "T_max"):
        if hasattr(scheduler, name):
            return int(getattr(scheduler, name))
    for factor in getattr(scheduler, "lr_lambdas", [])[:1]:
        ends = range(updates_per_epoch, updates_per_epoch * _MOST_EPOCHS, updates_per_epoch)
        # The caller's function need not be defined past its end.
        with contextlib.suppress(ArithmeticError, LookupError, ValueError, TypeError):
            return next((end for end in ends if factor(end) <= 0), None)
    return None
