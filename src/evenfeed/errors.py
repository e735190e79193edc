"""What evenfeed raises and warns. Every message names a cause and a remedy."""

import inspect
import warnings


class EvenfeedError(Exception):
    """The base of all of evenfeed's errors."""


class ConfigError(EvenfeedError, ValueError):
    """The arguments cannot work, or cannot keep the promises."""


class StateError(EvenfeedError):
    """A saved state does not fit the loader, or an iterator has lost its place."""


class SampleError(EvenfeedError):
    """A sample could not be read, transformed or collated.

    `ids` holds the sample at fault, or all of the batch if no single one is.
    """

    def __init__(self, message: str, ids: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ids = ids


class WorkerError(EvenfeedError):
    """A worker could not start, died, or took longer than the timeout."""


class EvenfeedWarning(UserWarning):
    """The loader carries on, but probably not as the caller intends."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest line outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "evenfeed":
        frame = frame.f_back
        level += 1
    warnings.warn(message, EvenfeedWarning, stacklevel=level)
