"""The trainer's side of scans: it gives workers anchors, learns theirs, and shares them.

Ranks leave their anchors in the group's store, so that one rank's state has those of all lanes. A
few go into the cache, for `seek`. Anchors only save work, so nobody ever waits for one.
"""

import bisect
import contextlib
import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

from evenfeed.distributed.group import KeyValues
from evenfeed.distributed.store import group_store
from evenfeed.feed import Feed
from evenfeed.plan.order import Order
from evenfeed.sources.scan.anchors import (
    BEGINNING,
    Anchor,
    LaneName,
    Trail,
    followed_by,
    latest_before,
)
from evenfeed.util.arrays import Ids, ceil_div

if TYPE_CHECKING:
    from evenfeed.sources.scan.order import ScanOrder

# If a lane has gone on by more rows since this rank was in it, others may know a later anchor.
_NEAR_ROWS = 64
# Another rank may be some steps ahead of the one that saves, so it shares earlier anchors too.
_MOST_SHARED = 12
# The cache gets an anchor every so many rows, and later at most this many for each doubling.
_LOGGED_ROWS = 256
_LOGGED_BITS = 8

_log = logging.getLogger("evenfeed")


class Guide:
    """Serves the scans in one order. What it learns is kept in the feed's ledger."""

    def __init__(self, feed: Feed, order: Order) -> None:
        self._feed = feed
        self._order = order
        self._leaves = sorted(order.leaves(0, 0), key=lambda leaf: leaf.first_id)
        self._first_ids = [leaf.first_id for leaf in self._leaves]
        scans = [leaf for leaf in self._leaves if leaf.order.is_endless]
        self._scans = {cast("ScanOrder", leaf.order).key: leaf for leaf in scans}
        # For each lane, these are the row that was last asked for and an anchor found elsewhere.
        self._asked: dict[LaneName, tuple[int, Anchor]] = {}

    # Batches

    def trail_for(self, ids: Ids) -> Trail:
        rows: defaultdict[LaneName, list[int]] = defaultdict(list)
        for id in ids.tolist():
            leaf = self._leaves[bisect.bisect(self._first_ids, id) - 1]
            if leaf.order.is_endless:
                order = cast("ScanOrder", leaf.order)
                row, lane = divmod(id - leaf.first_id, order.lanes)
                rows[order.key, lane].append(row)
        anchors = {name: self._anchor_for(name, min(own), max(own)) for name, own in rows.items()}
        return Trail(self._feed.config.skips, anchors)

    def _anchor_for(self, name: LaneName, first_row: int, last_row: int) -> Anchor:
        unit = self._unit(name, first_row)
        asked, found = self._asked.get(name, (0, BEGINNING))
        if not 0 <= first_row - asked <= _NEAR_ROWS:
            [shared] = self._shared([name])
            found = latest_before(unit, [*shared, *self._logged(name)])
        self._asked[name] = (last_row, found)
        return latest_before(unit, [found, *self._feed.ledger.anchors.get(name, ())])

    def learn(self, trail: Trail) -> None:
        known = self._feed.ledger.anchors
        for name, anchor in trail.found.items():
            history = known.get(name, [])
            if history[:1] == [anchor]:
                continue
            known[name] = followed_by(history, anchor)
            self._share(name)
            before = history[0] if history else anchor
            if self._stretch_in_log(name, anchor) != self._stretch_in_log(name, before):
                self._write_to_log(name, anchor)
            if anchor.place.lap > before.place.lap:
                self._note_new_lap(name, anchor.place.lap)

    def _scan(self, name: LaneName) -> "ScanOrder":
        return cast("ScanOrder", self._scans[name[0]].order)

    def _unit(self, name: LaneName, row: int) -> int:
        return row * self._scan(name).scanning.cutter.row_units

    # Progress

    def laps(self) -> dict[str, float]:
        """Return how often each scan has been gone through, judging by the lanes that are known."""
        of_lanes = defaultdict(list)
        for (key, _), history in self._feed.ledger.anchors.items():
            of_lanes[key].append(history[0].laps)
        return {self._title(key): fmean(of_lanes[key]) for key in self._scans if key in of_lanes}

    def _title(self, key: str) -> str:
        return "/".join(map(str, self._scans[key].names)) or "scan"

    def _note_new_lap(self, name: LaneName, lap: int) -> None:
        """A small source begins again and again, so this is said ever more seldom."""
        key, lane = name
        reported = self._feed.ledger.laps_reported
        if lap >= 2 * reported.get(key, 0):
            reported[key] = lap
            _log.warning(
                "The source %r begins to repeat: its lane %d of %d has been read %d time(s), and "
                "this rank's lanes %.2f times on average.",
                self._title(key),
                lane,
                self._scan(name).lanes,
                lap,
                self.laps()[self._title(key)],
            )

    # States

    def save(self, epoch: int, position: int) -> dict[str, Any]:
        """Return the best anchor of each lane there. Sources that have left keep theirs."""
        known = self._feed.ledger.anchors
        best = {name: history[0] for name, history in known.items() if name[0] not in self._scans}
        units = {}
        for leaf in self._order.leaves(epoch, position):
            if leaf.order.is_endless:
                order = cast("ScanOrder", leaf.order)
                for lane in range(min(order.lanes, leaf.drawn)):
                    name = (order.key, lane)
                    units[name] = self._unit(name, ceil_div(leaf.drawn - lane, order.lanes))
        for (name, unit), shared in zip(units.items(), self._shared(list(units)), strict=True):
            best[name] = latest_before(unit, [*known.get(name, ()), *shared])

        saved: dict[str, Any] = {}
        for (key, lane), anchor in sorted(best.items()):
            if anchor != BEGINNING:
                saved.setdefault(key, []).append([lane, anchor])
        return saved

    # The group's store

    def _store(self) -> KeyValues | None:
        feed = self._feed
        # JAX's hosts have a board, although they plan as one rank.
        if (board := feed.config.backend.group.board(feed.ranks)) is not None:
            return board.store
        return group_store() if feed.ranks.world_size > 1 else None

    def _key(self, name: LaneName) -> str:
        return self._feed.ledger.peers.key("anchors", f"{name[0]}/{name[1]}")

    def _share(self, name: LaneName) -> None:
        if (store := self._store()) is not None:
            # The store raises RuntimeError once its host has finished.
            with contextlib.suppress(RuntimeError):
                history = self._feed.ledger.anchors[name]
                store.set(self._key(name), json.dumps(history[:_MOST_SHARED]))

    def _shared(self, names: list[LaneName]) -> list[list[Anchor]]:
        texts: list[str | None] = [None] * len(names)
        if names and (store := self._store()) is not None:
            with contextlib.suppress(RuntimeError):
                texts = store.get_many([self._key(name) for name in names])
        return [list(map(Anchor.from_json, json.loads(text or "[]"))) for text in texts]

    # The cache

    def _stretch_in_log(self, name: LaneName, anchor: Anchor) -> int:
        number = anchor.start // self._unit(name, _LOGGED_ROWS)
        dropped_bits = max(number.bit_length() - _LOGGED_BITS, 0)
        return number >> dropped_bits << dropped_bits

    def _write_to_log(self, name: LaneName, anchor: Anchor) -> None:
        order = self._scan(name)
        if (log_name := order.log_name(name[1])) is not None:
            text = json.dumps(anchor).encode()
            # A line may be cut short by a full disk, or be mixed with another's over NFS.
            order.scanning.files.index_cache.append(
                log_name, b"\n%08x%s" % (zlib.crc32(text), text)
            )

    def _logged(self, name: LaneName) -> list[Anchor]:
        order = self._scan(name)
        log_name = order.log_name(name[1])
        lines = order.scanning.files.index_cache.appended(log_name).split(b"\n") if log_name else []
        whole = [line[8:] for line in lines if line[:8] == b"%08x" % zlib.crc32(line[8:])]
        return [Anchor.from_json(json.loads(text)) for text in whole]


def read_anchors(saved: Iterable[dict[str, Any]]) -> dict[LaneName, list[Anchor]]:
    """Join what `Guide.save` has given on one or more ranks."""
    known: dict[LaneName, list[Anchor]] = {}
    for of_rank in saved:
        for key, lanes in of_rank.items():
            for lane, values in lanes:
                anchors = {*known.get((key, lane), ()), Anchor.from_json(values)}
                known[key, lane] = sorted(anchors, reverse=True)
    return known
