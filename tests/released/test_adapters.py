import json

import pytest

from tests.released.adapters import CASES, FIXTURE

SAVED = json.loads(FIXTURE.read_text())
pytestmark = [
    pytest.mark.xdist_group("frameworks"),  # That process has imported them already.
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


@pytest.mark.parametrize("case", CASES)
def test_a_released_checkpoint_goes_on_as_the_run_that_saved_it_did(case, tmp_path):
    adapter, build = CASES[case]
    adapter.train(build, tmp_path)  # This writes the framework's own part of the checkpoint.
    assert adapter.resume(build, tmp_path, SAVED[case]) == SAVED[case]["rest"]
