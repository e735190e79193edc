"""What the release pickled still loads, and gives the same batches."""

import pickle

import pytest

import evenfeed
from tests.released import pickles
from tests.released.golden import recorded


@pytest.mark.parametrize("name", pickles.OBJECTS)
def test_a_pickle_gives_the_same_batches(name):
    value = pickle.loads(pickles.path_of(name).read_bytes())
    assert isinstance(value, getattr(evenfeed, name.partition("-")[0]))
    assert pickles.batches(name, value) == recorded("pickles.json")[name]
