"""The frameworks' checkpoints hold the position as the release's did, and those resume."""

import json

import pytest

from tests.released.frameworks import FIXTURE_OF_0_2, MIXTURE_RUNS, RUNS, stream
from tests.released.golden import recorded, spelled

pytestmark = pytest.mark.xdist_group("frameworks")  # That process has imported them already.


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stores_the_same_position(name, tmp_path):
    released, now = recorded("checkpoints.json")[name], RUNS[name].train(tmp_path)
    assert list(now["stored"]) == list(released["stored"])
    assert now["rest"] == released["rest"]
    if RUNS[name].data is not stream:  # A stream's state may be written in a later version.
        assert spelled(now["stored"]) == spelled(released["stored"])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_position_resumes(name, tmp_path):
    RUNS[name].train(tmp_path)  # This writes the framework's own part of the checkpoint.
    for release in (recorded("checkpoints.json"), json.loads(FIXTURE_OF_0_2.read_text())):
        assert RUNS[name].resume(tmp_path, release[name]["stored"]) == release[name]["rest"]


@pytest.mark.parametrize("name", MIXTURE_RUNS)
def test_each_source_of_a_stored_mixture_goes_on_as_it_would_have(name, tmp_path):
    released = json.loads(FIXTURE_OF_0_2.read_text())[name]
    MIXTURE_RUNS[name].train(tmp_path)
    rest = MIXTURE_RUNS[name].resume(tmp_path, released["stored"])
    assert len(rest) == len(released["rest"])
    for source in range(8):
        now, then = ([x for x in run if x // 100 == source] for run in (rest, released["rest"]))
        assert now[: len(then)] == then[: len(now)]
