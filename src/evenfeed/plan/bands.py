"""Where the lanes of a mixture's sources lie across a step, from the first rank to the last.

A lane should stay with its node, or several nodes fetch and decode it. So the rows before it must
be about as many in every step, although each source's count varies by one or two.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evenfeed.plan.turns import Weights, in_tree_order
from evenfeed.util.arrays import Array

# A source with this share is spread over all ranks. Each such source adds to that variation.
_HEAVY_SHARE = 0.1


class Band(NamedTuple):
    start: float = 0.0
    width: float = 1.0


@lru_cache(maxsize=16)
def bands_of(weights: Weights) -> list[Band]:
    """The light sources lie side by side, in an order in which their variations cancel out."""
    light = [source for source in in_tree_order(weights) if weights[source] < _HEAVY_SHARE]
    total = sum(weights[source] for source in light)
    bands = [Band()] * len(weights)
    start = 0.0
    for source in light:
        bands[source] = Band(start, weights[source] / total)
        start += bands[source].width
    return bands


@lru_cache(maxsize=64)
def spread_out(lanes: int) -> Array:
    """Return each lane's place from 0 to 1, such that any run of lanes covers that range evenly."""
    bits = (lanes - 1).bit_length()
    mirrored = [int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(lanes)]
    return np.asarray((np.argsort(np.argsort(mirrored)) + 0.5) / lanes)
