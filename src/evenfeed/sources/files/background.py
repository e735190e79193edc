"""Runs work that only saves time later, such as fetching a block ahead of need."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from evenfeed.sources.files.parallel import count_threads

# Each thread that decodes Parquet keeps about 10 MiB of its own.
_MOST_THREADS = 8


class _Background:
    """The threads end when they have nothing to do, so a later fork seldom meets one.

    They are not daemons, because stopping Python in the middle of pyarrow's work can crash it.
    """

    def __init__(self, threads: int) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._free_threads = threading.Semaphore(threads)

    def submit(self, work: Callable[[], object]) -> None:
        self._waiting.put(work)
        if self._free_threads.acquire(blocking=False):
            threading.Thread(target=self._work, name="evenfeed-read-ahead", daemon=False).start()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while threading.main_thread().is_alive():
                work = self._waiting.get_nowait()
                # Whoever needs the result does the work again, and reports the error then.
                with contextlib.suppress(Exception):
                    work()
        self._free_threads.release()


# A fork has none of its parent's threads, so each process has its own.
_pools: dict[tuple[int, bool], _Background] = {}


def in_background(work: Callable[[], object], *, is_local: bool = False) -> None:
    key = os.getpid(), is_local
    if key not in _pools:
        _pools[key] = _Background(min(count_threads(is_local=is_local), _MOST_THREADS))
    _pools[key].submit(work)
