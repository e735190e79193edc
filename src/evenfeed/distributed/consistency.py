"""Finds ranks whose loaders differ."""

import contextlib
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from evenfeed.callers import outside_caller
from evenfeed.distributed.group import Group, Peers
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError, warn

_loaders_built: Counter[str] = Counter()
# A loader and its copies share a key, so these counts are not the loader's own.
_epochs_begun: Counter[str] = Counter()


class Place(NamedTuple):
    """Where a pass starts, or enters an epoch. After a resize, `index` does not tell `offset`."""

    epoch: int
    batch: int
    offset: int = 0

    def __str__(self) -> str:
        after = f", after {self.offset} samples" if self.offset else ""
        return f"batch {self.batch} of epoch {self.epoch}{after}"


class PassFacts(NamedTuple):
    # This is all that decides the steps.
    identity: Mapping[str, Any]
    place: Place
    # If all epochs have the same order, an extra pass on one rank does no harm.
    epochs_differ: bool = True


class ConsistencyCheck:
    """Compares one loader with those that the same calls built on the other ranks.

    It uses the group's key-value store and never waits, so one rank may build or use a loader
    alone. The rank that comes later sees a difference, and leaves a report for the others.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        # A plain count of loaders would pair the wrong ones once a rank had built an extra one.
        self._site = _call_site()
        self._key: str | None = None
        # Passes are compared under the loader's first key, even if its feed is replaced.
        self.first_key: str | None = None
        self._has_warned = False
        self._store_has_ended = False

    @property
    def has_peers(self) -> bool:
        return self._key is not None

    def take_over(self, old: "ConsistencyCheck") -> None:
        self.first_key = old.first_key or self.first_key

    def announce(self, ranks: Ranks, identity: Mapping[str, Any]) -> None:
        """Publish what decides this loader's steps, and any difference from the first rank's."""
        peers = self._group.peers(ranks) if self._key is None else None
        if peers is None:
            return
        _loaders_built[self._site] += 1
        self._key = f"{self._site}/{_loaders_built[self._site]}"
        self.first_key = self.first_key or self._key
        with self._using_store():
            own = json.dumps([peers.ranks.rank, identity])
            first_rank, first = json.loads(peers.store.setdefault(self._key, own))
            self._report_conflict(peers, identity, first_rank, first)

    def check(self, ranks: Ranks) -> None:
        """Raise or warn if any rank has reported a difference so far."""
        peers = self._peers(ranks)
        report = None
        with self._using_store():
            report = peers and peers.store.get(f"{self.first_key}/report")
        is_error, message = json.loads(report) if report else (False, None)
        if is_error:
            raise ConfigError(message)
        if message and not self._has_warned:
            self._has_warned = True
            warn(message)

    def compare_pass(self, ranks: Ranks, facts: PassFacts, *, in_background: bool) -> None:
        """Compare with where the other ranks were when the calling loop began as many epochs."""
        identity, place, epochs_differ = facts
        peers = self._peers(ranks)
        if peers is None:
            return
        loop = f"{self.first_key}/{_call_site()}"
        _epochs_begun[loop] += 1
        count = _epochs_begun[loop]
        # All loops that use one prefetching thread look alike, so only their plans are compared.
        key = f"{loop}/{place if in_background and count > 1 else count}"
        rank = peers.ranks.rank
        first_rank, first, first_place = rank, identity, place
        with self._using_store():
            own = json.dumps([rank, identity, place])
            first_rank, first, fields = json.loads(peers.store.setdefault(key, own))
            first_place = Place(*fields)
        if self._report_conflict(peers, identity, first_rank, first):
            self.check(ranks)
        if place[1:] == first_place[1:] and count > 1 and not epochs_differ:
            return
        if place != first_place:
            self._report_drift(
                peers,
                f"Rank {rank} is at {place}, where rank {first_rank} was at {first_place}, so "
                "samples can be lost and repeated, or the ranks fall out of step. Load the state "
                "on all ranks, and call loader.set_epoch(epoch) on all before each pass. For a "
                "pass on one rank alone, build another loader with distributed=False.",
            )

    def first_value(self, ranks: Ranks, name: str, own: str) -> str:
        """The value that the earliest rank gave under this name."""
        peers = self._peers(ranks)
        with self._using_store():
            return own if peers is None else peers.store.setdefault(f"{self._key}/{name}", own)
        return own

    def _report_conflict(
        self, peers: Peers, own: Mapping[str, Any], first_rank: int, first: Mapping[str, Any]
    ) -> bool:
        rank = peers.ranks.rank
        conflicts = " and ".join(
            f"{name} ({first.get(name)!r} on rank {first_rank}, {value!r} on rank {rank})"
            for name, value in own.items()
            if first.get(name) != value
        )
        if conflicts:
            message = (
                f"The ranks' loaders disagree on {conflicts}, so samples would be lost and "
                "repeated. Give every rank the same dataset, arguments and state: the loader "
                "splits the data and varies the augmentation itself, so do not add the rank to "
                "the seed."
            )
            with self._using_store():
                peers.store.set(f"{self.first_key}/report", json.dumps([True, message]))
        return bool(conflicts)

    def _report_drift(self, peers: Peers, message: str) -> None:
        # Scripts often silence all ranks but one, so the others repeat the warning.
        with self._using_store():
            peers.store.setdefault(f"{self.first_key}/report", json.dumps([False, message]))
        self._has_warned = True
        warn(message)

    def _peers(self, ranks: Ranks) -> Peers | None:
        return self._group.peers(ranks) if self._key and not self._store_has_ended else None

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self._store_has_ended = True


def _call_site() -> str:
    """Identifies the program's lines that have led here."""
    lines = []
    frame, _ = outside_caller()
    while frame is not None:
        code = frame.f_code
        # A wrapper such as a progress bar is often around one rank's loader alone.
        if not _only_passes_batches_on(code):
            lines.append(f"{code.co_qualname}:{frame.f_lineno}")
        frame = frame.f_back
    return hashlib.blake2b(ascii(lines).encode(), digest_size=8).hexdigest()


def _only_passes_batches_on(code: CodeType) -> bool:
    is_installed = "-packages" in code.co_filename
    if code.co_flags & inspect.CO_GENERATOR:
        return is_installed or code.co_name == "__iter__"
    return is_installed and code.co_name == "__next__"
