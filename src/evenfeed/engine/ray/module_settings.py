"""The settings that a script has made in its own modules, which an actor imports afresh.

Many programs fill a module's `cfg` from the command line, and their datasets read it there.
"""

import argparse
import contextlib
import dataclasses
import sys
import sysconfig
from enum import Enum
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from evenfeed.util.arrays import SMALL

# These are the pickled values of globals, by module and name.
Settings = dict[str, dict[str, bytes]]

_SCALARS = (type(None), int, float, str, bytes, PurePath, Enum, np.generic)
_DEEPEST = 12
# The script's own globals travel with its functions, and evenfeed's belong to their process.
_LEFT_OUT = ("__main__", "__mp_main__", "evenfeed")


def collect() -> Settings:
    return {
        name: _settings_in(module)
        for name, module in sys.modules.copy().items()
        if _is_programs_own(name, module)
    }


def restore(settings: Settings) -> None:
    """Call this once the dataset has imported its modules."""
    for name in settings.keys() & sys.modules.keys():
        module = sys.modules[name]
        own = _settings_in(module)
        for key, pickled in settings[name].items():
            # Other objects may refer to a global, so an equal one is left in place.
            if own.get(key) != pickled:
                setattr(module, key, cloudpickle.loads(pickled))


def _is_programs_own(name: str, module: Any) -> bool:
    # Asking some lazy modules for an attribute would import them.
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    if not isinstance(path, str) or name.partition(".")[0] in _LEFT_OUT:
        return False
    return "-packages" not in path and not path.startswith(sysconfig.get_path("stdlib"))


def _settings_in(module: ModuleType) -> dict[str, bytes]:
    settings = {}
    for key, value in vars(module).copy().items():
        # A private global is more likely a process's own state, such as a flag for a connection.
        if key.startswith("_"):
            continue
        # A subclass of dict may hold anything beside its items.
        with contextlib.suppress(Exception):
            if _is_plain(value, _DEEPEST):
                settings[key] = cloudpickle.dumps(value)
    return settings


def _is_plain(value: Any, depth: int) -> bool:
    kind = type(value)
    if issubclass(kind, _SCALARS):
        return True
    if kind is np.ndarray:
        return value.nbytes < SMALL and not value.dtype.hasobject
    if issubclass(kind, dict):
        parts = [*dict.keys(value), *dict.values(value)]
    elif kind in (list, tuple, set, frozenset):
        parts = list(value)
    elif kind in (argparse.Namespace, SimpleNamespace) or dataclasses.is_dataclass(kind):
        parts = [vars(value)]
    else:
        return False
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
