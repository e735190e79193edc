"""How the ranks of a loader reach each other."""

import contextlib
import sys
import weakref
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

from evenfeed.distributed.ranks import ALONE, Ranks, group_ranks, process_group
from evenfeed.distributed.store import group_store

# Each default group gets a second one on the CPU, so that counting never waits for the GPU.
# PyTorch alone keeps it alive, so its threads end with destroy_process_group.
_cpu_groups: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
# A gloo thread that frees a tensor needs the GIL, which an older PyTorch holds while it ends the
# group and waits for that thread. So each table is kept until the threads are long done with it.
_recent_tables: deque[Any] = deque(maxlen=4)


class KeyValues(Protocol):
    """No method waits for another process. Each raises RuntimeError once the host has finished."""

    def get(self, key: str) -> str | None: ...

    def get_many(self, keys: list[str]) -> list[str | None]: ...

    def set(self, key: str, value: str) -> None: ...


class Board(NamedTuple):
    """A store that all processes share, and this one's place among them."""

    store: KeyValues
    ranks: Ranks


class Group(Protocol):
    @property
    def builds_alike(self) -> bool:
        """Whether no process can have a loader of its own that spans the group."""

    def board(self, ranks: Ranks) -> Board | None:
        """Return where to compare a loader on these `ranks`, if it spans the group."""

    def clock(self) -> int:
        """Return how many collectives have begun. Ranks that are in step have the same count."""

    def can_gather(self) -> bool: ...

    def gather(self, ranks: Ranks, counts: list[int]) -> list[list[int]]:
        """Every rank's `counts`. All processes must call it. A lost one raises RuntimeError."""


@dataclass(frozen=True)
class TorchGroup:
    """PyTorch's default process group, if the program has one."""

    # Model-parallel processes share a rank's batches, so their loaders must agree too.
    compares_all_processes: bool = False
    builds_alike: bool = False

    def board(self, ranks: Ranks) -> Board | None:
        everyone = group_ranks() or ALONE
        if self.compares_all_processes:
            ranks = everyone
        # Loaders that span only a part of the group may differ on purpose.
        if ranks.world_size == 1 or ranks.world_size != everyone.world_size:
            return None
        store = group_store()
        return None if store is None else Board(store, everyone)

    def clock(self) -> int:
        dist = process_group()
        # Some backends do not count, and then time stands still.
        with contextlib.suppress(AttributeError, RuntimeError):
            return int(dist.group.WORLD._get_sequence_number_for_group())  # noqa: SLF001
        return 0

    def can_gather(self) -> bool:
        return process_group() is not None

    def gather(self, ranks: Ranks, counts: list[int]) -> list[list[int]]:
        torch = sys.modules["torch"]
        dist = torch.distributed
        table = torch.zeros(ranks.world_size, len(counts), dtype=torch.int64, device="cpu")
        table[ranks.rank] = torch.tensor(counts, device="cpu")
        if dist.group.WORLD not in _cpu_groups:
            timeout = _timeout_of(dist.group.WORLD)
            _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
        _recent_tables.append(table)
        # Model-parallel processes report the same row, so a sum would count it twice.
        dist.all_reduce(table, dist.ReduceOp.MAX, _cpu_groups[dist.group.WORLD])
        return list(table.tolist())


def _timeout_of(group: Any) -> timedelta | None:
    """A new group does not inherit it. Backends such as MPI do not tell it, and give None."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout  # noqa: SLF001
        return timeout
    return None
