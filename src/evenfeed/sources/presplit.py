"""A dataset that the caller has split already."""

import itertools
from collections.abc import Iterable
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.options import counts
from evenfeed.ranks import Ranks, group_store, store_key

_exchanges = itertools.count()


class Presplit:
    """This rank's share of a dataset, which is then never split again.

    Filler evens the ranks' steps out. Sample ids number all shares end to end, in rank order.

    Args:
        local_dataset: This rank's samples: anything that `Loader` takes.
        sizes: The length of every rank's share. If None, the ranks tell each other through the
            process group, and must all make their `Presplit`s in the same order.
    """

    # No __getitem__, so that a loader which would split it again fails instead.
    _if_wrapped = "To select samples, wrap the share inside it instead."

    def __init__(self, local_dataset: Any, sizes: Iterable[int] | None = None) -> None:
        self.dataset = local_dataset
        self.sizes = None if sizes is None else tuple(counts("sizes", sizes).tolist())
        self._exchange = next(_exchanges) if sizes is None else None

    def __len__(self) -> int:
        """The length of this rank's share."""
        return len(self.dataset)

    def __repr__(self) -> str:
        return f"Presplit({self.dataset!r}, sizes={self.sizes})"


def offer_size(source: Presplit, ranks: Ranks, length: int) -> None:
    """Tell the other ranks without waiting, so that none has to wait for this one's first batch."""
    store = group_store() if source.sizes is None and ranks.world_size > 1 else None
    if store is not None:
        store.set(_key(source, ranks.world_size, ranks.rank), str(length))


def find_sizes(source: Presplit, ranks: Ranks, length: int) -> tuple[int, ...]:
    sizes = _exchange(source, ranks, length) if source.sizes is None else source.sizes
    if len(sizes) != ranks.world_size:
        raise ConfigError(
            f"Presplit got {len(sizes)} sizes, but there are {ranks.world_size} rank(s). List one "
            "size for each rank of the data-parallel group."
        )
    if sizes[ranks.rank] != length:
        raise ConfigError(
            f"Presplit's sizes give rank {ranks.rank} {sizes[ranks.rank]} samples, but its dataset "
            f"has {length}. Correct sizes, or build a new Presplit if the dataset has changed."
        )
    if 0 in sizes:
        raise ConfigError(
            f"The share of rank {sizes.index(0)} is empty, so it has nothing to make filler from. "
            "Give every rank at least one sample."
        )
    return sizes


def _exchange(source: Presplit, ranks: Ranks, length: int) -> tuple[int, ...]:
    if ranks.world_size == 1:
        return (length,)
    store = group_store()
    if store is None:
        raise ConfigError(
            "Presplit needs the length of every rank's share. Pass sizes=[...], or call "
            "torch.distributed.init_process_group before using the loader."
        )
    offer_size(source, ranks, length)
    keys = [_key(source, ranks.world_size, rank) for rank in range(ranks.world_size)]
    try:
        store.wait(keys)
    except RuntimeError as error:
        raise ConfigError(
            "Not every rank told the length of its share before the process group's timeout. "
            "Build each Presplit and its loader on all ranks, in one order, or pass sizes=[...]."
        ) from error
    return tuple(int(store.get(key)) for key in keys)


def _key(source: Presplit, world_size: int, rank: int) -> str:
    return store_key("presplit", source._exchange, world_size, rank)
