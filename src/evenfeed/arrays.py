"""Array types and index arithmetic that every layer uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int64]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

# Below this many bytes, malloc reuses memory well and a copy costs next to nothing.
SMALL = 16 << 10


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def clamp(value: int, most: int) -> int:
    return min(max(value, 0), most)


def starts_of(sizes: Ids) -> Ids:
    """Where each segment begins, when segments of these sizes lie end to end."""
    return np.cumsum(sizes) - sizes


def segment_of(starts: Ids, indices: Ids) -> Ids:
    """Which segment each index is in. An empty segment is never the answer."""
    return np.searchsorted(starts, indices, side="right") - 1


@dataclass(frozen=True, eq=False)
class SegmentMap:
    """Renumbers indices: the segment that begins at `starts[i]` moves to `targets[i]`."""

    starts: Ids
    targets: Ids

    def __call__(self, indices: Ids) -> Ids:
        segments = segment_of(self.starts, indices)
        return self.targets[segments] + indices - self.starts[segments]
