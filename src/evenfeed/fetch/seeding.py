"""Makes draws from the global generators repeatable, and charges only the code that draws.

A batch is first made unseeded. If a stage turns out to have moved a generator, the batch is
made again with seeding, and that stage has that generator seeded from then on.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from evenfeed.fetch.generators import GlobalGenerator, global_generators
from evenfeed.plan.hashing import Ids, derive_key, hash_counters

T = TypeVar("T")
Reseed = Callable[[int], None]  # seeds the generators for one row


class NoSeeding:
    """For threads: they share the generators, so seeding them would be a race."""

    def run(self, make: Callable[[], T]) -> T:
        return make()

    def run_seeded(self, work: Callable[[], T], stage: str, epoch: int) -> T:
        return work()

    def begin(self, stage: str, epoch: int, ids: Ids) -> Reseed | None:
        """Start a stage. Returns what to call before each row, if anything."""
        return None

    def end(self, stage: str) -> None:
        pass


class Seeding(NoSeeding):
    """`borrowed` generators are the caller's, and are left exactly as they were."""

    def __init__(self, seed: int, *, borrowed: bool) -> None:
        self._seed, self._borrowed = seed, borrowed
        self._drawn: dict[str, set[str]] = {}  # stage -> the generators that it has moved
        self._saved: dict[str, tuple[object, Any]] = {}  # generator -> fingerprint, state
        self._latest: dict[str, object] = {}  # generator -> fingerprint
        self._missed = False
        self._seed_all = False

    def run(self, make: Callable[[], T]) -> T:
        """Call `make`, at most twice."""
        self._save()
        self._missed = self._seed_all = False
        try:
            result = make()
            if self._missed:
                # Other numbers may take another branch and reach another generator.
                self._seed_all = True
                result = make()
        except BaseException as error:
            if self._seed_all:
                error.add_note(
                    "This batch drew random numbers, so it was being made a second time, seeded. "
                    "If it worked the first time, some code edits the dataset's own samples."
                )
            self._look()
            raise
        finally:
            self._restore()
        return result

    def run_seeded(self, work: Callable[[], T], stage: str, epoch: int) -> T:
        """Call `work` exactly once, with every generator seeded."""
        self._save()
        try:
            reseeder(global_generators(), np.zeros(1, np.int64), self._seed, epoch, stage)(0)
            return work()
        finally:
            self._look()
            self._restore()

    def begin(self, stage: str, epoch: int, ids: Ids) -> Reseed | None:
        drawn = self._drawn.get(stage, ())
        if not drawn and not self._seed_all:
            return None
        chosen = [g for g in global_generators() if self._seed_all or g.name in drawn]
        return reseeder(chosen, ids, self._seed, epoch, stage)

    def end(self, stage: str) -> None:
        moved = self._look()
        if moved and not self._seed_all:
            drawn = self._drawn.setdefault(stage, set())
            self._missed |= not drawn.issuperset(moved)
            drawn.update(moved)

    def _save(self) -> None:
        if self._latest and not self._borrowed:
            return
        for generator in global_generators():
            fingerprint = self._latest[generator.name] = generator.fingerprint()
            saved = self._saved.get(generator.name)
            if saved is None or saved[0] != fingerprint:
                self._saved[generator.name] = fingerprint, generator.get_state()

    def _look(self) -> list[str]:
        """The generators that have moved since the last look."""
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


def reseeder(generators: Iterable[GlobalGenerator], ids: Ids, *purpose: int | str) -> Reseed:
    # Each generator gets seeds of its own: all three are Mersenne Twisters and would else agree.
    seeds = [
        (g.seed, (hash_counters(derive_key(*purpose, g.name), ids) >> np.uint64(32)).tolist())
        for g in generators
    ]

    def reseed(row: int) -> None:
        for seed, values in seeds:
            seed(values[row])

    return reseed
