"""The draws of PyTorch's `SubsetRandomSampler`, and of its `RandomSampler` with settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.plan.order import Order
from evenfeed.plan.permutation import permute
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import Label, derive_key, digest, hash_counters
from evenfeed.plan.sharding import Sharding
from evenfeed.sources.base import LayoutRequest, Source, Wrapper, as_source
from evenfeed.util.arrays import Array, Ids


@dataclass(frozen=True, eq=False)
class Drawn(Source, Wrapper):
    """`count` uniform draws an epoch from `range(length)`, or from `indices` if there are any.

    Without replacement, one shuffle of them all follows another.
    """

    dataset: Any
    length: int
    count: int
    replacement: bool = False
    indices: Ids | None = None

    def __len__(self) -> int:
        return self.count

    def count_ids(self) -> int:
        return len(as_source(self.dataset))

    def column(self, name: str) -> Array:
        return as_source(self.dataset).column(name)

    def layout(self, request: LayoutRequest) -> Layout:
        return Layout(DrawnOrder(self.length, request.seed, True, self), Sharding(), self.count)

    def open(self, order: Order, backend: Backend) -> Reader:
        return as_source(self.dataset).open(order, backend)


@dataclass(frozen=True, eq=False)
class DrawnOrder(Order):
    source: Drawn

    @cached_property
    def name(self) -> str:
        source = self.source
        if source.indices is not None:
            return f"a subset ({digest(source.indices)})"
        return f"{source.count} draws {'with' if source.replacement else 'without'} replacement"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if self.source.replacement:
            words = hash_counters(derive_key(self.seed, epoch, Label.DRAW), positions)
            return (words % np.uint64(self.length)).astype(np.int64)
        rounds, ids = np.divmod(positions, self.length)
        for number in np.unique(rounds).tolist():
            key = derive_key(self.seed, epoch, Label.ORDER, number)
            ids[rounds == number] = permute(ids[rounds == number], self.length, key)
        return ids if self.source.indices is None else self.source.indices[ids]

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        return positions
