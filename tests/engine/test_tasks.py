"""How many batches travel together. Results state their own times, so no clock is read."""

import pytest

from evenfeed.engine.base import Made, Result, WorkerOptions
from evenfeed.engine.tasks import TaskSizer


def settled_sizer(batch_bytes, batch_seconds, worker_type="process"):
    options = WorkerOptions(range(4), 1, worker_type, None, None, None, None, None, {})
    sizer = TaskSizer(options)
    settle(sizer, batch_bytes, batch_seconds)
    return sizer


def settle(sizer, batch_bytes, batch_seconds, results=20):
    for _ in range(results):
        jobs = sizer.jobs_per_task
        sizer.learn(Result([Made("batch")] * jobs, None, jobs * batch_seconds, jobs * batch_bytes))


@pytest.mark.parametrize("batch_seconds", [1e-3, 1e-4, 1e-6])
def test_faster_workers_do_not_fill_memory_with_small_batches(batch_seconds):
    sizer = settled_sizer(50_000, batch_seconds)
    assert sizer.jobs_per_task > 1
    assert sizer.tasks * sizer.jobs_per_task * 50_000 <= 16 << 20


@pytest.mark.parametrize("batch_bytes", [50_000, 200_000])
def test_a_slow_moment_brings_in_no_slots_for_later_tasks_to_fill(batch_bytes):
    sizer = settled_sizer(batch_bytes, 1e-6)
    tasks_while_fast = sizer.tasks
    settle(sizer, batch_bytes, 1.0)
    assert (sizer.jobs_per_task, sizer.tasks) == (1, tasks_while_fast)


@pytest.mark.parametrize("seconds_at_first", [1e-6, 1.0])
def test_batches_that_stay_slow_get_eight_tasks_for_each_worker(seconds_at_first):
    sizer = settled_sizer(200_000, seconds_at_first)
    settle(sizer, 200_000, 1.0, results=40)
    assert sizer.tasks == 32


@pytest.mark.parametrize(
    ("batch_bytes", "worker_type", "jobs"),
    [(1_000, "process", 64), (200_000, "process", 16), (50_000, "ray", 64)],
)
def test_cheap_batches_share_a_message(batch_bytes, worker_type, jobs):
    assert settled_sizer(batch_bytes, 1e-6, worker_type).jobs_per_task == jobs
