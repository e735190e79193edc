"""The padded lengths that waste the fewest tokens."""

import numpy as np

from evenfeed.plan.hashing import Ids
from evenfeed.plan.runs import starts_of


def best_edges(lengths: Ids, counts: Ids, most: int) -> Ids:
    """At most `most` of the ascending `lengths`, each of which `counts` samples have.

    Padding every sample to the next of them gives the smallest total that any choice does.
    """
    if len(lengths) <= most:
        return lengths
    below = np.concatenate([[0], np.cumsum(counts)])  # samples among the first i lengths
    edge = np.concatenate([[0], lengths])
    tokens, choices = edge * below, []  # the least for the first i lengths, so far in one bucket
    for _ in range(most - 1):
        tokens, starts = _with_one_more_bucket(tokens, edge, below)
        choices.append(starts)
    ends = [len(lengths)]
    for starts in reversed(choices):
        ends.append(starts[ends[-1]])
    return edge[np.unique(ends)]


def _with_one_more_bucket(tokens: Ids, edge: Ids, below: Ids) -> tuple[Ids, Ids]:
    """For each end, the least tokens and where the last bucket then starts.

    A later end never has an earlier best start. So each round settles the ends halfway between
    those settled already, and searches only between their starts.
    """
    last = len(tokens) - 1
    least, best = np.zeros_like(tokens), np.zeros_like(tokens)
    for gap in reversed([1 << bit for bit in range(last.bit_length())]):
        ends = np.arange(gap, last + 1, 2 * gap)
        low = best[ends - gap]
        high = np.where(ends + gap <= last, best[np.minimum(ends + gap, last)], last)
        widths = np.minimum(high, ends - 1) - low + 1
        firsts = starts_of(widths)
        start, end = np.arange(widths.sum()) + np.repeat(low - firsts, widths), ends.repeat(widths)
        totals = tokens[start] + edge[end] * (below[end] - below[start])
        least[ends] = np.minimum.reduceat(totals, firsts)
        best[ends] = np.minimum.reduceat(np.where(totals == least[end], start, last), firsts)
    return least, best
