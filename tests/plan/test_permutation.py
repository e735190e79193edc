import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evenfeed import Loader
from evenfeed.plan.order import IndexOrder
from evenfeed.plan.permutation import permute, permute_ragged
from tests.support import take

# The inputs are fixed, so these tests cannot flake; the bound only has to tell good from bad.
SIGNIFICANCE = 1e-4
SIZES = [100, 4096, 4097, 65_537, 10**6, 10**12]


def ids(size, positions, seed=0, epoch=0):
    return IndexOrder(size, seed, True).ids(epoch, np.asarray(positions, np.int64))


def assert_uniform(counts):
    assert stats.chisquare(np.ravel(counts)).pvalue > SIGNIFICANCE


def assert_independent(first, second, size, bins=10):
    table = np.histogram2d(first, second, bins, [[0, size]] * 2)[0]
    assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("power", range(21))
def test_is_a_bijection_around_every_power_of_two(power):
    for size in {max(2**power - 1, 1), 2**power, 2**power + 1}:
        positions = np.arange(size)
        assert np.array_equal(np.sort(ids(size, positions, seed=power)), positions)


@given(st.integers(1, 2**63 - 1), st.integers(0, 2**64 - 1))
def test_stays_in_range_and_distinct_at_any_size(size, key):
    positions = np.array(sorted({*range(min(size, 200)), *range(max(size - 200, 0), size)}))
    values = permute(positions, size, key).tolist()
    assert len(set(values)) == len(positions)
    assert min(values) >= 0
    assert max(values) < size


@given(st.lists(st.integers(1, 300) | st.just(5000), min_size=1, max_size=5))
def test_ragged_permutations_are_bijections_that_ignore_each_other(sizes):
    def permuted(sizes, keys):
        positions = np.concatenate([np.arange(size) for size in sizes])
        return permute_ragged(positions, np.repeat(sizes, sizes), np.repeat(keys, sizes))

    keys = np.arange(len(sizes), dtype=np.uint64)
    together = np.split(permuted(sizes, keys), np.cumsum(sizes)[:-1])
    for size, key, values in zip(sizes, keys, together, strict=True):
        assert sorted(values) == list(range(size))
        assert np.array_equal(values, permuted([size], [key]))


@pytest.mark.parametrize("size", [3, 10, 50])
def test_a_ragged_permutation_sends_a_position_anywhere_equally(size):
    keys = np.arange(20_000, dtype=np.uint64)
    values = permute_ragged(np.ones(len(keys), np.int64), np.full(len(keys), size), keys)
    assert_uniform(np.bincount(values, minlength=size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_dataset_is_equally_likely(size):
    seen = Counter(tuple(ids(size, range(size), seed)) for seed in range(6000))
    assert_uniform([seen[order] for order in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [100, 4097, 65_537, 10**12])
def test_fixed_positions_get_uniform_and_independent_ids_over_seeds(size):
    first, second, last = np.array([ids(size, [0, 1, size - 1], s) for s in range(1500)]).T
    for column in (first, second, last):
        assert_uniform(np.histogram(column, 20, (0, size))[0])
    assert_independent(first, second, size, bins=5)
    assert_independent(first, last, size, bins=5)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("distance", [1, 2, 64])
def test_neighbours_are_independent(size, distance):
    length = min(size, 20_000)
    orders = np.array([ids(size, range(length), seed) for seed in range(-(-20_000 // length))])
    first, second = orders[:, :-distance].ravel(), orders[:, distance:].ravel()
    if size > 100:  # on a tiny dataset, two ids never being equal is itself a dependence
        assert_independent(first, second, size)
        assert_independent(first % 8, second % 8, 8, bins=8)
    gaps = (second - first) % size - 1
    assert_uniform(np.histogram(gaps, 11, (0, size - 1))[0])


@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.parametrize(
    ("one", "other"), [((0, 0), (1, 0)), ((0, 0), (0, 1)), ((1, 1), (2, 0)), ((1, 2), (2, 1))]
)
def test_seeds_and_epochs_are_independent(size, one, other):
    positions = range(min(size, 20_000))
    assert_independent(ids(size, positions, *one), ids(size, positions, *other), size)


@pytest.mark.parametrize("size", SIZES[1:-1])
def test_ids_are_independent_of_positions(size):
    assert_independent(np.arange(size), ids(size, np.arange(size)), size)


@pytest.mark.parametrize(
    ("size", "seed", "epoch", "expected"),
    [
        (10, 0, 0, [2, 0, 8, 9]),
        (4096, 1, 2, [2091, 300, 3303, 2498]),
        (4097, -1, 0, [1762, 2166, 116, 2600]),
        (65537, 42, 7, [1184, 36750, 21412, 14487]),
        (
            1000000000000,
            18446744073709551616,
            1,
            [97048550936, 609663983701, 675019715021, 808048407386],
        ),
    ],
)
def test_the_order_never_changes(size, seed, epoch, expected):
    """Saved states rely on it."""
    assert ids(size, [0, 1, 2, size - 1], seed, epoch).tolist() == expected


def test_a_rank_works_out_no_more_ids_among_4096_ranks_than_among_8(monkeypatch):
    def ids_worked_out(world_size):
        counts, ids = [], IndexOrder.ids
        with monkeypatch.context() as patch:
            patch.setattr(
                IndexOrder, "ids", lambda s, e, at: counts.append(len(at)) or ids(s, e, at)
            )
            loader = Loader(range(10**12), 32, shuffle=True, rank=7, world_size=world_size)
            loader.seek(len(loader) // 2)
            take(loader, 1000)
        return sum(counts)

    assert 32_000 <= ids_worked_out(4096) <= ids_worked_out(8) + 8192 < 50_000
