import gc

import pytest
from torch.utils import data

from evenfeed.torch import DataLoader
from tests.support import flat, lists, take, wait_until, workers
from tests.torch.infinite import infinite_on


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("taken", [4, 6])
def test_an_infinite_loader_begins_again_on_the_edited_dataset_after_reset(num_workers, taken):
    def train(kind):
        samples = list(range(12))
        loader = infinite_on(kind)(samples, 3, num_workers=num_workers)
        before = lists(take(loader.iterator, taken))
        samples[:] = range(100, 112)
        loader.reset()
        return before + lists(loader) + lists(loader)

    assert train(DataLoader) == train(data.DataLoader)


def test_an_infinite_loader_that_shuffles_resumes_and_leaves_no_workers():
    def build():
        return infinite_on(DataLoader)(range(12), 3, shuffle=True, num_workers=1)

    others = set(workers())
    loader, resumed = build(), build()
    first = lists(loader)
    begun = lists(take(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    rest = lists(take(loader, 2))
    assert lists(take(resumed, 2)) == rest
    assert sorted(flat(first)) == sorted(flat(begun + rest)) == list(range(12))
    assert first != begun + rest

    del loader, resumed
    gc.collect()
    wait_until(lambda: set(workers()) <= others)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_state_from_after_a_reset_resumes(num_workers):
    def build():
        return infinite_on(DataLoader)(range(12), 3, shuffle=True, num_workers=num_workers)

    loader, resumed = build(), build()
    list(loader)
    loader.reset()
    begun = lists(take(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    rest = lists(take(loader, 2))
    assert lists(take(resumed, 2)) == rest
    assert sorted(flat(begun + rest)) == list(range(12))
