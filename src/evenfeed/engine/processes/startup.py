"""How a worker process starts, what it must undo of its parent, and how it dies with it."""

import contextlib
import ctypes
import gc
import linecache
import multiprocessing
import os
import re
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # Importing this here spares every forked worker from doing so.

from evenfeed.engine.processes import signals

NAME = "evenfeed"
# These settings change what a transform computes.
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20

_patching = threading.Lock()


# In the trainer


class StartMethod(NamedTuple):
    context: Any
    runs_main: bool  # A spawned worker usually imports the main script.

    @property
    def method(self) -> str:
        return str(self.context.get_start_method())


def choose_start(context: Any) -> StartMethod:
    """A fork starts at once and shares the dataset's memory, but deadlocks a running JAX."""
    if context is not None:
        return StartMethod(context, runs_main=True)
    if _jax_has_started():
        # The script's author expected a fork, so it may have no guard. It must then not run again.
        has_guard = _main_has("if .*__name__.*__main__")
        return StartMethod(multiprocessing.get_context("spawn"), runs_main=has_guard)
    method = "spawn"
    if sys.platform == "linux":
        method = _method_set_by_program() or "fork"
    return StartMethod(multiprocessing.get_context(method), runs_main=True)


def _method_set_by_program() -> str | None:
    method = multiprocessing.get_start_method(allow_none=True)
    # From 3.14 on, any lock or queue sets this default, and that looks the same as a choice.
    is_default = method == "forkserver" and sys.version_info >= (3, 14)
    return None if is_default and not _main_has(".*forkserver") else method


def _main_has(pattern: str) -> bool:
    lines = linecache.getlines(getattr(sys.modules["__main__"], "__file__", ""))
    return any(re.match(pattern, line) for line in lines)


def _jax_has_started() -> bool:
    # If JAX keeps its backends elsewhere, spawning is the safe choice.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return "jax" in sys.modules and bool(getattr(bridge, "_backends", True))


@contextlib.contextmanager
def starting(start: StartMethod, parent: "ParentInfo") -> Iterator[None]:
    """Changes what a worker inherits, for the moment in which one is started."""
    with contextlib.ExitStack() as changes:
        # A fork server would keep the blocked signals, for other libraries' processes too.
        if start.method != "forkserver":
            changes.enter_context(signals.blocking(parent.signals))
        if start.method == "spawn":
            changes.enter_context(_spawning(start))
        yield


@contextlib.contextmanager
def _spawning(start: StartMethod) -> Iterator[None]:
    from multiprocessing import spawn

    def without_main(name: str) -> dict[str, Any]:
        data = usual(name)
        if start.runs_main or not name.startswith(NAME):
            return data
        return {key: value for key, value in data.items() if not key.startswith("init_main")}

    changes = jax_variables()
    with _patching:
        usual = spawn.get_preparation_data
        before = {name: os.environ[name] for name in changes if name in os.environ}
        spawn.get_preparation_data = without_main
        os.environ.update(changes)
        try:
            yield
        finally:
            spawn.get_preparation_data = usual
            for name in changes.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def jax_variables() -> dict[str, str]:
    """For the environment of a worker that is not forked. JAX reads them when it is imported."""
    variables = {"JAX_PLATFORMS": "cpu"}
    if jax := sys.modules.get("jax"):
        variables |= {name.upper(): str(getattr(jax.config, name)) for name in _JAX_SETTINGS}
    return variables


class OpenFile(NamedTuple):
    fd: int
    flags: int
    offset: int


class ParentInfo(NamedTuple):
    """What the trainer notes about itself just before a worker starts."""

    pid: int
    forks: bool
    signals_its_death: bool
    files: list[OpenFile]
    signals: set[int]


def describe_parent(start_method: str) -> ParentInfo:
    is_linux = sys.platform == "linux"
    forks = start_method == "fork"
    # The death signal comes when the starting thread ends, which only the main one never does.
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals_its_death = is_linux and in_main_thread and start_method != "forkserver"
    files = _read_only_files() if forks and is_linux else []
    return ParentInfo(os.getpid(), forks, signals_its_death, files, signals.trainers_signals())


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


# In the worker


def set_up_process(parent: ParentInfo) -> None:
    signals.replace_handlers(parent.signals)
    _die_with_parent(parent)
    keep_freed_memory()
    # Each worker that opened an accelerator would take much of its memory.
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")
    if parent.forks:
        # A collection would write to inherited objects, and so trigger copy-on-write.
        gc.freeze()
        # Another thread may have held the generator's lock at the moment of the fork.
        random: Any = np.random
        random.set_bit_generator(type(random.get_bit_generator())())
        for file in parent.files:
            _reopen(file)


def _die_with_parent(parent: ParentInfo) -> None:
    if parent.signals_its_death:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # The parent may have died before that call.
        if os.getppid() != parent.pid:
            os._exit(1)
        return

    process = multiprocessing.parent_process()
    started_by = os.getppid()

    def watch() -> None:
        while process is not None and process.is_alive() and os.getppid() == started_by:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="evenfeed-parent-watch", daemon=True).start()


def keep_freed_memory() -> None:
    """By default glibc returns a batch's samples to the system, and faults them in again."""
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if sys.platform == "linux" and mallopt is not None and not is_tuned:
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _reopen(file: OpenFile) -> None:
    with contextlib.suppress(OSError):
        # Another thread may have closed it since, and the number may now be a pipe's.
        if not stat.S_ISREG(os.fstat(file.fd).st_mode):
            return
        fresh = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~os.O_NOFOLLOW)
        os.lseek(fresh, file.offset, os.SEEK_SET)
        os.dup2(fresh, file.fd, os.get_inheritable(file.fd))
        os.close(fresh)
