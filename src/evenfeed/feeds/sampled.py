"""The feed for a sampler that evenfeed does not know: it is iterated once an epoch, right here."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, Self

from evenfeed.config import Config
from evenfeed.distributed.consistency import PassFacts, Place
from evenfeed.distributed.exchange import Exchange
from evenfeed.distributed.ranks import group_ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.feeds import sampled_state
from evenfeed.feeds.base import EpochEnded
from evenfeed.feeds.indexed import IndexedFeed
from evenfeed.feeds.sampled_epoch import Cutting, SampledEpoch, check_options
from evenfeed.feeds.sampled_ranks import SECONDS_TO_WAIT, ShareLengths
from evenfeed.feeds.sampled_state import History
from evenfeed.fetch.generators import global_generators
from evenfeed.fetch.key_fetcher import KeyFetcher
from evenfeed.fetch.reader import Reader
from evenfeed.plan.plan import BatchRecord, PlanPosition
from evenfeed.sources.listing import Listing
from evenfeed.sources.sampled import Sampled
from evenfeed.state import POSITION_FIELDS, Notes, State, kept_or_dropped, read_notes, seal, unseal
from evenfeed.util.arrays import Ids

# A sampler that claims more is endless in effect.
_MOST_ITEMS_AT_ONCE = 1 << 28


class SampledFeed(IndexedFeed[KeyFetcher]):
    """The sampler's order is kept. Ranks share one listing, or each has a sampler of its own."""

    def __init__(self, sampled: Sampled, config: Config) -> None:
        check_options(sampled, config)
        super().__init__(config.split_among(sampled.own_ranks) if sampled.own_ranks else config)
        self.sampled = sampled
        self.has_state_per_rank = sampled.own_ranks is not None
        self._reader()
        self._epoch: SampledEpoch | None = None
        self._was_read = False
        self._history: History = []
        # Updates are numbered from this place.
        self._known = PlanPosition()
        self._listing_seeds: dict[str, int] | None = None
        self._loaded_between_epochs: Notes | None = None
        self._exchange = Exchange(sampled.name, self.config.description)
        self._shares = ShareLengths(sampled, self._exchange)
        self._announce()

    def __getstate__(self) -> dict[str, Any]:
        # An epoch is left out of pickles, since each Step refers to it. A loader's copy needs it.
        return {**super().__getstate__(), "_epoch": self._epoch and vars(self._epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_epoch"] is not None:
            self._epoch = object.__new__(SampledEpoch)
            vars(self._epoch).update(state["_epoch"])

    def fork(self) -> Self:
        feed = super().fork()
        vars(feed)["_history"] = list(self._history)
        return feed

    def reconfigure(self, config: Config) -> None:
        super().reconfigure(config)
        self._epoch = None

    def plan(self) -> NoReturn:
        raise TypeError("A loader with a sampler of its own has no ids known ahead.")

    def describe(self) -> str:
        return f"a {type(self.sampled.sampler).__name__}"

    def rows(self) -> int:
        if self.sampled.yields_batches:
            return int(getattr(self.sampled.sampler, "batch_size", None) or 1)
        return super().rows()

    def count_batches(self) -> int:
        length = self.sampled.length()
        if length is None:
            raise TypeError(f"A {type(self.sampled.sampler).__name__} has no length.")
        if self._evens():
            length = self._longest_length(length)
        return self._cutting().count_steps(length) * self.config.micro_batches

    def ends_with_filler_alone(self) -> bool:
        items = self.sampled.length() or 0
        among, size, drops = self._cutting()
        return not drops and 0 < items % size <= among.rank * size // among.world_size

    def is_at_last_batch(self) -> bool:
        return self.current_epoch().is_last(self.position.index, looks_ahead=False)

    # Batches

    def begin_pass(self) -> None:
        self._announce()
        self._consistency.check(self.ranks)
        # As in PyTorch, each pass iterates the sampler anew.
        if self.position.index == 0 and self._was_read:
            self._retire_epoch()
        super().begin_pass()

    def get(self) -> tuple[Any, Any]:
        try:
            return super().get()
        finally:
            self._was_read = True

    def _fetch(self) -> tuple[Any, BatchRecord, dict[int, str]]:
        epoch = self.current_epoch()
        index = self.position.index
        step = index // self.config.micro_batches
        epoch.forget_before(index)
        # The first batch waits for no other rank, so that one rank can take a look alone.
        if self._evens() and epoch.lengths is None and (index or not epoch.has_step(step + 1)):
            epoch.lengths = self._shares.take_listed(epoch.listing.epoch, self.ranks.world_size)
        job = epoch.job(index)
        if job is None:
            self._raise_at_end(epoch)

        length = epoch.listing.claimed_length or math.inf
        fetcher = self._usable_fetcher()
        if fetcher is None:
            fetcher = KeyFetcher(
                self._fetcher_config(), self.split, self._reader(), self._dataset_epochs
            )
            self._start(fetcher, length)
        fetcher.job_at = epoch.job
        is_at_length = epoch.offset(step + 1) >= length
        is_last = epoch.is_last(index, looks_ahead=self.needs_is_last or is_at_length)
        is_last = is_last and epoch.listing.error is None
        record = job[2].record._replace(
            is_last=is_last, global_size=epoch.global_size(step), bookmark=epoch
        )
        return self._make(job, record)

    def batches_of_keys(self) -> Iterator[list[Any]]:
        self.position.move(self.position.epoch, 0)
        epoch = self.current_epoch()
        for index in itertools.count():
            job = epoch.job(index)
            if job is None:
                return
            epoch.forget_before(index)
            yield job[2].keys.tolist()

    def _raise_at_end(self, epoch: SampledEpoch) -> NoReturn:
        error = epoch.listing.error
        if error is None:
            raise EpochEnded
        epoch.listing.error = None
        raise error

    def _reader(self) -> Reader:
        return Reader(self.sampled.dataset, self.config.backend.on_host(), needs_length=False)

    def _cutting(self) -> Cutting:
        if not self.sampled.yields_batches:
            self.config.check_split(
                self.split, self.sampled.name if self.sampled.own_ranks else None
            )
        return Cutting.of(self.sampled, self.config, self.split)

    # Listings

    def current_epoch(self) -> SampledEpoch:
        number = self.position.epoch
        step = self.position.index // self.config.micro_batches
        epoch = self._epoch
        if epoch is not None and epoch.listing.epoch == number and epoch.has_kept(step):
            return epoch
        origin = PlanPosition(number, 0, self._first_update(number))
        self._retire_epoch()
        listing = self._open_listing(number)
        if self._loaded_between_epochs and listing.is_stateful and not listing.reach(1):
            # The sampler has taken the state from the end of its last epoch for a place in this.
            listing = self._open_listing(number)
        self._loaded_between_epochs = None
        if not listing.ended:
            listing.skip_to(step * self._cutting().items_per_step, [])
        return self._begin_epoch(listing, origin)

    def _begin_epoch(self, listing: Listing, origin: PlanPosition) -> SampledEpoch:
        self._cutting()
        self._epoch = SampledEpoch(
            self.sampled, listing, self._fetcher_config(), self.split, origin
        )
        self._known = origin._replace(offset=0, update=self._epoch.update(0))
        self._was_read = False
        if self._evens():
            self._shares.offer_listed(listing)
        elif self.sampled.own_ranks is None and self.ranks.world_size > 1:
            self._compare_listing(self._epoch)
        return self._epoch

    def _retire_epoch(self) -> None:
        if self._epoch is not None:
            self._history.append(sampled_state.history_entry(self._epoch.listing))
        self._epoch = None

    def _open_listing(self, epoch: int, *, is_lazy: bool = False) -> Listing:
        listing = Listing(self.sampled, epoch, self._seeds_for_listing())
        length = listing.claimed_length
        # A sampler's own state must stay near the batches that have been handed out.
        if listing.is_stateful or is_lazy:
            return listing
        if length is not None and length <= _MOST_ITEMS_AT_ONCE:
            listing.reach(length + 1)
        elif self._evens():
            self._shares.look_for_end(listing)
        return listing

    def _seeds_for_listing(self) -> dict[str, int]:
        if self._listing_seeds is not None:
            return self._listing_seeds
        seeds = self.sampled.seeds
        if seeds is not None and not self._has_own_seeds() and self.ranks.world_size > 1:
            self._exchange.offer("seeds", seeds)
            first = self._exchange.take("seeds", [0], SECONDS_TO_WAIT)
            seeds = None if first is None else first[0]
        self._listing_seeds = seeds or {g.name: self.seeds.order for g in global_generators()}
        return self._listing_seeds

    def _has_own_seeds(self) -> bool:
        is_alone = self.reads_all or self.sampled.own_ranks is not None
        return is_alone and self.sampled.seeds is not None

    def _first_update(self, epoch: int) -> int:
        items = self.sampled.length()
        if items is None:
            items = 0 if self._epoch is None else self._epoch.listing.count
        steps = self._cutting().count_steps(max(items, self._shares.longest_claim))
        return max(self._known.update + (epoch - self._known.epoch) * steps, 0)

    # The other ranks

    def _announce(self) -> None:
        self._consistency.announce(self.ranks, self._facts().identity)
        if self._evens():
            self._shares.offer_claim()
        elif self.ranks.world_size > 1 and self.sampled.own_ranks is None and self.sampled.seeds:
            self._exchange.offer("seeds", self.sampled.seeds)

    def _facts(self) -> PassFacts:
        place = Place(self.position.epoch, self.position.index)
        return PassFacts(self._identity() | self.config.dealing, place)

    def _compare_listing(self, epoch: SampledEpoch) -> None:
        listing = epoch.listing
        start = 0 if listing.ended and listing.has_kept(0) else epoch.origin.offset
        stop = listing.count if listing.ended else listing.reach(start + 1)
        own = listing.digest(start, stop) if listing.has_kept(start) else ""
        name = f"listing {listing.epoch} {len(self._history)} {start}"
        if self._consistency.first_value(self.ranks, name, own) != own:
            raise ConfigError(
                "The ranks' samplers give different keys, so splitting them would lose and repeat "
                "samples. Seed the sampler alike on all ranks. If it gives only this rank's share "
                "already, give it `rank` and `num_replicas` attributes, or pass distributed=False."
            )

    def _evens(self) -> bool:
        everyone = group_ranks()
        return self.sampled.evens_ranks and everyone == self.ranks and everyone.world_size > 1

    def _longest_length(self, own: int) -> int:
        epoch = self._epoch
        if not own:
            return 0
        if epoch is not None and epoch.lengths and epoch.listing.epoch == self.position.epoch:
            return max(epoch.lengths)
        return self._shares.take_longest_claim(own, self.ranks.world_size)

    # The position

    def _identity(self) -> State:
        is_sized_here = not self.sampled.yields_batches
        return {
            "source": self.sampled.name,
            "global_batch_size": self.config.step_sizes(self.split)[0] if is_sized_here else 0,
            "last_batch": kept_or_dropped(self.config.last_batch),
        }

    def state(self, after: BatchRecord | None) -> State:
        number = self.position.epoch
        index = self.position.index
        epoch = self._epoch
        if after is not None:
            if not isinstance(after.bookmark, SampledEpoch):
                raise ConfigError("after must be a Step of this loader.")
            number, index, epoch = after.epoch, after.batch_index + 1, after.bookmark
        elif index:
            epoch = self.current_epoch()
        step = index // self.config.micro_batches

        position = PlanPosition(number, 0, self._first_update(number))
        if epoch is not None and step and not epoch.has_step(step):
            position = PlanPosition(number + 1, 0, epoch.update(step))
        elif epoch is not None and step:
            position = PlanPosition(number, epoch.offset(step), epoch.update(step))
        notes = {**self._notes_in(position.epoch), "seeds": self._seeds_for_listing()}
        if epoch is not None and (position.offset or self._was_read):
            size = epoch.cutting.items_per_step
            notes |= sampled_state.save(epoch.listing, self._history, position.offset or None, size)
        elif self._loaded_between_epochs:
            notes = self._loaded_between_epochs | notes
        else:
            notes |= sampled_state.save_unused(self.sampled)
        return seal({**self._identity(), "seed": self.seeds.order, **position._asdict()}, notes)

    def load(self, state: object, *, resize: bool) -> tuple[int, int]:
        mine = {**self._identity(), "seed": self.seeds.order}
        free = {"global_batch_size", "last_batch"} if resize else set()
        free |= {"seed"} if self.config.choose_seed else set()
        fields = unseal(state, mine, POSITION_FIELDS, free)
        position = PlanPosition(*(fields[name] for name in POSITION_FIELDS))
        notes = read_notes(state)
        self.seeds.check(notes)
        is_own = not self._is_another_processes(notes)
        if not is_own and "sampler" in notes and self.sampled.own_ranks:
            raise StateError(
                f"This is the state of rank {notes['process']}'s sampler. Save and load one state "
                "for each rank."
            )
        if is_own:
            self._adopt_seeds(fields["seed"], notes)
            self._listing_seeds = notes["seeds"]
        else:
            notes.pop("sampler", None)
        self._restore_dataset(notes)
        self._restore_epochs(notes, position.epoch)

        self._epoch = None
        self._known = position
        self._history = [tuple(entry) for entry in notes.get("history", [])]
        open_listing = partial(self._open_listing, is_lazy=not self._evens())
        if not position.offset:
            sampled_state.go_on_between_epochs(self.sampled, notes, open_listing)
            self._history += [(notes["listed"], notes["drawn"])] if "listed" in notes else []
            self._loaded_between_epochs = notes
            self.sampled.epochs.take()
            return position.epoch, 0
        if not is_own:
            notes.pop("digest", None)
        listing = sampled_state.go_on_within_epoch(
            self.sampled, notes, position.offset, open_listing, checks=is_own
        )
        if notes["drawn"] < 0 and not listing.is_stateful:
            listing.reach(listing.count + 1)
        self.sampled.epochs.take()
        epoch = self._begin_epoch(listing, position)
        return position.epoch, epoch.first_step * self.config.micro_batches

    def _notes(self) -> Notes:
        notes = super()._notes()
        if self.sampled.own_ranks is not None and self.ranks.world_size > 1:
            notes["process"] = self.ranks.rank
        return notes

    def _is_another_processes(self, notes: Notes) -> bool:
        if self.sampled.own_ranks is None:
            return super()._is_another_processes(notes)
        return bool(notes.get("process", self.ranks.rank) != self.ranks.rank)

    def find(self, update: int) -> tuple[int, int]:
        parts = self.config.micro_batches
        since = update - self._known.update
        if self.sampled.length() is not None:
            epochs, step = divmod(since, max(self.count_batches() // parts, 1))
            return self._known.epoch + epochs, step * parts
        if since < 0:
            raise ConfigError(
                f"Update {update} lies in an earlier epoch of a sampler without a length. Use "
                "set_epoch, or load a saved state."
            )
        return self._known.epoch, since * parts

    def ids_at(self, update: int) -> Ids:
        number, index = self.find(update)
        step = index // self.config.micro_batches
        if number == self.position.epoch and self.sampled.own_ranks is None:
            epoch = self.current_epoch()
            if epoch.has_kept(step):
                return epoch.step_ids(step)
        raise ConfigError(
            "With a sampler of its own, a loader knows only the ids of its current epoch, and "
            "only if all ranks share that sampler. Read step.ids as the batches come."
        )

    def start_epoch(self, epoch: int) -> None:
        if self._was_read:
            self._known = PlanPosition(epoch, 0, self._first_update(epoch))
