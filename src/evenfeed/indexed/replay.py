"""Saves the place in a sampler's iteration, and brings a new sampler back to it.

No sample is read for that. A sampler with a state is given it. Any other is iterated again. In both
cases a digest tells whether it gives the same keys.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from evenfeed.errors import StateError, warn
from evenfeed.indexed.listing import ITEMS_IN_DIGEST, Listing
from evenfeed.indexed.samplers import ALL, Iteration, Sampled, refuses_state
from evenfeed.state import Notes
from evenfeed.util.encoding import from_text, has_state, to_text

NOTES = ("listed", "drawn", "history", "epoch_changes", "digest", "contents", "sampler", "keys")
_LONGEST_HISTORY = 2000


def save(sampled: Sampled, listing: Listing, offset: int | None, step_items: int) -> Notes:
    """`offset` is None once the listing's epoch is over."""
    notes: Notes = {"listed": listing.epoch}
    end = listing.count if offset is None else min(offset, listing.count)
    # A rank that is down to filler needs some keys for that, and so iterates again.
    has_place = listing.is_stateful and (offset is None or offset < listing.count)
    if has_place and (state := listing.state_at(end)) is not None:
        notes["sampler"] = to_text(state, "sampler")
        notes["keys"] = 0 if offset is None else listing.key_number(offset)

    if "sampler" in notes and offset is not None:
        items = (offset, listing.reach(offset + step_items))
        notes["contents"] = listing.contents(*items)
    elif listing.ended and listing.has_kept(0):
        items = (0, listing.count)
    else:
        items = (max(end - ITEMS_IN_DIGEST, listing.first), end)
    if items[0] <= items[1] and listing.has_kept(items[0]):
        notes["digest"] = [*items, listing.digest(*items)]

    notes["drawn"] = ALL if listing.ended else listing.count
    runs = _as_runs(sampled.history[: listing.number])
    if len(runs) <= _LONGEST_HISTORY:
        notes["history"] = runs
    if listing.epoch_changes:
        notes["epoch_changes"] = listing.epoch_changes
    return notes


def save_idle(sampled: Sampled) -> Notes:
    """Return the state of a sampler that is between two iterations."""
    states = []
    if has_state(sampled.sampler):
        try:
            # Some samplers have a state only once they have been iterated.
            with contextlib.suppress(AttributeError):
                states = [sampled.sampler.state_dict(), None]
        except RuntimeError as error:
            if not refuses_state(error):
                raise
    return {"sampler": to_text(states, "sampler")} if states else {}


def go_on_within_epoch(
    sampled: Sampled, notes: Notes, offset: int, seeds: Mapping[str, int]
) -> Listing:
    """Return a listing whose items from `offset` on are those that the saved one had."""
    if "sampler" in notes and (listing := _from_own_state(sampled, notes, offset, seeds)):
        return listing
    # A sampler whose state leads to the wrong place may still repeat its epoch from the start.
    listing = _repeat(sampled, notes, offset, seeds)
    if not _has_digest(listing, notes):
        raise StateError(
            "The sampler gives other keys than when this state was saved, so samples would be lost "
            "and repeated. Build it with the same data, arguments and seed, or give it a "
            "state_dict that holds its order. To go on regardless, start an epoch with set_epoch. "
            "If its own state knows what is left, pass load_state_dict(state, compare=False)."
        )
    return listing


def go_on_between_epochs(sampled: Sampled, notes: Notes, seeds: Mapping[str, int]) -> None:
    """A sampler may carry a generator from epoch to epoch, which must be where it was."""
    if "sampler" in notes and has_state(sampled.sampler):
        state, _ = from_text(notes["sampler"])
        if state is not None:
            with sampled.epochs.while_sampler_runs():
                sampled.sampler.load_state_dict(state)
    elif "listed" in notes:
        listing = _repeat(sampled, notes, None, seeds)
        if "history" not in notes and not _has_digest(listing, notes):
            warn(
                "The state does not reach back to the sampler's first epoch, so the next epochs "
                "have other orders than without this resume. No sample is lost. Give the sampler "
                "state_dict and load_state_dict, or seed it by its epoch."
            )
        _draw_as_before(listing, notes["drawn"])


def restore_history(sampled: Sampled, notes: Notes, *, is_over: bool) -> None:
    """The next state must lead through the saved run's iterations, and not through the attempts."""
    sampled.history[:] = _iterations_in(notes)
    if is_over and "listed" in notes:
        sampled.history.append(Iteration(notes["listed"], notes["drawn"]))


def _from_own_state(
    sampled: Sampled, notes: Notes, offset: int, seeds: Mapping[str, int]
) -> Listing | None:
    listing = Listing(sampled, notes["listed"], seeds, from_text(notes["sampler"]))
    start, stop, _ = notes.get("digest", (offset, offset, None))
    # Version 0.2.0 has a digest of all items, if its workers had drawn them all.
    is_of_all = start < offset
    left = stop - offset
    has_as_many = listing.reach(left + is_of_all) == left
    if has_as_many and (is_of_all or _has_digest(listing, notes, offset)):
        listing.renumber(offset, notes["keys"])
        return listing
    # Some states hold a seed or an epoch, but not the place within it.
    listing.skip_to(start)
    return listing if _has_digest(listing, notes) else None


def _repeat(
    sampled: Sampled, notes: Notes, offset: int | None, seeds: Mapping[str, int]
) -> Listing:
    """Return the saved iteration again. `offset` is None if its epoch is over."""

    def iterate(epoch: int) -> Listing:
        if not sampled.spans_epochs:
            sampled.epochs.tell(epoch, unless_edited=True)
        return Listing(sampled, epoch, seeds)

    def attempt() -> Listing:
        listing = iterate(notes["listed"])
        changes = notes.get("epoch_changes", [])
        start, stop, _ = notes.get("digest", (offset or 0, 0, None))
        # The digest's items stay, since a listing keeps its last ones.
        listing.skip_to(stop if 0 < stop - start <= ITEMS_IN_DIGEST else start, changes)
        return listing

    listing = attempt()
    history = _iterations_in(notes)
    is_unchecked = offset is None and "digest" not in notes
    if not history or (_has_digest(listing, notes) and not is_unchecked):
        return listing
    # Its order may depend on its earlier iterations, of which that attempt was the first.
    _draw_as_before(listing, history[0].drawn)
    for epoch, drawn in history[1:]:
        _draw_as_before(iterate(epoch), drawn)
    return attempt()


def _draw_as_before(listing: Listing, drawn: int) -> None:
    listing.skip_to(2**63 if drawn == ALL else drawn)


def _has_digest(listing: Listing, notes: Notes, first: int = 0) -> bool:
    """The listing begins at the item `first` of the saved one."""
    if "digest" not in notes:
        return True
    start, stop, digest = notes["digest"]
    items = (start - first, stop - first)
    if listing.reach(items[1]) < items[1] or not listing.has_kept(items[0]):
        return False
    if "contents" in notes and listing.contents(*items) != notes["contents"]:
        return False
    return bool(listing.digest(*items) == digest)


def _as_runs(history: list[Iteration]) -> list[list[int]]:
    """A run is an epoch, the items drawn, and how many epochs in a row had as many."""
    runs: list[list[int]] = []
    for epoch, drawn in history:
        if runs and (runs[-1][0] + runs[-1][2], runs[-1][1]) == (epoch, drawn):
            runs[-1][2] += 1
        else:
            runs.append([epoch, drawn, 1])
    return runs


def _iterations_in(notes: Mapping[str, Any]) -> list[Iteration]:
    history = []
    for first, drawn, *count in notes.get("history", []):
        # Version 0.2.0 has no count.
        epochs = range(first, first + max(count, default=1))
        history += [Iteration(epoch, drawn) for epoch in epochs]
    return history
