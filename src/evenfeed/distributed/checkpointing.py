"""Lets a state that differs by rank go through `torch.distributed.checkpoint`.

That library keeps one rank's copy of each key, so every rank must give it the states of all.
"""

from typing import Any

from evenfeed import callers
from evenfeed.distributed.peers import Peers
from evenfeed.distributed.ranks import Ranks, group_ranks
from evenfeed.errors import StateError

_SECONDS_TO_WAIT = 300


def gather_in_joint_save(state: Any, ranks: Ranks, peers: Peers) -> list[Any] | None:
    """Return every rank's `state`, if the caller is that library's `save`, which all of them run.

    This is no collective, since some processes may not save the loader.
    """
    everyone = group_ranks() if ranks.world_size > 1 else None
    if everyone is None or callers.processes_in_joint_save() != everyone.world_size:
        return None
    name = peers.next_name("states")
    peers.offer(name, state, ranks.rank)
    states = peers.gather(name, ranks.world_size, _SECONDS_TO_WAIT)
    if states is None:
        raise StateError(
            "Not every rank gave this stream's loader to torch.distributed.checkpoint, so the "
            "checkpoint could not resume its epoch. Save the loader on all ranks, or on none."
        )
    return states
