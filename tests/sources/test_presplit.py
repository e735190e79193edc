import numpy as np
import pytest

from evenfeed import (
    ConfigError,
    Loader,
    Partitioned,
    Presplit,
    SampleError,
    StateError,
    Stream,
    Weighted,
)
from tests.support import Calls, flat, updates


def build(sizes, **options):
    """Each sample is its global id."""
    shares = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [
        Loader(Presplit(share, sizes), rank=rank, world_size=len(sizes), **options)
        for rank, share in enumerate(shares)
    ]


def test_a_resize_leaves_each_sample_seen_once():
    first, second = (build([11, 4], batch_size=size, shuffle=True) for size in (3, 2))
    seen = updates(first, 1)
    for loader in second:
        loader.load_state_dict(first[0].state_dict(), resize=True)
    assert sorted(flat(seen + updates(second))) == list(range(15))


def test_dropping_stops_with_the_smallest_share():
    assert updates(build([7, 4], batch_size=2, last_batch="drop")) == [[0, 1, 7, 8], [2, 3, 9, 10]]


def test_other_shares_refuse_the_state():
    state = build([6, 6], global_batch_size=6)[0].state_dict()
    for sizes in ([4, 4, 4], [5, 7]):
        with pytest.raises(StateError, match="same number of ranks, with the same shares"):
            build(sizes, global_batch_size=6)[0].load_state_dict(state)


def test_errors_and_augmentation_use_global_ids():
    loader = Loader(Presplit(Calls(3, lambda i: 1 / (i - 1)), [5, 3]), 1, rank=1, world_size=2)
    with pytest.raises(SampleError, match="sample 6 "):
        list(loader)
    noise = updates(build([2, 2], batch_size=2, transform=lambda *_: np.random.rand()))
    assert len(set(flat(noise))) == 4


@pytest.mark.parametrize(
    ("sizes", "match"),
    [
        (None, r"sizes=\[...\].*init_process_group"),
        ([3], "1 sizes, but there are 2"),
        ([4, 3], "give rank 0 4 samples, but its dataset has 3"),
        ([3, 0], "share of rank 1 is empty"),
        ([3, -1], "at least 0"),
        (3, "must be a list"),
    ],
)
def test_wrong_sizes_are_named(sizes, match):
    with pytest.raises(ConfigError, match=match):
        len(Loader(Presplit(range(3), sizes), 2, rank=0, world_size=2))


def test_it_asks_for_the_ranks_of_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = Loader(Presplit({"x": np.arange(2)}, [5, 2]), 2)
    assert "a share of 2 samples" in repr(loader)
    assert (len(loader), loader.peek()["x"].tolist()) == (3, [0, 1])


def test_each_rank_draws_from_its_own_share_by_its_own_weights():
    shares = [Weighted(range(2), [1, 3], 4000), Weighted(range(2), [1, 3], 4000)]
    loaders = [
        Loader(Presplit(share, [4000] * 2), 4000, rank=rank, world_size=2)
        for rank, share in enumerate(shares)
    ]
    first, second = (loader.peek() for loader in loaders)
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    # The ranks' draws are independent, so 3 in 8 of them differ.
    assert (first != second).mean() == pytest.approx(3 / 8, abs=0.03)
    with pytest.raises(ConfigError, match=r"Read step\.ids on each rank"):
        loaders[0].ids_at(0)


@pytest.mark.parametrize(
    ("share", "match"),
    [
        (Partitioned(lambda _: range(3), [3]), "without Presplit"),
        (Weighted(Partitioned(lambda _: range(3), [3]), [1] * 3, 3), "without Presplit"),
        (Presplit(range(3)), "without Presplit"),
        (Stream(range(3)), "presplit=True"),
    ],
)
def test_a_share_that_would_be_split_again_is_refused(share, match):
    with pytest.raises(ConfigError, match=match):
        Loader(Presplit(share), 1)
