"""The order of a mixture: which source is at each position, and which of its samples.

Draw j of a source happens at the time (j + 0.5) / weight, and the mixture is all draws in order of
time. Any stretch of it is therefore found without the earlier ones, and every prefix is within a
sample or two of each source's share.

A **count** is the number of samples drawn from one source since the start of training, which gives
that source's own epoch and position. A **place** is the epoch of the mixture times its
length, plus the position.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, Ids, starts_of
from evenfeed.errors import StateError
from evenfeed.plan.order import Order
from evenfeed.plan.seeds import Label, derive_key

Name = str | int
Weights = tuple[float, ...]

_PLACES_AT_ONCE = 1 << 16
# Draws are integers of 63 bits, which wrap around.
_DRAW_MASK = (1 << 63) - 1
# A source without lanes is dealt to the ranks as if it had these.
_EVEN_LANES = 32


class Stage(NamedTuple):
    """From the place `start` on, the sources are drawn by `weights`, beginning at `counts`."""

    start: int
    weights: Weights
    counts: tuple[int, ...]

    def draws(self, places: range) -> tuple[Ids, Ids]:
        """The source at each of these places, and its count there."""
        sources, numbers, first = self._merge(places)
        window = slice(first, first + len(places))
        return sources[window], numbers[window] + np.array(self.counts)[sources[window]]

    def counts_at(self, place: int) -> tuple[int, ...]:
        sources, numbers, first = self._merge(range(place, place + 1))
        # Each source that is drawn at all has a later draw among those that were merged.
        later, earliest = np.unique(sources[first:], return_index=True)
        counts = np.array(self.counts)
        counts[later] += numbers[first:][earliest]
        return tuple(counts.tolist())

    def _merge(self, places: range) -> tuple[Ids, Ids, int]:
        """The sources and numbers of the draws around `places`, and where those begin in them."""
        weights = np.array(self.weights)
        start = places.start - self.start
        # The nth draw of the mixture happens within this margin of the time n.
        margin = len(weights)
        lows = np.maximum((start - margin) * weights - 1, 0).astype(np.int64)
        highs = ((start + len(places) + margin) * weights + 3).astype(np.int64)
        sizes = np.where(weights > 0, highs - lows, 0)
        sources = np.repeat(np.arange(len(weights)), sizes)
        numbers = np.arange(len(sources)) + (lows - starts_of(sizes))[sources]
        by_time = np.argsort((numbers + 0.5) / weights[sources], kind="stable")
        return sources[by_time], numbers[by_time], start - int(lows.sum())


class Part(NamedTuple):
    """One source of a mixture."""

    name: Name
    order: Order
    samples: int  # Each of its own epochs has this many.
    first_id: int

    @property
    def identity(self) -> str:
        """What must not change in the middle of its epoch."""
        order = self.order
        return f"{derive_key(order.name, order.length, str(order.settings)):016x}"

    def draws_in_mixture(self, epoch: int, draws: Ids) -> Ids:
        """They differ by source and by its epoch, and do not depend on the other sources."""
        return (draws + ((self._salt + epoch * self._draws_an_epoch) & _DRAW_MASK)) & _DRAW_MASK

    def own_epochs_and_draws(self, draws: Ids) -> tuple[Ids, Ids]:
        """The inverse of `draws_in_mixture`."""
        own = (draws - self._salt) & _DRAW_MASK
        if not self._draws_an_epoch:
            return np.zeros_like(own), own
        return own // self._draws_an_epoch, own % self._draws_an_epoch

    @property
    def _salt(self) -> int:
        return derive_key(Label.MIX_SOURCE, self.name) & _DRAW_MASK

    @property
    def _draws_an_epoch(self) -> int:
        # The draws of an inner mixture hold the epochs of its sources already.
        return 0 if isinstance(self.order, MixOrder) else max(self.samples, self.order.length)


class Record(NamedTuple):
    """What a state keeps of one source."""

    name: Name
    identity: str
    samples: int
    weight: float
    drawn: int  # This is its count at the start of the stage.


class History(NamedTuple):
    """What a mixture that was resumed at `place` knows of its past."""

    place: int
    stage: Stage  # A state keeps no earlier one.
    absent: list[Record]  # These sources have left, and may come back.
    # After the length of an epoch has changed, the samples drawn so far exceed the place by this.
    shift: int


@dataclass(frozen=True, eq=False)
class MixOrder(Order):
    """`length` draws an epoch. The sources carry on from one epoch of the mixture to the next."""

    parts: tuple[Part, ...]
    # These are the first place of each stage and its weights, as the caller gave them.
    schedule: tuple[tuple[int, Weights], ...]
    history: History | None

    name = "mixture"
    is_sequential = True
    is_resizable = True

    @property
    def settings(self) -> dict[str, Any]:
        parts = [(part.name, part.identity) for part in self.parts]
        return {"sources and weights": f"{derive_key(str(parts), str(self.schedule)):016x}"}

    @property
    def is_costly(self) -> bool:
        return any(part.order.is_costly for part in self.parts)

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return self.ids_and_draws(epoch, positions)[0]

    def ids_and_draws(self, epoch: int, positions: Ids) -> tuple[Ids, Ids]:
        ids = np.empty_like(positions)
        draws = np.empty_like(positions)
        for rows, part, own_epoch, own_positions in self._by_source(epoch, positions):
            own_ids, own_draws = part.order.ids_and_draws(own_epoch, own_positions)
            ids[rows] = part.first_id + own_ids
            draws[rows] = part.draws_in_mixture(own_epoch, own_draws)
        return ids, draws

    def places_across(self, epoch: int, positions: Ids) -> Array | None:
        if not self._has_lanes:
            return None
        places = np.empty(len(positions))
        for rows, part, own_epoch, own_positions in self._by_source(epoch, positions):
            own = part.order.places_across(own_epoch, own_positions)
            places[rows] = (own_positions % _EVEN_LANES + 0.5) / _EVEN_LANES if own is None else own
        return places

    @cached_property
    def _has_lanes(self) -> bool:
        first = np.zeros(1, np.int64)
        return any(part.order.places_across(0, first) is not None for part in self.parts)

    def _by_source(self, epoch: int, positions: Ids) -> Iterator[tuple[Ids, Part, int, Ids]]:
        """For each epoch of each source, its rows in `positions` and its own positions there."""
        sources, counts = self._draws_at(epoch * self.length + positions)
        for number in np.flatnonzero(np.bincount(sources)).tolist():
            part = self.parts[number]
            rows = np.flatnonzero(sources == number)
            epochs, own_positions = np.divmod(counts[rows], part.samples)
            for own_epoch in sorted(set(epochs.tolist())):
                chosen = epochs == own_epoch
                yield rows[chosen], part, own_epoch, own_positions[chosen]

    def _draws_at(self, places: Ids) -> tuple[Ids, Ids]:
        sources = np.empty_like(places)
        counts = np.empty_like(places)
        rows = np.argsort(places)
        ascending = places[rows]
        done = 0
        while done < len(places):
            start = int(ascending[done])
            stage, end = self._stage_at(start)
            stop = int(np.searchsorted(ascending, min(end, start + _PLACES_AT_ONCE)))
            found = stage.draws(range(start, int(ascending[stop - 1]) + 1))
            within = ascending[done:stop] - start
            sources[rows[done:stop]] = found[0][within]
            counts[rows[done:stop]] = found[1][within]
            done = stop
        return sources, counts

    # Stages

    def _stage_at(self, place: int) -> tuple[Stage, int]:
        """The stage that a place is in, and the place at which that ends."""
        stages = self._stages
        number = bisect.bisect_right(stages, place, key=lambda stage: stage.start) - 1
        is_last = number + 1 == len(stages)
        return stages[number], place + _PLACES_AT_ONCE if is_last else stages[number + 1].start

    @cached_property
    def _stages(self) -> list[Stage]:
        if self.history is None:
            return self._fresh_stages
        place, stage, _, shift = self.history
        # Filler may be sought anywhere in an epoch, so the forgotten places must give samples too.
        forgotten = [fresh for fresh in self._fresh_stages if fresh.start < stage.start]
        return forgotten + self._stages_from(stage, place, shift)

    @cached_property
    def _fresh_stages(self) -> list[Stage]:
        """Those of a run that has always had this schedule."""
        return self._stages_from(Stage(0, self.schedule[0][1], (0,) * len(self.parts)), 0, 0)

    def _stages_from(self, first: Stage, place: int, shift: int) -> list[Stage]:
        """A stage, and those that the schedule has after `place`."""
        stages = [first]
        for first_sample, weights in self.schedule:
            if (start := first_sample - shift) > place:
                stages.append(Stage(start, weights, stages[-1].counts_at(start)))
        return stages

    # Saving and resuming

    def knows(self, epoch: int, position: int) -> bool:
        return self.history is None or epoch * self.length + position >= self.history.stage.start

    def save(self, epoch: int, position: int) -> Any:
        place = epoch * self.length + position
        stage = self._stage_at(place)[0]
        records = [
            Record(part.name, part.identity, part.samples, weight, count)
            for part, weight, count in zip(self.parts, stage.weights, stage.counts, strict=True)
        ]
        absent = self.history.absent if self.history else []
        total = place + (self.history.shift if self.history else 0)
        return {"total": total, "in_stage": place - stage.start, "sources": records + absent}

    def restore(self, saved: Any, epoch: int, position: int) -> History | None:
        place = epoch * self.length + min(position, self.length)
        at_stage_start = [Record(*fields) for fields in saved["sources"]]
        _, _, _, saved_weights, saved_counts = zip(*at_stage_start, strict=True)
        counts = Stage(0, saved_weights, saved_counts).counts_at(saved["in_stage"])
        at_save = [
            record._replace(weight=0.0, drawn=count)
            for record, count in zip(at_stage_start, counts, strict=True)
        ]

        weights = [weights for start, weights in self.schedule if start <= saved["total"]][-1]
        stage = Stage(place, weights, self._counts_from(at_save))
        saved_shares = {(r.name, r.identity, r.weight) for r in at_stage_start if r.weight}
        pairs = zip(self.parts, weights, strict=True)
        if saved_shares == {(part.name, part.identity, w) for part, w in pairs if w}:
            # A new stage would interleave the sources a little differently, so the old one goes on.
            stage = Stage(place - saved["in_stage"], weights, self._counts_from(at_stage_start))

        names = {part.name for part in self.parts}
        absent = [record for record in at_save if record.name not in names and record.drawn]
        shift = saved["total"] - place
        latest_fresh = [fresh for fresh in self._fresh_stages if fresh.start <= place][-1]
        is_as_fresh = stage == latest_fresh and not (absent or shift)
        return None if is_as_fresh else History(place, stage, absent, shift)

    def _counts_from(self, records: list[Record]) -> tuple[int, ...]:
        by_name = {record.name: record for record in records}
        return tuple(_count_of(part, by_name.get(part.name)) for part in self.parts)


def _count_of(part: Part, record: Record | None) -> int:
    """Where a source goes on. Its data may have changed between two of its own epochs."""
    if record is None:
        return 0
    epochs, position = divmod(record.drawn, record.samples)
    if position and record.identity != part.identity:
        raise StateError(
            f"The mixture's source {part.name!r} has changed since this state was saved, "
            f"{position:,} samples into its epoch of {record.samples:,}. Give it the same data and "
            "arguments as then. To begin on the new data instead, give the source a new name."
        )
    return epochs * part.samples + position
