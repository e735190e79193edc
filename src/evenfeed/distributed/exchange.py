"""Small values that the processes of PyTorch's default group leave for each other."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from evenfeed.distributed.ranks import group_ranks
from evenfeed.distributed.store import group_store

_exchanges_made: Counter[str] = Counter()


class Exchange:
    """Belongs with the exchange that each other process made with the same description.

    Offering a value never waits, and taking one waits only for a limited time. So a process may
    use a loader alone, which a collective would not allow.
    """

    def __init__(self, *description: object) -> None:
        self._name = hashlib.blake2b(ascii(description).encode(), digest_size=8).hexdigest()
        self._prefix: str | None = None
        self._offered: dict[str, Any] = {}

    def offer(self, name: str, value: Any, sender: int | None = None) -> None:
        """Others take it by the number of the `sender`, which by default is this process."""
        ranks = group_ranks()
        store = group_store()
        if ranks is None or store is None or self._offered.get(name) == value:
            return
        if self._prefix is None:
            _exchanges_made[self._name] += 1
            self._prefix = f"{self._name}/{_exchanges_made[self._name]}"
        self._offered[name] = value
        sender = ranks.rank if sender is None else sender
        # The store raises RuntimeError once its host has finished.
        with contextlib.suppress(RuntimeError):
            store.offer(f"{self._prefix}/{name}/{sender}", json.dumps(value))

    def take(self, name: str, processes: Iterable[int], seconds: float) -> list[Any] | None:
        """What these processes have offered. None if there is no group, or one has not in time."""
        store = group_store()
        if store is None or self._prefix is None:
            return None
        keys = [f"{self._prefix}/{name}/{process}" for process in processes]
        with contextlib.suppress(RuntimeError):
            values = store.take(keys, seconds)
            return None if values is None else [json.loads(value) for value in values]
        return None
