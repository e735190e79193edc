"""Small batches of arrays skip the engine. Nothing that a caller can see may differ."""

import copy
import pickle

import numpy as np
import pytest

from evenfeed import Loader, SampleError
from evenfeed.feeds.shortcut import Shortcut
from tests.support import lists, take


@pytest.fixture
def shortcuts(monkeypatch):
    """The indexes of the batches that took the shortcut."""
    taken = []
    gather = Shortcut.gather

    def noting(self, index):
        batch = gather(self, index)
        taken.extend([] if batch is None else [index])
        return batch

    monkeypatch.setattr(Shortcut, "gather", noting)
    return taken


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"micro_batches": 2, "last_batch": "pad"},
        {"rank": 1, "world_size": 3, "last_batch": "drop"},
    ],
)
def test_batches_and_steps_are_those_of_the_usual_way(shortcuts, options):
    def build():
        return Loader(np.arange(2003), global_batch_size=6, shuffle=True, **options)

    usual = [(batch, step, step.weights) for batch, step in build().steps(epochs=2)]
    assert not shortcuts
    loader = build()
    for (expected, step, weights), batch in zip(usual, loader.forever(), strict=False):
        assert batch.tolist() == expected.tolist() == loader.step.ids.tolist()
        assert (loader.step.epoch, loader.step.index) == (step.epoch, step.index)
        assert loader.step.is_last == step.is_last
        assert loader.step.weights.tolist() == weights.tolist()
    assert len(shortcuts) > 0.9 * len(usual)
    assert loader.stats().batches == len(usual)


def test_an_edit_between_two_batches_is_seen(shortcuts):
    data = {"x": np.zeros(40)}
    seen = []
    for batch in Loader(data, 4):
        seen.append(batch["x"][0])
        data["x"] = data["x"] + 1
    assert seen == list(range(10))
    assert shortcuts


def test_a_column_that_has_shrunk_is_an_error():
    data = {"x": np.arange(40)}
    batches = iter(Loader(data, 4))
    take(batches, 3)
    data["x"] = data["x"][:5]
    with pytest.raises(SampleError, match="sample 12"):
        next(batches)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_state_or_a_copy_goes_on_from_the_same_batch(duplicate):
    def build():
        return Loader(np.arange(100), 4, shuffle=True)

    whole = lists(build())
    loader = build()
    batches = iter(loader)
    take(batches, 5)
    state = loader.state_dict()
    twin = duplicate(loader)
    take(batches, 7)
    loader.load_state_dict(state)
    assert lists(loader) == lists(twin) == whole[5:]
