"""Which threads may seed the global generators, which all threads share."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from evenfeed.errors import warn
from evenfeed.fetch.generators import global_generators

IN_WORKER_THREADS = (
    "Worker threads draw from the global generator of {}. Threads share it, so these batches "
    "cannot be repeated or resumed exactly, and a stream that shuffles with it loses and repeats "
    'samples. Draw from context.rng in a transform, or use worker_type="process".'
)
IN_BACKGROUND = (
    "The loader runs in a background thread, where it cannot seed the global generator of {} "
    "without disturbing the trainer. If the dataset or sampler draws from that, batches cannot be "
    "repeated or resumed exactly, and ranks that shuffle with it lose samples. Iterate in the main "
    "thread, and read ahead with worker processes."
)

_builders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def note_builder() -> None:
    """A thread that builds a loader is taken to train, as under Ray Train or in an app."""
    if not is_main():
        _builders.add(threading.current_thread())
    # Their first use draws from them, which is safe only here.
    global_generators()


def is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def is_background() -> bool:
    """Whether the trainer is another thread, which may draw at any moment."""
    return not is_main() and threading.current_thread() not in _builders


class DrawCheck:
    """Warns, once, if a global generator moves in code for which it could not be seeded."""

    def __init__(self, message: str, most_checks: float = float("inf")) -> None:
        self._message = message
        self._checks_left = most_checks

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The trainer should be waiting for this code, or its own draws would count."""
        self._checks_left -= 1
        generators = global_generators() if self._checks_left >= 0 else ()
        before = [(generator, generator.fingerprint()) for generator in generators]
        yield
        if moved := [
            each.name for each, fingerprint in before if each.fingerprint() != fingerprint
        ]:
            self._checks_left = 0
            warn(self._message.format(" and ".join(moved)))
