"""A dataset that the caller has split already."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from evenfeed.distributed.peers import Peers
from evenfeed.distributed.ranks import Ranks, group_ranks
from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.plan.sharding import Split
from evenfeed.plan.shares import NestedShareOrder, ShareOrder, ShareSharding
from evenfeed.sources.base import Indexed, LayoutRequest, Source, Wrapper, as_source
from evenfeed.util import checks
from evenfeed.util.arrays import Array

_exchanges = itertools.count()


class Presplit(Source, Wrapper):
    """This rank's share of a dataset, which is then never split again.

    Filler evens the ranks' steps out. Sample ids number all shares end to end, in rank order.
    Around a `Weighted` or files, sample i of rank r has the id `i * world_size + r` instead.

    Args:
        local_dataset: This rank's samples: a dataset, a `Ranges` or a `Weighted`.
        sizes: The length of every rank's share, which for a `Weighted` is its draws. If None, the
            ranks tell each other through the process group, and must all make their `Presplit`s
            in the same order.

    Examples:
        >>> import evenfeed
        >>> share = evenfeed.Presplit([30, 40], sizes=[3, 2])
        >>> loader = evenfeed.Loader(share, batch_size=1, rank=1, world_size=2)
        >>> [step.mask.tolist() for batch, step in loader.steps()]
        [[True], [True], [False]]
    """

    splits_ranks = True
    wrapping_advice = "Put the Presplit outermost, and wrap the share inside it."

    def __init__(self, local_dataset: Any, sizes: Iterable[int] | None = None) -> None:
        self.dataset = local_dataset
        self.sizes = None if sizes is None else tuple(checks.counts("sizes", sizes).tolist())
        self._exchange = next(_exchanges) if sizes is None else None

    def __len__(self) -> int:
        """The length of this rank's share."""
        return len(as_source(self.dataset))

    def __repr__(self) -> str:
        return f"Presplit({self.dataset!r}, sizes={self.sizes})"

    def data_length(self) -> int:
        return as_source(self.dataset).data_length()

    def announce(self, ranks: Ranks, *, are_given: bool) -> bool:
        share = as_source(self.dataset)
        if share.splits_ranks:
            raise ConfigError(
                f"The {type(self.dataset).__name__} inside this Presplit splits itself among the "
                "ranks, which would be a second split. Give it to the loader without Presplit."
            )
        # Offering the size now means that no rank has to wait for this one's first batch.
        self._offer_share(ranks)
        return are_given and self.sizes is not None

    def column(self, name: str) -> Array:
        raise _has_no_buckets()

    def layout(self, request: LayoutRequest) -> Layout:
        if request.is_keyed:
            raise _has_no_buckets()
        split = request.split
        ranks = Ranks(split.rank, split.world_size)
        told, contents = self._exchange_shares(ranks) if self.sizes is None else (self.sizes, "")
        self._check_sizes(told, ranks)
        sizes = np.array(told, np.int64)
        for size in request.step_sizes:
            split.require_divisible("global_batch_size", size, "Presplit")
        total = int(sizes.sum())
        start = int(sizes[: split.rank].sum())
        order = ShareOrder(total, request.seed, request.shuffle, sizes, start)
        share = as_source(self.dataset)
        if type(share) is not Indexed:
            seed = derive_key(request.seed, Label.SHARE, split.rank)
            local_sizes = tuple(size // split.world_size for size in request.step_sizes)
            alone = LayoutRequest(seed, request.shuffle, Split(), local_sizes, request.drops_last)
            local = share.layout(alone).order
            if local.settings:
                # A state would have to keep every rank's own history.
                raise share.cannot_wrap("Presplit")
            order = NestedShareOrder(
                total, request.seed, request.shuffle, sizes, start, split.rank, local
            )
        return Layout(order, ShareSharding(sizes), total, contents=contents)

    def open(self, order: ShareOrder, backend: Backend) -> Reader:
        local = order.local if isinstance(order, NestedShareOrder) else order
        return as_source(self.dataset).open(local, backend).through(order.local_ids)

    def _check_sizes(self, sizes: tuple[int, ...], ranks: Ranks) -> None:
        if len(sizes) != ranks.world_size:
            raise ConfigError(
                f"Presplit got {len(sizes)} sizes, but there are {ranks.world_size} rank(s). List "
                "one size for each rank of the data-parallel group."
            )
        if sizes[ranks.rank] != len(self):
            raise ConfigError(
                f"Presplit's sizes give rank {ranks.rank} {sizes[ranks.rank]} samples, but its "
                f"dataset has {len(self)}. Correct sizes, or build a new Presplit if the dataset "
                "has changed."
            )
        if 0 in sizes:
            raise ConfigError(
                f"The share of rank {sizes.index(0)} is empty, so it has nothing to make filler "
                "from. Give every rank at least one sample."
            )

    def _contents(self) -> str:
        alone = LayoutRequest(0, True, Split(), (1,), drops_last=False)
        return as_source(self.dataset).layout(alone).contents

    def _offer_share(self, ranks: Ranks) -> None:
        if self.sizes is None and ranks.world_size > 1:
            self._peers(ranks).offer("share", [len(self), self._contents()], ranks.rank)

    def _exchange_shares(self, ranks: Ranks) -> tuple[tuple[int, ...], str]:
        """The length of each rank's share, and the contents of all, so that states are alike."""
        if ranks.world_size == 1:
            return (len(self),), self._contents()
        if group_ranks() is None:
            raise ConfigError(
                "Presplit needs the length of every rank's share. Pass sizes=[...], or call "
                "torch.distributed.init_process_group before using the loader."
            )
        self._offer_share(ranks)
        offers = self._peers(ranks).gather("share", ranks.world_size, seconds=None)
        if offers is None:
            raise ConfigError(
                "Not every rank told the length of its share before the process group's timeout. "
                "Build each Presplit and its loader on all ranks, in one order, or pass "
                "sizes=[...]."
            )
        sizes, contents = zip(*offers, strict=True)
        return sizes, f"{derive_key(*contents):016x}" if any(contents) else ""

    def _peers(self, ranks: Ranks) -> Peers:
        return Peers("presplit", ranks.world_size, number=self._exchange)


def _has_no_buckets() -> ConfigError:
    return ConfigError(
        "Under TokenBudget and Buckets all ranks take the same bucket at each step, and a rank "
        "knows only its own share of a Presplit. Use a Schedule or global_batch_size, or give "
        "every rank the whole data, as files or as a Partitioned."
    )
