"""A copy of a loader goes on where the loader was, and leaves that one alone."""

import copy
import pickle

import pytest

from evenfeed import Loader, Stream
from evenfeed.torch import DataLoader
from tests.support import lists, take
from tests.torch import samplers

COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda loader: pickle.loads(pickle.dumps(loader)),
}
LOADERS = {
    "plain": lambda **options: Loader(range(100), 10, shuffle=True, **options),
    "torch": lambda **options: DataLoader(range(100), 10, shuffle=True, seed=0, **options),
    "listed": lambda **options: DataLoader(
        range(100), 10, sampler=samplers.FromGlobals(100, "numpy"), **options
    ),
    "stream": lambda **options: Loader(Stream(range(100)), 10, shuffle=True, **options),
}
pytestmark = [
    pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS),
    pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS),
    pytest.mark.filterwarnings("ignore:The stream has no state"),
]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_copy_in_mid_epoch_gives_the_rest(build, copier, num_workers):
    with build(num_workers=num_workers) as loader:
        batches = iter(loader)
        take(batches, 3)
        with copier(loader) as twin:
            assert (twin.epoch, twin.index) == (0, 3)
            rest = lists(twin)
            following = lists(twin)
        assert (len(rest), loader.index) == (7, 3)
        assert [lists(batches), lists(loader)] == [rest, following]


def test_a_copy_after_a_look_gives_the_whole_epoch(build, copier):
    loader = build()
    next(iter(loader))
    whole = lists(copier(loader))
    assert len(whole) == 10
    assert whole == lists(loader)
