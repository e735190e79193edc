"""The random generators that a dataset may draw from: the global ones, and those that it owns."""

import contextlib
import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.fetch.search import search
from evenfeed.plan.seeds import Label

# An object's header holds its reference count, which changes all the time.
_HEADER = object.__basicsize__


class RandomGenerator(NamedTuple):
    """`fingerprint` changes with every draw, and `seed` takes 32 bits."""

    name: str
    fingerprint: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]
    # If this names another generator, the two get the same seeds.
    twin: str | None = None


# The global generators
#
# Their fingerprints are taken around every batch, and the official `get_state` of `random` or
# NumPy costs more than a cheap batch does. So they are read from the generators' C structs.


def global_generators() -> tuple[RandomGenerator, ...]:
    """Those in use. Torch's counts from the moment that something imports torch."""
    if hasattr(sys.modules.get("torch"), "default_generator"):
        return _python(), _numpy(), _torch()
    return _python(), _numpy()


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in global_generators()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def draw_from_each() -> dict[str, int]:
    """One number from each global generator, by name. Torch must have been imported."""
    return {
        Label.PYTHON: random.getrandbits(32),
        Label.NUMPY: int(np.random.randint(2**31)),
        Label.TORCH: int(sys.modules["torch"].randint(2**32, (), device="cpu")),
    }


def checked(generator: RandomGenerator, draw_normal: Callable[[], object]) -> RandomGenerator:
    """`generator`, with a slow official fingerprint if this build lays its C struct out otherwise.

    Normals come in pairs, so two draws test both the bits and the cached value.
    """
    state = generator.get_state()
    fingerprints = set()
    for _ in range(3):
        fingerprints.add(generator.fingerprint())
        draw_normal()
    generator.set_state(state)
    if len(fingerprints) == 3:
        return generator
    return generator._replace(fingerprint=partial(_pickled, generator.get_state))


def _pickled(get_state: Callable[[], Any]) -> bytes:
    return pickle.dumps(get_state())


def _c_struct(instance: object, kind: type) -> Any:
    """A view of the bytes behind an object. It is only ever read."""
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(instance) + _HEADER)


@cache
def _python() -> RandomGenerator:
    instance = random.random.__self__  # type: ignore[attr-defined]
    struct = _c_struct(instance, random.Random.__mro__[1])

    def fingerprint() -> object:
        return struct.raw, instance.gauss_next

    fast = RandomGenerator(Label.PYTHON, fingerprint, random.getstate, random.setstate, random.seed)
    return checked(fast, random.gauss)


@cache
def _numpy() -> RandomGenerator:
    module: Any = np.random
    instance = module.random.__self__
    struct = _c_struct(instance, type(instance))

    # The cache holds the bit generator, so its struct stays valid.
    struct_of = lru_cache(1)(lambda bits: _c_struct(bits, type(bits)))

    def fingerprint() -> object:
        # The RandomState caches a normal, which a draw can consume without moving the bits.
        return struct.raw, struct_of(module.get_bit_generator()).raw

    def set_state(state: Any) -> None:
        if state["bit_generator"] == "MT19937":
            # NumPy reads the key an item at a time, which takes five times as long from an array.
            twister = state["state"]
            state = state | {"state": twister | {"key": twister["key"].tolist()}}
        module.set_state(state)

    get_state = partial(module.get_state, legacy=False)
    fast = RandomGenerator(Label.NUMPY, fingerprint, get_state, set_state, module.seed)
    return checked(fast, module.standard_normal)


@cache
def _torch() -> RandomGenerator:
    # torch.manual_seed would also seed every accelerator, which is far slower.
    return _of_torch(Label.TORCH, sys.modules["torch"].default_generator)


def _of_torch(name: str, generator: Any) -> RandomGenerator:
    view = ctypes.c_char * len(generator.get_state())

    def fingerprint() -> object:
        state = generator.get_state()
        return view.from_address(state.data_ptr()).raw

    seed = generator.manual_seed
    return RandomGenerator(name, fingerprint, generator.get_state, generator.set_state, seed)


# Generators that the caller's objects own


def owned_generators(owners: dict[str, Any]) -> tuple[RandomGenerator, ...]:
    """Those that a bounded search from `owners` finds. Each is named by its path, for its seeds."""
    torch = sys.modules.get("torch")
    module: Any = np.random
    shared = [random.random.__self__, module.random.__self__]  # type: ignore[attr-defined]
    shared.append(getattr(torch, "default_generator", None))
    return tuple(search(owners, _as_generator, ignored=shared))


def _as_generator(name: str, value: Any) -> RandomGenerator | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return RandomGenerator(name, value.getstate, value.getstate, value.setstate, value.seed)
    if issubclass(kind, np.random.RandomState):
        get_state = partial(value.get_state, legacy=False)
        is_twister = get_state()["bit_generator"] == "MT19937"
        seed = value.seed if is_twister else partial(_seed_bits, value._bit_generator)  # noqa: SLF001
        return RandomGenerator(name, partial(_pickled, get_state), get_state, value.set_state, seed)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        get_state = partial(getattr, bits, "state")
        set_state = partial(setattr, bits, "state")
        seed = partial(_seed_bits, bits)
        return RandomGenerator(name, partial(_pickled, get_state), get_state, set_state, seed)
    is_torch = issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ()))
    return _of_torch(name, value) if is_torch and value.device.type == "cpu" else None


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state
