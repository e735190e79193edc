import json

import pytest

from tests.released.version_2 import FIXTURE, LOADERS
from tests.support import lists


@pytest.mark.filterwarnings("ignore:The stream has no state")
@pytest.mark.parametrize("name", LOADERS)
def test_a_state_with_notes_continues_with_the_same_samples_and_draws(name):
    saved = json.loads(FIXTURE.read_text())[name]
    loader = LOADERS[name]()
    loader.load_state_dict(saved["state"])
    assert lists(loader) + lists(loader) == saved["rest"]
