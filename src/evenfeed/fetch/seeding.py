"""Makes draws from the global random generators repeatable, at a cost only to code that draws."""

import contextlib
import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evenfeed.arrays import Ids
from evenfeed.errors import warn
from evenfeed.plan.seeds import Label, derive_key, hash_counters

T = TypeVar("T")
# This seeds the generators for the row that it is given.
Reseed = Callable[[int], None]

# An object's header holds its reference count, which changes all the time.
_HEADER = object.__basicsize__


class NoSeeding:
    """For threads. They share the generators, so seeding those would be a race."""

    def run(self, make: Callable[[], T]) -> T:
        return make()

    def run_seeded(self, work: Callable[[], T], stage: str, epoch: int) -> T:
        return work()

    def begin(self, stage: str, epoch: int, draws: Ids) -> Reseed | None:
        """Start a stage. Returns what to call before each row, if anything."""
        return None

    def end(self, stage: str) -> None:
        pass


class Seeding(NoSeeding):
    """Seeds, for each sample, only the generators that a stage is known to draw from.

    A batch is first made unseeded. If a stage turns out to have moved a generator, the batch is
    made again with seeding, and that stage has that generator seeded from then on. `borrowed`
    generators are the caller's, and are left exactly as they were.
    """

    def __init__(self, seed: int, *, borrowed: bool) -> None:
        self._seed = seed
        self._borrowed = borrowed
        self._drawn_by_stage: dict[str, set[str]] = {}
        # These two are by generator: its fingerprint and state before, and its latest fingerprint.
        self._saved: dict[str, tuple[object, Any]] = {}
        self._latest: dict[str, object] = {}
        self._missed_a_draw = False
        self._seeds_all = False

    def run(self, make: Callable[[], T]) -> T:
        """Call `make`, at most twice."""
        self._save()
        self._missed_a_draw = self._seeds_all = False
        try:
            result = make()
            if self._missed_a_draw:
                # Other numbers may take another branch and reach another generator.
                self._seeds_all = True
                result = make()
        except BaseException as error:
            if self._seeds_all:
                error.add_note(
                    "This batch drew random numbers, so it was being made a second time, seeded. "
                    "If it worked the first time, some code edits the dataset's own samples."
                )
            self._find_moved()
            raise
        finally:
            self._restore()
        return result

    def run_seeded(self, work: Callable[[], T], stage: str, epoch: int) -> T:
        """Call `work` exactly once, with every generator seeded."""
        self._save()
        try:
            seed_all(self._seed, epoch, stage)
            return work()
        finally:
            self._find_moved()
            self._restore()

    def begin(self, stage: str, epoch: int, draws: Ids) -> Reseed | None:
        drawn = self._drawn_by_stage.get(stage, ())
        if not drawn and not self._seeds_all:
            return None
        chosen = [g for g in global_generators() if self._seeds_all or g.name in drawn]
        return _reseeder(chosen, draws, self._seed, epoch, stage)

    def end(self, stage: str) -> None:
        moved = self._find_moved()
        if moved and not self._seeds_all:
            drawn = self._drawn_by_stage.setdefault(stage, set())
            self._missed_a_draw |= not drawn.issuperset(moved)
            drawn.update(moved)

    def _save(self) -> None:
        if self._latest and not self._borrowed:
            return
        for generator in global_generators():
            fingerprint = self._latest[generator.name] = generator.fingerprint()
            saved = self._saved.get(generator.name)
            if saved is None or saved[0] != fingerprint:
                self._saved[generator.name] = fingerprint, generator.get_state()

    def _find_moved(self) -> list[str]:
        """The generators that have moved since the last call."""
        moved = []
        for generator in global_generators():
            fingerprint = generator.fingerprint()
            if fingerprint != self._latest.get(generator.name):
                self._latest[generator.name] = fingerprint
                moved.append(generator.name)
        return moved

    def _restore(self) -> None:
        if not self._borrowed:
            return
        for generator in global_generators():
            saved = self._saved.get(generator.name)
            if saved is not None and saved[0] != self._latest[generator.name]:
                generator.set_state(saved[1])


class ThreadDrawCheck:
    """Warns, once, if worker threads draw from a global generator."""

    def __init__(self) -> None:
        self._warned = False

    @contextlib.contextmanager
    def while_waiting(self) -> Iterator[None]:
        """The trainer is blocked in here, so a draw in this time is not the model's."""
        before = [(g, g.fingerprint()) for g in global_generators()]
        yield
        moved = [g.name for g, fingerprint in before if g.fingerprint() != fingerprint]
        if moved and not self._warned:
            self._warned = True
            warn(
                f"Worker threads draw from the global generator of {' and '.join(moved)}. Threads "
                "share it, so these batches cannot be repeated or resumed exactly. Draw from "
                'context.rng in a transform, or use worker_type="process".'
            )


def seed_all(*purpose: int | str) -> None:
    _reseeder(global_generators(), np.zeros(1, np.int64), *purpose)(0)


def _reseeder(generators: Iterable["GlobalGenerator"], draws: Ids, *purpose: int | str) -> Reseed:
    # All three generators are Mersenne Twisters, so equal seeds would give equal numbers.
    seeds = [
        (g.seed, (hash_counters(derive_key(*purpose, g.name), draws) >> np.uint64(32)).tolist())
        for g in generators
    ]

    def reseed(row: int) -> None:
        for seed, values in seeds:
            seed(values[row])

    return reseed


# The generators


class GlobalGenerator(NamedTuple):
    """`fingerprint` changes with every draw, and `seed` takes 32 bits.

    Fingerprints are taken around every batch, and the official `get_state` of `random` or NumPy
    costs more than a cheap batch does. So they are read from the generators' C structs.
    """

    name: str
    fingerprint: Callable[[], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def global_generators() -> tuple[GlobalGenerator, ...]:
    """Those in use. Torch's counts from the moment that something imports torch."""
    if hasattr(sys.modules.get("torch"), "default_generator"):
        return _python(), _numpy(), _torch()
    return _python(), _numpy()


def checked(generator: GlobalGenerator, draw_normal: Callable[[], object]) -> GlobalGenerator:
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
    return generator._replace(fingerprint=lambda: pickle.dumps(generator.get_state()))


def _c_struct(instance: object, kind: type) -> Any:
    """A view of the bytes behind an object. It is only ever read."""
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(instance) + _HEADER)


@cache
def _python() -> GlobalGenerator:
    instance = random.random.__self__  # type: ignore[attr-defined]
    struct = _c_struct(instance, random.Random.__mro__[1])

    def fingerprint() -> object:
        return struct.raw, instance.gauss_next

    fast = GlobalGenerator(Label.PYTHON, fingerprint, random.getstate, random.setstate, random.seed)
    return checked(fast, random.gauss)


@cache
def _numpy() -> GlobalGenerator:
    module: Any = np.random
    instance = module.random.__self__
    struct = _c_struct(instance, type(instance))

    def fingerprint() -> object:
        # The RandomState caches a normal, which a draw can consume without moving the bits.
        bits = module.get_bit_generator()
        return struct.raw, _c_struct(bits, type(bits)).raw

    get_state = partial(module.get_state, legacy=False)
    fast = GlobalGenerator(Label.NUMPY, fingerprint, get_state, module.set_state, module.seed)
    return checked(fast, module.standard_normal)


@cache
def _torch() -> GlobalGenerator:
    generator = sys.modules["torch"].default_generator
    view = ctypes.c_char * len(generator.get_state())

    def fingerprint() -> object:
        state = generator.get_state()
        return view.from_address(state.data_ptr()).raw

    # torch.manual_seed would also seed every accelerator, which is far slower.
    seed = generator.manual_seed
    return GlobalGenerator(Label.TORCH, fingerprint, generator.get_state, generator.set_state, seed)
