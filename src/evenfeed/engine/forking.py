"""What a worker process must undo of its parent, and how it dies with it."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import stat
import sys
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # here, once, and not in every forked worker

from evenfeed.engine.starting import keep_jax_on_the_cpu

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class OpenFile(NamedTuple):
    fd: int
    flags: int
    offset: int


class Inheritance(NamedTuple):
    """Noted in the parent, just before the worker starts."""

    parent: int
    forked: bool
    signal_on_death: bool
    files: list[OpenFile]


def note_inheritance(start_method: str) -> Inheritance:
    # The death signal comes when the starting *thread* ends, which only the main one never does.
    direct = start_method != "forkserver" and threading.current_thread() is threading.main_thread()
    forked = start_method == "fork"
    linux = sys.platform == "linux"
    files = _read_only_files() if forked and linux else []
    return Inheritance(os.getpid(), forked, linux and direct, files)


def settle_in(inheritance: Inheritance) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not the trainer's checkpoint handler
    signal.set_wakeup_fd(-1)
    _die_with_parent(inheritance)
    _keep_freed_memory()
    keep_jax_on_the_cpu()
    if inheritance.forked:
        gc.freeze()  # a collection would write to, and so copy, every page of inherited objects
        # Another thread may have held the generator's lock at the moment of the fork.
        random: Any = np.random
        random.set_bit_generator(type(random.get_bit_generator())())
        for file in inheritance.files:
            _reopen(file)


def _die_with_parent(inheritance: Inheritance) -> None:
    if inheritance.signal_on_death:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != inheritance.parent:  # it died before the call
            os._exit(1)
        return

    parent, started_by = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        while parent is not None and parent.is_alive() and os.getppid() == started_by:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="evenfeed-watchdog", daemon=True).start()


def _keep_freed_memory() -> None:
    """By default glibc returns a batch's samples to the system, and faults them in again."""
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if sys.platform == "linux" and mallopt is not None and not tuned:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _read_only_files() -> list[OpenFile]:
    """Forked processes share file offsets. Writable files, such as logs, rely on that."""
    import fcntl

    files = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(fd).st_mode):
                files.append(OpenFile(fd, flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return files


def _reopen(file: OpenFile) -> None:
    with contextlib.suppress(OSError):
        # Another thread may have closed it since, and the number may now be a pipe's.
        if not stat.S_ISREG(os.fstat(file.fd).st_mode):
            return
        fresh = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~os.O_NOFOLLOW)
        os.lseek(fresh, file.offset, os.SEEK_SET)
        os.dup2(fresh, file.fd, os.get_inheritable(file.fd))
        os.close(fresh)
