"""The compact tables give the very draws of the plain formulas, which saved runs rely on."""

import tracemalloc

import numpy as np
import pytest

from evenfeed import Buckets, Loader, TokenBudget, Weighted
from evenfeed.plan.weights import CumulativeShares, rank_by_weight


def some_weights(length):
    rng = np.random.default_rng(length)
    weights = rng.lognormal(sigma=4, size=length) * (rng.random(length) < 0.7)
    weights[length // 3 : length // 2] = 0
    weights[-1 if length % 2 else 0] = 1
    return weights


LENGTHS = [1, 15, 16, 17, 1000, 65_536, 200_001]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_equals_one_in_all_running_sums(length, side):
    weights = some_weights(length)
    sums = np.cumsum(weights / weights.max())
    shares = sums / sums[-1]
    points = np.concatenate([[0], shares, np.nextafter(shares, 0)])
    found = CumulativeShares(weights).search(points, inclusive=side == "right")
    assert np.array_equal(found, np.searchsorted(shares, points, side))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("has_ties", [False, True])
def test_a_ranking_equals_one_stable_sort(length, has_ties):
    weights = some_weights(length)
    uniform = np.random.default_rng(0).random(length)
    if has_ties:
        weights, uniform = np.sign(weights), np.floor(uniform * 10) / 10
    ids = np.flatnonzero(weights)
    expected = ids[np.argsort(-np.log1p(-uniform[ids]) / weights[ids], kind="stable")]
    for count in (1, len(ids) // 2 + 1, len(ids)):
        assert np.array_equal(rank_by_weight(weights, count, uniform.take), expected[:count])


COUNT = 4_000_000
PLANS = {
    "TokenBudget": lambda x: Loader(range(COUNT), batching=TokenBudget(x, 8192), shuffle=True),
    "Buckets": lambda x: Loader(
        range(COUNT), batching=Buckets(x, dict.fromkeys(range(1, 500), 8)), shuffle=True
    ),
    "with replacement": lambda x: Loader(Weighted(range(COUNT), x, COUNT), 8),
    "without": lambda x: Loader(Weighted(range(COUNT), x, COUNT, replacement=False), 8),
}


@pytest.mark.parametrize(
    ("name", "most"),
    [("TokenBudget", 9), ("Buckets", 9), ("with replacement", 11), ("without", 16)],
)
def test_planning_takes_a_few_bytes_a_sample(name, most):
    values = np.random.default_rng(0).integers(1, 500, COUNT)
    tracemalloc.start()
    try:
        PLANS[name](values).peek()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / COUNT < most
