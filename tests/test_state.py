import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from evenfeed import Buckets, Loader, Presplit, Schedule, StateError, Stream, TokenBudget, Weighted
from evenfeed.torch import DataLoader
from tests.sources.test_partitioned import numbers
from tests.streams import Stateful
from tests.support import lists, take

FIXTURES = Path(__file__).with_name("fixtures")
OPTIONS = {"dataset": range(100), "global_batch_size": 10, "shuffle": True, "seed": 7}


def saved():
    loader = Loader(**OPTIONS)
    loader.seek(13)
    return loader.state_dict()


def assert_refused(state, match, **options):
    loader = Loader(**OPTIONS | options)
    loader.seek(2)
    with pytest.raises(StateError, match=match):
        loader.load_state_dict(state)
    assert (loader.epoch, loader.index) == (0, 2)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"dataset": range(101)}, "length was 100 and is now 101"),
        ({"seed": 8}, "seed was 7 and is now 8"),
        ({"shuffle": False}, "shuffle was True"),
        ({"global_batch_size": 20}, "global_batch_size was 10.*resize=True"),
        ({"last_batch": "drop"}, "last_batch"),
    ],
)
def test_another_loaders_state_names_the_field(change, match):
    assert_refused(saved(), match, **change)


def test_resize_accepts_only_the_size():
    with pytest.raises(StateError, match="seed"):
        Loader(**OPTIONS | {"seed": 8}).load_state_dict(saved(), resize=True)


@pytest.mark.parametrize("state", [None, [], "state.json", {}, {"_snapshot": 1, "version": 1}])
def test_a_foreign_state_is_refused(state):
    assert_refused(state, "not an evenfeed state")


def test_a_newer_state_is_refused():
    assert_refused({"format": "evenfeed", "version": 3}, "newer evenfeed.*Upgrade")


@pytest.mark.parametrize("key", saved())
def test_any_damage_is_noticed(key):
    state = saved()
    assert_refused({k: v for k, v in state.items() if k != key}, key)
    for value in (None, -1, 10**30, 1.5, "x", [1], np.zeros(2)):
        assert_refused(state | {key: value}, "damaged|another loader|newer|not an evenfeed")


def test_scalars_may_come_back_as_arrays():
    loader = Loader(**OPTIONS)
    loader.load_state_dict({key: np.array(value) for key, value in saved().items()})
    assert loader.state_dict() == saved()


def test_padding_does_not_change_the_state():
    loader = Loader(**OPTIONS, last_batch="pad")
    loader.load_state_dict(saved())
    assert (loader.epoch, loader.index) == (1, 3)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("state-*.json")))
def test_states_of_every_format_version_continue_in_the_same_order(path):
    for case in json.loads(path.read_text()):
        loader = Loader(range(case["length"]), **case["options"])
        loader.load_state_dict(case["state"])
        assert lists(take(loader.forever(), len(case["batches"]))) == case["batches"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("sources-*.json")))
def test_states_of_every_kind_of_source_continue_in_the_same_order(path):
    options = {"shuffle": True, "seed": 5}
    loaders = {
        "presplit": Loader(Presplit(range(9), [4, 9]), 2, rank=1, world_size=2, **options),
        "partitioned": Loader(numbers([50, 0, 7, 73]), 2, **options),
        "short lanes": Loader(numbers([5, 7, 8]), 2, **options),
        "weighted": Loader(Weighted(range(5), [1, 2, 0, 4, 0.5], 20), 3, **options),
        "stream": DataLoader(Stream(Stateful(30), shuffle_buffer=6), 3, **options),
    }
    for name, case in json.loads(path.read_text()).items():
        loaders[name].load_state_dict(case["state"])
        steps = itertools.islice(loaders[name].steps(None), 9)
        assert [batch.tolist() for batch, step in steps if step.mask.any()] == case["batches"]


def variable_loaders():
    lengths = np.arange(30_000) ** 2 % 97
    batchings = {
        "schedule": Schedule({16: 3, (4, "wide"): 2}, [0.3, 0.7]),
        "token budget": TokenBudget(lengths, 200, num_buckets=5, rows_multiple_of=1),
        "buckets": Buckets(lengths % 3, {0: 2, 1: 3, 2: 1}),
    }
    options = {"shuffle": True, "seed": 5}
    return {name: Loader(range(30_000), batching=b, **options) for name, b in batchings.items()}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("batchings-*.json")))
def test_states_of_every_kind_of_batching_continue_in_the_same_order(path):
    cases = json.loads(path.read_text())
    for name, loader in variable_loaders().items():
        loader.load_state_dict(cases[name]["state"])
        steps = take(loader.steps(None), 6)
        assert [[repr(step.spec), batch.tolist()] for batch, step in steps] == cases[name]["steps"]
