"""The audit's entry point."""

import contextlib
import inspect
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from evenfeed.errors import ConfigError
from evenfeed.tools.auditing.diagnosis import diagnose
from evenfeed.tools.auditing.launch import run_ranks
from evenfeed.tools.auditing.report import Report
from evenfeed.util import checks


def audit(
    function: Callable[[Any], Any] | str,
    *,
    ranks: int = 2,
    samples: int = 1000,
    timeout: float = 120,
) -> Report:
    """Run a loader on real ranks, and report samples missed or repeated, and other faults.

    Args:
        function: Takes a dataset whose sample i is i, and returns the loader that a rank would
            train on. Either the function, or `"FILE.py:FUNCTION"`.
        ranks: How many processes to start, on this machine's CPU.
        samples: The length of the dataset.
        timeout: Seconds after which the loader is reported as hanging.

    Returns:
        A report that is true if the loader is clean. It has `ok`, `missed`, `repeated`, `steps`,
        `notes` and `faults`. Each fault has `kind`, `count`, `problem`, `cause` and `remedy`.
    """
    ranks = checks.integer("ranks", ranks, 1)
    samples = checks.integer("samples", samples, 1)
    timeout = checks.seconds("timeout", timeout)
    if os.name != "posix":
        raise ConfigError("The audit needs Linux or macOS.")
    target = _pickle_function(function) if callable(function) else _locate_function(function)
    logs = run_ranks(target, ranks, samples, timeout)
    for log in logs:
        if log.end == "wrong use":
            raise ConfigError(log.detail)
    return diagnose(logs, samples, timeout)


def _pickle_function(function: Any) -> bytes:
    # A test module often cannot be imported by its name, so its code is pickled by value.
    module = inspect.getmodule(function) if inspect.isfunction(function) else None
    with contextlib.ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(function))
        except (pickle.PicklingError, TypeError) as error:
            raise ConfigError(
                f'The function cannot be sent to the ranks: {error}. Pass "FILE.py:FUNCTION".'
            ) from error


def _locate_function(function: object) -> tuple[str, str]:
    path, _, name = str(function).rpartition(":")
    if not (path and name.isidentifier()):
        raise ConfigError(f"Name the function as FILE.py:FUNCTION, not {function!r}.")
    if not Path(path).expanduser().is_file():
        raise ConfigError(f"There is no file {path}. Name the function as FILE.py:FUNCTION.")
    return str(Path(path).expanduser().resolve()), name
