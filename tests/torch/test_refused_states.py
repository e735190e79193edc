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


def refusal_of_lhotse():
    from lhotse import CutSet
    from lhotse.dataset import DynamicCutSampler

    with pytest.warns(UserWarning, match="eagerly read"):
        sampler = DynamicCutSampler(CutSet.from_cuts([]), max_cuts=1)
    with pytest.raises(RuntimeError) as caught:
        sampler.state_dict()
    caught.value.args = ("Its words do not matter.",)
    return caught.value


@pytest.mark.parametrize("refusal", [NotImplementedError, refusal_of_lhotse])
def test_one_that_says_that_it_has_no_state_is_iterated_again(refusal):
    first, second = (DataLoader(range(6), 2, sampler=Raising(refusal())) for _ in range(2))
    take(first, 1)
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[0, 5], [3, 1]]


@pytest.mark.parametrize("use", [list, DataLoader.state_dict])
@pytest.mark.parametrize("words", ["CUDA out of memory", "A full disk cannot be checkpointed to"])
def test_any_other_error_is_raised(use, words):
    with pytest.raises(RuntimeError, match=words):
        use(DataLoader(range(6), 2, sampler=Raising(RuntimeError(words))))
