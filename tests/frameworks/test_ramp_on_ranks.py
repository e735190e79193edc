"""A ramp on real ranks. Each rank runs this module's scenarios."""

import pytest
import torch.distributed as dist
from accelerate import Accelerator

from evenfeed.distributed import consistency
from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of, launch_forked, run_scenarios, shared_folder
from tests.support import flat

RAMP = [(0, 4), (3, 8), (7, 12)]


def prepared_and_resumed():
    def prepared():
        accelerator = Accelerator(cpu=True)
        return accelerator, accelerator.prepare(DataLoader(range(29), global_batch_size=RAMP))

    accelerator, loader = prepared()
    updates = []
    for _ in range(2):
        for batch in loader:
            updates.append(accelerator.gather_for_metrics(batch).tolist())
            if len(updates) == 4:
                accelerator.save_state(shared_folder() / "saved")
    dist.barrier()
    accelerator, loader = prepared()
    accelerator.load_state(shared_folder() / "saved")
    resumed = [accelerator.gather_for_metrics(batch).tolist() for _ in range(2) for batch in loader]
    return updates, resumed


def ramps_differ():
    ramp = [(0, 4), (1000 + dist.get_rank(), 8)]
    loader = DataLoader(range(29), global_batch_size=ramp)
    dist.barrier()
    return error_of(loader.peek)


def scenarios(world_size):
    return [prepared_and_resumed, ramps_differ]


def main():
    consistency.SECONDS_OF_GRACE = 0.5
    run_scenarios(scenarios(2))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch_forked("tests.frameworks.test_ramp_on_ranks", 2, tmp_path_factory.mktemp("ramp"))


def test_accelerate_follows_a_ramp_and_resumes_it(ranks):
    for updates, resumed in ranks["prepared_and_resumed"]:
        assert list(map(len, updates)) == [4, 4, 4, 8, 8, 1, 8, 12, 9]
        assert flat(updates) == [*range(29)] * 2
        assert resumed == updates[4:]


def test_ranks_with_different_ramps_are_told(ranks):
    for error in ranks["ramps_differ"]:
        assert "disagree on global_batch_size" in error
        assert "(1001, 8)" in error
