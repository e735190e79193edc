"""Runs work that only saves time later, such as fetching a block ahead of need."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

_THREADS = 8


class _Background:
    """The threads end when they have nothing to do, so a later fork seldom meets one.

    They are not daemons, because stopping Python in the middle of pyarrow's work can crash it.
    """

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._free_threads = threading.Semaphore(_THREADS)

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
_by_process: dict[int, _Background] = {}


def in_background(work: Callable[[], object]) -> None:
    pid = os.getpid()
    if pid not in _by_process:
        _by_process[pid] = _Background()
    _by_process[pid].submit(work)
