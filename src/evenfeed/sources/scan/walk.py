"""Reads on along a lane, from an anchor to the rows that a batch needs."""

import logging
from collections.abc import Iterator
from typing import Any

from evenfeed.engine.progress import Progress
from evenfeed.errors import ConfigError, SampleError, StateError
from evenfeed.sources.files.cache import Busy
from evenfeed.sources.scan.anchors import BEGINNING, Anchor, Trail, followed_by, latest_before
from evenfeed.sources.scan.chunks import Chunk, Chunks
from evenfeed.sources.scan.order import ScanOrder
from evenfeed.sources.scan.route import Origins

_MOST_MADE_AHEAD = 32
_CHUNKS_BEFORE_WARNING = 1000
# If so many documents have failed before a lane's first row, the caller's function is at fault.
_MOST_FAULTS_AT_START = 1000

_log = logging.getLogger("evenfeed")


class Lane:
    """What one process knows of a lane."""

    def __init__(self, order: ScanOrder, number: int) -> None:
        self.order = order
        self.number = number
        self.chunks = Chunks(order, number)
        self.anchors: list[Anchor] = []

    def __str__(self) -> str:
        return f"Lane {self.number} of {self.order.name}"


class Walk:
    """Gathers the chunks that hold some consecutive rows of a lane."""

    def __init__(self, lane: Lane, rows: range, first_id: int, trail: Trail) -> None:
        """`first_id` is the id by which the caller knows the first of the rows."""
        self._lane = lane
        self._first_id = first_id
        self._trail = trail
        self._cutter = lane.order.scanning.cutter
        self._start = rows.start * self._cutter.row_units
        self._stop = rows.stop * self._cutter.row_units
        self._name = (lane.order.key, lane.number)
        given = trail.given.get(self._name, BEGINNING)
        self._next = latest_before(self._start, [given, *lane.anchors])
        self._first = self._next
        self._links: list[tuple[Anchor, Chunk]] = []
        self._passed = 0
        self._faults = 0
        # This is the lap of the latest chunk that had any units.
        self._lap_with_units = self._next.place.lap - 1
        if not lane.anchors:
            lane.chunks.route.announce(self._next.place)

    def go_on(self, progress: Progress) -> bool:
        """Return True at the end, and False at a chunk that another process is making."""
        while self._next.start < self._stop:
            try:
                chunk = self._lane.chunks.get(self._next.place, waits=False)
            except Busy:
                return False
            self._pass(chunk)
            progress.note_replay()
        anchor, _ = self._links[-1]
        self._trail.found[self._name] = anchor
        if self._lane.anchors[:1] != [anchor]:
            self._lane.anchors = followed_by(self._lane.anchors, anchor)
        return True

    def make_ahead(self) -> bool:
        """Make a later chunk that these rows are likely to need. Return whether there was one."""
        units_each = (self._next.start - self._first.start) // max(self._passed, 1)
        count = (self._stop - self._next.start) // units_each if units_each else 1
        return self._lane.chunks.make_one_after(self._next.place, min(count, _MOST_MADE_AHEAD))

    def wait(self) -> None:
        self._pass(self._lane.chunks.get(self._next.place, waits=True))

    def row(self, number: int) -> Any:
        parts = []
        for _, chunk, start, stop in self._shares_of(number):
            parts += self._cutter.take(chunk.pieces, chunk.origins, start, stop)
        return self._cutter.join(parts)

    def origins(self, number: int) -> list[tuple[str, int]]:
        """Return the file and the row there of each sample in a row."""
        found = []
        for anchor, chunk, start, stop in self._shares_of(number):
            origins = Origins(self._lane.chunks.route.stretch_at(anchor.place).slices)
            samples = chunk.pieces.samples[chunk.pieces.within(start, stop)].tolist()
            found += [block.locate(row) for block, row in map(origins.__getitem__, samples)]
        return found

    def _shares_of(self, row: int) -> Iterator[tuple[Anchor, Chunk, int, int]]:
        """Yield each chunk that has units of this row, and those units, counted from its start."""
        units = self._cutter.row_units
        for anchor, chunk in self._links:
            start = row * units - anchor.start
            if -units < start < chunk.units:
                yield anchor, chunk, max(start, 0), min(start + units, chunk.units)

    def _pass(self, chunk: Chunk) -> None:
        anchor = self._next
        if anchor.check not in (None, chunk.check):
            raise StateError(
                f"{self._lane} gives other rows than when it was read before, so it would repeat "
                "some samples and leave out others. Put back the files, where= and tokens= of that "
                "time, and let those draw only from the global random generators. To begin on the "
                "changed data instead, give it a new name in a Mix."
            )
        if anchor.start >= self._start:
            self._report(chunk)
        if chunk.units:
            self._lap_with_units = anchor.place.lap
            if anchor.start + chunk.units > self._start:
                checked = Anchor(anchor.start, anchor.place, chunk.check, chunk.laps)
                self._links.append((checked, chunk))
        self._next = Anchor(anchor.start + chunk.units, chunk.following)
        self._passed += 1
        self._refuse_empty_lane()
        if self._passed == _CHUNKS_BEFORE_WARNING:
            _log.warning(
                "%s is still being read on from row %d to row %d. A state that was saved near "
                "there, or one from every rank, would spare that, unless where= keeps too little.",
                self._lane,
                self._first.start // self._cutter.row_units,
                self._start // self._cutter.row_units,
            )

    def _report(self, chunk: Chunk) -> None:
        """A chunk's faults belong to the row in which it begins, so they are reported once."""
        self._trail.documents += chunk.documents
        if not chunk.faults:
            return
        self._trail.faults |= chunk.faults
        self._faults += len(chunk.faults)
        fault = next(iter(chunk.faults.values()))
        if not self._trail.skips:
            raise SampleError(
                f"{fault}\nThe loader stays at this batch. Fix the cause, or pass "
                'on_error="skip", which leaves it out and keeps the batches full. A state that was '
                f"saved before does not fit a changed file.\n{chunk.first_traceback}".rstrip(),
                (self._first_id,),
            )
        if not (self._next.start or chunk.units) and self._faults >= _MOST_FAULTS_AT_START:
            raise ConfigError(f"The first {self._faults:,} documents of a lane all fail. {fault}")

    def _refuse_empty_lane(self) -> None:
        if self._next.place.lap < self._lap_with_units + 2:
            return
        fault = next(iter(self._trail.faults.values()), "")
        raise ConfigError(
            f"{self._lane} has no sample that is kept, so it can give no rows. Leave out the files "
            f"of which where= keeps nothing, or pass the Scan fewer lanes=. {fault}".rstrip()
        )
