"""Locks by which the processes that share a cache avoid doing the same work twice.

They only save work, so a process does not wait for a holder that has stopped.
"""

import _thread
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

# A holder touches its lock this often, which a job that is suspended no longer does.
_SECONDS_BETWEEN_TOUCHES = 1.0
_SECONDS_OF_PATIENCE = 10.0
_LONGEST_WAIT = 3600.0
_LONGEST_PAUSE = 0.05

_log = logging.getLogger("evenfeed")
# For each lock whose holder has stopped, this is the time at which it was last touched.
_abandoned: dict[str, int | None] = {}


@contextlib.contextmanager
def locked(path: str, *, waits: bool = True, is_brief: bool = False) -> Iterator[bool]:
    """Gives False if another has the lock. The system frees the lock of a process that dies.

    A lock that `is_brief` is not worth the thread that is `touching` any other.
    """
    descriptor = None
    is_free = True
    try:
        descriptor = _wait_for(path) if waits else _take(path)
    except BlockingIOError:
        is_free = False
    except OSError:
        # Some network file systems have no locks, and some folders cannot be written.
        _remove(path)
    if descriptor is None:
        yield is_free
        return
    try:
        with contextlib.nullcontext() if is_brief else touching(path):
            yield True
    finally:
        # Closing would not free a lock that a fork has inherited, but its name can go.
        _remove(path)
        os.close(descriptor)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _take(path: str) -> int:
    """Return the locked descriptor, or raise BlockingIOError."""
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened here.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _wait_for(path: str) -> int:
    """As `_take`, but wait for as long as the holder is at work."""
    began = last_sign_of_life = time.monotonic()
    last_touch = None
    has_spoken = False
    while True:
        with contextlib.suppress(BlockingIOError):
            return _take(path)
        touch = _last_touch(path)
        if touch is not None and _abandoned.get(path) == touch:
            raise BlockingIOError

        now = time.monotonic()
        if touch != last_touch:
            last_touch = touch
            last_sign_of_life = now
        if now - last_sign_of_life > _SECONDS_OF_PATIENCE or now - began > _LONGEST_WAIT:
            _abandoned[path] = touch
            _log.warning(
                "The process that holds %s has stopped, as a suspended job does, so this one does "
                "the work itself.",
                path,
            )
            raise BlockingIOError
        if last_sign_of_life - began > _SECONDS_OF_PATIENCE and not has_spoken:
            has_spoken = True
            _log.warning("Waiting for the process that holds %s, which is still at work.", path)
        time.sleep(min(0.001 + (now - began) / 10, _LONGEST_PAUSE))


def _last_touch(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def touching(path: str) -> Iterator[None]:
    is_held = threading.Lock()

    def touch() -> None:
        with contextlib.suppress(OSError):
            while not is_held.acquire(timeout=_SECONDS_BETWEEN_TOUCHES):
                os.utime(path)

    with is_held:
        # Python starts no thread once it has begun to exit, when blocks may still be fetched ahead.
        with contextlib.suppress(RuntimeError):
            # A `Thread` waits until it runs, which takes longer than making a small entry.
            _thread.start_new_thread(touch, ())
        yield
