"""The feed for a sampler that evenfeed does not know: the trainer iterates it once an epoch.

A cursor's `extra` is the sampler's latest listing, which may be of an earlier epoch. After a load
it is a `Loaded` until the sampler is iterated.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

from evenfeed.config import Config
from evenfeed.cursor import Cursor
from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.feed import Ledger
from evenfeed.fetch.generators import global_generators
from evenfeed.fetch.reader import Reader, length_of
from evenfeed.indexed import replay
from evenfeed.indexed.cutting import Cutting, ListedSteps, check_options
from evenfeed.indexed.listing import Listing
from evenfeed.indexed.other_ranks import OtherRanks
from evenfeed.indexed.run import IndexedFeed
from evenfeed.indexed.samplers import Iteration, Sampled
from evenfeed.plan.plan import PlanPosition
from evenfeed.state import (
    POSITION_FIELDS,
    Notes,
    SavedState,
    State,
    kept_or_dropped,
    read_notes,
    seal,
    unseal,
)
from evenfeed.util.arrays import Ids, ceil_div
from evenfeed.util.encoding import has_state, to_text

# A sampler that claims more is endless in effect.
_MOST_ITEMS_AT_ONCE = 1 << 28
# To see whether a sampler without a length ends, about as many keys are drawn as there are samples.
_FEWEST_KEYS = 1 << 18
_MOST_KEYS = 1 << 24


class Loaded(NamedTuple):
    """The notes of a state, whose place is at `epoch`. Its `seeds` hold for all later epochs."""

    notes: Notes
    epoch: int
    seeds: dict[str, int]


class SampledFeed(IndexedFeed):
    """The sampler's order is kept."""

    data: Sampled

    def __init__(self, data: Sampled, config: Config, ranks: Ranks, ledger: Ledger) -> None:
        super().__init__(data, config, ranks, ledger)
        self.has_state_per_rank = data.own_ranks is not None
        self._others = OtherRanks(data, self)

    @classmethod
    def adapt(cls, data: Sampled, config: Config) -> tuple[Sampled, Config]:
        check_options(data, config)
        Reader(data.dataset, config.backend.on_host(), needs_length=False)
        return data, config.split_among(data.own_ranks) if data.own_ranks else config

    @property
    def has_shared_state(self) -> bool:  # type: ignore[override]
        is_by_rank = self.has_state_per_rank and has_state(self.data.sampler)
        return self.data.length() is not None and not is_by_rank

    # The steps

    @property
    def identity(self) -> dict[str, Any]:
        return self._identity() | self.config.dealing

    def _identity(self) -> State:
        is_sized_here = not self.data.yields_batches
        return {
            "source": self.data.name,
            "global_batch_size": self.config.step_sizes(self.split)[0] if is_sized_here else 0,
            "last_batch": kept_or_dropped(self.config.last_batch),
        }

    @cached_property
    def _cutting(self) -> Cutting:
        if not self.data.yields_batches:
            self.config.check_split(self.split, self.data.name if self.data.own_ranks else None)
        return Cutting.of(self.data, self.config, self.split)

    def describe(self) -> str:
        return f"a {type(self.data.sampler).__name__}"

    def rows(self) -> int:
        if self.data.yields_batches:
            return int(getattr(self.data.sampler, "batch_size", None) or 1)
        return super().rows()

    def count_batches(self, at: Cursor) -> int:
        length = self.data.length()
        if length is None:
            raise TypeError(f"A {type(self.data.sampler).__name__} has no length.")
        return self._batches_in(length, at)

    def count_batches_before(self, at: Cursor) -> int:
        # The sampler has been told the next epoch, in which it may have another length.
        before = at._replace(epoch=at.epoch - 1)
        if _is_listed(before) and at.extra.claimed_length is not None:
            return self._batches_in(at.extra.claimed_length, before)
        return self.count_batches(at)

    def _batches_in(self, items: int, at: Cursor) -> int:
        return self._cutting.count_steps(self._longest(items, at)) * self.config.micro_batches

    def ends_with_filler_alone(self) -> bool:
        items = self.data.length() or 0
        among, size, drops = self._cutting
        return not drops and 0 < items % size <= among.rank * size // among.world_size

    def steps_at(self, at: Cursor) -> ListedSteps:
        """The cursor must have been entered."""
        others = self._others
        steps = self._cut(at)
        is_followed = not (self.config.num_workers or others.share_listing or others.are_evened)
        # A sampler's own state must stay near the batches that have been handed out.
        if not (steps.listing.is_stateful or is_followed):
            self._list_ahead(steps.listing)
        others.begin_epoch(steps)
        return steps

    def _cut(self, at: Cursor) -> ListedSteps:
        return ListedSteps(self, self._cutting, at)

    def _list_ahead(self, listing: Listing) -> None:
        length = listing.claimed_length
        if length is not None and length <= _MOST_ITEMS_AT_ONCE:
            listing.reach(length + 1)
        elif self._others.are_evened and self.data.inner_share is not None:
            # If it repeats that share for ever, the next round must wait for the next `set_epoch`.
            keys = len(self.data.inner_share)
            listing.reach(keys, keys)
        elif self._others.are_evened:
            keys = min(max((length_of(self.data.dataset) or 0) + 1, _FEWEST_KEYS), _MOST_KEYS)
            listing.reach(keys, keys)

    def batches_of_keys(self, at: Cursor) -> Iterator[list[Any]]:
        steps = self.steps_at(self.enter(self.start_of(at.epoch, at)))
        for job in itertools.takewhile(bool, map(steps.job_at, itertools.count())):
            assert job is not None
            yield job[2].keys.tolist()

    # The other ranks

    def _longest(self, own: int, at: Cursor) -> int:
        """Return the most items of any rank, if this one is evened with them."""
        if not self._others.are_evened or not own:
            return own
        if _is_listed(at) and at.extra.lengths:
            return int(max(at.extra.lengths))
        return self._others.longest_claim(own)

    def _seeds_at(self, at: Cursor) -> Any:
        """Return the seeds of the global generators, for the times when the sampler runs."""
        if at.extra is not None:
            return at.extra.seeds
        if self.data.seeds is None:
            return {generator.name: self.seed for generator in global_generators()}
        if not self._others.share_listing:
            return self.data.seeds
        return self._others.first_seeds(self.data.seeds) or dict.fromkeys(
            self.data.seeds, self.seed
        )

    def _owner(self) -> int | None:
        # An outer sampler may say that it is alone, and leave the split to those inside it.
        if self.has_state_per_rank and self.ranks.world_size > 1:
            return self.ranks.rank
        is_alone = self.config.reads_all or self.has_state_per_rank
        process = process_ranks()
        has_own_seeds = is_alone and self.data.seeds is not None
        return process.rank if has_own_seeds and process.world_size > 1 else None

    # Cursors

    def enter(self, at: Cursor) -> Cursor:
        sampled = self.data
        offset = self._offset(at)
        is_kept = _is_listed(at) and at.extra.has_kept(offset)
        if is_kept and (at.index or not (at.extra.was_read or sampled.epochs.was_edited())):
            return at
        seeds = self._seeds_at(at)
        is_loaded = isinstance(at.extra, Loaded) and at.extra.epoch == at.epoch
        if is_loaded and at.origin.offset:
            notes = at.extra.notes
            listing = replay.go_on_within_epoch(sampled, notes, at.origin.offset, seeds)
            replay.restore_history(sampled, notes, is_over=False)
            listing.number = len(sampled.history)
            sampled.history.append(Iteration(listing.epoch, listing.count))
        else:
            if not sampled.spans_epochs:
                sampled.epochs.tell(at.epoch, unless_edited=True)
            # After a look, a sampler that keeps its own place is put back.
            state = at.extra.state_at(0) if _is_listed(at) else None
            listing = Listing(sampled, at.epoch, seeds, state)
            if is_loaded and listing.is_stateful and not listing.reach(1):
                # It has taken the state from the end of its last epoch for a place in this one.
                listing = Listing(sampled, at.epoch, seeds)
        if listing.is_made:
            self._list_ahead(listing)
        listing.skip_to(offset)
        return at._replace(extra=listing)

    def start_of(self, epoch: int, at: Cursor) -> Cursor:
        items = self.data.length()
        if items is None:
            items = at.extra.count if isinstance(at.extra, Listing) else 0
        steps = self._cutting.count_steps(self._longest(items, at) if epoch != at.epoch else 0)
        update = max(self._first_update(at) + (epoch - at.epoch) * steps, 0)
        extra = at.extra
        if isinstance(extra, Loaded):
            extra = Loaded({}, -1, extra.seeds)
        return Cursor(epoch, 0, PlanPosition(epoch, 0, update), extra)

    def find(self, update: int, at: Cursor) -> Cursor:
        epochs = 0
        step = update - self._first_update(at)
        if self.data.length() is not None:
            epochs, step = divmod(step, max(self.count_batches(at) // self.config.micro_batches, 1))
        elif step < 0:
            raise ConfigError(
                f"Update {update} lies in an earlier epoch of a sampler without a length. Use "
                "set_epoch, or load a saved state."
            )
        index = step * self.config.micro_batches
        if epochs == 0 and update >= at.origin.update and index:
            return at._replace(index=index)
        return self.start_of(at.epoch + epochs, at)._replace(index=index)

    def ids_at(self, update: int, at: Cursor) -> Ids:
        step = update - self._first_update(at)
        length = self.data.length()
        is_in_epoch = step >= 0 and (length is None or step < self._cutting.count_steps(length))
        if is_in_epoch and self.data.own_ranks is None and _is_listed(at):
            steps = self._cut(at)
            if steps.has_kept(step):
                return steps.step_ids(step)
        raise ConfigError(
            "With a sampler of its own, a loader knows only the ids of its current epoch, and "
            "only if all ranks share that sampler. Read step.ids as the batches come."
        )

    def carry(self, old: Self, at: Cursor) -> Cursor:
        has_same_steps = old._identity() == self._identity()
        has_same_steps &= old._cutting.items_per_step == self._cutting.items_per_step
        # Ranks that begin to share a sampler must list it with the same seeds.
        has_same_seeds = old._others.share_listing == self._others.share_listing
        if has_same_steps and (has_same_seeds or isinstance(at.extra, Loaded)):
            return at
        return self.start_of(at.epoch, Cursor())

    def place(self, at: Cursor) -> dict[str, int]:
        # Shares that are not evened end at different times.
        return {} if self.has_state_per_rank and not self._others.are_evened else super().place(at)

    def _first_update(self, at: Cursor) -> int:
        return at.origin.update - ceil_div(at.origin.offset, self._cutting.items_per_step)

    def _offset(self, at: Cursor) -> int:
        """Return how many of the sampler's items come before the cursor's step."""
        steps = self._first_update(at) + at.index // self.config.micro_batches - at.origin.update
        return at.origin.offset + steps * self._cutting.items_per_step

    # States

    def save(self, at: Cursor) -> State:
        step = at.index // self.config.micro_batches
        position = PlanPosition(at.epoch, self._offset(at), self._first_update(at) + step)
        if isinstance(at.extra, Loaded) and (position == at.origin or not step):
            notes = at.extra.notes if step else at.extra.notes | replay.save_idle(self.data)
        elif step:
            position, notes = self._save_within_epoch(self.enter(at), position)
        else:
            notes = self._save_between_epochs(at)
        notes = notes | self._notes_in(position.epoch) | {"seeds": self._seeds_at(at)}
        return seal({**self._identity(), "seed": self.seed, **position._asdict()}, notes)

    def _save_within_epoch(self, at: Cursor, position: PlanPosition) -> tuple[PlanPosition, Notes]:
        listing: Listing = at.extra
        steps = self._cut(at)
        step = at.index // self.config.micro_batches
        # The script may have changed the sampler's state since its last keys were drawn.
        if listing.count == position.offset:
            listing.note_state()
        # A sampler is drawn from early only to see whether it has ended, or to check its state.
        if listing.is_stateful or listing.claimed_length is None:
            if not steps.has_step(step):
                return steps.end(step).origin, self._save_between_epochs(steps.end(step))
            steps.warn_if_steered(step)
        size = self._cutting.items_per_step
        return position, replay.save(self.data, listing, position.offset, size)

    def _save_between_epochs(self, at: Cursor) -> Notes:
        listing = at.extra
        if listing is None:
            return replay.save_idle(self.data)
        if listing.epoch == at.epoch and not listing.ended and listing.is_stateful:
            # The sampler has been drawn from for a look, which the state must not count.
            state = listing.state_at(0)
            return {"sampler": to_text(state, "sampler")} if state else {}
        notes = replay.save(self.data, listing, None, 0)
        return notes | replay.save_idle(self.data) if listing.is_latest else notes

    def load(self, state: SavedState, *, resize: bool, compare: bool) -> tuple[Self, Cursor]:
        state = self._own_state(state)
        free = {"global_batch_size", "last_batch"} if resize else set()
        if self.config.seed_from != "caller":
            free.add("seed")
        fields = unseal(state, {**self._identity(), "seed": self.seed}, POSITION_FIELDS, free)
        position = PlanPosition(*(fields[name] for name in POSITION_FIELDS))
        notes = read_notes(state)
        feed = self.with_seeds(fields["seed"], notes)
        seeds = notes["seeds"]
        if not self._is_own(notes):
            seeds = self._seeds_at(Cursor())
            notes = self._without_owners_keys(notes)
        if not compare:
            notes = _without(notes, "digest", "contents")
        self._restore_dataset(notes)

        of_sampler = {name: notes[name] for name in replay.NOTES if name in notes}
        index = ceil_div(position.offset, self._cutting.items_per_step) * self.config.micro_batches
        at = Cursor(position.epoch, index, position, Loaded(of_sampler, position.epoch, seeds))
        if not position.offset:
            replay.go_on_between_epochs(self.data, notes, seeds)
            replay.restore_history(self.data, notes, is_over=True)
        elif "sampler" not in notes:
            # A sampler's own state waits for the pass, since the script's `set_epoch` may undo it.
            at = feed.enter(at)
        self._restore_epochs(notes, position.epoch)
        return feed, at

    def _without_owners_keys(self, notes: Notes) -> Notes:
        if "sampler" in notes and self.data.own_ranks:
            raise StateError(
                f"This is the state of rank {notes['process']}'s sampler. Save and load one state "
                "for each rank."
            )
        return _without(notes, "sampler", "digest", "contents")


def _without(notes: Notes, *names: str) -> Notes:
    return {name: note for name, note in notes.items() if name not in names}


def _is_listed(at: Cursor) -> bool:
    return isinstance(at.extra, Listing) and at.extra.epoch == at.epoch
