"""Datasets with a length give what the release gave, and save the same states."""

import pytest

from tests.released import map_style
from tests.released.golden import recorded, spelled
from tests.released.map_style import DRAWS, MICRO_BATCHES, ORDERS


@pytest.mark.parametrize("name", DRAWS)
def test_draws(name):
    assert DRAWS[name]() == recorded("draws.json")[name]


@pytest.mark.parametrize("name", ORDERS)
def test_batches_and_filler(name):
    assert map_style.batches(map_style.on_ranks(name)) == recorded("batches.json")[name]


@pytest.mark.parametrize("name", ORDERS)
def test_every_rank_saves_the_same_states(name):
    for loader in map_style.on_ranks(name):
        assert spelled(map_style.states(loader)) == spelled(recorded("states.json")[name])


@pytest.mark.parametrize("name", ORDERS)
def test_saved_states_continue(name):
    for taken, state in recorded("states.json")[name].items():
        loaders = map_style.on_ranks(name)
        for loader in loaders:
            loader.load_state_dict(state)
        start = int(taken) // MICRO_BATCHES * MICRO_BATCHES  # A state counts only whole updates.
        rest = map_style.batches(loaders, epochs=2 - state["epoch"])
        assert rest == recorded("batches.json")[name][start:]
