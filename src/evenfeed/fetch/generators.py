"""The global random generators that existing datasets draw from, behind one interface.

Each has a `fingerprint`: bytes that change when it is drawn from. It is taken around every
batch, and the official `get_state` of `random` or NumPy costs more than a cheap batch does.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import cache, partial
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
        return _python(), _numpy(), _torch()
    return _python(), _numpy()


def _fields(instance: object, struct: type) -> Any:
    """A window on the C struct behind an object. It is only ever read."""
    return (ctypes.c_char * (struct.__basicsize__ - _HEADER)).from_address(id(instance) + _HEADER)


@cache
def _python() -> GlobalGenerator:
    instance = random.random.__self__  # type: ignore[attr-defined]
    fields = _fields(instance, random.Random.__mro__[1])
    return GlobalGenerator(
        "random",
        lambda: (fields.raw, instance.gauss_next),
        random.getstate,
        random.setstate,
        random.seed,
    )


@cache
def _numpy() -> GlobalGenerator:
    module: Any = np.random
    instance = module.random.__self__
    fields = _fields(instance, type(instance))

    def fingerprint() -> object:
        # The RandomState caches a normal, which a draw can consume without moving the bits.
        bits = module.get_bit_generator()
        return fields.raw, _fields(bits, type(bits)).raw

    get_state = partial(module.get_state, legacy=False)
    return GlobalGenerator("numpy.random", fingerprint, get_state, module.set_state, module.seed)


@cache
def _torch() -> GlobalGenerator:
    generator = sys.modules["torch"].default_generator
    window = ctypes.c_char * len(generator.get_state())

    def fingerprint() -> object:
        state = generator.get_state()
        return window.from_address(state.data_ptr()).raw

    # Not torch.manual_seed, which also seeds every accelerator and is far slower.
    seed = generator.manual_seed
    return GlobalGenerator("torch", fingerprint, generator.get_state, generator.set_state, seed)
