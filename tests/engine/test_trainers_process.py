"""The trainer's generators, signal handlers and interrupts stay its own."""

import functools
import multiprocessing
import queue
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

from evenfeed import EvenfeedWarning, Loader, Stream
from evenfeed.torch import DataLoader
from tests.support import Calls, flat, lists, run_script, workers


def in_background(loader):
    batches = queue.Queue(2)

    def fill():
        try:
            for batch in loader:
                batches.put(batch)
        finally:
            batches.put(None)

    threading.Thread(target=fill, daemon=True).start()
    while (batch := batches.get()) is not None:
        yield batch


def slow(id):
    time.sleep(0.0002)
    return id


class SlowIterable:
    def __iter__(self):
        return map(slow, range(400))


def trainers_draws(batches):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return [
        (time.sleep(0.001), random.random(), np.random.random(), torch.rand(()).item())
        for _ in batches
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Loader(Calls(400, slow), 10),
        lambda: Loader(Stream(SlowIterable()), 10),
        lambda: DataLoader(range(400), 10, sampler=SlowIterable()),
        lambda: DataLoader(Calls(400, slow), 10, shuffle=True, num_workers=1),
    ],
    ids=["dataset", "stream", "sampler", "workers"],
)
def test_a_loader_in_a_background_thread_leaves_the_generators_alone(build):
    assert trainers_draws(in_background(build())) == trainers_draws(range(40))


def test_a_dataset_that_draws_in_a_background_thread_is_told_that_it_is_not_seeded():
    loader = Loader(Calls(40, lambda _: np.random.rand()), 10)
    with pytest.warns(EvenfeedWarning, match="background thread.*numpy"):
        assert len(set(flat(lists(in_background(loader))))) == 40


def test_a_thread_that_builds_its_loader_and_trains_gets_the_main_threads_draws():
    def train():
        return lists(Loader(Calls(40, lambda _: np.random.rand()), 10))

    results = []
    thread = threading.Thread(target=lambda: results.append(train()))
    thread.start()
    thread.join()
    assert results == [train()]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_trainers_signal_handlers_do_not_run_in_workers(tmp_path, method):
    source = """
        import multiprocessing, os, signal, sys, time, warnings
        import evenfeed

        numbers = (signal.SIGUSR1, signal.SIGHUP, signal.SIGXCPU)
        for number in numbers:
            signal.signal(number, lambda *_: print("saved", flush=True))

        if __name__ == "__main__":
            os.setpgid(0, 0)
            warnings.simplefilter("error", evenfeed.EvenfeedWarning)
            multiprocessing.set_start_method(sys.argv[1])
            batches = iter(evenfeed.Loader(range(4000), 4, num_workers=2))
            count = len([next(batches) for _ in range(500)])
            for number in numbers:
                for pid in [os.getpid(), *(p.pid for p in multiprocessing.active_children())]:
                    os.kill(pid, number)
            time.sleep(0.3)
            print(count + len(list(batches)))
    """
    assert run_script(tmp_path, source, method).split() == ["saved"] * 3 + ["1000"]


def test_a_datasets_own_alarm_still_rings_in_its_worker():
    def ring(*_):
        raise TimeoutError

    def read(_):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        try:
            return sum(range(10**6)) and any(False for _ in range(10**9))
        except TimeoutError:
            return True

    before = signal.signal(signal.SIGVTALRM, ring)
    try:
        assert Loader(Calls(1, read), 1, num_workers=1).peek().tolist() == [True]
    finally:
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.slow
def test_a_suspended_job_does_not_time_out(tmp_path):
    source = """
        import os, subprocess, time, warnings
        import evenfeed

        os.setpgid(0, 0)
        warnings.simplefilter("error", evenfeed.EvenfeedWarning)
        group = os.getpid()
        pause = f"sleep 0.5; kill -STOP -- -{group}; sleep 3; kill -CONT -- -{group}"
        subprocess.Popen(["bash", "-c", pause], start_new_session=True)
        slow = lambda id, _: time.sleep(0.02) or id
        print(len(list(evenfeed.Loader(range(150), 10, transform=slow, num_workers=2, timeout=2))))
    """
    assert run_script(tmp_path, source) == "15\n"


def interrupt_at(line, action):
    """Raises KeyboardInterrupt before that many lines of the passes and feeds have run."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals["__name__"].startswith(("evenfeed.iterator", "evenfeed.position")):
            return None
        count += event == "line"
        if count == line and event == "line":
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(None)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("taken", [2, 5])
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_ctrl_c_at_any_line_loses_no_batch(ctrl_c, kind, taken):
    for line in range(1, 1000):
        loader = kind(range(12), 2)
        batches = iter(loader)
        seen = [next(batches) for _ in range(taken)]
        try:
            interrupt_at(line, functools.partial(next, batches))
            break
        except KeyboardInterrupt:
            assert flat(lists([*seen, *batches])) == list(range(12)), line
    assert 20 < line < 999


@pytest.mark.parametrize("moment", ["start", "join"])
def test_ctrl_c_while_workers_start_or_end_leaks_none(ctrl_c, monkeypatch, moment):
    process = multiprocessing.get_context("fork").Process
    method = getattr(process, moment)

    def interrupted(*arguments):
        method(*arguments)
        signal.raise_signal(signal.SIGINT)

    before = set(workers())
    loader = Loader(range(40), 2, num_workers=3)
    with monkeypatch.context() as patch:
        patch.setattr(process, moment, interrupted)
        with pytest.raises(KeyboardInterrupt), loader:
            loader.peek()
    assert set(workers()) <= before
