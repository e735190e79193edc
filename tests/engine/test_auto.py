"""`num_workers="auto"`, and the resources that it starts from."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evenfeed import EvenfeedWarning, Loader
from evenfeed.engine import resources
from evenfeed.engine.autotune import Tuner
from tests.support import Calls, flat, lists


def settle(cores, wait_with, gap):
    """The counts that a tuner goes through, if `wait_with(count)` is each batch's wait."""
    tuner, counts = Tuner(cores), [0]
    for _ in range(3000):
        tuner.note(wait_with(tuner.count), gap, 0.25)
        counts += [tuner.count] if tuner.count != counts[-1] else []
    return counts


def test_it_takes_the_workers_that_hide_the_cost_and_no_more():
    assert settle(16, lambda n: max(0.35 / n - 0.1, 0) if n else 0.35, gap=0.1) == [0, 5]
    assert settle(3, lambda n: 0.4 / n - 0.1 if n else 0.4, gap=0.1) == [0, 3]
    assert settle(16, lambda n: 0.001, gap=0.1) == [0]


def test_it_gives_up_workers_that_make_things_slower():
    assert settle(8, lambda n: 0.002 if n else 0.001, gap=0.0001) == [0, 8, 0]


@pytest.mark.parametrize("persistent", [True, False])
def test_more_workers_take_over_in_mid_epoch_with_the_same_batches(persistent):
    dataset = Calls(300, lambda id: (time.sleep(0.004), [id + np.random.rand(), os.getpid()])[1])
    options = {"shuffle": True, "collate_fn": np.array, "persistent_workers": persistent}
    with Loader(dataset, 4, num_workers="auto", **options) as loader:
        rows = np.concatenate(list(loader))
    assert os.getpid() not in rows[:, 1]
    assert len(set(rows[-100:, 1])) <= resources.cores_of_rank()
    assert len(set(rows[:, 1])) > 1 or resources.cores_of_rank() == 1
    expected = Loader(Calls(300, lambda id: id + np.random.rand()), 300, shuffle=True)
    assert [rows[:, 0].tolist()] == lists(expected)


def test_workers_are_not_tried_if_they_would_live_for_less_than_their_start():
    tuner = Tuner(8)
    for _ in range(1000):
        tuner.note(0.01, 0.001, 0.25, life=8)
    assert tuner.count == 0


def test_a_dataset_with_threads_of_its_own_is_not_read_before_the_fork():
    with ThreadPoolExecutor(2) as pool:
        dataset = Calls(200, lambda id: pool.submit(time.sleep, 0.004).result(5) or id)
        with Loader(dataset, 2, num_workers="auto") as loader:
            assert flat(lists(loader)) == list(range(200))
            assert loader.stats().workers > 0


def test_a_thread_pool_that_the_script_has_started_is_never_forked():
    with ThreadPoolExecutor(2) as pool:
        dataset = Calls(200, lambda id: pool.submit(time.sleep, 0.004).result(5) or id)
        assert dataset[0] == 0
        with pytest.warns(EvenfeedWarning, match="stays at 0.*pool has started"):
            assert flat(lists(Loader(dataset, 2, num_workers="auto"))) == list(range(200))
        with Loader(dataset, 2, num_workers="auto", worker_type="thread") as loader:
            assert flat(lists(loader)) == list(range(200))


@pytest.mark.parametrize(
    ("dataset", "options"),
    [(np.arange(8), {}), (Calls(8, int), {"worker_type": "thread"})],
    ids=["array", "threads"],
)
def test_it_starts_without_workers_where_no_later_fork_can_suffer(dataset, options):
    loader = Loader(dataset, 2, num_workers="auto", **options)
    assert (loader.peek().tolist(), loader.stats().workers) == ([0, 1], 0)


def test_a_dataset_that_fails_in_workers_stays_in_the_trainer():
    dataset = Calls(120, lambda _: time.sleep(0.005) or threading.Lock())
    loader = Loader(dataset, 2, collate_fn=list, num_workers="auto")
    with pytest.warns(EvenfeedWarning, match="stays at 0.*trial failed"):
        assert (len(list(loader)), loader.stats().workers) == (60, 0)


def test_what_needs_a_worker_gets_one_from_the_start():
    from evenfeed.torch import DataLoader

    for options in ({"timeout": 30}, {"worker_init_fn": lambda _: None}):
        loader = DataLoader(Calls(4, lambda _: os.getpid()), 2, num_workers="auto", **options)
        assert loader.peek()[0] != os.getpid()
        assert loader.num_workers == resources.cores_of_rank()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


V2 = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/a\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("own", "launchers", "files", "environment", "cores"),
    [
        (64, 64, V2, {}, 64),
        (64, 64, V2, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (16, 16, V2, {"LOCAL_WORLD_SIZE": "4"}, 4),
        (8, 64, V2, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),3"}, 8),
        (
            64,
            64,
            V2 | {"sys/fs/cgroup/job/cpu.max": "1200000 100000"},
            {"LOCAL_WORLD_SIZE": "4"},
            3,
        ),
        (64, 64, V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000"}, {}, 1),
        (64, 64, V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, {}, 64),
    ],
)
def test_a_ranks_cores(tmp_path, monkeypatch, own, launchers, files, environment, cores):
    write(tmp_path, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launchers if pid else own)))
    monkeypatch.setattr(os, "environ", environment)
    assert resources.cores_of_rank(tmp_path) == cores


def test_free_memory_is_within_the_containers_limit_and_counts_its_cache(tmp_path):
    write(tmp_path, V2 | {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable:  800 kB\n"})
    assert resources.free_memory(tmp_path) == 800 * 1024
    limits = {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3500\nshmem 500\n"}
    write(tmp_path / "sys/fs/cgroup/job", limits)
    assert resources.free_memory(tmp_path) == 3500
