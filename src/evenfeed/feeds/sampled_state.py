"""Saves the place in a sampler's iteration, and brings a new sampler back to it.

No sample is read for that. A sampler with a state is given it. Any other is iterated again, and a
digest tells whether it has given the same keys.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from evenfeed.errors import StateError
from evenfeed.sources.listing import Listing
from evenfeed.sources.sampled import Sampled
from evenfeed.state import Notes
from evenfeed.util.encoding import from_text, has_state, to_text

_LONGEST_HISTORY = 2000
_ALL = -1

# This has an epoch and a count of drawn items for each earlier iteration of the sampler.
History = list[tuple[int, int]]
OpenListing = Callable[[int], Listing]


def history_entry(listing: Listing) -> tuple[int, int]:
    return listing.epoch, _ALL if listing.ended else listing.count


def save(listing: Listing, history: History, offset: int | None, step_items: int) -> Notes:
    """`offset` is None once the listing's epoch is over."""
    notes: Notes = {"listed": listing.epoch, "drawn": history_entry(listing)[1]}
    if len(history) <= _LONGEST_HISTORY:
        notes["history"] = history
    if listing.epoch_changes:
        notes["epoch_changes"] = listing.epoch_changes
    if listing.ended and listing.has_kept(0):
        notes["digest"] = [0, listing.count, listing.digest(0, listing.count)]
    elif offset is not None and listing.has_kept(offset):
        start = min(offset, listing.count)
        stop = listing.reach(start + step_items)
        notes["digest"] = [start, stop, listing.digest(start, stop)]
    # A rank that is down to filler needs some keys for that, and so iterates again.
    if listing.is_stateful and (offset is None or offset < listing.count):
        state = listing.state() if offset is None else listing.state_at(offset)
        if state is not None:
            notes["sampler"] = to_text(state, "sampler")
            notes["keys"] = 0 if offset is None else listing.key_number(offset)
    return notes


def save_unused(sampled: Sampled) -> Notes:
    if not has_state(sampled.sampler):
        return {}
    # Some samplers have a state only once they have been iterated.
    with contextlib.suppress(AttributeError):
        return {"sampler": to_text([sampled.state(), None], "sampler")}
    return {}


def go_on_within_epoch(
    sampled: Sampled, notes: Notes, offset: int, open_listing: OpenListing, *, checks: bool
) -> Listing:
    """A listing whose items from `offset` on are those that the saved one had."""
    if "sampler" in notes:
        return _from_own_state(sampled, notes, offset, open_listing)
    listing, is_same = _repeat(notes, offset, open_listing, checks=checks)
    if not is_same:
        raise StateError(
            "The sampler gives other keys than when this state was saved, so samples would be lost "
            "and repeated. Build it with the same data, arguments and seed, or give it state_dict "
            "and load_state_dict. To go on regardless, start an epoch with set_epoch."
        )
    return listing


def go_on_between_epochs(sampled: Sampled, notes: Notes, open_listing: OpenListing) -> None:
    """A sampler may carry a generator from epoch to epoch, which must be where it was."""
    if "sampler" in notes and has_state(sampled.sampler):
        _load(sampled, notes)
    elif "listed" in notes:
        listing, _ = _repeat(notes, 0, open_listing, checks=True, is_over=True)
        _draw_as_before(listing, notes["drawn"])


def _from_own_state(
    sampled: Sampled, notes: Notes, offset: int, open_listing: OpenListing
) -> Listing:
    def restored() -> Listing:
        state = _load(sampled, notes)
        listing = open_listing(notes["listed"])
        listing.go_on_from(offset, state)
        listing.number_keys_from(notes["keys"])
        return listing

    listing = restored()
    start, stop, _ = notes["digest"]
    if start == offset and _has_digest(listing, notes):
        return listing
    if start < offset and listing.reach(stop + 1) == stop:
        return restored()
    # Some states hold a seed or an epoch, but not the place within it.
    _load(sampled, notes)
    listing = open_listing(notes["listed"])
    listing.skip_to(start, [])
    # If that does not give the same keys either, the sampler is not repeatable, and knows best.
    return listing if _has_digest(listing, notes) else restored()


def _load(sampled: Sampled, notes: Notes) -> list[Any]:
    state: list[Any] = from_text(notes["sampler"])
    sampler: Any = sampled.sampler
    if state[0] is not None and has_state(sampler):
        sampler.load_state_dict(state[0])
    return state


def _repeat(
    notes: Notes, offset: int, open_listing: OpenListing, *, checks: bool, is_over: bool = False
) -> tuple[Listing, bool]:
    """The saved iteration again, and whether it has the same keys."""

    def attempt() -> tuple[Listing, bool]:
        listing = open_listing(notes["listed"])
        start = notes["digest"][0] if "digest" in notes else offset
        listing.skip_to(min(start, offset), notes.get("epoch_changes", []))
        if "digest" not in notes:
            return listing, not is_over
        return listing, not checks or _has_digest(listing, notes)

    listing, is_same = attempt()
    history = notes.get("history", [])
    if is_same or not history:
        return listing, is_same
    # Its order may depend on its earlier iterations, of which that attempt was the first.
    _draw_as_before(listing, history[0][1])
    for epoch, drawn in history[1:]:
        _draw_as_before(open_listing(epoch), drawn)
    return attempt()


def _draw_as_before(listing: Listing, drawn: int) -> None:
    listing.skip_to(2**63 if drawn == _ALL else drawn, [])


def _has_digest(listing: Listing, notes: Notes) -> bool:
    start, stop, digest = notes["digest"]
    with contextlib.suppress(IndexError):
        return bool(listing.reach(stop) == stop and listing.digest(start, stop) == digest)
    return False
