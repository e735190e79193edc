"""An order of weighted random draws, each a pure function of (seed, epoch, position)."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evenfeed.plan.hashing import Ids, derive_key, digest, hash_counters, to_uniform
from evenfeed.plan.order import Order


@dataclass(frozen=True, eq=False)
class WeightedOrder(Order):
    weights: NDArray[np.float64]
    count: int
    replacement: bool
    _ranking: dict[int, Ids] = field(default_factory=dict)  # of the latest epoch

    @cached_property
    def source(self) -> str:
        kind = "with" if self.replacement else "without"
        return f"{self.count} weighted draws {kind} replacement ({digest(self.weights)})"

    def ids(self, epoch: int, positions: Ids) -> Ids:
        key = derive_key(self.seed, epoch, "draw")
        if self.replacement:
            return np.searchsorted(
                self._cumulative, to_uniform(hash_counters(key, positions)), "right"
            )
        ranking = self._ranking.get(epoch)
        if ranking is None:
            # A race of exponential clocks, whose rates are the weights, finishes in such an order.
            entrants = np.flatnonzero(self.weights)
            times = -np.log1p(-to_uniform(hash_counters(key, entrants))) / self.weights[entrants]
            ranking = entrants[np.argsort(times, kind="stable")[: self.count]]
            self._ranking.clear()
            self._ranking[epoch] = ranking
        return ranking[positions]

    def draws(self, positions: Ids, ids: Ids) -> Ids:
        return positions

    @cached_property
    def _cumulative(self) -> NDArray[np.float64]:
        sums = np.cumsum(self.weights / self.weights.max())  # scaled, so that it cannot overflow
        return np.asarray(sums / sums[-1])
