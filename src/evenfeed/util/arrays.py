"""Array types and index arithmetic that every layer uses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int64]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

# Below this many bytes, malloc reuses memory well and a copy costs next to nothing.
SMALL = 16 << 10
_PIECE = 1 << 16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def clamp(value: int, most: int) -> int:
    return min(max(value, 0), most)


def pieces(length: int, width: int = 1) -> Iterator[slice]:
    """Cuts work on a long array up, so that its temporary arrays stay small."""
    size = _PIECE // width
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def index_type(length: int) -> type[np.signedinteger[Any]]:
    """The smaller of the usual types that can index an array of this length."""
    return np.int32 if length <= np.iinfo(np.int32).max else np.int64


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
