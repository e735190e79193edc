"""The global random generators that existing datasets draw from, behind one interface.

Each has a `fingerprint`: bytes that change when it is drawn from. It is taken around every
batch, and the official `get_state` of `random` or NumPy costs more than a cheap batch does.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_HEADER = object.__basicsize__  # holds the reference count, which changes all the time


class GlobalGenerator(NamedTuple):
    name: str
    fingerprint: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]  # takes 32 bits


def global_generators() -> tuple[GlobalGenerator, ...]:
    """Those in use. Torch's counts from the moment that something imports torch."""
    if hasattr(sys.modules.get("torch"), "default_generator"):
        return _PYTHON, _NUMPY, _TORCH
    return _PYTHON, _NUMPY


def _fields(instance: object, size: int) -> bytes:
    """A copy of the C struct behind an object. It is only ever compared, never written back."""
    return ctypes.string_at(id(instance) + _HEADER, size - _HEADER)


_python: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_SIZE = random.Random.__mro__[1].__basicsize__
_PYTHON = GlobalGenerator(
    "random",
    lambda: (_fields(_python, _PYTHON_SIZE), _python.gauss_next),
    random.getstate,
    random.setstate,
    random.seed,
)

_numpy: Any = np.random.random.__self__  # type: ignore[attr-defined]


def _numpy_fingerprint() -> object:
    # The RandomState caches a normal, which a draw can consume without moving the bits.
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return _fields(_numpy, type(_numpy).__basicsize__), _fields(bits, type(bits).__basicsize__)


_NUMPY = GlobalGenerator(
    "numpy.random",
    _numpy_fingerprint,
    lambda: np.random.get_state(legacy=False),
    np.random.set_state,
    np.random.seed,
)


def _torch() -> Any:
    # Not torch.manual_seed, which also seeds every accelerator and is far slower.
    return sys.modules["torch"].default_generator


_TORCH = GlobalGenerator(
    "torch",
    lambda: _torch().get_state().numpy().tobytes(),
    lambda: _torch().get_state(),
    lambda state: _torch().set_state(state),
    lambda seed: _torch().manual_seed(seed),
)
