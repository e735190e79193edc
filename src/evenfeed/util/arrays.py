"""Array types and index arithmetic that every layer uses."""

import sys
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


def is_zarr(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("zarr"), "Array", ()))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def clamp(value: int, most: int) -> int:
    return min(max(value, 0), most)


def pieces(length: int, width: int = 1) -> Iterator[slice]:
    """Cuts work on a long array up, so that its temporary arrays stay small."""
    size = _PIECE // width
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def histogram(values: Array, length: int) -> Ids:
    counts = np.zeros(length, np.int64)
    for piece in pieces(len(values)):
        found = np.bincount(values[piece].astype(np.int64))
        counts[: len(found)] += found
    return counts


def index_type(length: int) -> type[np.signedinteger[Any]]:
    """The smaller of the usual types that can index an array of this length."""
    return np.int32 if length <= np.iinfo(np.int32).max else np.int64


def narrowed(table: Array) -> Array:
    """Return integers as little-endian int32, if they all fit that."""
    fits = np.abs(table).max(initial=0) <= np.iinfo(np.int32).max
    return table.astype("<i4") if fits else table


def starts_of(sizes: Ids) -> Ids:
    """Where each segment begins, when segments of these sizes lie end to end."""
    return np.cumsum(sizes) - sizes


def segment_of(starts: Ids, indices: Ids) -> Ids:
    """Which segment each index is in. An empty segment is never the answer."""
    return np.searchsorted(starts, indices, side="right") - 1


def cut_ranges(starts: Ids, stops: Ids, sizes: Ids) -> tuple[Ids, Ids]:
    """Cut ranges where segments of these sizes end. Return each piece's segment and its length.

    Neighbouring pieces of one segment stay together, so that one reader opens it.
    """
    segment_starts = starts_of(sizes)
    first = segment_of(segment_starts, starts)
    last = segment_of(segment_starts, stops - 1)
    counts = np.where(stops > starts, last - first + 1, 0)
    ranges = np.repeat(np.arange(len(starts)), counts)
    segments = first[ranges] + np.arange(len(ranges)) - starts_of(counts)[ranges]
    piece_starts = np.maximum(starts[ranges], segment_starts[segments])
    piece_stops = np.minimum(stops[ranges], segment_starts[segments] + sizes[segments])
    firsts = np.flatnonzero(np.diff(segments, prepend=-1))
    return segments[firsts], np.add.reduceat(piece_stops - piece_starts, firsts)


@dataclass(frozen=True, eq=False)
class SegmentMap:
    """Renumbers indices: the segment that begins at `starts[i]` moves to `targets[i]`."""

    starts: Ids
    targets: Ids

    def __call__(self, indices: Ids) -> Ids:
        segments = segment_of(self.starts, indices)
        return self.targets[segments] + indices - self.starts[segments]
