"""What the ranks tell each other about their samplers: lengths, seeds, and a digest of the keys."""

import logging
from functools import partial
from typing import Any

from evenfeed.distributed.ranks import group_ranks
from evenfeed.errors import ConfigError, warn
from evenfeed.feed import Feed
from evenfeed.indexed.cutting import ListedSteps
from evenfeed.indexed.listing import Listing
from evenfeed.indexed.samplers import Sampled

_SECONDS_TO_WAIT = 60
_MAY_BE_ENDLESS = -1

_log = logging.getLogger("evenfeed")


class OtherRanks:
    """Ranks share one listing, or each has a sampler that gives only its own share."""

    def __init__(self, sampled: Sampled, feed: Feed) -> None:
        self._sampled = sampled
        self._ranks = feed.ranks
        self._peers = feed.ledger.peers
        self._backend = feed.config.backend
        are_several = feed.ranks.world_size > 1
        self.share_listing = are_several and sampled.own_ranks is None
        self._have_shares = are_several and not self.share_listing and feed.ranks == group_ranks()
        # Those with shorter shares get filler.
        self.are_evened = self._have_shares and feed.config.evens_ranks
        if self._have_shares:
            self._peers.offer("length", sampled.length() or 0)
        elif self.share_listing and sampled.seeds:
            self._peers.offer("seeds", sampled.seeds)

    def begin_epoch(self, steps: ListedSteps) -> None:
        if self.are_evened:
            self._offer_length(steps.listing)
            steps.gather_lengths = partial(self._gather_lengths, steps.listing.epoch)
        elif self.share_listing:
            self._compare_listing(steps)
        elif self._have_shares and not self._sampled.is_uneven_on_purpose:
            self._log_uneven_shares(steps)

    def first_seeds(self, own: dict[str, int]) -> Any:
        """Return the first rank's seeds for the sampler, or None if it does not tell them."""
        self._peers.offer("seeds", own)
        first = self._peers.gather("seeds", 1, _SECONDS_TO_WAIT)
        return first[0] if first else None

    def longest_claim(self, own: int) -> int:
        """Return the largest length that any rank's sampler says it has."""
        self._peers.offer("length", own)
        claims = self._peers.gather("length", self._ranks.world_size, _SECONDS_TO_WAIT)
        return int(max(claims or [own]))

    def _offer_length(self, listing: Listing) -> None:
        if listing.ended and not listing.count:
            warn(
                "This rank's sampler is empty, so it has nothing to make filler from, and takes no "
                "batches. If the ranks must stay in step, give each at least one sample."
            )
        length = _MAY_BE_ENDLESS
        if listing.ended or (self._sampled.inner_share is not None and listing.count > 0):
            length = listing.count
        elif listing.is_stateful and listing.claimed_length:
            # Such a sampler is not drawn to its end ahead of time, so its claim has to do.
            length = listing.claimed_length
        self._peers.offer(f"length {listing.epoch}", length)

    def _gather_lengths(self, epoch: int) -> list[int]:
        """Return each rank's items in this epoch. The list is empty if they cannot be known."""
        lengths = self._peers.gather(f"length {epoch}", self._ranks.world_size, _SECONDS_TO_WAIT)
        if lengths is None:
            warn(
                f"Not every rank has begun epoch {epoch} of this loader, so this one cannot know "
                "how many batches the others take, and goes on alone."
            )
            return []
        return [] if _MAY_BE_ENDLESS in lengths else lengths

    def _log_uneven_shares(self, steps: ListedSteps) -> None:
        claims = self._peers.gather("length", self._ranks.world_size, 0) or []
        counts = sorted({steps.cutting.count_steps(claim) for claim in claims})
        if len(counts) > 1 and not self._sampled.history[1:]:
            _log.warning(
                "The ranks' samplers give from %d to %d batches. If steps end in a collective, as "
                "under DDP, the ranks will hang: pass distributed=True to even them with filler.",
                counts[0],
                counts[-1],
            )

    def _compare_listing(self, steps: ListedSteps) -> None:
        listing = steps.listing
        start = 0 if listing.ended and listing.has_kept(0) else steps.origin.offset
        stop = listing.count if listing.ended else listing.reach(start + 1)
        if self._backend.group.board(self._ranks) is None or not listing.has_kept(start):
            return
        own = listing.digest(start, stop)
        name = f"listing {listing.epoch} {listing.number} {start} {listing.ended}"
        if self._peers.earliest(name, own) != own:
            raise ConfigError(
                "The ranks' samplers give different keys, so splitting them would lose and repeat "
                "samples. Seed the sampler alike on all ranks. If it gives only this rank's share "
                "already, give it `rank` and `num_replicas` attributes, or pass distributed=False."
            )
