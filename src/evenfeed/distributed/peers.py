"""Small values that the processes of PyTorch's default group leave for each other."""

import contextlib
import hashlib
import json
from collections import Counter
from typing import Any

from evenfeed.distributed.ranks import group_ranks
from evenfeed.distributed.store import group_store

_peers_made: Counter[str] = Counter()


class Peers:
    """The n-th with some description belongs with the n-th with that description in each process.

    Offering a value never waits, and taking one waits only for a limited time. So a process may
    use a loader alone, which a collective would not allow. Values must fit into JSON.
    """

    def __init__(self, *description: object, number: int | None = None) -> None:
        """Without a `number`, it gets the next one when it first offers a value to a group."""
        self._name = hashlib.blake2b(ascii(description).encode(), digest_size=8).hexdigest()
        self._number = number
        self._offered: dict[str, Any] = {}
        self._names_made: Counter[str] = Counter()

    def offer(self, name: str, value: Any, sender: int | None = None) -> None:
        """Leave a value early, so that nobody waits. The `sender` is by default this process."""
        ranks = group_ranks()
        store = group_store()
        if ranks is None or store is None or self._offered.get(name) == value:
            return
        self._offered[name] = value
        sender = ranks.rank if sender is None else sender
        # The store raises RuntimeError once its host has finished.
        with contextlib.suppress(RuntimeError):
            store.offer(self.key(name, sender), json.dumps(value))

    def gather(self, name: str, senders: int, seconds: float | None) -> list[Any] | None:
        """Return what the first `senders` have offered, or None if one has not in time."""
        store = group_store()
        if store is None:
            return None
        with contextlib.suppress(RuntimeError):
            values = store.take([self.key(name, sender) for sender in range(senders)], seconds)
            if values is not None:
                return [json.loads(value) for value in values]
        return None

    def agree(self, name: str, value: Any, seconds: float) -> Any:
        """Return the first process's value, or this one's if that does not come in time."""
        self.offer(name, value)
        return (self.gather(name, 1, seconds) or [value])[0]

    def earliest(self, name: str, value: str) -> str:
        """Return the value of the process that came here first. This never waits."""
        store = group_store()
        if store is not None:
            with contextlib.suppress(RuntimeError):
                return store.setdefault(self.key(name, "earliest"), value)
        return value

    def next_name(self, kind: str) -> str:
        """Return a new name, for values that all processes exchange equally often."""
        self._names_made[kind] += 1
        return f"{kind} {self._names_made[kind]}"

    def key(self, name: str, sender: int | str) -> str:
        if self._number is None:
            _peers_made[self._name] += 1
            self._number = _peers_made[self._name]
        return f"{self._name}/{self._number}/{name}/{sender}"
