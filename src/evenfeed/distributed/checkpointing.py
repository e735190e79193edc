"""Lets a state that differs by rank go through `torch.distributed.checkpoint`.

That library keeps one rank's copy of each key, so every rank must give it the states of all.
"""

import inspect
import sys
from typing import Any

from evenfeed.distributed.group import cpu_group
from evenfeed.distributed.ranks import group_ranks

_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def gather_if_saving(state: Any) -> list[Any] | None:
    """Every process's `state`, if the caller is that library's `save`, which all of them run."""
    everyone = group_ranks()
    if everyone is None or not _is_in_joint_save(everyone.world_size):
        return None
    states = [None] * everyone.world_size
    sys.modules["torch.distributed"].all_gather_object(states, state, cpu_group())
    return states


def _is_in_joint_save(processes: int) -> bool:
    frame = inspect.currentframe() if _SAVER in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _SAVER and "process_group" in frame.f_locals:
            size = sys.modules["torch.distributed"].get_world_size(frame.f_locals["process_group"])
            return size == processes and not frame.f_locals.get("no_dist")
        frame = frame.f_back
    return False
