import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest

from evenfeed import EvenfeedWarning, Loader, SampleError, WorkerError
from evenfeed.engine.processes import shared_memory, startup
from tests.support import Calls, Counter, flat, lists, run_script, take, wait_until


def test_a_worker_whose_child_outlives_it_is_still_missed():
    def read(id):
        if os.fork() == 0:
            time.sleep(5)
        os._exit(1)

    with pytest.raises(EvenfeedWarning, match="exited with code 1"):
        Loader(Calls(1, read), 1, num_workers=1, timeout=4).peek()


def test_ctrl_c_while_waiting_keeps_the_position():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    trainer, interrupted = os.getpid(), Counter()

    def read(id):
        if id == 6 and not interrupted.value:
            interrupted.add()
            time.sleep(0.5)
            os.kill(trainer, signal.SIGINT)
            time.sleep(30)
        return id

    loader, seen = Loader(Calls(12, read), 2, num_workers=2), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert flat(lists([*seen, *loader])) == list(range(12))


def test_a_batch_that_cannot_be_pickled_says_so():
    with pytest.raises(WorkerError, match=r"cannot leave its worker.*lock"):
        Loader(Calls(2, lambda _: threading.Lock()), 2, num_workers=1).peek()


def test_a_collate_fn_may_reuse_its_buffer():
    buffer = np.zeros(2)

    def collate_fn(ids):
        buffer[:] = ids
        return buffer

    assert flat(lists(Loader(range(900), 2, collate_fn=collate_fn, num_workers=1))) == [*range(900)]


def test_a_slow_batch_holds_up_only_its_own_worker():
    later = Counter()

    def read(id):
        if id == 3:
            wait_until(lambda: later.value >= 4)
        elif id > 3:
            later.add()
        time.sleep(0.01)
        return id

    assert flat(lists(Loader(Calls(12, read), 1, num_workers=2))) == list(range(12))


def test_large_batches_are_prefetched_within_a_byte_limit():
    reads = Counter()
    dataset = Calls(50, lambda _: reads.add() or np.zeros(100 << 20, np.uint8))
    with Loader(dataset, 1, num_workers=2) as loader:
        next(iter(loader))
        wait_until(lambda: reads.value >= 4)
        time.sleep(0.5)
        assert reads.value == 4  # the one handed out, and one more than there are workers


@pytest.mark.parametrize("options", [{}, {"worker_type": "thread", "collate_fn": np.stack}])
def test_prefetch_bytes_is_a_strict_limit_and_must_hold_a_batch(options):
    reads = Counter()
    dataset = Calls(50, lambda _: reads.add() or np.zeros(3 << 20, np.uint8))
    with Loader(dataset, 1, num_workers=3, prefetch_bytes=7 << 20, **options) as loader:
        next(iter(loader))
        wait_until(lambda: reads.value >= 3)
        time.sleep(0.3)
        assert reads.value == 3  # the one handed out, and two ahead
    with pytest.raises(WorkerError, match=r"needs 3,14\d,\d+ bytes.*prefetch_bytes=1,000,000"):
        Loader(dataset, 1, num_workers=1, prefetch_bytes=10**6).peek()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_batch_larger_than_the_free_memory_is_an_error_with_the_bytes(num_workers):
    terabyte = np.broadcast_to(np.uint8(0), (2**40,))
    with pytest.raises(WorkerError, match=r"needs 2,199,0\d+,\d+,\d+ more bytes.* are free"):
        Loader([terabyte] * 2, 2, num_workers=num_workers, on_error="skip").peek()


def test_workers_outlive_the_thread_that_started_them():
    loader = Loader(Calls(400, lambda id: time.sleep(0.001) or id), 2, num_workers=2)
    batches, first = iter(loader), []
    thread = threading.Thread(target=lambda: first.extend(take(batches, 2)))
    thread.start()
    thread.join()
    assert flat(lists([*first, *batches])) == list(range(400))


def test_a_lock_held_at_the_fork_does_not_hang_numpys_generator():
    held, done = threading.Event(), threading.Event()

    def hold():
        with np.random.get_bit_generator().lock:
            held.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        batch = Loader(Calls(2, lambda _: np.random.rand()), 2, num_workers=1, timeout=20).peek()
    finally:
        done.set()
        thread.join()
    assert batch[0] != batch[1]


def test_workers_keep_sharing_the_offset_of_a_log(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        dataset = Calls(20, lambda id: log.write(b"x"))
        list(Loader(dataset, 2, num_workers=2, persistent_workers=False))
    assert (tmp_path / "log").read_bytes() == b"x" * 20


def test_a_batch_that_a_forked_child_holds_is_not_overwritten():
    context = multiprocessing.get_context("fork")
    finished, intact = context.Event(), Counter()

    def save(batch):
        finished.wait()
        if batch[:, 0].tolist() == [6, 7]:
            intact.add()

    loader = Loader(Calls(400, lambda id: np.full(200_000, id)), 2, num_workers=1)
    for batch in loader:
        if loader.step.index == 3:
            child = context.Process(target=save, args=(batch,))
            child.start()
    finished.set()
    child.join()
    assert intact.value == 1


def test_a_worker_holds_no_slots_of_other_loaders():
    def count_slots(_):
        links = [os.readlink(entry) for entry in os.scandir("/proc/self/fd")]
        return sum("memfd:evenfeed" in link for link in links)

    Loader(range(1), 1, num_workers=1).peek()  # frees what was kept for an earlier test's child
    gc.collect()
    alone = Loader(Calls(1, count_slots), 1, num_workers=1).peek()
    with Loader(range(99), 1, num_workers=3) as other:
        list(other)
        assert Loader(Calls(1, count_slots), 1, num_workers=1).peek() == alone


def test_a_stall_among_cheap_batches_costs_no_other_work():
    stalls = Counter()
    dataset = Calls(1200, lambda id: stalls.add() or time.sleep(0.3) if id % 200 == 199 else None)
    list(Loader(dataset, 1, num_workers=2, persistent_workers=False))
    assert stalls.value == 6


def test_a_retry_sees_the_mended_dataset():
    dataset = [1, 0]
    loader = Loader(dataset, 2, transform=lambda x, _: 1 // x, num_workers=1)
    with pytest.raises(SampleError):
        loader.peek()
    dataset[1] = 1
    assert loader.peek().tolist() == [1, 1]


def test_without_memfd_a_nameless_file_serves(monkeypatch):
    # This is what a kernel or a sandbox without that call answers.
    monkeypatch.setattr(shared_memory.libc, "memfd_create", lambda *_: -1)
    data = np.random.default_rng(0).random((8, 90_000))
    assert np.array_equal(np.concatenate(list(Loader(data, 2, num_workers=2))), data)


def test_shared_memory_that_cannot_be_had_is_an_error_with_the_bytes(tmp_path):
    source = """
        import resource, numpy as np, evenfeed
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            evenfeed.Loader([np.zeros(4_000_000, np.uint8)] * 2, 2, num_workers=1).peek()
        except evenfeed.WorkerError as error:
            print(error)
    """
    # The slot also holds the task, in a few bytes before the batch.
    assert re.search(r"8,000,0\d\d bytes of shared memory", run_script(tmp_path, source))


def test_beside_a_running_jax_workers_start_clean_and_share_arrays(tmp_path):
    source = """
        import sys, warnings, dataclasses
        import numpy as np, psutil, evenfeed

        @dataclasses.dataclass
        class Sample:
            total: float
            has_jax: bool

        if __name__ == "__main__":
            import jax
            jax.jit(lambda x: x + 1)(1)
            warnings.simplefilter("error")
            offset, data = 5, np.ones((256, 1 << 20), np.uint8)
            describe = lambda row, _: Sample(int(row.sum()) + offset, "jax" in sys.modules)
            with evenfeed.Loader(data, 8, transform=describe, num_workers=2) as loader:
                for batch in loader:
                    assert type(batch) is Sample and not batch.has_jax.any()
                    assert batch.total.tolist() == [2**20 + 5] * 8
                maps = [m for p in psutil.Process().children() for m in p.memory_maps()]
                print(sum(m.anonymous for m in maps) < data.nbytes)
    """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the default was fork until then")
def test_a_lock_does_not_make_workers_use_a_fork_server(tmp_path):
    source = """
        import multiprocessing
        import evenfeed

        lock = multiprocessing.RLock()
        print(len(list(evenfeed.Loader(range(8), 2, transform=lambda x, _: x, num_workers=2))))
    """
    assert run_script(tmp_path, source) == "4\n"


@pytest.mark.parametrize(
    ("version", "script", "method"),
    [
        ((3, 14), "lock = RLock()", "fork"),
        ((3, 14), 'set_start_method("forkserver")', "forkserver"),
        ((3, 13), "lock = RLock()", "forkserver"),
    ],
    ids=["default", "chosen", "older"],
)
def test_only_a_fork_server_that_was_chosen_is_used(tmp_path, monkeypatch, version, script, method):
    (tmp_path / "main.py").write_text(script)
    monkeypatch.setitem(vars(sys.modules["__main__"]), "__file__", str(tmp_path / "main.py"))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "forkserver")
    monkeypatch.setattr(sys, "version_info", version)
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    assert startup.choose_start(None).method == method
