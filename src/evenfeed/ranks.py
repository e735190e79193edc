"""Which rank this process is, out of how many."""

import os
import sys
from typing import Any, NamedTuple

from evenfeed.errors import ConfigError


class Ranks(NamedTuple):
    rank: int
    world_size: int


ALONE = Ranks(0, 1)


def process_group() -> Any:
    """`torch.distributed` if its default group is initialised, else None. Imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    return distributed if is_initialized is not None and is_initialized() else None


def group_ranks() -> Ranks | None:
    group = process_group()
    return None if group is None else Ranks(group.get_rank(), group.get_world_size())


def group_store() -> Any:
    """The key-value store through which the default group was set up, if there is one."""
    group = process_group()
    return None if group is None else group.distributed_c10d._get_default_store()


def store_key(*parts: object) -> str:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives restarts
    return "/".join(map(str, ("evenfeed", attempt, *parts)))


def environment_ranks() -> Ranks:
    """What a launcher such as torchrun has announced; one process if it has not."""
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size or (world_size == "1" and not rank):
        return ALONE
    if not (rank and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise ConfigError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, but RANK must be "
            "a number from 0 to WORLD_SIZE - 1. Correct them, or pass rank and world_size, or "
            "distributed=False."
        )
    return Ranks(int(rank), int(world_size))
