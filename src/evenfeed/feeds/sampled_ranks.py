"""Lets ranks that each have a sampler of their own take the same number of steps."""

from evenfeed.distributed.exchange import Exchange
from evenfeed.errors import ConfigError, warn
from evenfeed.sources.listing import Listing
from evenfeed.sources.sampled import Sampled

SECONDS_TO_WAIT = 60
_MAY_BE_ENDLESS = -1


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

    def offer_listed(self, listing: Listing) -> None:
        length = listing.count if listing.ended else _MAY_BE_ENDLESS
        if listing.is_stateful and not listing.ended:
            # Such a sampler is not drawn to its end ahead of time, so its claim has to do.
            length = self._sampled.length() or _MAY_BE_ENDLESS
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
        if 0 in lengths and max(lengths) > 0:
            raise ConfigError(
                f"The sampler of rank {lengths.index(0)} is empty, so it has nothing to make "
                "filler from. Give every rank at least one sample."
            )
        return [] if _MAY_BE_ENDLESS in lengths else lengths
