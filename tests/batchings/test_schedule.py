import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import ConfigError, Loader, Schedule, StateError, Stream, Weighted
from evenfeed.torch import DataLoader
from tests.support import flat, lists, take

SIZES = {128: 8, 256: 4, 512: 2}


def shapes(loader):
    return [(step.spec, step.global_size) for _, step in loader.steps()]


@given(
    st.integers(1, 3000),
    st.lists(st.tuples(st.integers(1, 64), st.floats(0.01, 1)), min_size=1, max_size=6),
)
def test_specs_get_their_share_of_steps_and_only_the_last_is_partial(length, table):
    sizes, probs = zip(*table, strict=True)
    steps = shapes(
        Loader(range(length), batching=Schedule(dict(enumerate(sizes)), probs), shuffle=True)
    )
    assert all(size == sizes[spec] for spec, size in steps[:-1])
    counts = Counter(spec for spec, _ in steps)
    for spec, p in enumerate(probs):
        assert abs(counts[spec] - length * p / np.dot(sizes, probs)) <= 1 + 1e-9


def test_the_transform_sees_the_spec_and_samples_change_theirs_each_epoch():
    loader = Loader(
        range(700),
        batching=Schedule(SIZES),
        shuffle=True,
        transform=lambda id, context: (id, context.spec),
    )
    epochs = []
    for _ in range(2):
        steps = list(loader.steps())
        assert all(set(specs.tolist()) == {step.spec} for (_, specs), step in steps)
        assert {step.spec for _, step in steps[:30]} == set(SIZES)
        epochs.append({id: step.spec for (ids, _), step in steps for id in ids.tolist()})
    assert 200 < sum(epochs[0][id] != epochs[1][id] for id in range(700)) < 600


def test_unshuffled_samples_come_in_order_and_a_drop_loses_only_the_partial_step():
    assert flat(lists(Loader(range(101), batching=Schedule(SIZES)))) == list(range(101))
    kept, dropped = (
        lists(Loader(range(101), batching=Schedule(SIZES), shuffle=True, last_batch=last))
        for last in ("short", "drop")
    )
    assert dropped == kept[:-1]


def test_probs_go_by_spec_and_one_that_never_comes_is_not_held_to_the_ranks():
    schedule = Schedule({"a": 4, "b": 3, "c": 2}, {"c": 3, "b": 0, "a": 1})
    loader = Loader(range(100), batching=schedule, rank=0, world_size=2)
    assert Counter(shapes(loader)) == {("a", 4): 10, ("c", 2): 30}


def test_a_trillion_samples_take_no_memory_at_any_position():
    tracemalloc.start()
    loader = Loader(range(10**12), batching=Schedule(SIZES), shuffle=True, rank=1, world_size=2)
    loader.seek(len(loader) - 700)
    seen = flat(batch[step.mask].tolist() for batch, step in loader.steps())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(seen)) == len(seen) > 700
    assert peak < 4 << 20


def test_weighted_draws_can_be_scheduled():
    drawn = Weighted(range(3), [0, 1, 3], 100)
    seen = flat(lists(Loader(drawn, batching=Schedule(SIZES))))
    assert sorted(seen) == sorted(flat(lists(Loader(drawn, 10))))


@pytest.mark.parametrize(
    "other", [{"global_batch_size": 4}, {"batching": Schedule(SIZES, [1, 1, 2])}]
)
def test_the_batching_changes_only_between_epochs_and_when_asked(other):
    loader, changed = Loader(range(100), batching=Schedule(SIZES)), Loader(range(100), **other)
    batches = iter(loader)
    take(batches, 3)
    with pytest.raises(StateError, match=r"batching was 'Schedule of 3.*middle of an epoch"):
        changed.load_state_dict(loader.state_dict(), resize=True)
    list(batches)
    with pytest.raises(StateError, match=r"batching was 'Schedule.*resize=True"):
        changed.load_state_dict(loader.state_dict())
    changed.load_state_dict(loader.state_dict(), resize=True)
    steps = list(changed.steps())
    assert (steps[0][1].epoch, steps[0][1].update) == (1, len(loader))
    assert flat(lists(batch for batch, _ in steps)) == list(range(100))


def test_a_state_knows_specs_by_value_not_by_address():
    def state(*specs):
        return Loader(range(9), batching=Schedule(dict.fromkeys(specs, 2))).state_dict()

    assert state(object(), (np.int64(3), "a")) == state(object(), (3, "a"))
    assert state(128, 256) != state(128, 257)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ([{}], "must map each spec"),
        ([[4, 8]], "must map each spec"),
        ([{128: 0}], r"global_batch_sizes\[128\] must be"),
        ([SIZES, [1, 2]], "one number for each"),
        ([SIZES, {128: 1, 256: 1, 64: 1}], "one number for each"),
        ([SIZES, [0, 0, 0]], "not all 0"),
        ([SIZES, [1, -1, 1]], "at least 0"),
        ([SIZES, [1, float("nan"), 1]], "finite"),
    ],
)
def test_bad_arguments(arguments, match):
    with pytest.raises(ConfigError, match=match):
        Schedule(*arguments)


def test_a_size_that_the_ranks_do_not_divide_is_refused():
    with pytest.raises(ConfigError, match=r"global_batch_sizes\[512\]=2 .*Use 4, or pass uneven"):
        Loader(range(99), batching=Schedule(SIZES), rank=0, world_size=2, micro_batches=2)


def test_a_stream_is_refused():
    with pytest.raises(ConfigError, match=r"A Stream .*cannot vary in size"):
        DataLoader(Stream(range(9)), batching=Schedule(SIZES))
