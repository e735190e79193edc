"""How the ranks of a loader reach each other."""

import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from evenfeed.distributed.ranks import ALONE, Ranks, group_ranks, process_group

# Each default group gets a second one on the CPU, so that counting never waits for the GPU.
_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Peers(NamedTuple):
    """Processes whose loaders must agree, and a store with the methods of PyTorch's."""

    store: Any
    ranks: Ranks


class Group(Protocol):
    def peers(self, ranks: Ranks) -> Peers | None:
        """Those to compare loaders with, if there are any. Nothing here waits for them."""

    def can_gather(self) -> bool: ...

    def gather(self, ranks: Ranks, counts: list[int]) -> list[list[int]]:
        """Every rank's `counts`. All processes must call it. A lost one raises RuntimeError."""


@dataclass(frozen=True)
class TorchGroup:
    """PyTorch's default process group, if the program has one."""

    # Model-parallel processes share a rank's batches, so their loaders must agree too.
    compares_all_processes: bool = False

    def peers(self, ranks: Ranks) -> Peers | None:
        everyone = group_ranks() or ALONE
        if self.compares_all_processes:
            ranks = everyone
        # Loaders that span only a part of the group may differ on purpose.
        if ranks.world_size == 1 or ranks.world_size != everyone.world_size:
            return None
        return Peers(group_store(), ranks)

    def can_gather(self) -> bool:
        return process_group() is not None

    def gather(self, ranks: Ranks, counts: list[int]) -> list[list[int]]:
        torch = sys.modules["torch"]
        dist = torch.distributed
        table = torch.zeros(ranks.world_size, len(counts), dtype=torch.int64, device="cpu")
        table[ranks.rank] = torch.tensor(counts, device="cpu")
        if dist.group.WORLD not in _cpu_groups:
            _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        # Model-parallel processes report the same row, so a sum would count it twice.
        dist.all_reduce(table, dist.ReduceOp.MAX, _cpu_groups[dist.group.WORLD])
        return list(table.tolist())


def group_store() -> Any:
    """The key-value store through which the default group was set up, if there is one."""
    group = process_group()
    return None if group is None else group.distributed_c10d._get_default_store()  # noqa: SLF001


def store_key(*parts: object) -> str:
    # The store outlives the restarts of an elastic job.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return "/".join(map(str, ("evenfeed", attempt, *parts)))
