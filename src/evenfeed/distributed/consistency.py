"""Finds ranks that read other data than their neighbours, or are at another place in it.

Each rank keeps a **record** in the group's store: the loaders that it has built, and the batches
that it has taken since the group's last collective. One rank may do more than the others, such as
a pass of its own. So two ranks disagree only if each has done something that the other has not.
Nothing here depends on the order in which loaders are built, or on the lines that use them.
"""

import contextlib
import hashlib
import json
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from evenfeed.distributed.group import Board, Group, KeyValues
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError

# This gives a batch's facts: what decides the loader's steps, and the batch's place in them.
Facts = Callable[[], tuple[Mapping[str, Any], Mapping[str, int]]]

# A neighbour that seems to disagree has this long to finish what it does alone.
SECONDS_OF_GRACE = 5.0
# Ranks compare the first steps of a pass, and then one step in this many collectives.
_FIRST_STEPS = 8
_COLLECTIVES_BETWEEN_CHECKS = 4096
_LONGEST_LIST = 256
_MOST_KINDS = 8
# The store raises this once its host has finished.
_USING_STORE = contextlib.suppress(RuntimeError)


class _Entry(NamedTuple):
    """A loader as it was built, or one of its batches."""

    loader: int  # This numbers the loaders of one rank.
    kind: str  # This is equal for loaders that were built alike.
    clock: int
    identity: Mapping[str, Any]
    place: Mapping[str, int]

    @property
    def name(self) -> str:
        return _digest(self.identity, self.place)


class _Record:
    """What one rank has done. Its neighbours read it as JSON."""

    def __init__(self) -> None:
        # For each kind of loader: how many were built, the newest one's clock, and how many then.
        self.built: dict[str, tuple[int, int, int]] = {}
        self.newest_loader: _Entry | None = None
        # This has the newest batch that was compared, for each kind of loader.
        self.newest_batches: dict[str, _Entry] = {}
        self.clock = 0
        self.batches: list[str] = []
        # Most batches are never compared, so their facts are worked out only when needed.
        self.unnamed: list[Facts] = []

    def add_loader(self, identity: Mapping[str, Any], clock: int) -> _Entry:
        number = self.newest_loader.loader + 1 if self.newest_loader else 0
        kind = _digest(identity)
        total, before, recent = self.built.pop(kind, (0, 0, 0))
        self.built[kind] = (total + 1, clock, recent + 1 if clock == before else 1)
        self.newest_loader = _Entry(number, kind, clock, identity, {})
        return self.newest_loader

    def add(self, facts: Facts, clock: int, *, is_in_step: bool) -> None:
        # Threads that read ahead come to a batch at other clocks on each rank, so it is kept.
        if clock != self.clock and is_in_step:
            self.batches = []
            self.unnamed = []
            self.newest_batches = {}
        self.clock = clock
        self.unnamed.append(facts)

    def publish(self, board: Board) -> None:
        self.batches += [_digest(*facts()) for facts in self.unnamed]
        self.unnamed = []
        record = {
            "built": dict(list(self.built.items())[-_LONGEST_LIST:]),
            "newest_loader": self.newest_loader,
            "newest_batches": list(self.newest_batches.values())[-_MOST_KINDS:],
            "batches": self.batches[-_LONGEST_LIST:],
            "forgotten": max(len(self.batches) - _LONGEST_LIST, 0),
        }
        board.store.set(f"record/{board.ranks.rank}", json.dumps(record))

    def differs_from(self, other: dict[str, Any], own: _Entry, theirs: _Entry) -> bool:
        """Whether each rank's entry is of a loader that the other has not built."""
        has_extra = _has_extra(own.kind, self.built, other["built"])
        return has_extra and _has_extra(theirs.kind, other["built"], self.built)


_records: "weakref.WeakKeyDictionary[KeyValues, _Record]" = weakref.WeakKeyDictionary()


class Consistency:
    """Compares one loader with those of the two neighbouring ranks.

    The rank that comes later sees a difference, and leaves a report for the other.
    """

    def __init__(self) -> None:
        self.has_peers = False
        self._built = _Entry(0, "not announced", 0, {}, {})
        # These are the clocks of the last batch of an ordinary pass, and of a nested one.
        self._clocks = {False: 0, True: 0}
        self._steps_to_compare = 0

    def announce(self, group: Group, ranks: Ranks, identity: Mapping[str, Any]) -> None:
        """Tell the other ranks of the loader, which spans their group, unless they know of it."""
        self._group = group
        self._ranks = ranks
        self.has_peers = True
        for board, record in self._open():
            # A loader may outlive its group, or be unpickled in another run.
            if self._built.kind not in record.built:
                self._built = record.add_loader(identity, group.clock())
                with _USING_STORE:
                    record.publish(board)

    def check(self) -> None:
        """Raise if a difference is known before the loader's first batch of a pass."""
        for board, record in self._open():
            with _USING_STORE:
                # A neighbour reports before it goes on, so its report is looked for last.
                found = self._built_otherwise(board, record)
                if report := board.store.get(f"report/{board.ranks.rank}/{self._built.loader}"):
                    raise ConfigError(report)
                self._report(board, self._built, found)

    def note(
        self, facts: Facts, *, is_start: bool, is_in_step: bool, is_nested: bool = False
    ) -> None:
        """The caller has had a batch. Unless `is_in_step`, another thread runs collectives."""
        clock = self._group.clock()
        before = self._clocks[is_nested]
        self._clocks[is_nested] = clock
        if not is_start and (clock == before or not is_in_step):
            return
        self._steps_to_compare = _FIRST_STEPS if is_start else self._steps_to_compare - 1
        is_due = clock // _COLLECTIVES_BETWEEN_CHECKS != before // _COLLECTIVES_BETWEEN_CHECKS
        # One rank may begin a nested pass alone, while the others go on with the pass around it.
        suffix = ", nested" if is_nested and is_start else ""
        for board, record in self._open():
            record.add(facts, clock, is_in_step=is_in_step)
            if is_due or self._steps_to_compare > 0:
                own = _Entry(self._built.loader, self._built.kind + suffix, clock, *facts())
                record.newest_batches.pop(own.kind, None)
                record.newest_batches[own.kind] = own
                with _USING_STORE:
                    self._compare(board, record, own)

    def _compare(self, board: Board, record: _Record, own: _Entry) -> None:
        record.publish(board)
        deadline = time.monotonic() + SECONDS_OF_GRACE
        while (found := self._read_otherwise(board, record, own)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._report(board, own, found)

    def _built_otherwise(self, board: Board, record: _Record) -> dict[int, _Entry]:
        own = self._built
        found: dict[int, _Entry] = {}
        if record.newest_loader is not own:
            return found
        for rank, other in _neighbours(board):
            theirs = _Entry(*other["newest_loader"])
            if self._have_caught_up(own, theirs) and record.differs_from(other, own, theirs):
                found[rank] = theirs
        return found

    def _have_caught_up(self, own: _Entry, theirs: _Entry) -> bool:
        """Whether each rank has had the time to build the other's newest loader too."""
        if self._group.builds_alike:
            return own.loader == theirs.loader
        return max(own.clock, theirs.clock) < self._group.clock()

    def _read_otherwise(self, board: Board, record: _Record, own: _Entry) -> dict[int, _Entry]:
        found = {}
        for rank, other in _neighbours(board):
            if other["forgotten"] >= len(record.batches) or own.name in other["batches"]:
                continue
            entries = [_Entry(*each) for each in other["newest_batches"]]
            twins = [each for each in entries if each.kind == own.kind]
            twins = twins or [each for each in entries if record.differs_from(other, own, each)]
            for theirs in twins:
                if theirs.clock == own.clock and theirs.name not in record.batches:
                    found[rank] = theirs
        return found

    def _report(self, board: Board, own: _Entry, others: dict[int, _Entry]) -> None:
        message = None
        for rank, theirs in others.items():
            message = _explain(board.ranks.rank, own, rank, theirs)
            board.store.set(f"report/{rank}/{theirs.loader}", message)
        if message is not None:
            board.store.set(f"report/{board.ranks.rank}/{own.loader}", message)
            raise ConfigError(message)

    def _open(self) -> Iterator[tuple[Board, _Record]]:
        """Yield the board and this rank's record, unless the group has ended."""
        board = self._group.board(self._ranks) if self.has_peers else None
        if board is not None:
            yield board, _records.setdefault(board.store, _Record())


def _has_extra(kind: str, built: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A loader that one rank once built alone says nothing of those that all have built since."""
    total, *newest = built.get(kind, (0, 0, 0))
    other_total, *other_newest = other.get(kind, (0, 0, 0))
    return bool(total > other_total and newest > other_newest)


def _neighbours(board: Board) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield their records. If any two ranks differ, then so do two that are next to each other."""
    rank, world_size = board.ranks
    for neighbour in sorted({(rank - 1) % world_size, (rank + 1) % world_size}):
        record = json.loads(board.store.get(f"record/{neighbour}") or "{}")
        if record.get("newest_loader"):
            yield neighbour, record


def _explain(rank: int, own: _Entry, neighbour: int, theirs: _Entry) -> str:
    alone = "A loader that one rank runs alone needs distributed=False."
    conflicts = " and ".join(
        f"{name} ({theirs.identity.get(name)!r} on rank {neighbour}, {value!r} on rank {rank})"
        for name, value in own.identity.items()
        if _digest(theirs.identity.get(name)) != _digest(value)
    )
    if conflicts:
        return (
            f"The ranks' loaders disagree on {conflicts}, so samples would be lost and repeated. "
            "Give every rank the same dataset, arguments and state: the loader splits the data and "
            f"varies the augmentation itself, so do not add the rank to the seed. {alone}"
        )
    return (
        f"Rank {rank} is at {_describe(own.place)}, while rank {neighbour} is at "
        f"{_describe(theirs.place)}, so samples would be lost and repeated. Load the state on all "
        f"ranks, and call loader.set_epoch(epoch) on all before each pass. {alone}"
    )


def _describe(place: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in place.items())


def _digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=8).hexdigest()
