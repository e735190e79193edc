"""Nothing is left behind, however a run ends and however long it is."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import is_gone, run_script, wait_until

pytestmark = pytest.mark.slow
TRAINER = """if True:
    import multiprocessing, signal, sys, threading, time, numpy, evenfeed
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    multiprocessing.set_start_method("spawn" if sys.argv[1] == "spawn" else "fork")

    def hang(sample, context):
        time.sleep(600 * (context.id > 8))
        return sample

    loader = evenfeed.Loader(numpy.ones((100, 9000)), 4, transform=hang, num_workers=2)
    thread = threading.Thread(target=loader.peek)
    (thread.start(), thread.join()) if sys.argv[1] == "from a thread" else loader.peek()
    print(flush=True)
    sys.stdin.read()
    raise RuntimeError
"""


@pytest.mark.parametrize("start", ["fork", "from a thread", "spawn"])
def test_no_worker_and_no_shared_memory_outlives_the_trainer(start):
    ends = [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [sys.executable, "-c", TRAINER, start]
    trainers = [subprocess.Popen(command, stderr=subprocess.DEVNULL, **pipes) for _ in ends]
    for trainer, end in zip(trainers, ends, strict=True):  # side by side, as two jobs would be
        with trainer:
            assert trainer.stdout.readline() == b"\n"
            family = psutil.Process(trainer.pid).children()
            assert len(family) >= 2
            maps = {m.path for process in family for m in process.memory_maps()}
            assert any("memfd:evenfeed" in path for path in maps)  # which goes with its last user
            assert not any(path.startswith("/dev/shm") for path in maps)
            if end is not None:
                os.kill(trainer.pid, end)
        wait_until(lambda family=family: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_descriptors_threads_and_memory_stay_flat(tmp_path, worker_type):
    source = """
        import gc, sys, time, numpy, psutil, evenfeed
        gc.disable()  # counting references must be enough
        data = numpy.ones((6, 40_000))
        threads = sys.argv[1] == "thread"
        # Without a limit, how far threads work ahead depends on timing, and moves memory by 11 MiB.
        options = {"worker_type": sys.argv[1], "prefetch_bytes": 2 << 20 if threads else None}
        build = lambda: evenfeed.Loader(data, 2, num_workers=1, **options)

        def usage(work, times):
            for _ in range(times):
                work()
            # The system still counts a thread for a moment after Python has joined it.
            time.sleep(0.3)
            family = [psutil.Process(), *psutil.Process().children()]
            counts = [(p.num_fds(), p.num_threads()) for p in family]
            return counts, sum(p.memory_info().rss for p in family)

        def one_pass(loader):
            for batch in loader:
                pass

        def check(work, times):
            (before, memory), (after, grown) = usage(work, times // 10), usage(work, times)
            assert before == after, (before, after)
            assert grown - memory < times * (8 << 10), grown - memory

        kept = build()
        check(lambda: one_pass(kept), 1000)
        # A fork is dear, and the memory of processes is steady enough to show a leak sooner.
        check(lambda: one_pass(build()), 1000 if threads else 200)
    """
    run_script(tmp_path, source, worker_type)
