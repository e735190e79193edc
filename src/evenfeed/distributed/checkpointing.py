"""Lets a state that differs by rank go through `torch.distributed.checkpoint`.

That library keeps one rank's copy of each key, so every rank must give it the states of all.
"""

from typing import Any

from evenfeed import callers
from evenfeed.distributed.exchange import Exchange
from evenfeed.distributed.ranks import Ranks, group_ranks
from evenfeed.errors import StateError

_SECONDS_TO_WAIT = 300


class JointSaves:
    """It uses the group's store and no collective, since some processes may not save the loader."""

    def __init__(self, *description: object) -> None:
        self._exchange = Exchange("states", *description)
        self._count = 0

    def gather(self, state: Any, ranks: Ranks) -> list[Any] | None:
        """Every rank's `state`, if the caller is that library's `save`, which all of them run."""
        if ranks.world_size == 1 or not _is_in_joint_save():
            return None
        self._count += 1
        self._exchange.offer(str(self._count), state, ranks.rank)
        states = self._exchange.take(str(self._count), range(ranks.world_size), _SECONDS_TO_WAIT)
        if states is None:
            raise StateError(
                "Not every rank gave this stream's loader to torch.distributed.checkpoint, so the "
                "checkpoint could not resume its epoch. Save the loader on all ranks, or on none."
            )
        return states


def _is_in_joint_save() -> bool:
    everyone = group_ranks()
    return everyone is not None and callers.processes_in_joint_save() == everyone.world_size
