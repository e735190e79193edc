"""The order of a mixture: which source is at each position, and which of its samples.

A **count** is the number of samples drawn from one source since the start of training, which gives
that source's own epoch and position. A **place** is the epoch of the mixture times its
length, plus the position.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import StateError
from evenfeed.plan.bands import bands_of, spread_out
from evenfeed.plan.mixture_state import Name, Record, Saved, Stages, inner_as_released, read_saved
from evenfeed.plan.order import Leaf, Order, Settled, contents_differ
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.turns import Stage, Weights
from evenfeed.util.arrays import Array, Ids, segment_of

# Draws are integers of 63 bits, which wrap around.
_DRAW_MASK = (1 << 63) - 1
# A source without lanes is dealt to the ranks as if it had these.
_EVEN_LANES = 32


class Part(NamedTuple):
    """One source of a mixture."""

    name: Name
    order: Order
    samples: int  # Each of its own epochs has this many.
    first_id: int
    contents: str

    @property
    def identity(self) -> str:
        """What must not change in the middle of its epoch."""
        order = self.order
        return f"{derive_key(order.name, order.length, str(order.settings)):016x}"

    @property
    def record(self) -> Record:
        return Record(self.name, self.identity, self.samples, contents=self.contents)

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


class History(NamedTuple):
    """What a mixture that was resumed at `place` knows of its past."""

    place: int
    stage: Stage
    absent: list[Record]  # These sources have left, and may come back.
    # After the length of an epoch has changed, the samples drawn so far exceed the place by this.
    shift: int
    inner: dict[Name, Any]  # These are the histories of the sources that have one.
    earlier: list[Stage]  # A state keeps these only for samples that wait in buckets.


@dataclass(frozen=True, eq=False)
class MixOrder(Order):
    """`length` draws an epoch. The sources carry on from one epoch of the mixture to the next."""

    parts: tuple[Part, ...]
    schedule: Stages  # These are as the caller gave them.
    history: History | None
    is_listed: bool  # Then the names are only places in a list.
    was_settled: dict[str, Settled]  # A loaded state has these, by the name of each source.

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
        for rows, number, own_epoch, own_positions in self._by_source(epoch, positions):
            part = self.parts[number]
            own_ids, own_draws = part.order.ids_and_draws(own_epoch, own_positions)
            ids[rows] = part.first_id + own_ids
            draws[rows] = part.draws_in_mixture(own_epoch, own_draws)
        return ids, draws

    def places_across(self, epoch: int, positions: Ids) -> Array | None:
        if not self.has_lanes:
            return None
        places = np.empty(len(positions))
        bands = bands_of(self._stage_at(epoch * self.length + int(positions[0])).weights)
        for rows, number, own_epoch, own_positions in self._by_source(epoch, positions):
            own = _spread_places(self.parts[number].order, own_epoch, own_positions)
            if own is None:
                places[rows] = _even_places(own_positions)
            else:
                places[rows] = bands[number].start + own * bands[number].width
        return places

    def places_in_source(self, epoch: int, positions: Ids) -> Array | None:
        if not self.has_lanes:
            return None
        places = np.empty(len(positions))
        for rows, number, own_epoch, own_positions in self._by_source(epoch, positions):
            own = self.parts[number].order.places_in_source(own_epoch, own_positions)
            places[rows] = _even_places(own_positions) if own is None else own
        return places

    def leaves(self, epoch: int, position: int) -> list[Leaf]:
        place = epoch * self.length + position
        return [
            leaf._replace(names=(part.name, *leaf.names), first_id=part.first_id + leaf.first_id)
            for part, count in zip(self.parts, self._stage_at(place).counts_at(place), strict=True)
            for leaf in part.order.leaves(*divmod(count, part.samples))
        ]

    @property
    def settled(self) -> Settled:
        """Sources that have left keep theirs, and so does one that was once read by itself."""
        sources = dict(self.was_settled)
        for part in self.parts:
            sources[str(part.name)] = sources.get(str(part.name), {}) | part.order.settled
        sources = {name: settled for name, settled in sources.items() if settled}
        return {"sources": sources} if sources else {}

    @cached_property
    def has_scans(self) -> bool:
        return any(part.order.has_scans for part in self.parts)

    @cached_property
    def has_lanes(self) -> bool:
        return any(part.order.has_lanes for part in self.parts)

    def _by_source(self, epoch: int, positions: Ids) -> Iterator[tuple[Ids, int, int, Ids]]:
        """For each epoch of each source, its rows in `positions` and its own positions there."""
        sources, counts = self._draws_at(epoch * self.length + positions)
        for number in np.flatnonzero(np.bincount(sources)).tolist():
            part = self.parts[number]
            rows = np.flatnonzero(sources == number)
            epochs, own_positions = np.divmod(counts[rows], part.samples)
            for own_epoch in np.unique(epochs).tolist():
                chosen = epochs == own_epoch
                yield rows[chosen], number, own_epoch, own_positions[chosen]

    def _draws_at(self, places: Ids) -> tuple[Ids, Ids]:
        sources = np.empty_like(places)
        counts = np.empty_like(places)
        numbers = segment_of(self._stage_starts, places)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            rows = numbers == number
            sources[rows], counts[rows] = self._stages[number].draws(places[rows])
        return sources, counts

    # Stages

    def _stage_at(self, place: int) -> Stage:
        return self._stages[int(segment_of(self._stage_starts, np.array(place)))]

    @cached_property
    def _stage_starts(self) -> Ids:
        # The first stage may have begun before place 0, if the length of an epoch has changed.
        return np.array([stage.start for stage in self._stages])

    @cached_property
    def _stages(self) -> list[Stage]:
        if self.history is None:
            return self._fresh_stages
        place, stage, _, shift, _, earlier = self.history
        known = earlier + self._stages_from(stage, place, shift)
        # Filler may be sought anywhere in an epoch, so the forgotten places must give samples too.
        forgotten = [fresh for fresh in self._fresh_stages if fresh.start < known[0].start]
        return forgotten + known

    @cached_property
    def _fresh_stages(self) -> list[Stage]:
        """Those of a run that has always had this schedule."""
        zeros = (0,) * len(self.parts)
        return self._stages_from(Stage(0, self.schedule[0][1], zeros, zeros), 0, 0)

    def _stages_from(self, first: Stage, place: int, shift: int) -> list[Stage]:
        """A stage, and those that the schedule has after `place`."""
        stages = [first]
        for first_sample, weights in self.schedule:
            if (start := first_sample - shift) > place:
                stages.append(stages[-1].followed_by(start, weights))
        return stages

    # Saving and resuming

    def knows(self, epoch: int, position: int) -> bool:
        place = epoch * self.length + position
        if self.history is None:
            return True
        if place < [*self.history.earlier, self.history.stage][0].start:
            return False
        # An earlier epoch may have been left unfinished, and then its places have moved.
        if self.has_scans and self.history.shift and epoch < self.history.place // self.length:
            return False
        pairs = zip(self.parts, self._stage_at(place).counts_at(place), strict=True)
        return all(part.order.knows(*divmod(count, part.samples)) for part, count in pairs)

    def save(self, epoch: int, position: int, back: int = 0) -> Any:
        place = epoch * self.length + position
        stage = self._stage_at(place)
        first = self._stage_at(place - back)
        records = []
        for part, record, count, first_count in zip(
            self.parts,
            self._records_of(stage),
            stage.counts_at(place),
            first.counts_at(place - back),
            strict=True,
        ):
            inner = part.order.save(*divmod(count, part.samples), count - first_count)
            records.append(record._replace(inner=inner))
        absent = self.history.absent if self.history else []
        total = place + (self.history.shift if self.history else 0)
        saved = Saved(total, place - stage.start, records + absent)
        if back:
            kept = [each for each in self._stages if first.start <= each.start < stage.start]
            earlier = [(place - each.start, self._records_of(each)) for each in kept]
            saved = saved._replace(earlier=earlier)
        return saved.as_fields()

    def _records_of(self, stage: Stage) -> list[Record]:
        columns = zip(self.parts, stage.weights, stage.counts, stage.owed, strict=True)
        return [
            part.record._replace(weight=weight, drawn=drawn, owed=owed)
            for part, weight, drawn, owed in columns
        ]

    def restore(self, saved: Any, epoch: int, position: int) -> History | None:
        return self.go_on_from(read_saved(saved), epoch * self.length + min(position, self.length))

    def go_on_from(self, saved: Saved, place: int) -> History | None:
        if self.is_listed:
            _require_same_places(self.parts, saved.records)
        at_save = saved.records_now()
        inner = self._restore_sources(at_save)

        weights = [weights for start, weights in self.schedule if start <= saved.total][-1]
        stage = self._stage_of(at_save, place, weights)
        saved_shares = {(r.name, r.identity, r.weight) for r in saved.records if r.weight}
        pairs = zip(self.parts, weights, strict=True)
        if saved_shares == {(part.name, part.identity, w) for part, w in pairs if w}:
            # A new stage would interleave the sources a little differently, so the old one goes on.
            stage = self._stage_of(saved.records, place - saved.in_stage, weights)

        names = {part.name for part in self.parts}
        absent = [r._replace(weight=0.0) for r in at_save if r.name not in names and r.drawn]
        _refuse_nesting(self.parts, at_save, absent)
        shift = saved.total - place
        latest_fresh = [fresh for fresh in self._fresh_stages if fresh.start <= place][-1]
        earlier = [each for each in self._kept_stages(saved, place) if each.start < stage.start]
        is_as_fresh = stage == latest_fresh and all(each in self._fresh_stages for each in earlier)
        if is_as_fresh and not (absent or shift or inner):
            return None
        return History(place, stage, absent, shift, inner, earlier)

    def _kept_stages(self, saved: Saved, place: int) -> list[Stage]:
        """Those that lead up to the saved place, if the state has kept them."""
        if saved.earlier is None:
            return []
        stages = []
        for ago, records in [*saved.earlier, (saved.in_stage, saved.records)]:
            shares = {(r.name, r.identity): r.weight for r in records if r.weight}
            weights = tuple(shares.pop((part.name, part.identity), 0.0) for part in self.parts)
            if shares:
                raise StateError(
                    f"The sources {[name for name, _ in shares]} have changed or gone, and their "
                    "samples may wait in the buckets of this state. Keep them until the epoch "
                    "ends, with the weight 0 to pause them."
                )
            stages.append(self._stage_of(records, place - ago, weights))
        return stages

    def _restore_sources(self, records: list[Record]) -> dict[Name, Any]:
        """Check that each source can go on, and return the histories of those that have one."""
        parts = {part.name: part for part in self.parts}
        histories = {}
        for record in records:
            part = parts.get(record.name)
            if part is None:
                continue
            epochs, position = divmod(record.drawn, record.samples)
            if position:
                _require_unchanged(part, record, position)
            if isinstance(part.order, MixOrder):
                histories[part.name] = _restore_inner(
                    part.order, record, epochs * part.samples + position
                )
        return {name: history for name, history in histories.items() if history}

    def _stage_of(self, records: list[Record], start: int, weights: Weights) -> Stage:
        by_name = {record.name: record for record in records}
        counts = [0] * len(self.parts)
        owed = [0.0] * len(self.parts)
        for number, part in enumerate(self.parts):
            if record := by_name.get(part.name):
                # Its data may have changed between two of its own epochs.
                epochs, position = divmod(record.drawn, record.samples)
                counts[number] = epochs * part.samples + position
                owed[number] = record.owed
        return Stage(start, weights, tuple(counts), tuple(owed))


def _even_places(positions: Ids) -> Array:
    return (positions % _EVEN_LANES + 0.5) / _EVEN_LANES


def _spread_places(order: Order, epoch: int, positions: Ids) -> Array | None:
    lanes = order.count_lanes()
    if lanes is None:
        return order.places_across(epoch, positions)
    return spread_out(lanes).take(positions % lanes)


def _restore_inner(order: MixOrder, record: Record, place: int) -> History | None:
    if record.inner is None:
        sources = [part.record for part in order.parts]
        return order.go_on_from(inner_as_released(sources, order.schedule, place), place)
    return order.go_on_from(read_saved(record.inner), place)


def _require_unchanged(part: Part, record: Record, position: int) -> None:
    if record.identity != part.identity or contents_differ(record.contents, part.contents):
        raise StateError(
            f"The mixture's source {part.name!r} has changed since this state was saved, "
            f"{position:,} samples into its epoch of {record.samples:,}. Give it the same data and "
            "arguments as then. To begin on the new data instead, give the source a new name."
        )


def _refuse_nesting(parts: tuple[Part, ...], records: list[Record], absent: list[Record]) -> None:
    """A source that has moved into a new inner mixture would begin again there."""
    known = {record.name for record in records}
    gone = {(record.name, record.identity) for record in absent}
    for part in parts:
        inner = part.order.parts if isinstance(part.order, MixOrder) else ()
        moved = [each.name for each in inner if (each.name, each.identity) in gone]
        if moved and part.name not in known:
            raise StateError(
                f"The sources {moved} of this state are now inside the mixture {part.name!r}, "
                "where they would begin again. List them beside the new sources, in one Mix."
            )


def _require_same_places(parts: tuple[Part, ...], records: list[Record]) -> None:
    """A source that has moved in the list would go on with the count and order of another."""
    before = {record.name: record.identity for record in records}
    now = {part.name: part.identity for part in parts}
    for name in before.keys() | now.keys():
        may_have_moved = before.get(name) in now.values() or now.get(name) in before.values()
        if before.get(name) != now.get(name) and may_have_moved:
            raise StateError(
                "This mixture's list of sources has changed since the state was saved, and the "
                f"state knows them only as {list(before)}. Pass them as a dict in which each keeps "
                "the name that it had, such as {0: web, 2: code}, and a new one gets a new name."
            )
