"""Workers that die or hang."""

import logging
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest

from evenfeed import EvenfeedWarning, Loader, SampleError, WorkerError
from evenfeed.engine import watchdog
from evenfeed.engine.progress import Stage
from tests.engine.engines import every_pool, every_process
from tests.support import Calls, Many, flat, lists, run_script, take, wait_until, workers

pytestmark = pytest.mark.slow
OPTIONS = {"batch_size": 4, "shuffle": True, "transform": lambda id, _: id + np.random.rand() / 2}
FAULTS = {
    "exited with code 7": lambda: os._exit(7),
    "SIGKILL.*memory": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "signal 15": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "no progress within timeout": lambda: time.sleep(60),
}


def faulty(fault, *ids, once=None, kind=Calls):
    def read(id):
        if id in ids and not (once and once.exists()):
            if once:
                once.touch()
            fault()
        return id

    return kind(40, read)


@pytest.mark.parametrize(
    ("engine", "how"),
    [*(("fork", how) for how in FAULTS), ("spawn", "SIGKILL.*memory")],
    indirect=["engine"],
)
def test_a_worker_that_fails_once_is_replaced_with_one_warning(engine, how, tmp_path):
    dataset = faulty(FAULTS[how], 13, once=tmp_path / "failed")
    loader = Loader(dataset, timeout=1 if "timeout" in how else None, **OPTIONS, **engine)
    with pytest.warns(EvenfeedWarning, match=f"{how}.* reading sample 13 .*replaced") as caught:
        batches = lists(loader)
    # From 3.12 on, Python itself warns of each fork beside pytest's threads.
    ours = [warning for warning in caught if warning.category is EvenfeedWarning]
    assert (len(ours), loader.stats().replaced_workers) == (1, 1)
    assert batches == lists(Loader(range(40), **OPTIONS))


SLOW_FORKS = """
    import os, time, warnings
    from evenfeed import EvenfeedWarning, Loader, Stream
    from evenfeed.engine.processes import pool

    pool._SECONDS_TO_FORK = 0.2
    forks = []
    os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: time.sleep({delay}))
    loader = Loader({dataset}, 4, num_workers={workers})
    with warnings.catch_warnings(record=True, category=EvenfeedWarning, action="always") as caught:
        assert [int(id) for batch in loader for id in batch] == list(range(40))
    print(loader.stats().replaced_workers, caught[0].message)
"""


@pytest.mark.parametrize("dataset", ["range(40)", "Stream(range(40))"])
def test_a_worker_that_never_comes_out_of_its_fork_is_replaced(dataset, tmp_path):
    source = SLOW_FORKS.format(delay="60 * (len(forks) == 1)", dataset=dataset, workers=1)
    replaced, warning = run_script(tmp_path, source).split(maxsplit=1)
    assert int(replaced) >= 1
    assert "got stuck in fork()" in warning


def test_stuck_forks_do_not_lengthen_each_others_limit(tmp_path):
    # With one limit that doubled for each, the last of these would wake before it was replaced.
    source = SLOW_FORKS.format(delay="20 * (len(forks) <= 8)", dataset="range(40)", workers=8)
    assert int(run_script(tmp_path, source).split()[0]) >= 8


def test_forks_that_are_all_slow_get_through(tmp_path):
    source = SLOW_FORKS.format(delay=1.2, dataset="range(40)", workers=2)
    assert "got stuck in fork()" in run_script(tmp_path, source)


def test_only_the_dead_worker_is_replaced_even_if_it_was_idle():
    before = set(workers())
    with Loader(Calls(400, lambda _: os.getpid()), 2, num_workers=2) as loader:
        batches = loader.forever()
        take(batches, 5)
        time.sleep(0.2)  # so that they have done all their tasks
        victim, other = (worker.pid for worker in set(workers()) - before)
        os.kill(victim, signal.SIGKILL)
        with pytest.warns(EvenfeedWarning, match="It is replaced"):
            wait_until(lambda: next(batches)[0] not in (victim, other))
        pids = {worker.pid for worker in set(workers()) - before}
        assert (len(pids), other in pids) == (2, True)


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("seed", range(3))
def test_kills_at_any_moment_change_no_batch(seed):
    data = np.random.default_rng(0).random((3000, 3000), np.float32)
    chance, before = random.Random(seed), set(workers())
    with Loader(data, 4, shuffle=True, num_workers=3) as loader:
        for batch, step in loader.steps(None):
            assert np.array_equal(batch, data[step.ids])
            if chance.random() < 0.02 and (alive := list(set(workers()) - before)):
                chance.choice(alive).kill()
                time.sleep(chance.random() / 20)  # else some task would never get its turn
            if loader.stats().replaced_workers >= 25:
                break


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize(
    ("engine", "how", "kind"),
    [
        ("fork", "exited with code 7", Calls),
        ("spawn", "exited with code 7", Calls),
        ("fork", "SIGKILL.*memory", Many),
        ("fork", "no progress within timeout", Calls),
        ("fork", "no progress within timeout", Many),
    ],
    indirect=["engine"],
)
def test_a_sample_that_always_fails_is_named_and_the_state_resumes(engine, how, kind):
    options = {"rank": 1, "world_size": 2, "batch_size": 4}
    timeout = 1 if "timeout" in how else None
    loader, seen = (
        Loader(faulty(FAULTS[how], 13, kind=kind), timeout=timeout, **options, **engine),
        [],
    )
    with pytest.raises(SampleError, match=f"rank 1 .*{how}.* reading sample 13 ") as caught:
        seen.extend(loader)
    assert (caught.value.ids, isinstance(caught.value, WorkerError)) == ((13,), True)
    resumed = Loader(range(40), **options)
    resumed.load_state_dict(loader.state_dict())
    assert lists([*seen, *resumed]) == lists(Loader(range(40), **options))
    assert len(seen) == 1


@pytest.mark.parametrize("how", ["exited with code 7", "no progress within timeout"])
@pytest.mark.parametrize("kind", [Calls, Many])
def test_such_samples_can_be_skipped(how, kind):
    dataset = faulty(FAULTS[how], 13, 14, kind=kind)
    loader = Loader(
        dataset, 4, num_workers=2, on_error="skip", timeout=1 if "timeout" in how else None
    )
    with warnings.catch_warnings(action="ignore", category=EvenfeedWarning):
        seen = flat(batch[step.mask].tolist() for batch, step in loader.steps(2))
    assert seen == [id for id in range(40) if id not in (13, 14)] * 2
    assert list(loader.stats().skipped) == [13, 14]


@every_process
@pytest.mark.filterwarnings("ignore:Worker")
def test_a_collate_fn_that_always_dies_is_an_error_at_its_batch(engine):
    loader = Loader(range(8), 2, collate_fn=lambda ids: os._exit(1) if 2 in ids else ids, **engine)
    with pytest.raises(WorkerError, match=r"collating batch 1 of epoch 0, whose ids .*\[2, 3\]"):
        list(loader)
    assert loader.index == 1


@pytest.mark.filterwarnings("ignore:Worker")
def test_single_deaths_at_neighbouring_batches_do_not_add_up(tmp_path):
    def dies_once(ids):
        # By now the batches are known to be cheap, so one task holds many.
        if 3000 <= ids[0] < 3010 and not (marker := tmp_path / str(ids[0])).exists():
            marker.touch()
            os._exit(1)
        return ids

    with Loader(range(3100), 1, collate_fn=dies_once, num_workers=1) as loader:
        assert flat(loader) == list(range(3100))
        assert loader.stats().replaced_workers == 10


def test_a_batch_of_slow_samples_blames_none_of_them():
    loader = Loader(
        Calls(40, lambda _: time.sleep(0.1)), 40, num_workers=1, timeout=1, on_error="skip"
    )
    with pytest.raises(WorkerError, match="Raise the timeout") as caught:
        loader.peek()
    assert not isinstance(caught.value, SampleError)


def test_a_sample_within_the_timeout_is_not_taken_for_hung():
    dataset = Calls(2, lambda id: time.sleep(2.1 if id else 1.2) or id)
    assert Loader(dataset, 2, num_workers=1, timeout=3, on_error="skip").peek().tolist() == [0, 1]


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_a_batch_that_is_finished_as_the_watchdog_looks_is_delivered(
    tmp_path, monkeypatch, worker_type
):
    check = watchdog.Watchdog.check

    def check_late(self, pool, task):
        left = self._deadline - self._waited
        if left <= 1:
            (tmp_path / "0").touch()
        if left <= 0:
            (tmp_path / "1").touch()
            wait_until(lambda: all(each.stage == Stage.IDLE for each in pool.activities()))
        check(self, pool, task)

    def read(id):
        wait_until((tmp_path / str(id)).exists)
        return id

    monkeypatch.setattr(watchdog.Watchdog, "check", check_late)
    loader = Loader(Calls(2, read), 2, num_workers=1, worker_type=worker_type, timeout=2)
    assert loader.peek().tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:Worker")
def test_skipping_ends_when_every_read_hangs():
    loader = Loader(
        Calls(999, lambda _: time.sleep(60)), 2, num_workers=1, timeout=0.2, on_error="skip"
    )
    with pytest.raises(WorkerError, match="data can be reached"):
        loader.peek()


def test_a_worker_that_hangs_on_a_batch_no_longer_wanted_is_replaced(tmp_path):
    hangs = faulty(lambda: time.sleep(60), 1, once=tmp_path / "hung")
    loader = Loader(hangs, 1, num_workers=1, timeout=0.5)
    loader.peek()
    wait_until((tmp_path / "hung").exists)
    loader.seek(30)
    with pytest.warns(EvenfeedWarning, match="no progress"):
        assert loader.peek().tolist() == [30]


@pytest.mark.filterwarnings("ignore:Worker")
def test_crashes_with_success_between_them_do_not_add_up(tmp_path):
    loader = Loader(faulty(lambda: os._exit(1), 3, once=tmp_path / "died"), 4, num_workers=1)
    for _ in range(4):
        loader.seek(0)
        assert loader.peek().tolist() == [0, 1, 2, 3]
        loader.seek(5)
        loader.peek()
        (tmp_path / "died").unlink(missing_ok=True)
    assert loader.stats().replaced_workers >= 3


@every_pool
def test_a_stall_logs_what_each_worker_is_doing(engine, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.3)

    class Release(logging.Handler):
        def emit(self, record):
            if "transforming sample 3 of batch 1" in record.getMessage():
                (tmp_path / "go").touch()

    def stall(id, _):
        if id == 3:
            wait_until((tmp_path / "go").exists)
        return id

    monkeypatch.setattr(logging.getLogger("evenfeed"), "handlers", [Release()])
    assert flat(lists(Loader(range(8), 2, transform=stall, **engine))) == list(range(8))
    assert all(f"Worker {id} is" in caplog.messages[-1] for id in (0, 1))
