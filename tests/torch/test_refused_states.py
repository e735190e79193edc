"""A sampler whose `state_dict` raises."""

import pytest

from evenfeed.torch import DataLoader
from tests.support import lists, take


class Raising:
    def __init__(self, error):
        self.error = error

    def __iter__(self):
        yield from (4, 2, 0, 5, 3, 1)

    def state_dict(self):
        raise self.error

    def load_state_dict(self, state):
        raise AssertionError("There was no state to load.")


@pytest.mark.parametrize(
    "error", [NotImplementedError(), RuntimeError("Eager CutSets cannot be checkpointed")]
)
def test_one_that_says_that_it_has_no_state_is_iterated_again(error):
    first, second = (DataLoader(range(6), 2, sampler=Raising(error)) for _ in range(2))
    take(first, 1)
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[0, 5], [3, 1]]


@pytest.mark.parametrize("use", [list, DataLoader.state_dict])
def test_any_other_error_is_raised(use):
    with pytest.raises(RuntimeError, match="out of memory"):
        use(DataLoader(range(6), 2, sampler=Raising(RuntimeError("CUDA out of memory"))))
