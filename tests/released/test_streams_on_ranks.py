"""What `test_streams` checks, on two real ranks."""

import pytest

from tests.distributed.launch import launch
from tests.released import streams
from tests.released.golden import recorded

pytestmark = pytest.mark.xdist_group("distributed")  # One process of pytest's launches the ranks.


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch("tests.released.two_ranks", 2, tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", [str(case) for case in streams.CASES])
def test_batches_and_draws(ranks, name):
    for rank, runs in enumerate(ranks["runs"]):
        batches, _ = runs[name]
        assert batches == recorded("streams.json")[f"rank {rank}"][name]


@pytest.mark.parametrize("name", [str(case) for case in streams.RESUMED])
def test_version_1_states_continue(ranks, name):
    for rank, resumes in enumerate(ranks["resumes"]):
        taken = recorded("stream-states.json.gz")[f"rank {rank}"][name]["taken"]
        assert resumes[name] == recorded("streams.json")[f"rank {rank}"][name][taken:]
