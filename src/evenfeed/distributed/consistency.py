"""Finds ranks whose loaders differ, and readers whose streams differ."""

import contextlib
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from evenfeed.distributed.group import Group, store_key
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError, warn

_loaders_built: Counter[str] = Counter()


class ConsistencyCheck:
    """Compares one loader with those that the same calls built on the other ranks.

    It uses the group's key-value store and never waits, so one rank may build or use a loader
    alone. The store raises RuntimeError once its host has finished, which ends the checks.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        # A plain count of loaders would pair the wrong ones once a rank had built an extra one.
        self._site = _call_site()
        self._key: str | None = None
        self._all_agree = False
        self._loops: set[str] = set()

    def announce(self, ranks: Ranks, identity: Mapping[str, Any]) -> None:
        """Publish what decides this loader's steps, and any difference from the first rank's."""
        peers = self._group.peers(ranks) if self._key is None else None
        if peers is None:
            return
        store, ranks = peers
        _loaders_built[self._site] += 1
        self._key = store_key(ranks.world_size, self._site, _loaders_built[self._site])
        with contextlib.suppress(RuntimeError):
            own = json.dumps([ranks.rank, identity])
            first_rank, first = json.loads(store.compare_set(self._key, "", own))
            conflicts = [
                f"{name} ({first.get(name)!r} on rank {first_rank}, {value!r} on rank {ranks.rank})"
                for name, value in identity.items()
                if first.get(name) != value
            ]
            if conflicts:
                store.set(f"{self._key}/conflict", " and ".join(conflicts))
            store.add(f"{self._key}/announced", 1)

    def check(self, ranks: Ranks) -> None:
        """Raise if any rank has announced something else so far."""
        peers = self._group.peers(ranks) if self._key and not self._all_agree else None
        if peers is None:
            return
        store, ranks = peers
        key = f"{self._key}/conflict"
        try:
            is_complete = store.add(f"{self._key}/announced", 0) >= ranks.world_size
            conflict = store.get(key).decode() if store.check([key]) else None
        except RuntimeError:
            self._all_agree = True
            return
        if conflict:
            raise ConfigError(
                f"The ranks' loaders disagree on {conflict}, so samples would be lost and "
                "repeated. Give every rank the same dataset and arguments: the loader splits the "
                "data and varies the augmentation itself, so do not add the rank to the seed."
            )
        self._all_agree = is_complete

    def compare_position(self, ranks: Ranks, epoch: int, index: int) -> None:
        """Warn if another rank was elsewhere when it first came to the loop that is starting."""
        loop = _call_site() if self._key else None
        if loop is None or loop in self._loops:
            return
        self._loops.add(loop)
        own = f"batch {index} of epoch {epoch}"
        first = self.first_value(ranks, loop, own)
        if first != own:
            warn(
                f"This rank starts at {own}, but another rank at {first}, so they will overlap "
                "or fall out of step. Load the state, and call set_epoch, on all."
            )

    def first_value(self, ranks: Ranks, name: str, own: str) -> str:
        """The value that the earliest rank gave under this name."""
        peers = self._group.peers(ranks) if self._key else None
        if peers is not None:
            with contextlib.suppress(RuntimeError):
                return str(peers.store.compare_set(f"{self._key}/{name}", "", own).decode())
        return own


class StreamCheck:
    """Warns once if readers that each keep a part of one stream see different streams.

    It compares fingerprints of an epoch's first sample. 0 means that a reader has none.
    """

    def __init__(self) -> None:
        self._by_part: dict[int, int] = {}
        self._warned = False

    def forget(self) -> None:
        self._by_part.clear()

    def note(self, part: int, fingerprint: int) -> None:
        """A worker of this rank has seen this in a part of the stream that others may read too."""
        if fingerprint:
            self.compare([self._by_part.setdefault(part, fingerprint), fingerprint])

    def of_first_part(self) -> int:
        return self._by_part.get(0, 0)

    def compare(self, fingerprints: Iterable[int]) -> None:
        if len(set(fingerprints) - {0}) > 1 and not self._warned:
            self._warned = True
            warn(
                "The stream starts with different samples on different ranks or workers, and "
                "each keeps only a part of what it sees. If it splits itself by rank, pass "
                "presplit=True. If it shuffles itself, seed that alike everywhere, or samples "
                "are lost and repeated. If only its augmentation differs, all is well."
            )


def _call_site() -> str:
    lines = []
    frame = inspect.currentframe()
    while frame is not None:
        lines.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
        frame = frame.f_back
    return hashlib.blake2b(ascii(lines).encode(), digest_size=8).hexdigest()
