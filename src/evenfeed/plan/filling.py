"""Buckets over any order: a sample waits in its bucket, and a step comes when that is full.

An epoch is planned a **stretch** of positions at a time. What a bucket has left at the end of one
waits for the next, and in the last it makes a partial step. A **mark** counts each bucket's
samples before a stretch. The steps before it and the samples that wait follow from those counts,
so planning can go on from any mark.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.batching import Batching, Bucket, LastBatch, Span
from evenfeed.plan.blocks import LaneSharding, power_of_two_below
from evenfeed.plan.cut import Cut, as_text
from evenfeed.plan.order import Order
from evenfeed.util.arrays import Array, Ids, histogram, pieces
from evenfeed.util.recent import Recent

# Saved states rely on this. A longer stretch keeps the ranks closer to their lanes.
STRETCH = 1 << 18
_KEPT_EPOCHS = 4


class _Mark(NamedTuple):
    step: int
    start: int
    counts: tuple[int, ...]


class _Stretch(NamedTuple):
    """The steps that come in one stretch, and the positions that wait at its end."""

    spans: list[Span]
    waiting: Ids


class FilledBatches(Batching):
    """Steps of varying size, each of which lists its positions. An offset counts steps."""

    assigned: Array

    def __init__(
        self,
        name: str,
        buckets: Sequence[Bucket],
        order: Order,
        last_batch: LastBatch,
        *,
        samples: int,
        assigned: Array,
        lengths: Array | None,
        cut: Cut | None,
    ) -> None:
        super().__init__(name, buckets, last_batch)
        # The buckets count the data's ids, of which an epoch may draw more or fewer.
        self.samples = samples
        self.order = order
        self.assigned = assigned
        self.lengths = lengths
        self.epochs_differ = not order.has_each_id_once
        self._cut = cut
        self._sizes = np.array([bucket.global_size for bucket in buckets], np.int64)
        # A worker gets a copy of these two, and so need not count again what the trainer has.
        self._marks: dict[int, list[_Mark]] = {}
        self._steps: dict[int, int] = {}
        self._drawn: Recent[Array] = Recent(2)
        self._planned: dict[tuple[int, int], _Stretch] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_planned": {}}

    def steps_after(self, offset: int) -> int:
        return max(self.steps_in(0) - offset, 0)

    def steps_in(self, epoch: int) -> int:
        if epoch not in self._steps:
            self._steps[epoch] = self._mark_at(epoch, self.samples, self._count_epoch(epoch)).step
        return self._steps[epoch]

    def has_step(self, epoch: int, step: int) -> bool:
        """Unlike `steps_in`, this looks no further into the epoch than to that step."""
        return self._mark_before(epoch, step) is not None

    def span(self, epoch: int, offset: int) -> Span:
        mark = self._mark_before(epoch, offset)
        assert mark is not None
        key = (epoch, mark.start)
        planned = self._planned
        stretch = planned.get(key)
        if stretch is None:
            stretch = self._plan(epoch, mark)
            # Threads share this cache. Replacing the dict needs no lock, unlike editing it.
            self._planned = dict([*planned.items(), (key, stretch)][-2:])
        # The steps before a cut are unknown, and are asked for only along with their neighbours.
        return stretch.spans[max(offset - mark.step, 0)]

    # States

    def samples_before(self, epoch: int, offset: int) -> int:
        if not (offset and self.order.has_lanes):
            return self._taken_before(epoch, offset)
        return self._stop_of(self._last_mark(epoch, offset))

    def knows(self, order: Order, epoch: int, offset: int) -> bool:
        if self._cut is not None and (epoch, offset) < (self._cut.epoch, self._cut.step):
            return False
        # What is in the buckets depends on the whole epoch so far.
        return order.knows(epoch, 0)

    def save(self, epoch: int, offset: int) -> dict[str, Any]:
        if not offset:
            return {}
        mark = self._last_mark(epoch, offset)
        saved: dict[str, Any] = {"drawn": self.samples_before(epoch, offset)}
        if mark != self._first_mark(epoch):
            saved |= {"start": mark.start, "counts": mark.counts}
        if cut := self._cut_in(epoch):
            saved["cut"] = [cut.step, cut.start, cut.waiting]
        return saved

    def restore(self, saved: dict[str, Any], epoch: int) -> None:
        """This changes no step. It only saves counting the epoch from its start."""
        if "start" in saved:
            self._add_mark(epoch, saved["start"], np.array(saved["counts"]))

    def cut_before(self, epoch: int, step: int) -> Cut:
        mark = self._last_mark(epoch, step)
        start = self._taken_before(epoch, step)
        drawn = np.concatenate([self._waiting_at(epoch, mark), np.arange(mark.start, start)])
        taken: list[Any] = [self.span(epoch, each).listed for each in range(mark.step, step)]
        waiting = np.setdiff1d(drawn, np.concatenate([drawn[:0], *taken]))
        return Cut(epoch, step, start, as_text(waiting))

    def _cut_in(self, epoch: int) -> Cut | None:
        return self._cut if self._cut and self._cut.epoch == epoch else None

    def _taken_before(self, epoch: int, step: int) -> int:
        """No earlier step has this position or a later one."""
        first = self._first_mark(epoch)
        return self.span(epoch, step - 1).start if step > first.step else first.start

    def _last_mark(self, epoch: int, step: int) -> _Mark:
        mark = self._mark_before(epoch, step - 1)
        assert mark is not None
        return mark

    # Counting

    def _mark_before(self, epoch: int, step: int) -> _Mark | None:
        """That of the stretch which has the step. It is None if the epoch has no such step."""
        marks = self._marks_of(epoch)
        while True:
            place = max(bisect.bisect_left(marks, (step + 1,)), 1)
            mark = marks[place - 1]
            if mark.start == self.samples:
                self._steps[epoch] = mark.step
                return None
            stop = self._stop_of(mark)
            if any(later.start == stop and later.step > step for later in marks[place : place + 1]):
                return mark
            self._add_mark(epoch, stop, self._count(self._draw(epoch, mark.start)) + mark.counts)
            marks = self._marks_of(epoch)

    def _stop_of(self, mark: _Mark) -> int:
        return min(mark.start + STRETCH, self.samples)

    def _marks_of(self, epoch: int) -> list[_Mark]:
        return self._marks.get(epoch) or [self._make_first_mark(epoch)]

    def _first_mark(self, epoch: int) -> _Mark:
        return self._marks_of(epoch)[0]

    def _make_first_mark(self, epoch: int) -> _Mark:
        cut = self._cut_in(epoch)
        if cut is None:
            return _Mark(0, 0, (0,) * len(self._sizes))
        counts = self._count(self._buckets_at(epoch, cut.waiting_positions()))
        return _Mark(cut.step, cut.start, tuple(counts.tolist()))

    def _add_mark(self, epoch: int, start: int, counts: Ids) -> None:
        marks = list(self._marks_of(epoch))
        bisect.insort(marks, self._mark_at(epoch, start, counts))
        others = [(other, known) for other, known in self._marks.items() if other != epoch]
        self._marks = dict([*others, (epoch, marks)][-_KEPT_EPOCHS:])

    def _mark_at(self, epoch: int, start: int, counts: Ids) -> _Mark:
        full, left = np.divmod(counts, self._sizes)
        has_partial_steps = start == self.samples and self.last_batch != "drop"
        steps = int(full.sum() + np.count_nonzero(left) * has_partial_steps)
        return _Mark(self._first_mark(epoch).step + steps, start, tuple(counts.tolist()))

    def _count_epoch(self, epoch: int) -> Ids:
        """Each bucket's samples. A whole round through a source is counted without its order."""
        mark = self._first_mark(epoch)
        counts = np.array(mark.counts)
        firsts = self.order.leaves(epoch, mark.start)
        if not all(leaf.order.has_each_id_once for leaf in firsts):
            counts += self._count_range(self.order, 0, epoch, range(mark.start, self.samples))
            return counts
        for first, last in zip(firsts, self.order.leaves(epoch, self.samples), strict=True):
            order = first.order
            first_round, start = divmod(first.drawn, order.length)
            last_round, stop = divmod(last.drawn, order.length)
            count = partial(self._count_range, order, first.first_id)
            if first_round == last_round:
                counts += count(first_round, range(start, stop))
                continue
            whole = self._count(self.assigned[first.first_id :][: order.length])
            counts += whole * (last_round - first_round)
            counts += count(last_round, range(stop)) - count(first_round, range(start))
        return counts

    def _count_range(self, order: Order, first_id: int, epoch: int, positions: range) -> Ids:
        counts = np.zeros_like(self._sizes)
        for piece in pieces(len(positions)):
            ids = order.ids(epoch, positions.start + np.arange(piece.start, piece.stop))
            counts += self._count(self.assigned[first_id + ids])
        return counts

    def _count(self, buckets: Array) -> Ids:
        return histogram(buckets, len(self._sizes))

    # Planning

    def _draw(self, epoch: int, start: int) -> Array:
        """The bucket at each position of a stretch."""
        return self._drawn.recall(
            (epoch, start), lambda: self._buckets_at(epoch, self._positions_from(start))
        )

    def _positions_from(self, start: int) -> Ids:
        return np.arange(start, min(start + STRETCH, self.samples))

    def _buckets_at(self, epoch: int, positions: Ids) -> Array:
        buckets = np.empty(len(positions), self.assigned.dtype)
        for piece in pieces(len(positions)):
            buckets[piece] = self.assigned[self.order.ids(epoch, positions[piece])]
        return buckets

    def _waiting_at(self, epoch: int, mark: _Mark) -> Ids:
        """The positions that wait, ascending. They are the latest of each bucket before a mark."""
        if mark == self._first_mark(epoch):
            return self._first_waiting(epoch)
        if before := self._planned.get((epoch, mark.start - STRETCH)):
            return before.waiting
        missing = np.array(mark.counts) % self._sizes
        found = []
        for positions, buckets in self._drawn_back_from(epoch, mark):
            for bucket, rows in enumerate(self._by_bucket(buckets)):
                latest = rows[::-1][: missing[bucket]]
                missing[bucket] -= len(latest)
                found.append(positions[latest])
            if not missing.any():
                break
        return np.sort(np.concatenate(found))

    def _drawn_back_from(self, epoch: int, mark: _Mark) -> Iterator[tuple[Ids, Array]]:
        for start in reversed(range(self._first_mark(epoch).start, mark.start, STRETCH)):
            yield self._positions_from(start), self._draw(epoch, start)
        waiting = self._first_waiting(epoch)
        yield waiting, self._buckets_at(epoch, waiting)

    def _first_waiting(self, epoch: int) -> Ids:
        cut = self._cut_in(epoch)
        return cut.waiting_positions() if cut else np.zeros(0, np.int64)

    def _by_bucket(self, buckets: Array) -> list[Ids]:
        return np.split(buckets.argsort(kind="stable"), self._count(buckets).cumsum()[:-1])

    def _plan(self, epoch: int, mark: _Mark) -> _Stretch:
        waiting = self._waiting_at(epoch, mark)
        positions = np.concatenate([waiting, self._positions_from(mark.start)])
        buckets = np.concatenate([self._buckets_at(epoch, waiting), self._draw(epoch, mark.start)])
        places = self._places_of(epoch, positions)
        # Ranks divide all sizes. More parts than ranks would only drift further apart in time.
        parts = math.gcd(*self._sizes.tolist(), power_of_two_below(len(np.unique(places))))
        stop = self._stop_of(mark)
        is_padded = self.last_batch == "pad"

        steps: list[Span] = []
        left = []
        for (_, size, spec), rows in zip(self.buckets, self._by_bucket(buckets), strict=True):
            dealt = len(rows) if stop == self.samples else len(rows) // size * size
            left.append(positions[rows[dealt:]])
            table, rest = _deal(rows[:dealt], size, places, parts)
            steps += [
                Span(max(fill + 1, mark.start), size, size, is_padded, epoch, spec, listed)
                for fill, listed in zip(
                    positions[table.max(axis=1)].tolist(), positions[table], strict=True
                )
            ]
            if len(rest) and self.last_batch != "drop":
                steps.append(Span(stop, len(rest), size, is_padded, epoch, spec, positions[rest]))
        steps.sort(key=lambda span: (span.size < span.full_size, span.start))
        return _Stretch(steps, np.sort(np.concatenate(left)))

    def _places_of(self, epoch: int, positions: Ids) -> Array:
        places = np.zeros(len(positions))
        if self.order.has_lanes:
            for piece in pieces(len(positions)):
                places[piece] = self.order.places_in_source(epoch, positions[piece])
        return places


def _deal(rows: Ids, size: int, places: Array, parts: int) -> tuple[Ids, Ids]:
    """Return a table of one bucket's full steps, and the rows that are left over.

    In a single step the lanes have very unequal shares, and ranks with equally many rows would
    read each other's blocks. Over all the steps of a stretch, the shares are nearly equal. So the
    rows are cut by lane into equal parts, and each step takes the next ones of every part.
    """
    steps, left = divmod(len(rows), size)
    by_lane = rows[places[rows].argsort(kind="stable")]
    # All parts leave equally many of their latest rows, so a partial step keeps to the lanes too.
    lefts = np.diff(np.arange(parts + 1) * left // parts)
    dealt = steps * size // parts
    by_part = [np.sort(part) for part in np.split(by_lane, np.cumsum(dealt + lefts)[:-1])]
    table = np.hstack([part[:dealt].reshape(steps, size // parts) for part in by_part])
    rest = np.concatenate([part[dealt:] for part in by_part])
    return _sort_by_lane(table, places), _sort_by_lane(rest, places)


def _sort_by_lane(rows: Ids, places: Array) -> Ids:
    return np.take_along_axis(rows, places[rows].argsort(kind="stable"), axis=-1)


class ListedSharding(LaneSharding):
    """Cuts the positions that a step lists among the ranks. They are sorted by lane already."""

    def step_positions(self, span: Span) -> Ids:
        assert span.listed is not None
        return span.listed
