"""A place in a loader's batches."""

from typing import Any, NamedTuple

from evenfeed.plan.plan import PlanPosition


class Cursor(NamedTuple):
    """The next batch to hand out. It knows nothing of what has been prefetched.

    A cursor is never edited, so a nested pass or a copy of the loader simply has its own.
    """

    epoch: int = 0
    # This is the batch's number in its epoch.
    index: int = 0  # type: ignore[assignment]
    # Updates are counted from here: the start of training, or where the steps last changed.
    origin: PlanPosition = PlanPosition()
    # Only the feed understands this: a mixture's counts, a sampler's keys, or places in a stream.
    extra: Any = None


class EpochEnded(Exception):
    """There is no batch at a cursor, which was not known at the batch before."""

    def __init__(self, following: Cursor) -> None:
        self.following = following
