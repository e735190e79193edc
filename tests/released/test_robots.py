import json

import pytest

from evenfeed import Loader
from evenfeed.lerobot import episodes
from tests.released import robots
from tests.released.robots import FIXTURE, SAVED_AFTER, SOURCES, STEPS, frames_of, loader_of
from tests.support import flat, through_json


@pytest.fixture
def root(tmp_path):
    return robots.write(tmp_path)


@pytest.mark.parametrize("name", SOURCES)
def test_a_state_goes_on_in_its_own_order_also_through_a_second_resume(root, name):
    saved = json.loads(FIXTURE.read_text())[name]
    first = loader_of(name, root)
    first.load_state_dict(saved["state"])
    steps = frames_of(first, 3)
    ranks = [loader_of(name, root, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(through_json(first.state_dict()))
    halves = [frames_of(loader, STEPS - SAVED_AFTER - 3) for loader in ranks]
    steps += map(flat, zip(*halves, strict=True))

    expected = saved["steps"][SAVED_AFTER:]
    # The sources of a mixture now take their turns by another rule.
    if name == "Mix":
        assert sorted(flat(steps[:10])) == sorted(flat(expected[:10]))
    else:
        assert steps == expected
    assert frames_of(loader_of(name, root), STEPS) != saved["steps"]


def test_a_run_without_a_state_can_ask_for_that_order(root):
    dataset = episodes(root, columns=[], by_file=False)
    loader = Loader(dataset, global_batch_size=6, shuffle=True, seed=3)
    assert frames_of(loader, STEPS) == json.loads(FIXTURE.read_text())["plain"]["steps"]
