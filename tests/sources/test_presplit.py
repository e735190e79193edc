import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import ConfigError, Loader, Presplit, SampleError, StateError
from tests.support import Calls, flat, through_json, updates

sizes = st.lists(st.integers(1, 30), min_size=1, max_size=4)
options = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 5),
        "micro_batches": st.integers(1, 3),
        "shuffle": st.booleans(),
        "last_batch": st.sampled_from(["short", "pad"]),
    }
)


def build(sizes, **options):
    """Each sample is its global id."""
    shares = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [
        Loader(Presplit(share, sizes), rank=rank, world_size=len(sizes), **options)
        for rank, share in enumerate(shares)
    ]


@given(sizes, options)
def test_unequal_shares_give_every_sample_once_in_equal_steps(sizes, options):
    loaders = build(sizes, **options)
    passes = [[(batch, step, step.mask) for batch, step in loader.steps()] for loader in loaders]
    assert {len(batches) for batches in passes} == {len(loader) for loader in loaders}
    for together in zip(*passes, strict=True):
        assert len({len(batch) for batch, _, _ in together}) == 1
    assert all(np.array_equal(batch, step.ids) for batch, step, _ in flat(passes))
    assert sorted(flat(batch[mask] for batch, _, mask in flat(passes))) == list(range(sum(sizes)))
    weights = sum(step.weights.sum() for _, step, _ in flat(passes))
    assert weights == pytest.approx(len(loaders[0]) // options["micro_batches"])


@given(sizes, options, st.data())
def test_one_state_resumes_every_rank(sizes, options, data):
    whole = updates(build(sizes, **options), epochs=2)
    first, second = build(sizes, **options), build(sizes, **options)
    assert whole == [first[0].ids_at(update).tolist() for update in range(len(whole))]
    done = data.draw(st.integers(0, len(whole) - 1))
    updates(first, done, epochs=None)
    assert all(loader.state_dict() == first[0].state_dict() for loader in first)
    for loader in second:
        loader.load_state_dict(through_json(first[0].state_dict()))
    assert updates(second, epochs=2 - second[0].epoch) == whole[done:]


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
