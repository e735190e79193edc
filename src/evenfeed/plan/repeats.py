"""Repeated augmentation: a step holds several copies of fewer samples.

Each step keeps its positions, but uses only the first of them, several times over. So the epoch
keeps its length, and no sample's copies are in two steps, whatever the batch size is.
"""

from dataclasses import dataclass

import numpy as np

from evenfeed.plan.batching import Span
from evenfeed.plan.blocks import LaneSharding
from evenfeed.plan.order import Order, Settled
from evenfeed.util.arrays import Array, Ids, ceil_div


@dataclass(frozen=True, eq=False)
class RepeatedOrder(Order):
    """Position `p * repeats + c` is copy c of the sample at position p of `inner`."""

    inner: Order
    repeats: int

    @property
    def name(self) -> str:
        return f"{self.inner.name}, in {self.repeats} copies"

    @property
    def names_its_data(self) -> bool:  # type: ignore[override]
        return self.inner.names_its_data

    @property
    def as_laid_out(self) -> Order:
        return self.inner

    @property
    def is_costly(self) -> bool:
        return self.inner.is_costly

    @property
    def settled(self) -> Settled:
        return self.inner.settled

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return self.inner.ids(epoch, positions // self.repeats)

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        own, copies = np.divmod(positions, self.repeats)
        draws: Ids = self.inner.draws(own, ids) * self.repeats + copies
        return draws

    def places_across(self, epoch: int, positions: Ids) -> Array | None:
        return self.inner.places_across(epoch, positions // self.repeats)


class RepeatedSharding(LaneSharding):
    """Lists all first copies of a step and then all second ones, which spreads them over ranks."""

    def __init__(self, order: RepeatedOrder) -> None:
        super().__init__(order)
        self._repeats = order.repeats

    def _unsorted_positions(self, span: Span) -> Ids:
        copies, samples = np.divmod(np.arange(span.size), ceil_div(span.size, self._repeats))
        positions: Ids = (span.start + samples) * self._repeats + copies
        return positions
