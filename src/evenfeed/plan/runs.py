"""Runs of samples that lie end to end: shares, groups, ranges, episodes."""

import numpy as np

from evenfeed.plan.hashing import Ids


def starts_of(sizes: Ids) -> Ids:
    """Where each of several runs begins, when they lie end to end."""
    return np.cumsum(sizes) - sizes


def run_of(starts: Ids, places: Ids) -> Ids:
    """Which run each place is in. An empty run is never the answer."""
    return np.searchsorted(starts, places, side="right") - 1
