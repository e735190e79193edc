"""Deals a scan's files to its lanes, so that each lane has about the same bytes."""

import heapq

import numpy as np

from evenfeed.plan.blocks import USUAL_LANES, power_of_two_below
from evenfeed.util.arrays import Ids, starts_of

# These decide the lanes and so the order, which saved states rely on. Never change them.
_MOST_EXCESS = 1.05
_LEAST_LANE_BYTES = 256 << 10
_ROWS_OF_A_LANE = 8
_FEWEST_LANES = 4
_LANES_OF_A_MIXTURE = 128


def choose_lanes(sizes: Ids, global_size: int, share: float) -> int:
    """Return the count for files of these sizes, which give that share of each update."""
    # A mixture's light sources have fewer lanes, so that a node has few blocks open in all.
    least = min(max(share * _LANES_OF_A_MIXTURE, _FEWEST_LANES), USUAL_LANES)
    wanted = max(share * global_size / _ROWS_OF_A_LANE, least)
    # A lane without samples could give no rows. One as long as the largest file has a file's end.
    total = int(sizes.sum())
    by_files = min(len(sizes) // 2, total // max(int(sizes.max()), 1))
    most = max(by_files, total // _LEAST_LANE_BYTES)
    return power_of_two_below(min(wanted, most))


class Dealing:
    """Lanes get whole files if that is even enough, and else equal parts of them all end to end."""

    def __init__(self, sizes: Ids, line: Ids, lanes: int) -> None:
        """`line` has the numbers of the files, in the order in which they are laid out."""
        self._line = line
        self._sizes = sizes[line]
        self._lanes = lanes
        self._lane_of_each = _deal_whole(self._sizes, lanes)

    def portions(self, lane: int) -> Ids:
        """Return a row for each of a lane's files: its number, and the lane's bytes of it."""
        sizes = self._sizes
        if self._lane_of_each is not None:
            own = np.flatnonzero(self._lane_of_each == lane)
            return np.column_stack([self._line[own], np.zeros_like(own), sizes[own]])

        total = int(sizes.sum())
        low = total * lane // self._lanes
        high = total * (lane + 1) // self._lanes
        firsts = starts_of(sizes)
        starts = np.clip(low - firsts, 0, sizes)
        stops = np.clip(high - firsts, 0, sizes)
        # An empty file may be a damaged one, so some lane must try to read it.
        has_first = (low <= firsts) & ((firsts < high) | (high == total))
        return np.asarray(
            np.column_stack([self._line, starts, stops])[(starts < stops) | has_first]
        )


def _deal_whole(sizes: Ids, lanes: int) -> Ids | None:
    """The largest file goes first, each to the lane that has least."""
    lane_of_each = np.empty(len(sizes), np.int64)
    loads = [(0, lane) for lane in range(lanes)]
    for file in np.argsort(-sizes, kind="stable").tolist():
        load, lane = loads[0]
        lane_of_each[file] = lane
        heapq.heapreplace(loads, (load + int(sizes[file]), lane))
    is_even = max(loads)[0] <= _MOST_EXCESS * min(loads)[0]
    return lane_of_each if is_even else None
