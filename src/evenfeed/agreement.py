"""Catches ranks whose loaders differ, through the process group's key-value store.

There is no collective and nothing waits, so one rank may build or use a loader alone.
"""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evenfeed.errors import ConfigError, warn
from evenfeed.plan.hashing import derive_key
from evenfeed.ranks import ALONE, Ranks, group_ranks, group_store, process_group, store_key

_built: Counter[int] = Counter()


class Peers(NamedTuple):
    store: Any
    ranks: Ranks


def group_peers(ranks: Ranks) -> Peers | None:
    """Those of the process group, if the loader spans it. Smaller worlds may differ on purpose."""
    group = process_group()
    if group is None or ranks.world_size == 1 or ranks.world_size != group.get_world_size():
        return None
    return Peers(group_store(), ranks)


def all_peers(_: Ranks) -> Peers | None:
    """For a loader that model-parallel peers share: they too must agree."""
    return group_peers(group_ranks() or ALONE)


class Agreement:
    """Loaders of different ranks are compared if they were built by the same calls."""

    def __init__(self, find_peers: Callable[[Ranks], Peers | None] = group_peers) -> None:
        self._find_peers = find_peers
        # A plain count of loaders would pair the wrong ones once a rank had built an extra one.
        self._site = _call_site()
        self._key: str | None = None
        self._done = False
        self._loops: set[int] = set()

    def announce(self, ranks: Ranks, identity: Mapping[str, Any]) -> None:
        if self._key is not None or (peers := self._find_peers(ranks)) is None:
            return
        store, ranks = peers
        _built[self._site] += 1
        key = self._key = store_key(ranks.world_size, self._site, _built[self._site])
        with contextlib.suppress(RuntimeError):  # the rank that hosts the store has finished
            mine = json.dumps([ranks.rank, identity])
            first_rank, first = json.loads(store.compare_set(key, "", mine))
            if conflicts := [
                f"{name} ({first.get(name)!r} on rank {first_rank}, {value!r} on rank {ranks.rank})"
                for name, value in identity.items()
                if first.get(name) != value
            ]:
                store.set(f"{key}/conflict", " and ".join(conflicts))
            store.add(f"{key}/announced", 1)

    def check(self, ranks: Ranks) -> None:
        """Raise if any rank has announced something else so far."""
        if self._done or self._key is None or (peers := self._find_peers(ranks)) is None:
            return
        store, ranks = peers
        try:
            everyone = store.add(f"{self._key}/announced", 0) >= ranks.world_size
            key = f"{self._key}/conflict"
            conflict = store.get(key).decode() if store.check([key]) else None
        except RuntimeError:
            everyone, conflict = True, None
        if conflict:
            raise ConfigError(
                f"The ranks' loaders disagree on {conflict}, so samples would be lost and "
                "repeated. Give every rank the same dataset and arguments: the loader splits the "
                "data and varies the augmentation itself, so do not add the rank to the seed."
            )
        self._done = everyone

    def compare_position(self, ranks: Ranks, epoch: int, index: int) -> None:
        """Warn if another rank was elsewhere when it first came to the loop that is starting."""
        if self._key is None or (loop := _call_site()) in self._loops:
            return
        self._loops.add(loop)
        mine = f"batch {index} of epoch {epoch}"
        if (first := self.first(ranks, str(loop), mine)) != mine:
            warn(
                f"This rank starts at {mine}, but another rank at {first}, so they will overlap "
                "or fall out of step. Load the state, and call set_epoch, on all."
            )

    def first(self, ranks: Ranks, name: str, mine: str) -> str:
        """The value that the earliest rank gave under this name."""
        peers = None if self._key is None else self._find_peers(ranks)
        if peers is not None:
            with contextlib.suppress(RuntimeError):
                return str(peers.store.compare_set(f"{self._key}/{name}", "", mine).decode())
        return mine


def _call_site() -> int:
    lines: list[str] = []
    frame = sys._getframe().f_back
    while frame is not None:
        lines.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
        frame = frame.f_back
    return derive_key(*lines)
