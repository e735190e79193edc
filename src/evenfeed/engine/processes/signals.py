"""Keeps the trainer's signal handlers out of its workers, and Ctrl-C out of their start and end."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator

# Schedulers send these to a whole job as a notice, and the trainer may handle them only later.
_NOTICES = {signal.SIGUSR1, signal.SIGUSR2}
# A worker gets these only from a timer that the dataset has set, and needs their handlers.
_TIMERS: set[int] = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}


def trainers_signals() -> set[int]:
    """The signals that are this process's to handle, and of no concern to a worker."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    return set[int]({signal.SIGINT, *_NOTICES, *handled}) - _TIMERS


@contextlib.contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """A worker that is started in here gets none of these before it has replaced the handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """An interrupt in the middle of starting or ending a worker would lose track of it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts: list[int] = []
    try:
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupts:
            raise KeyboardInterrupt


def replace_handlers(of_trainer: set[int]) -> None:
    """This runs in a new worker. A spawned one has the handlers that importing the script set."""
    for number in of_trainer | trainers_signals():
        # Unlike SIG_IGN, a handler is not passed on to the programs that a dataset runs.
        signal.signal(number, lambda *_: None)
    # Ctrl-C reaches those programs too, and must not make a sample fail.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, of_trainer)
