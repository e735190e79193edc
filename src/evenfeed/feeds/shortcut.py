"""The quick way to a small batch of arrays, for a loader that has no workers."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from evenfeed.engine.progress import Costs, Stage
from evenfeed.fetch.reader import Reader
from evenfeed.plan.plan import Plan
from evenfeed.step import Step
from evenfeed.util.arrays import Array

# A larger batch takes long enough to copy, and gains from the engine's reused memory.
LARGEST_BATCH_BYTES = 2 << 20


class Shortcut:
    """Gathers the full batches of one epoch, without an engine, a fetcher or a step.

    Those would take three times as long as the gather. Nothing is gathered ahead, so a caller that
    edits its arrays between batches gets the new values.
    """

    def __init__(
        self, plan: Plan, epoch: int, reader: Reader, costs: Costs, step_at: Callable[[int], Step]
    ) -> None:
        self.plan = plan
        self.epoch = epoch
        self.step_at = step_at
        self._reader = reader
        self._seconds = costs.seconds
        self._stage = int(Stage.READING)
        # These are the ids of some batches, one in each row, from the batch `_first` on.
        self._ids: Array = np.empty((0, 0))
        self._first = 0

    def gather(self, index: int) -> Any:
        """The batch, or None if it must be made in the usual way."""
        began = perf_counter()
        if not 0 <= index - self._first < len(self._ids):
            self._ids = self.plan.regular_ids(self.epoch, index)
            self._first = index
            if not len(self._ids):
                return None
        try:
            batch = self._reader.gather(self._ids[index - self._first], np.empty)
        except Exception:
            # The usual way meets the same fault, and can name its sample.
            return None
        self._seconds[self._stage] += perf_counter() - began
        return batch
