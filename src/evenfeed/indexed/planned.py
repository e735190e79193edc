"""The feed for data whose order is a plan. A cursor's `extra` is a `Past`, or None."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from evenfeed.config import Config
from evenfeed.cursor import Cursor, EpochEnded
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError, EmptyError, StateError
from evenfeed.feed import Ledger
from evenfeed.fetch.backend import Backend
from evenfeed.indexed.gaining import as_state_of_mixture
from evenfeed.indexed.guide import Guide, read_anchors
from evenfeed.indexed.past import NO_PAST, Past, past_at, read_past
from evenfeed.indexed.plan_steps import PlanSteps
from evenfeed.indexed.planning import build_plan
from evenfeed.indexed.run import IndexedFeed
from evenfeed.plan.batching import FIXED
from evenfeed.plan.mixture_state import with_known_sources
from evenfeed.plan.plan import Plan, PlanPosition
from evenfeed.sources.base import LayoutRequest, Source, as_source
from evenfeed.sources.mix import Mix
from evenfeed.state import (
    SavedState,
    State,
    identity,
    read_notes,
    read_state,
    require_whole,
    write_state,
)
from evenfeed.util.arrays import Ids


class PlannedFeed(IndexedFeed):
    data: Source

    def __init__(self, data: Source, config: Config, ranks: Ranks, ledger: Ledger) -> None:
        super().__init__(data, config, ranks, ledger)
        self._length = data.data_length()
        # This is a cache of the plan for the latest origin and past.
        self._resumed: tuple[PlanPosition, Past, Plan] | None = None

    @classmethod
    def adapt(cls, data: Any, config: Config) -> tuple[Source, Config]:
        source = as_source(data)
        if config.batching is not None:
            config = replace(config, batching=config.batching.with_columns(source.column))
        if not source.splits_ranks:
            return source, config
        config.refuse_balance("each rank can read only its own share of this dataset")
        config.refuse_repeats("each rank can read only its own share of this dataset")
        return source, config.split_among(None)

    # The plan

    def check(self) -> bool:
        can_plan = self.data.announce(self.ranks, are_given=self.config.ranks is not None)
        return can_plan and self._plan is not None

    def is_outdated(self) -> bool:
        return self.data.data_length() != self._length

    @cached_property
    def _plan(self) -> Plan | None:
        """The plan from the start of training. It is None if an epoch may be empty, and is."""
        try:
            return self._build_plan(NO_PAST)
        except EmptyError:
            if self.config.may_be_empty:
                return None
            raise

    def _build_plan(self, past: Past) -> Plan:
        return build_plan(self.data, self.config, self._request(past.history), past.cut)

    def _request(self, history: Any) -> LayoutRequest:
        config = self.config
        sizes = config.step_sizes(self.split)
        drops = config.last_batch == "drop"
        request = LayoutRequest(self.seed, config.shuffle, self.split, sizes, drops, history)
        return request._replace(
            global_size=max(sizes), settled=config.settled, is_keyed=bool(config.keyed)
        )

    def plan(self, at: Cursor) -> Plan:
        past = past_at(at)
        if self._resumed is not None and self._resumed[:2] == (at.origin, past):
            return self._resumed[2]
        plan = self._plan
        if past != NO_PAST and self._resumed is not None and self._resumed[1] == past:
            # This keeps what the plan has worked out.
            plan = self._resumed[2].from_start()
        elif plan is None or past != NO_PAST:
            plan = self._build_plan(past)
        plan = plan.resume(at.origin)
        self._resumed = (at.origin, past, plan)
        return plan

    def steps_at(self, at: Cursor) -> PlanSteps:
        if self._plan is None or not self.plan(at).has_step(at.epoch, 0):
            raise EpochEnded(Cursor(at.epoch + 1))
        plan = self.plan(at)
        return PlanSteps(plan, self.data, self.seeded_config, self._guide(plan))

    def _guide(self, plan: Plan | None) -> Guide | None:
        return Guide(self, plan.order) if plan is not None and plan.order.has_scans else None

    @property
    def is_endless(self) -> bool:
        return self.data.is_endless

    @property
    def has_scans(self) -> bool:
        return self._plan is not None and self._plan.order.has_scans

    @property
    def epochs_differ(self) -> bool:
        if self.config.keyed:
            return self._plan is not None and self._plan.epochs_differ
        return super().epochs_differ and not self.is_endless

    def scanned(self) -> dict[str, float]:
        guide = self._guide(self.__dict__.get("_plan"))
        return {} if guide is None else guide.laps()

    @cached_property
    def identity(self) -> dict[str, Any]:
        if self._plan is None:
            return {"length": 0}
        return identity(self._plan) | self._plan.order.settings | self.config.dealing

    def count_batches(self, at: Cursor) -> int:
        if self.is_endless:
            return len(self.data)
        if self.epochs_differ:
            return self.plan(at).batches_in(at.epoch)
        return 0 if self._plan is None else self._plan.batches

    def count_batches_before(self, at: Cursor) -> int:
        if self.epochs_differ and not self.config.ramp:
            return self.plan(at).batches_in(at.epoch - 1)
        return self.count_batches(at)

    def ends_with_filler_alone(self) -> bool:
        plan = self._plan
        return plan is not None and plan.record(0, plan.batches - 1).real == 0

    def rows(self) -> int:
        if self.config.batching is not None or self.config.ramp:
            return self.plan(Cursor()).full_rows
        self.config.check_split(self.split)
        return super().rows()

    def describe(self) -> str:
        if self.is_endless:
            return "a scan"
        # Planning may wait for other ranks, so this does not begin it.
        plan: Plan | None = self.__dict__.get("_plan")
        if plan is None:
            return f"{'a share of ' * self.data.splits_ranks}{len(self.data):,} samples"
        if self.config.ramp:
            return f"{plan.order.length:,} samples, global batch {self.config.ramp}"
        if plan.epochs_differ:
            return (
                f"{plan.layout.samples:,} samples, global batch up to {plan.batching.global_size}"
            )
        most = "" if plan.batching.name == FIXED else "up to "
        return (
            f"{plan.order.length:,} samples in {plan.batches:,} batches, "
            f"global batch {most}{plan.batching.global_size}"
        )

    # Cursors

    def enter(self, at: Cursor) -> Cursor:
        if self.is_outdated():
            raise StateError(
                f"The dataset's length changed from {self._length} to {self.data.data_length()} in "
                "the middle of an epoch. Change it only between epochs, or move on with set_epoch."
            )
        return at

    def start_of(self, epoch: int, at: Cursor) -> Cursor:
        if self.is_endless:
            return at
        if at.index and epoch == at.epoch + 1 and self.plan(at).order.has_scans:
            return self._going_on_in(epoch, at)
        at = at._replace(extra=past_at(at).for_whole_epoch(epoch))
        # The epoch must be whole, even if a resize or new weights came within or after it.
        if at.extra != NO_PAST and not self.plan(at).order.knows(epoch, 0):
            return Cursor(epoch)
        if (epoch, 0) < (at.origin.epoch, at.origin.offset):
            return Cursor(epoch, extra=at.extra)
        return at._replace(epoch=epoch, index=0)

    def _going_on_in(self, epoch: int, at: Cursor) -> Cursor:
        """A scan cannot jump over the rest of a mixture's epoch, so the next takes up from here."""
        plan = self.plan(at)
        samples = plan.samples_before(plan.position_of(at.epoch, at.index))
        history = plan.order.restore(plan.order.save(at.epoch, samples), epoch, 0)
        return Cursor(epoch, 0, at.origin, Past(history))

    def counted_to(self, epoch: int, index: int, at: Cursor) -> Cursor:
        # A framework's later epochs are stretches of a scan's only one, and of no known length.
        return at if self.is_endless and epoch else super().counted_to(epoch, index, at)

    def find(self, update: int, at: Cursor) -> Cursor:
        plan = self.plan(at).reaching(update)
        if not plan.knows(*plan.find(update)):
            raise ConfigError(
                f"Update {update} lies before the mixture's weights last changed, before an epoch "
                "with a Scan was left unfinished, or before a resume from version 0.2.0, and a "
                "state keeps no earlier order. Load a state from before then, into a loader that "
                "has the sources and weights of that time."
            )
        return _cursor_at(plan, update, past_at(at))

    def ids_at(self, update: int, at: Cursor) -> Ids:
        found = self.find(update, at)
        step, _ = self.plan(at).step_of(found.epoch, found.index)
        return self.plan(at).step_ids(found.epoch, step)

    def origins_at(self, update: int, at: Cursor) -> dict[int, list[tuple[str, int]]]:
        plan = self.plan(at)
        guide = self._guide(plan)
        if guide is None:
            return super().origins_at(update, at)
        ids = self.ids_at(update, at)
        trail = replace(guide.trail_for(ids), skips=True)
        return self.data.open(plan.order, Backend()).with_trail(trail).origins_of(ids)

    def carry(self, old: Self, at: Cursor) -> Cursor:
        if old._length != self._length:
            # The updates are counted on, although the epochs now have another number of them.
            was_planned = old.__dict__.get("_plan") is not None
            update = old.plan(at).update(at.epoch, 0) if was_planned else 0
            return at._replace(origin=PlanPosition(at.epoch, 0, update))
        if _sizes_of(old) != _sizes_of(self):
            if (at.index or at.origin.offset) and old.has_scans:
                self.ledger.warn_once(
                    "The global batch has changed, so this loader's Scan loses its place and "
                    "repeats its samples. Load the state after the loader has been prepared."
                )
            return Cursor(at.epoch, extra=past_at(at).for_whole_epoch(at.epoch))
        if self.config.ramps_accumulation and at.index and old.split != self.split:
            # Other ranks take the same updates in another number of batches.
            update = old.plan(at).position_of(at.epoch, at.index).update
            return _cursor_at(self.plan(at), update, past_at(at))
        return at

    def place(self, at: Cursor) -> dict[str, int]:
        if self._plan is None:
            return {}
        order = self._plan.order
        offset = self.plan(at).position_of(at.epoch, at.index).offset
        place = {"batch": at.index, "offset": offset}
        # If all epochs are alike, an extra pass on one rank does no harm.
        if order.shuffle or order.settings or self.ledger.dataset_epochs.are_told:
            place["epoch"] = at.epoch
        if order.has_scans:
            # Ranks that left a mixture's epoch at different batches go on from different samples.
            history = past_at(at).history
            place["samples left unread"] = -history.shift if history else 0
        return place

    # States

    def save(self, at: Cursor) -> State:
        if self._plan is None:
            return {}
        plan = self.plan(at)
        notes = self._notes_in(at.epoch)
        position = plan.position_of(at.epoch, at.index)
        of_the_plan = plan.save(position)
        if guide := self._guide(plan):
            of_the_plan["anchors"] = guide.save(at.epoch, plan.samples_before(position))
        notes |= {name: value for name, value in of_the_plan.items() if value}
        return write_state(plan, position, notes)

    def load(self, state: SavedState, *, resize: bool, compare: bool) -> tuple[Self, Cursor]:
        own = self._own_state(state)
        if isinstance(self.data, Mix) and self._plan is not None:
            own = as_state_of_mixture(own, self.data, self._request(None), self._plan)
        feed, cursor = self._settled_by(own)._load(own, resize=resize)  # noqa: SLF001
        # Without a group, each rank has saved the anchors of its own lanes alone.
        states = state if isinstance(state, list | tuple) else [state]
        self.ledger.anchors = read_anchors(read_notes(each).get("anchors", {}) for each in states)
        return feed, cursor

    def _settled_by(self, state: SavedState) -> Self:
        """Return a feed that has the state's lanes, whatever this one would choose."""
        notes = read_notes(state)
        settled = notes.get("settled", {})
        if self._plan is None or settled == self._plan.order.settled:
            return self
        config = replace(self.config, settled=with_known_sources(settled, notes.get("order")))
        return type(self)(self.data, config, self.ranks, self.ledger)

    def _load(self, state: SavedState, *, resize: bool) -> tuple[Self, Cursor]:
        notes = read_notes(state)
        feed = self
        if "dataset" in notes:
            # The dataset's state may decide its length, so it comes before the comparison.
            require_whole(state, self.plan(Cursor()))
            self._restore_dataset(notes)
            feed = type(self)(self.data, self.config, self.ranks, self.ledger)
        any_seed = self.config.seed_from != "caller"
        advice = "" if self.config.batching is None else self.config.batching.resuming_advice
        position, seed = read_state(
            state, feed.plan(Cursor()), resize=resize, any_seed=any_seed, advice=advice
        )

        feed = feed.with_seeds(seed, notes)
        past = read_past(notes, position, lambda past: feed.plan(Cursor(extra=past)))
        plan = feed.plan(Cursor(extra=past)).resume(position)
        self._restore_epochs(notes, position.epoch)
        return feed, _cursor_at(plan, position.update, past)


def _cursor_at(plan: Plan, update: int, past: Past) -> Cursor:
    epoch, step = plan.find(update)
    return Cursor(epoch, plan.index_of(epoch, step), plan.origin, past)


def _sizes_of(feed: PlannedFeed) -> tuple[object, ...]:
    config = feed.config
    sizes = config.ramp or config.step_sizes(feed.split)
    return sizes, config.last_batch == "drop", config.micro_batches
