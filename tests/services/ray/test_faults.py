"""Lost actors and nodes change no batch, and nothing that goes wrong ends in a hang."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from evenfeed import ConfigError, EvenfeedWarning, Loader, Stream, WorkerError
from examples.local_ray import add_node
from tests.support import ROOT, Calls, flat, is_gone, lists, real_rows, take, wait_until

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore:Worker . of rank 0 (was lost|made no progress)"),
]
RAY = {"worker_type": "ray"}


def with_pid(sample, context):
    """The batches are too large for Ray to send inline, so some are lost with their node."""
    time.sleep(0.005)
    return np.full(8000, sample + context.rng.random()), os.getpid()


def build(kind, **options):
    data = Stream(range(400), shuffle_buffer=8) if kind == "stream" else range(400)
    return Loader(data, 4, shuffle=True, transform=with_pid, num_workers=2, **options)


def local_batches(kind):
    with build(kind) as loader:
        return [values[:, -1].tolist() for values, _ in loader]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_killed_actors(kind):
    batches = []
    with build(kind, **RAY) as loader:
        for index, (values, pids) in enumerate(loader):
            batches.append(values[:, -1].tolist())
            if index in (10, 55):
                os.kill(pids[0], signal.SIGKILL)
        assert loader.stats().replaced_workers == 2
    assert batches == local_batches(kind)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_killed_node(cluster, kind):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node = add_node(cluster, num_cpus=2)
    options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=True)}
    batches = []
    with build(kind, worker_options=options, **RAY) as loader:
        for index, (values, _) in enumerate(loader):
            batches.append(values[:, -1].tolist())
            if index == 20:
                cluster.remove_node(node, allow_graceful=False)
        assert loader.stats().replaced_workers == 2
    assert batches == local_batches(kind)


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_sample_that_crashes_or_hangs_its_actor_is_skipped(fault):
    def sample(id):
        if id == 13:
            os._exit(1) if fault == "crash" else time.sleep(600)
        return id

    options = {"on_error": "skip", "timeout": 1 if fault == "hang" else None}
    with (
        Loader(Calls(24, sample), 4, num_workers=1, **options, **RAY) as loader,
        pytest.warns(EvenfeedWarning, match="sample 13"),
    ):
        assert real_rows(loader) == [id for id in range(24) if id != 13]


def test_actors_that_find_no_place_are_an_error(monkeypatch):
    monkeypatch.setattr("evenfeed.engine.ray.pool.SECONDS_TO_PLACE", 1)
    loader = Loader(range(8), 2, num_workers=2, worker_options={"resources": {"tape": 1}}, **RAY)
    with pytest.raises(WorkerError, match=r"no place for 2 .* 1 tape, and 0 of the cluster's 0"):
        loader.peek()


def test_those_that_have_a_place_do_the_work_of_the_others(monkeypatch):
    with Loader(range(8), 2, num_workers=2, worker_options={"num_cpus": 4}, **RAY) as loader:
        assert flat(lists(loader)) == list(range(8))
        monkeypatch.setattr("evenfeed.engine.ray.pool.SECONDS_TO_PLACE", 0)
        with pytest.warns(EvenfeedWarning, match="no place for 1 "):
            assert flat(lists(take(loader.forever(), 12))) == list(range(8)) * 3


def test_what_cannot_reach_an_actor_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"refused these worker_options.*cores"):
        Loader(range(8), 2, num_workers=1, worker_options={"cores": 1}, **RAY).peek()
    lock = threading.Lock()
    with pytest.raises(WorkerError, match=r"cannot be sent to Ray workers.*lock"):
        Loader(Calls(8, lambda id: lock.locked()), 2, num_workers=1, **RAY).peek()
    mapped = np.memmap(tmp_path / "gone", np.uint8, "w+", shape=8)
    (tmp_path / "gone").unlink()
    with pytest.raises(WorkerError, match=r"could not load the dataset.*gone"):
        Loader(mapped, 2, num_workers=1, **RAY).peek()


def test_actors_end_with_a_loader_that_is_dropped():
    [pid] = Loader(Calls(8, lambda id: os.getpid()), 1, num_workers=1, **RAY).peek()
    wait_until(lambda: is_gone(pid))


def test_the_collector_may_free_a_loader_in_rays_own_thread():
    import ray

    loader = Loader(Calls(8, lambda id: os.getpid()), 1, num_workers=1, **RAY)
    [pid] = loader.peek()
    gc.disable()
    try:
        cycle = [loader]
        cycle.append(cycle)
        del loader, cycle
        collected = threading.Event()
        call = ray.remote(num_cpus=0)(lambda: time.sleep(0.2)).remote()
        call.future().add_done_callback(lambda _: (gc.collect(), collected.set()))
        assert collected.wait(20)
    finally:
        gc.enable()
    wait_until(lambda: is_gone(pid))


TRAINER = """
import os, signal, sys, ray, evenfeed

class Pids:
    def __len__(self):
        return 100

    def __getitem__(self, id):
        return os.getpid()

def show_error():
    try:
        list(loader)
    except evenfeed.EvenfeedError as error:
        print(error, ray.is_initialized(), flush=True)

loader = evenfeed.Loader(Pids(), 1, num_workers=1, worker_type="ray")
show_error()
ray.init(sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
loader.peek()
ray.shutdown()
show_error()
ray.init(sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
print(loader.peek()[0], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_no_cluster_is_started_unasked_and_actors_end_with_a_killed_trainer(cluster):
    command = [sys.executable, "-c", TRAINER, cluster.address]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert run.returncode == -signal.SIGKILL, run.stderr
    before, after, pid = run.stdout.splitlines()
    assert before.endswith("Call ray.init() before the first batch. False")
    assert after.startswith("Ray was shut down")
    assert after.endswith("False")
    wait_until(lambda: is_gone(int(pid)))
