"""Lets ranks that each have a sampler of their own take the same number of steps."""

from collections.abc import Sized

from evenfeed.distributed.exchange import Exchange
from evenfeed.errors import warn
from evenfeed.sources.listing import Listing
from evenfeed.sources.sampled import Sampled

SECONDS_TO_WAIT = 60
_MAY_BE_ENDLESS = -1
# To see whether a sampler without a length ends, about as many keys are drawn as there are samples.
_FEWEST_KEYS = 1 << 18
_MOST_KEYS = 1 << 24


class ShareLengths:
    """The ranks tell each other how many items their samplers claim, and how many they gave."""

    def __init__(self, sampled: Sampled, exchange: Exchange) -> None:
        self._sampled = sampled
        self._exchange = exchange
        # This is the longest claim of any rank, as it was when this rank claimed `_own_claim`.
        self.longest_claim = 0
        self._own_claim: int | None = None

    def offer_claim(self) -> None:
        self._exchange.offer("length", self._sampled.length() or 0)

    def take_longest_claim(self, own: int, world_size: int) -> int:
        if own != self._own_claim:
            self.offer_claim()
            claims = self._exchange.take("length", range(world_size), SECONDS_TO_WAIT)
            self._own_claim = own
            self.longest_claim = max(claims or [own])
        return self.longest_claim

    def look_for_end(self, listing: Listing) -> None:
        dataset = self._sampled.dataset
        samples = len(dataset) if isinstance(dataset, Sized) else 0
        keys = min(max(samples + 1, _FEWEST_KEYS), _MOST_KEYS)
        if self._sampled.inner_share is not None:
            # If it repeats that share for ever, the next round must wait for the next `set_epoch`.
            keys = len(self._sampled.inner_share)
        listing.reach(keys, keys)

    def offer_listed(self, listing: Listing) -> None:
        if listing.ended and not listing.count:
            warn(
                "This rank's sampler is empty, so it has nothing to make filler from, and takes no "
                "batches. If the ranks must stay in step, give each at least one sample."
            )
        is_known = listing.ended or (self._sampled.inner_share is not None and listing.count > 0)
        length = listing.count if is_known else _MAY_BE_ENDLESS
        if listing.is_stateful and not listing.ended:
            # Such a sampler is not drawn to its end ahead of time, so its claim has to do.
            length = listing.claimed_length or _MAY_BE_ENDLESS
        self._exchange.offer(f"length {listing.epoch}", length)

    def take_listed(self, epoch: int, world_size: int) -> list[int]:
        """Each rank's items in this epoch. The list is empty if they cannot be known."""
        lengths = self._exchange.take(f"length {epoch}", range(world_size), SECONDS_TO_WAIT)
        if lengths is None:
            warn(
                f"Not every rank has begun epoch {epoch} of this loader, so this one cannot know "
                "how many batches the others take, and goes on alone."
            )
            return []
        return [] if _MAY_BE_ENDLESS in lengths else lengths
