"""The tables behind weighted draws. They are built in pieces, to keep the peak memory low."""

from collections.abc import Callable

import numpy as np

from evenfeed.util.arrays import Array, Ids, ceil_div, index_type, pieces

# One running sum is kept for this many weights, and a search adds those up again.
_STRIDE = 16
_KEY_RANGES = 64
_KEYS_TO_SAMPLE = 1 << 14


class CumulativeShares:
    """Searches the running sums of weights, scaled so that they end at 1.

    The sums are added one by one in a fixed order, because a saved run relies on every bit of them.
    """

    def __init__(self, weights: Array, renumber: Callable[[Ids], Ids] | None = None) -> None:
        """`renumber` gives the index in `weights` of each place, if they are in another order."""
        self._weights = weights
        self._renumber = renumber
        # Dividing by this keeps the sums from overflowing.
        self._largest = weights.max()
        self._sums = np.zeros(ceil_div(len(weights), _STRIDE) + 1)
        for piece in pieces(len(self._sums) - 1, _STRIDE):
            scaled = self._scaled(np.arange(piece.start * _STRIDE, piece.stop * _STRIDE))
            scaled[0] += self._sums[piece.start]
            self._sums[1:][piece] = np.cumsum(scaled)[_STRIDE - 1 :: _STRIDE]
        self._total = self._sums[-1]
        self._shares = self._sums[1:] / self._total

    def search(self, shares: Array, *, inclusive: bool) -> Ids:
        """How many of the running shares are below each of these, or equal if `inclusive`."""
        shares = np.asarray(shares)
        strides = np.searchsorted(self._shares, shares, "right" if inclusive else "left")
        first = strides * _STRIDE
        scaled = self._scaled(first[..., None] + np.arange(_STRIDE))
        scaled[..., 0] += self._sums[strides]
        running = np.cumsum(scaled, -1) / self._total
        is_passed = running <= shares[..., None] if inclusive else running < shares[..., None]
        return np.asarray(np.minimum(first + is_passed.sum(-1), len(self._weights)))

    def _scaled(self, places: Ids) -> Array:
        """Places past the end have no weight."""
        inside = np.minimum(places, len(self._weights) - 1)
        ids = inside if self._renumber is None else self._renumber(inside)
        return np.where(places == inside, self._weights[ids] / self._largest, 0)


def rank_by_weight(weights: Array, count: int, uniform: Callable[[Ids], Array]) -> Array:
    """The ids of `count` draws without replacement. `uniform` gives a random number for each id.

    This is Efraimidis-Spirakis sampling: sort by exponential variates over the weights. Only a
    byte is kept of each key, which names its range, and the ranges are sorted one at a time.
    """

    def keys_of(ids: Ids) -> Array:
        return np.asarray(-np.log1p(-uniform(ids)) / weights[ids])

    def candidates(piece: slice) -> Ids:
        return np.asarray(np.flatnonzero(weights[piece]) + piece.start)

    step = max(int(np.count_nonzero(weights)) // _KEYS_TO_SAMPLE, 1)
    sampled = [keys_of(candidates(piece)[::step]) for piece in pieces(len(weights))]
    sample = np.sort(np.concatenate(sampled))
    bounds = sample[_KEYS_TO_SAMPLE // _KEY_RANGES :: _KEYS_TO_SAMPLE // _KEY_RANGES]

    no_range = np.iinfo(np.uint8).max
    ranges = np.full(len(weights), no_range, np.uint8)
    for piece in pieces(len(weights)):
        ids = candidates(piece)
        ranges[ids] = np.searchsorted(bounds[: no_range - 1], keys_of(ids))

    ranking = np.empty(count, index_type(len(weights)))
    done = 0
    for number in range(no_range):
        found = [np.flatnonzero(ranges[p] == number) + p.start for p in pieces(len(weights))]
        ids = np.concatenate(found)
        ranked = ids[np.argsort(keys_of(ids), kind="stable")[: count - done]]
        ranking[done : done + len(ranked)] = ranked
        done += len(ranked)
        if done == count:
            break
    return ranking
