"""The key-value store of PyTorch's default group, without what earlier attempts left in it."""

import time
import weakref
from typing import Any

from evenfeed.distributed.ranks import Ranks, process_group

_stores: "weakref.WeakKeyDictionary[Any, Store]" = weakref.WeakKeyDictionary()


def group_store() -> "Store | None":
    """None if there is no group."""
    dist = process_group()
    if dist is None:
        return None
    if dist.group.WORLD not in _stores:
        store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
        _stores[dist.group.WORLD] = Store(store, Ranks(dist.get_rank(), dist.get_world_size()))
    return _stores[dist.group.WORLD]


class Store:
    """Each method raises RuntimeError once the store's host has finished.

    torchrun's store can outlive a restart of the ranks, and each agent counts restarts by itself.
    So the number of the **attempt** is kept in the store. A rank that finds its own name in the
    current attempt must have been restarted, and begins the next. The others follow at their next
    call, and repeat their offers there.
    """

    def __init__(self, store: Any, ranks: Ranks) -> None:
        self._store = store
        self._ranks = ranks
        self._attempt: int | None = None
        self._offers: dict[str, str] = {}

    def offer(self, key: str, value: str) -> None:
        """Set a value that other ranks may wait for."""
        self._offers[key] = value
        self.set(key, value)

    def take(self, keys: list[str], seconds: float | None = None) -> list[str] | None:
        """None if they are not all offered in time, which by default is the group's timeout."""
        seconds = self._store.timeout.total_seconds() if seconds is None else seconds
        # Adding the sleeps up leaves out any time for which the job is suspended.
        waited = 0.0
        while True:
            prefix = self._join()
            full_keys = [prefix + key for key in keys]
            if self._store.check(full_keys):
                return [value.decode() for value in self._store.multi_get(full_keys)]
            if waited >= seconds:
                return None
            pause = min(0.001 + waited / 10, 0.2)
            time.sleep(pause)
            waited += pause

    def set(self, key: str, value: str) -> None:
        self._store.set(self._join() + key, value)

    def get(self, key: str) -> str | None:
        values = self.take([key], 0)
        return None if values is None else values[0]

    def get_many(self, keys: list[str]) -> list[str | None]:
        """The store would wait for a key that is missing, so halving finds those."""
        values = self.take(keys, 0)
        if values is not None:
            return list(values)
        half = len(keys) // 2
        return self.get_many(keys[:half]) + self.get_many(keys[half:]) if half else [None]

    def setdefault(self, key: str, value: str) -> str:
        return str(self._store.compare_set(self._join() + key, "", value).decode())

    def _join(self) -> str:
        """Returns the prefix of the current attempt's keys."""
        rank, world_size = self._ranks
        counter = f"evenfeed/{world_size}/attempt"
        while (attempt := self._store.add(counter, 0)) != self._attempt:
            if self._store.add(f"{counter} {attempt}/joined/{rank}", 1) > 1:
                self._store.compare_set(counter, str(attempt), str(attempt + 1))
                continue
            self._attempt = attempt
            for key, value in self._offers.items():
                self._store.set(f"{counter} {attempt}/{key}", value)
        return f"{counter} {attempt}/"
