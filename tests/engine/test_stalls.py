"""What a report says of workers that hang."""

import contextlib
import ctypes
import logging
import os
import signal
import threading

import pytest

from evenfeed import EvenfeedWarning, Loader, WorkerError
from evenfeed.engine import watchdog
from tests.engine.engines import every_process
from tests.support import ROOT, Calls, lists, run_script, wait_until

pytestmark = pytest.mark.slow


def deadlock_in_c(id):
    """This holds the interpreter lock too, so no Python code can run in the process."""
    libc = ctypes.PyDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


@every_process
def test_the_warning_and_the_error_show_where_a_process_hangs_in_c(engine, request):
    loader = Loader(Calls(1, deadlock_in_c), 1, timeout=0.3, **engine)
    with pytest.warns(EvenfeedWarning) as caught, pytest.raises(WorkerError) as error:
        loader.peek()

    was_forked = request.node.callspec.params["engine"] == "fork"
    for message in (str(caught.pop(EvenfeedWarning).message), str(error.value)):
        assert "in deadlock_in_c" in message
        assert "in peek" not in message
        assert ('multiprocessing_context="spawn"' in message) == was_forked


def test_the_error_shows_where_a_thread_hangs():
    release = threading.Event()

    def wait_for_release(id):
        release.wait()

    loader = Loader(Calls(1, wait_for_release), 1, num_workers=1, worker_type="thread", timeout=0.2)
    with pytest.raises(WorkerError, match="in wait_for_release") as error:
        loader.peek()
    release.set()
    assert "spawn" not in str(error.value)


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_the_log_gives_each_worker_its_own_stack_and_they_go_on(worker_type, monkeypatch, tmp_path):
    def read_first():
        wait_until((tmp_path / "go").exists)

    def read_second():
        wait_until((tmp_path / "go").exists)

    class Release(logging.Handler):
        def emit(self, record):
            first, _, second = record.getMessage().partition("Worker 1's stack")
            if "in read_first" in first and "in read_second" in second:
                (tmp_path / "go").touch()

    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(logging.getLogger("evenfeed"), "handlers", [Release()])
    dataset = Calls(2, lambda id: [read_first, read_second][id]() or id)
    loader = Loader(dataset, 1, num_workers=2, worker_type=worker_type)
    assert lists(loader) == [[0], [1]]
    assert loader.stats().replaced_workers == 0


def test_a_stopped_worker_is_replaced_without_its_stack(tmp_path):
    def stop_once(id):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "stopped").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGSTOP)
        return id

    loader = Loader(Calls(1, stop_once), 1, num_workers=1, timeout=0.3)
    with pytest.warns(EvenfeedWarning, match="did not answer"):
        assert lists(loader) == [[0]]


def test_spawning_as_the_error_advises_ends_a_hang_in_pyav(tmp_path):
    source = """
        import multiprocessing, sys
        import av, evenfeed

        class Frames:
            def __len__(self):
                return 1

            def __getitem__(self, id):
                with av.open(sys.argv[1]) as container:
                    return next(container.decode(video=0)).to_ndarray(format="rgb24")

        if __name__ == "__main__":
            Frames()[0]
            try:
                evenfeed.Loader(Frames(), 1, num_workers=1, timeout=0.5).peek()
                print("no hang")
            except evenfeed.WorkerError as error:
                print(error)
            multiprocessing.set_start_method("spawn", force=True)
            print(evenfeed.Loader(Frames(), 1, num_workers=1, timeout=30).peek().shape)
    """
    video = min((ROOT / "tests/fixtures/lerobot/v3.0").rglob("*.mp4"))
    output = run_script(tmp_path, source, video)
    if "no hang" in output:
        pytest.skip("This PyAV starts no threads to convert a frame.")
    assert "in __getitem__\nWorkers are forked" in output
    assert output.endswith("(1, 32, 32, 3)\n")
