"""Whose turn each place of a mixture is. Any place is found without the earlier ones.

The sources are the leaves of a Huffman tree of their weights. Each **fork** deals the draws that
reach it to its two branches, as evenly as a line is drawn in pixels: of its first n draws, the
lighter branch gets `floor(phase + n * share)`. Over any stretch, a fork is therefore less than one
draw off. A source feels that error by its part of the branch, and in a Huffman tree those parts
fall at least as fast as 1, 1, 1/2, 1/3, 1/5 and so on. Their sum, below 3.36, bounds its error.

What a source is **owed** at the end of a stage sets the phases of the next, so that a source
whose share of each stage is less than one sample still gets its turns. Each fork begins in favour
of the branch that is owed more.
"""

import heapq
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evenfeed.util.arrays import Array, Ids

Weights = tuple[float, ...]

_LARGEST_PHASE = 1 - 2.0**-20


class Stage(NamedTuple):
    """From the place `start` on, the sources are drawn by `weights`, beginning at `counts`."""

    start: int
    weights: Weights
    counts: tuple[int, ...]
    owed: Weights  # This is each source's share of all earlier places, less its count.

    def draws(self, places: Ids) -> tuple[Ids, Ids]:
        """The source at each of these places, and its count there."""
        sources, earlier = _tree(self.weights, self.owed).descend(places - self.start)
        return sources, earlier + np.array(self.counts)[sources]

    def counts_at(self, place: int) -> tuple[int, ...]:
        return self.followed_by(place, self.weights).counts

    def followed_by(self, start: int, weights: Weights) -> "Stage":
        """The stage that takes over from this one at `start`."""
        length = start - self.start
        drawn = _tree(self.weights, self.owed).deal(length)
        counts = np.array(self.counts) + drawn
        owed = np.array(self.owed) + (np.array(self.weights) * length - drawn)
        return Stage(start, weights, tuple(counts.tolist()), tuple(owed.tolist()))


class _Tree(NamedTuple):
    """The first nodes are the sources, and each fork comes after its branches."""

    sources: int
    root: int
    lighter: Ids
    heavier: Ids
    shares: Array  # This is the part of a fork's draws that its lighter branch gets.
    phases: Array

    def descend(self, numbers: Ids) -> tuple[Ids, Ids]:
        """The source of each of these draws, and how many that source has had before it."""
        nodes = np.full(len(numbers), self.root)
        numbers = numbers.copy()
        rows = np.flatnonzero(nodes >= self.sources)
        while len(rows):
            forks = nodes[rows]
            earlier = numbers[rows]
            to_lighter = self._dealt_to_lighter(forks, earlier)
            is_lighter = self._dealt_to_lighter(forks, earlier + 1) > to_lighter
            nodes[rows] = np.where(is_lighter, self.lighter[forks], self.heavier[forks])
            numbers[rows] = np.where(is_lighter, to_lighter, earlier - to_lighter)
            rows = rows[nodes[rows] >= self.sources]
        return nodes, numbers

    def deal(self, count: int) -> Ids:
        """How many of the first `count` draws each source gets."""
        dealt = np.zeros(len(self.shares), np.int64)
        dealt[self.root] = count
        nodes = np.array([self.root])
        while len(forks := nodes[nodes >= self.sources]):
            lighter = self.lighter[forks]
            heavier = self.heavier[forks]
            dealt[lighter] = self._dealt_to_lighter(forks, dealt[forks])
            dealt[heavier] = dealt[forks] - dealt[lighter]
            nodes = np.concatenate([lighter, heavier])
        return dealt[: self.sources]

    def _dealt_to_lighter(self, forks: Ids, counts: Ids) -> Ids:
        # A share is at most a half, so no rounding can deal it two draws at once.
        dealt: Ids = (self.phases[forks] + counts * self.shares[forks]).astype(np.int64)
        return dealt


def in_tree_order(weights: Weights) -> list[int]:
    """The sources that have a weight. Those before any one of them fill only a few branches."""
    tree = _tree(weights, (0.0,) * len(weights))
    sources = []
    waiting = [tree.root]
    while waiting:
        node = waiting.pop()
        if node < tree.sources:
            sources.append(node)
        else:
            waiting += [int(tree.lighter[node]), int(tree.heavier[node])]
    return sources


@lru_cache(maxsize=16)
def _tree(weights: Weights, owed: Weights) -> _Tree:
    """Saved states rely on every bit of this."""
    branches = [(weight, source, owed[source]) for source, weight in enumerate(weights) if weight]
    heapq.heapify(branches)
    nodes = [(0, 0, 0.0, 0.0)] * len(weights)
    while len(branches) > 1:
        lighter_weight, lighter, lighter_owed = heapq.heappop(branches)
        heavier_weight, heavier, heavier_owed = heapq.heappop(branches)
        fork_weight = lighter_weight + heavier_weight
        share = lighter_weight / fork_weight
        # This is a mean and not a sum, since a draw that is sent here seldom reaches a rare source.
        fork_owed = share * lighter_owed + (1 - share) * heavier_owed
        # A debt of more than one draw is paid off over several stages, and not in one burst.
        phase = min(max(0.5 + lighter_owed - fork_owed, 0.0), _LARGEST_PHASE)
        heapq.heappush(branches, (fork_weight, len(nodes), fork_owed))
        nodes.append((lighter, heavier, share, phase))
    [(_, root, _)] = branches
    return _Tree(len(weights), root, *map(np.array, zip(*nodes, strict=True)))
