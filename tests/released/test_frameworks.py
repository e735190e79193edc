"""The frameworks' checkpoints hold the position as the release's did, and those resume."""

import pytest

from tests.released.frameworks import RUNS
from tests.released.golden import recorded, spelled

pytestmark = pytest.mark.xdist_group("frameworks")  # That process has imported them already.


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stores_the_same_position(name, tmp_path):
    released, now = recorded("checkpoints.json")[name], RUNS[name].train(tmp_path)
    assert list(now["stored"]) == list(released["stored"])
    assert now["rest"] == released["rest"]
    if not RUNS[name].stream:  # A stream's state may be written in a later version.
        assert spelled(now["stored"]) == spelled(released["stored"])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_position_resumes(name, tmp_path):
    released = recorded("checkpoints.json")[name]
    RUNS[name].train(tmp_path)  # This writes the framework's own part of the checkpoint.
    assert RUNS[name].resume(tmp_path, released["stored"]) == released["rest"]
