"""What evenfeed raises and warns. Every message names a cause and a remedy."""

import contextlib
import re
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

from evenfeed.callers import outside_caller

# A terminal obeys these or cannot encode them. File names and samples may hold any of them.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters and bytes that are not UTF-8, but keep lines and tabs."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def shown_ids(ids: Sequence[int]) -> str:
    """The first of a batch's ids, for a message."""
    return ", ".join(map(str, ids[:16])) + (", ..." if len(ids) > 16 else "")


class EvenfeedError(Exception):
    """The base of all of evenfeed's errors.

    Examples:
        >>> import evenfeed
        >>> try:
        ...     evenfeed.Loader(range(8), batch_size=0)
        ... except evenfeed.EvenfeedError as error:
        ...     print(type(error).__name__)
        ConfigError
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(str(message)))


class ConfigError(EvenfeedError, ValueError):
    """The arguments cannot work or cannot keep the promises, or the ranks disagree."""


class StateError(EvenfeedError):
    """A saved state does not fit the loader, or an iterator has lost its place."""


class SampleError(EvenfeedError):
    """A sample could not be read, transformed or collated.

    `ids` holds the sample at fault, or all of the batch if no single one is. The error is also of
    the type of its cause.
    """

    def __init__(self, message: str, ids: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ids = ids


class WorkerError(EvenfeedError, RuntimeError):
    """A worker could not start, kept dying or took longer than the timeout, or memory ran out."""


class EvenfeedWarning(UserWarning):
    """The loader carries on, but probably not as the caller intends."""


class EmptyError(ConfigError):
    """An epoch would have no batches."""


class FileError(ConfigError):
    """A file is missing, out of reach, changed, damaged or of another format."""


class UnreadableError(FileError):
    """The store gave a file's bytes, and they cannot be decoded, so trying again cannot help.

    This is the only `FileError` that `on_error` skips or replaces.
    """


class DamagedError(UnreadableError):
    """The bytes are wrong, and not merely beyond a limit or beyond their library."""


def of_its_causes_type(error: EvenfeedError) -> EvenfeedError:
    """A copy of a `SampleError` or `WorkerError` that a handler for its cause catches too."""
    cause = error.__cause__
    if not isinstance(error, SampleError | WorkerError):
        return error
    # A StopIteration would end the caller's loop without a word.
    ends_loops = isinstance(cause, StopIteration | StopAsyncIteration)
    if ends_loops or not isinstance(cause, Exception):
        cause = RuntimeError()
    if isinstance(error, type(cause)):
        return error
    try:
        both = _rebuild(type(error), type(cause), error.args, {**vars(cause), **vars(error)})
    except TypeError:
        # Some classes cannot be subclassed, or cannot be made without their own arguments.
        return error
    for name in ("errno", "strerror", "filename", "name", "path"):
        with contextlib.suppress(AttributeError):
            setattr(both, name, getattr(cause, name))
    both.__cause__ = error.__cause__
    return both.with_traceback(error.__traceback__)


def _rebuild(own: type, cause: type, args: Any, attributes: dict[str, Any]) -> EvenfeedError:
    kind = _subclass_of_both(own, cause)
    error: EvenfeedError = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


@cache
def _subclass_of_both(own: type, cause: type) -> Any:
    members = {
        "__module__": own.__module__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (_rebuild, (own, cause, error.args, vars(error))),
    }
    return type(own.__name__, (cause,) if issubclass(cause, own) else (own, cause), members)


def warn(message: str) -> None:
    """Warn, pointing at the nearest line outside this package."""
    warnings.warn(printable(message), EvenfeedWarning, stacklevel=outside_caller()[1] + 1)


class WarnOnce:
    """Gives each warning once, whatever the program's filters say."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)
