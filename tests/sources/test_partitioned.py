import os

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DistributedSampler

from evenfeed import ConfigError, Loader, Partitioned, Ranges, Schedule, StateError, Weighted
from evenfeed.plan.permutation import permute_each
from evenfeed.plan.seeds import hash_counters
from evenfeed.torch import DataLoader
from tests.support import Counter, flat, updates

group_sizes = st.lists(st.sampled_from([0, 0, 1, 2, 7, 30, 300]), min_size=1, max_size=12).filter(
    any
)
splits = st.tuples(st.integers(1, 5), st.integers(1, 2))
options = st.fixed_dictionaries(
    {"global_batch_size": st.integers(1, 24), "shuffle": st.booleans(), "seed": st.integers(0, 9)}
)


def numbers(sizes, opened=None):
    """Each sample is its global id."""
    groups = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])

    def open_groups(chosen):
        if opened is not None:
            opened.append(chosen)
        return np.concatenate([groups[group] for group in chosen])

    return Partitioned(open_groups, sizes)


def build(sizes, split, opened=None, **options):
    world_size, micro_batches = split
    options |= {"world_size": world_size, "micro_batches": micro_batches, "uneven": True}
    return [Loader(numbers(sizes, opened), rank=rank, **options) for rank in range(world_size)]


@given(group_sizes, splits, options)
def test_a_rank_opens_once_its_share_and_at_most_two_groups_more(sizes, split, options):
    assume(sum(sizes) < 60 * options["global_batch_size"] or options["global_batch_size"] == 2)
    opened = []
    loaders = build(sizes, split, opened, **options)
    updates(loaders, epochs=2)
    assert opened == [loader.dataset.groups for loader in loaders]
    lane_size = -(-sum(sizes) // options["global_batch_size"])
    share = len(loaders[0].peek()) * split[1] * lane_size
    for groups in opened:
        assert groups == sorted(groups)
        assert sum(sorted(sizes[group] for group in groups)[:-2]) <= share


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda data: data, {"batching": Schedule({"long": 8, "short": 24})}),
        (lambda data: Weighted(data, np.ones(400), 999), {"global_batch_size": 8}),
        (lambda data: Ranges(data, range(1, 400, 5), range(4, 400, 5)), {"global_batch_size": 8}),
    ],
)
def test_a_rank_opens_a_quarter_under_a_schedule_and_inside_wrappers(wrap, options):
    opened = []
    options = {"world_size": 4, "shuffle": True, **options}
    updates([Loader(wrap(numbers([10] * 40, opened)), rank=r, **options) for r in range(4)])
    assert len(opened) == 4
    assert all(len(groups) <= 40 / 4 + 2 for groups in opened)


@pytest.mark.parametrize(
    "options",
    [
        {"global_batch_size": 6},
        {"global_batch_size": 6, "last_batch": "drop"},
        {"batching": Schedule({"long": 4, "short": 6})},
        {"batching": Schedule({"long": 4, "short": 6}), "last_batch": "drop"},
    ],
)
def test_weighted_draws_follow_the_weights(options):
    weights = np.array([1, 0, 9, 2, 2, 30, 0, 0, 1, 5])
    loader = Loader(Weighted(numbers([3, 0, 2, 4, 1]), weights, 17), **options)
    counts = np.bincount(np.hstack([loader.ids_at(update) for update in range(4000)]))
    assert not counts[weights == 0].any()
    expected = weights / weights.sum() * counts.sum()
    assert stats.chisquare(counts[weights > 0], expected[weights > 0]).pvalue > 1e-3


def test_what_would_need_every_group_is_refused():
    with pytest.raises(ConfigError, match="Pass replacement=True"):
        Loader(Weighted(numbers([2, 2]), [1] * 4, 2, replacement=False), 2)
    with pytest.raises(ConfigError, match="Give it to the loader"):
        Ranges(numbers([2, 2]), [0], [3])[0]


@pytest.mark.parametrize("size", [1, 5, 64, 65, 100, 4097])
def test_each_lane_has_a_uniform_permutation_of_its_own(size):
    keys = hash_counters(0, np.arange(200))
    orders = permute_each(np.tile(np.arange(size), 200), size, keys.repeat(size)).reshape(200, size)
    assert (np.sort(orders) == np.arange(size)).all()
    if size > 5:
        assert len(np.unique(orders, axis=0)) == 200
        gaps = np.bincount((np.diff(orders) % size).ravel())[1:]
        assert stats.chisquare(gaps).pvalue > 1e-4


def test_each_rank_opens_about_its_share_of_files_that_hold_whole_episodes(tmp_path):
    sizes = [9, 14, 6, 11, 17, 5, 12, 8]
    for file, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        np.save(tmp_path / f"{file}.npy", rows)
    opens = [[] for _ in range(4)]

    def loader(rank):
        def open_files(files):
            opens[rank] += files
            return np.concatenate([np.load(tmp_path / f"{file}.npy") for file in files])

        return Loader(Partitioned(open_files, sizes), 2, shuffle=True, rank=rank, world_size=4)

    loaders = [loader(rank) for rank in range(4)]
    first, second = flat(updates(loaders)), flat(updates(loaders))
    assert sorted(first) == sorted(second) == list(range(82))
    assert first != second
    assert len(flat(opens)) <= 8 + 3  # only a file at a boundary between ranks is opened twice
    assert all(len(files) == len(set(files)) <= 4 for files in opens)


def test_groups_are_opened_once_and_not_in_workers():
    opens = Counter()
    dataset = Partitioned(lambda _: opens.add() or [os.getpid()] * 8, [3, 5])
    loader = DataLoader(dataset, 2, num_workers=2)
    assert (len(loader), loader.ids_at(1).tolist(), opens.value) == (4, [1, 5], 0)
    assert set(flat(batch.tolist() for batch, _ in loader.steps(3))) == {os.getpid()}
    DataLoader(dataset, 4).peek()
    assert opens.value == 1


def test_a_loader_that_adopts_a_seed_opens_that_seeds_groups():
    options = {"shuffle": True, "rank": 0, "world_size": 2, "global_batch_size": 2}
    source = DataLoader(numbers([4] * 9), seed=11, **options)
    with pytest.warns(UserWarning, match="seed 0"):
        loader = DataLoader(numbers([4] * 9), **options)
    loader.peek()
    loader.load_state_dict(source.state_dict())
    assert [b.tolist() for b in loader] == [b.tolist() for b in source]


def test_filler_comes_from_open_groups_when_a_sampler_drops_a_ranks_only_sample():
    dataset = numbers([1] * 5)
    sampler = DistributedSampler(dataset, 2, 1, shuffle=False, drop_last=True)
    batch, step = next(DataLoader(dataset, 4, sampler=sampler).steps())
    assert (batch.tolist(), step.ids.tolist(), step.mask.any()) == ([4] * 4, [4] * 4, False)


def test_the_global_batch_can_change_only_between_epochs():
    [loader], [wider] = (build([6, 6], (1, 1), global_batch_size=size) for size in (2, 4))
    states = [loader.state_dict() for _ in loader]
    for resize in (False, True):
        with pytest.raises(StateError, match=r"middle of an epoch\. Pass global_batch_size=2"):
            wider.load_state_dict(states[1], resize=resize)
    with pytest.raises(StateError, match="resize=True"):
        wider.load_state_dict(states[-1])
    with pytest.raises(StateError, match="source was 'partitioned in 2 groups"):
        build([5, 7], (1, 1), global_batch_size=2)[0].load_state_dict(states[1])
    wider.load_state_dict(states[-1], resize=True)
    assert sorted(flat(updates([wider]))) == list(range(12))


@pytest.mark.parametrize(
    ("open_groups", "sizes", "match"),
    [
        (lambda _: range(6), [3, 0, 4], r"returned 6 samples for groups \[0, 2\].*promises 7"),
        (lambda _: None, [3], "NoneType is not a dataset"),
        ("data/", [3], "must be a function"),
        (list, [0, 0], "empty"),
        (list, [3, -1], r"group_sizes\[1\] is -1"),
        (list, [1.5], "integer"),
        (list, np.ones((2, 2), int), "list of integers"),
    ],
)
def test_wrong_input_is_named(open_groups, sizes, match):
    with pytest.raises(ConfigError, match=match):
        Loader(Partitioned(open_groups, sizes), 2).peek()
