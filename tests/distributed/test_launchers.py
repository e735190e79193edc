"""What launchers other than a plain torchrun tell the ranks, and what outlives their restarts."""

import os

import pytest
import torch.distributed as dist

from evenfeed import EvenfeedWarning, Loader
from evenfeed.distributed.ranks import Ranks
from evenfeed.distributed.store import Store
from evenfeed.engine import resources
from evenfeed.torch import DataLoader
from tests.engine.test_auto import write
from tests.support import flat, lists, run_script

SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
LAUNCHERS = {
    "srun": SRUN,
    "Open MPI": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    "MPICH": {"PMI_RANK": "1", "PMI_SIZE": "2"},
    "MVAPICH": {"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"},
    "mpirun under Slurm": SRUN | {"SLURM_PROCID": "0", "PMI_RANK": "1", "PMI_SIZE": "2"},
}


@pytest.fixture
def environment(request, monkeypatch):
    for name, value in request.param.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("environment", LAUNCHERS.values(), ids=LAUNCHERS, indirect=True)
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_loader_that_is_asked_to_split_follows_slurm_and_mpi(environment, kind):
    assert lists(kind(range(8), 2, distributed=True)) == [[2, 3], [6, 7]]
    with pytest.warns(EvenfeedWarning, match="task 1 of 2.*distributed=False"):
        assert lists(kind(range(8), global_batch_size=4)) == [[2, 3], [6, 7]]
    # The tasks of a sweep are runs of their own.
    for options in ({"batch_size": 4}, {"global_batch_size": 4, "distributed": False}):
        assert flat(lists(kind(range(8), **options))) == list(range(8))


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"},
        SRUN | {"SLURM_PTY_PORT": "1234"},
        SRUN | {"RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["batch script", "shell", "torchrun in srun"],
    indirect=True,
)
def test_a_process_that_is_no_task_of_a_step_reads_everything(environment):
    assert flat(lists(Loader(range(8), global_batch_size=4))) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("environment", [SRUN], indirect=True)
def test_jax_refuses_tasks_that_have_not_joined(environment, tmp_path):
    source = """
        import evenfeed.jax
        assert len(evenfeed.jax.DataLoader(range(8), batch_size=4)) == 2
        try:
            evenfeed.jax.DataLoader(range(8), global_batch_size=4)
        except evenfeed.ConfigError as error:
            print(error)
    """
    assert "jax.distributed.initialize" in run_script(tmp_path, source)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_TASKS_PER_NODE": "8"},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
        {"LOCAL_WORLD_SIZE": "8"},
    ],
    ids=["srun", "mpirun", "torchrun"],
)
def test_a_bound_task_inside_a_script_has_all_its_cores(tmp_path, monkeypatch, variables):
    script, launcher = os.getppid(), 2
    (name,) = variables
    files = {f"proc/{script}/environ": f"A=1\0{name}=8\0", f"proc/{launcher}/environ": "A=1\0"}
    write(tmp_path, files | {f"proc/{script}/stat": f"{script} (run (1).sh) S {launcher} 7"})
    cores = {0: range(12), script: range(12), launcher: range(96)}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cores[pid]))
    monkeypatch.setattr(os, "environ", variables)
    assert resources.cores_of_rank(tmp_path) == 12


@pytest.mark.parametrize("first", [0, 1])
def test_restarted_ranks_meet_without_what_their_last_attempt_left(first):
    server = dist.HashStore()
    for attempt in range(3):
        stores = [Store(server, Ranks(rank, 2)) for rank in range(2)]
        early, late = stores[first], stores[1 - first]
        early.offer("early", f"{attempt}")
        assert early.take(["late"], 0) is None
        assert early.setdefault("seed", f"seed {attempt}") == f"seed {attempt}"
        late.offer("late", f"{attempt}")
        assert late.setdefault("seed", "another") == f"seed {attempt}"
        for store in stores:
            assert store.take(["early", "late"], 1) == [f"{attempt}"] * 2


def test_a_rank_that_the_last_attempt_never_heard_from_follows_the_others():
    server = dist.HashStore()
    Store(server, Ranks(0, 2)).offer("size/0", "old")
    second, first = Store(server, Ranks(1, 2)), Store(server, Ranks(0, 2))
    second.offer("size/1", "new")
    first.offer("size/0", "new")
    for store in (second, first):
        assert store.take(["size/0", "size/1"], 1) == ["new", "new"]
