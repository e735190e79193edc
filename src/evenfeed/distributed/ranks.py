"""Which rank this process is, out of how many."""

import os
import sys
from typing import Any, NamedTuple

from evenfeed.callers import LIGHTNING
from evenfeed.errors import ConfigError


class Ranks(NamedTuple):
    rank: int
    world_size: int


ALONE = Ranks(0, 1)
# mpirun may itself run under Slurm, so Slurm comes last. A batch script has SLURM_NTASKS but is
# one process, so the count is that of an srun step.
_SCHEDULERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class RankResolver:
    """Finds a loader's ranks, which may become known only after the loader is built.

    Ranks that are given come first, then those of the process group, then Ray Train's or
    torchrun's, and last those of Slurm or MPI.
    """

    def __init__(self) -> None:
        self._known: Ranks | None = None
        # Tasks of Slurm or MPI may also be separate runs, as in a sweep.
        self.is_from_scheduler = False

    @property
    def group_appeared(self) -> bool:
        return self._known is None and process_group() is not None

    def resolve(self, given: Ranks | None, *, may_split: bool) -> Ranks:
        # A group's ranks are remembered, because the loader may outlive the group.
        self._known = given or self._known or group_ranks() or ray_train_ranks()
        tasks = scheduler_ranks() if may_split and self._known is None else ALONE
        self.is_from_scheduler = tasks != ALONE
        return self._known or (tasks if self.is_from_scheduler else environment_ranks())


def process_group() -> Any:
    """`torch.distributed` if its default group is initialised, else None. Imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    if is_initialized is not None and is_initialized():
        return distributed
    return None


def group_ranks() -> Ranks | None:
    group = process_group()
    return None if group is None else Ranks(group.get_rank(), group.get_world_size())


def ray_train_ranks() -> Ranks | None:
    """Only its trainer for PyTorch makes a process group or sets torchrun's variables."""
    # Outside a worker, Ray's public function gives one rank and a warning, or raises.
    utilities = sys.modules.get("ray.train.v2._internal.execution.train_fn_utils")
    if utilities is None:
        return None
    try:
        context = utilities.get_train_fn_utils().get_context()
    except RuntimeError:
        return None
    return Ranks(context.get_world_rank(), context.get_world_size())


def process_ranks() -> Ranks:
    """For a loader that does not split, to which a wrong environment is no concern."""
    try:
        return group_ranks() or ray_train_ranks() or environment_ranks()
    except ConfigError:
        return ALONE


def scheduler_ranks() -> Ranks:
    """What Slurm or MPI has announced, unless a launcher such as torchrun runs inside that."""
    if os.environ.get("WORLD_SIZE"):
        return ALONE
    for names in _SCHEDULERS:
        rank, size = (os.environ.get(name, "") for name in names)
        # `srun --pty` starts a shell, in which each program runs alone.
        is_shell = names[0] == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) and not is_shell:
            return Ranks(int(rank), int(size))
    return ALONE


def environment_ranks() -> Ranks:
    """What a launcher such as torchrun has announced; one process if it has not."""
    rank = os.environ.get("RANK")
    world_size = os.environ.get("WORLD_SIZE")
    if not world_size or (world_size == "1" and not rank):
        return ALONE
    # Lightning's own launcher sets no RANK, and makes the group before it uses a loader.
    if not rank and "LOCAL_RANK" in os.environ and not LIGHTNING.isdisjoint(sys.modules):
        return ALONE
    if not (rank and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise ConfigError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, but RANK must be "
            "a number from 0 to WORLD_SIZE - 1. Correct them, or pass rank and world_size, or "
            "distributed=False."
        )
    return Ranks(int(rank), int(world_size))
