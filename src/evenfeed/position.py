"""Where a loader is, and every rule by which that changes."""

import copy
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from evenfeed.cursor import Cursor
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import warn
from evenfeed.feed import Feed
from evenfeed.indexed.samplers import SamplerEpochs
from evenfeed.state import SavedState
from evenfeed.step import Step
from evenfeed.supply import Supply

# A look at the next batch, or a batch that fails, is repeated this often in a row.
MOST_REPEATS = 3


class Place(NamedTuple):
    feed: Feed
    cursor: Cursor
    # It was loaded from a state, and nothing has been handed out since.
    is_restored: bool = False


def _no_iterator() -> None:
    """Stands in for a weak reference to an iterator that is gone."""


@dataclass(eq=False)
class Pass:
    """One iterator's way through the loader. The loader can still read it once that is gone."""

    start: Place
    feed: Feed = field(init=False)
    cursor: Cursor = field(init=False)
    iterator: Callable[[], Any] = _no_iterator
    # The pass is finished once it has come to this epoch.
    stop: float = math.inf
    crosses_epochs: bool = False
    # These have been handed out since `start`.
    batches: int = 0
    # It is between two batches, where the caller may leave it. An end or an error closes it.
    is_open: bool = False
    # Its epoch was set again, so leaving it does not end that epoch.
    repeats: bool = False

    # It began inside this pass.
    outer: "Pass | None" = None
    # So many have begun inside this one, and so many have gone by since its last batch.
    inner_passes: int = 0
    passes_sat_out: int = 0

    def __post_init__(self) -> None:
        self.feed, self.cursor, _ = self.start

    @property
    def place(self) -> Place:
        return Place(self.feed, self.cursor, self.start.is_restored and not self.batches)

    @property
    def is_finished(self) -> bool:
        return self.cursor.epoch >= self.stop

    @property
    def is_look(self) -> bool:
        """Whether it is no more than `next(iter(loader))` so far."""
        return self.is_open and self.batches == 1

    @property
    def can_go_on(self) -> bool:
        return self.iterator() is not None and not self.is_finished

    @property
    def is_under_way(self) -> bool:
        return self.is_open and self.can_go_on

    @property
    def is_running(self) -> bool:
        return self.is_under_way and not self.is_look

    @property
    def is_at_last_batch(self) -> bool:
        """Whether the caller has had the last batch, and has neither left the loop nor moved on."""
        is_in_loop = self.is_open and self.iterator() is not None
        return self.is_finished and is_in_loop and not self.repeats


class Position:
    """A loader is where the pass is that last gave a batch.

    Nothing happens when the caller leaves a pass. That is dealt with when the next one begins.
    """

    def __init__(self, supply: Supply, place: Place) -> None:
        self.supply = supply
        self.sampler = SamplerEpochs([])
        # An adapter that moves the position itself turns this off.
        self.follows_sampler = True
        self._sampler_changes = 0
        self._latest = Pass(place)
        self._looks_in_a_row = 0
        # A scan has no epochs, and this is the last that the caller has named all the same.
        self._epoch_named: int | None = None
        self.failures_in_a_row = 0
        # These are the steps of the last two batches, newest last.
        self.steps: tuple[Step | None, Step | None] = (None, None)

    @property
    def current(self) -> Pass:
        """The latest pass. When a nested one is over, that is the pass around it again."""
        own = self._latest
        while own.outer is not None and not own.can_go_on:
            outer = own.outer
            own.outer = None
            outer.passes_sat_out += not own.is_look
            # An iterator that is only kept, while the caller makes pass after pass, has been left.
            if outer.can_go_on and outer.passes_sat_out < 2:
                own = self._latest = outer
        return own

    def refresh(self, own: Pass | None = None) -> Pass:
        """Bring a pass, by default the current one, to the newest feed that it can go on in."""
        own = own or self.current
        own.feed, own.cursor, _ = self._carried(own.place)
        return own

    def start_of_next_epoch(self, own: Pass) -> Place:
        return self._carried(_start_of(own.cursor.epoch + 1, own))

    def _carried(self, place: Place) -> Place:
        old, cursor, is_restored = place
        feed = self.supply.current()
        if feed is old:
            return place
        if cursor.index and (feed.data is not old.data or old.is_outdated()):
            # An epoch is finished on the data that it began with.
            return place
        if feed.data is not old.data:
            return Place(feed, feed.start_of(cursor.epoch, Cursor()), is_restored)
        return Place(feed, feed.carry(old, cursor), is_restored)

    # Passes

    def begin(self, iterator: object, epochs: int | None, made_during: Pass) -> Pass:
        """Begin the pass of an iterator that was made while that other pass was the current one."""
        last = self.current
        # In `zip(loader, loader)`, both iterators are there before the first takes a batch.
        is_beside = last is not made_during and last.is_under_way
        # A pass inside a scan's has no other epoch to go to, so it would repeat the outer one.
        if (last.is_running or is_beside) and not last.feed.has_scans:
            last.inner_passes += 1
            epoch = last.cursor.epoch + (0 if last.repeats else last.inner_passes)
            if self._take_sampler_change():
                epoch = self.sampler.scripts_epoch
            own = Pass(self._carried(_start_of(epoch, last)), outer=last)
        else:
            own = Pass(self._carried(self._after(last)), outer=last.outer)
        own.iterator = weakref.ref(iterator)
        own.stop = math.inf if epochs is None else own.cursor.epoch + epochs
        own.crosses_epochs = epochs != 1
        self._latest = own
        return own

    def _after(self, last: Pass) -> Place:
        """Return where a pass begins that follows `last`."""
        warn_once = self.supply.ledger.warn_once
        self._looks_in_a_row = self._looks_in_a_row + 1 if last.is_look else 0
        if self._looks_in_a_row > MOST_REPEATS:
            warn_once(
                "next(iter(loader)) has given the same batch several times, so from now on each "
                "such pass starts a new epoch. Keeping one iterator is much faster, and gives "
                "every sample once: it = loader.forever()."
            )
        elif last.is_look:
            return last.start

        place = self._after_leaving(last)
        if place.cursor.epoch > last.cursor.epoch:
            self.sampler.tell(place.cursor.epoch, unless_edited=True)
            if last.feed.ranks.world_size > 1 and last.feed.config.shuffle and not last.is_look:
                warn_once(
                    "The last pass was left unfinished, so this one starts the next epoch. All "
                    "ranks must do the same, or their samples will overlap. To be explicit, call "
                    "set_epoch on every rank; to go on with the old pass, keep its iterator."
                )
        return place

    def _after_leaving(self, last: Pass) -> Place:
        epoch = last.cursor.epoch
        if not last.is_open or last.cursor.index == 0 or last.feed.is_endless:
            return last.place
        # A script that sets the sampler's epochs may have set this one again, without a trace.
        is_up_to_script = self.sampler.is_set_by_script and self.follows_sampler
        if not (last.repeats or is_up_to_script):
            return _start_of(epoch + 1, last)
        if last.start.cursor.epoch == epoch:
            return last.start._replace(is_restored=False)
        return _start_of(epoch, last)

    def advance(self, own: Pass, after: Cursor, step: Step | None) -> None:
        """The pass goes past a batch. Without a `step`, that batch has failed."""
        if step is not None:
            self.failures_in_a_row = 0
            self.steps = (self.steps[1], step)
        own.batches += 1
        own.is_open = True
        own.repeats = False
        own.passes_sat_out = 0
        self.go_to(own, after)

    def go_to(self, own: Pass, cursor: Cursor) -> None:
        is_new_epoch = cursor.epoch != own.cursor.epoch
        own.cursor = cursor
        self._latest = own
        # A look may be taken back, so it has not ended its epoch until its iterator says so.
        if is_new_epoch and not (own.is_look and own.is_finished):
            self._tell_sampler(own)

    def end(self, own: Pass) -> None:
        """Its iterator has said that there are no more batches, so no move brings it back."""
        if own.is_look and own is self._latest:
            self._tell_sampler(own)
        own.is_open = False
        own.iterator = _no_iterator

    def _tell_sampler(self, own: Pass) -> None:
        """It is told as an epoch ends, so that a later call by the script wins."""
        if own.outer is not None:
            return
        if not own.is_finished:
            self._take_sampler_change()
        if self.sampler.count_changes() == self._sampler_changes:
            self.sampler.tell(own.cursor.epoch, unless_edited=own.is_look)

    # Moves

    def move(self, place: Place, *, revives: bool = True) -> None:
        """The current pass goes on from there. If it `revives`, it may have had its last batch."""
        own = self.current
        epoch = place.cursor.epoch
        if own.is_finished and not (revives and epoch < own.stop):
            own.stop = 0
        elif own.crosses_epochs:
            own.stop = max(own.stop, epoch + 1)
        else:
            own.stop = epoch + 1
        own.start = place
        own.feed, own.cursor, _ = place
        own.batches = 0
        own.is_open = own.repeats = False
        self.failures_in_a_row = 0
        self._take_sampler_change()
        self.sampler.tell(epoch, unless_edited=True)

    def load(self, state: SavedState, *, resize: bool, compare: bool) -> None:
        feed, cursor = self.supply.current().load(state, resize=resize, compare=compare)
        self.supply.configure(feed.config)
        self.supply.feed = feed
        self.move(Place(feed, cursor, is_restored=True))

    def split_among(self, ranks: Ranks | None) -> None:
        config = self.supply.config
        if config.reads_all:
            # A loader that was used before an adapter split it begins that pass again.
            self.current.repeats = True
        self.supply.configure(replace(config.split_among(ranks), evens_ranks=True))

    def start_epoch(self, epoch: int) -> None:
        self.move(_start_of(epoch, self.current), revives=False)

    def set_epoch(self, epoch: int) -> None:
        own = self.current
        if own.feed.is_endless:
            if epoch and not own.cursor.index:
                warn(
                    f"A Scan has no epochs, so set_epoch({epoch}) leaves it at its start. To "
                    "resume, load a state or call seek(update)."
                )
            if own.is_look and self._epoch_named not in (None, epoch):
                # That one batch was the whole of the caller's last epoch.
                own.is_open = False
            self._epoch_named = epoch
        elif own.is_look and own.start.cursor.epoch == epoch:
            # A look at this epoch stays a look, however often the caller asks for that.
            self._looks_in_a_row = 0
            if own.cursor.epoch != epoch:
                self.move(own.start, revives=False)
        elif epoch == own.cursor.epoch and own.is_look:
            # That one batch ended the last epoch, and the caller has moved on.
            own.is_open = False
        elif epoch == own.cursor.epoch:
            own.repeats = True
        else:
            if own.place.is_restored or (own.is_look and own.start.is_restored):
                warn(
                    f"set_epoch({epoch}) throws away the position restored from a state, in epoch "
                    f"{own.cursor.epoch}. To resume, loop over range(loader.epoch, epochs)."
                )
            self.start_epoch(epoch)

    # The sampler

    def use_sampler(self, sampler: SamplerEpochs) -> None:
        self.sampler = sampler
        self._sampler_changes = 0

    def follow_sampler(self, *, ends_look: bool = False) -> None:
        """Move to an epoch that the script has given the sampler, which moves no running loop."""
        is_held = self.current.is_running if ends_look else self.current.is_under_way
        if not is_held and self._take_sampler_change():
            self.set_epoch(self.sampler.scripts_epoch)

    def _take_sampler_change(self) -> bool:
        """Return whether the script has set an epoch since the last call, for the loader too."""
        before = self._sampler_changes
        self._sampler_changes = self.sampler.count_changes()
        is_followed = self.follows_sampler and self.sampler.moves_loader
        return is_followed and self._sampler_changes != before

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no iterator. It goes on with a running pass, or begins the next."""
        last = self.current
        if last.is_running:
            place = last.place
        elif last.is_look and self._looks_in_a_row < MOST_REPEATS:
            place = last.start
        else:
            place = self._after_leaving(last)
        return {**self.__dict__, "_latest": Pass(place), "steps": (None, None)}

    def for_copy(self) -> Self:
        """Return the position of a shallow copy of the loader, which has workers of its own."""
        position = copy.copy(self)
        position.supply = self.supply.for_copy()
        return position


def _start_of(epoch: int, own: Pass) -> Place:
    return Place(own.feed, own.feed.start_of(epoch, own.cursor))
