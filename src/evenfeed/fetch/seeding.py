"""Makes draws from random generators repeatable, at a cost only to code that draws."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from evenfeed.fetch import threads
from evenfeed.fetch.generators import (
    RandomGenerator,
    draw_from_each,
    global_generators,
    keeping_global_generators,
    owned_generators,
)
from evenfeed.fetch.threads import IN_BACKGROUND, DrawCheck
from evenfeed.plan.seeds import derive_key, hash_counters
from evenfeed.util.arrays import Ids

T = TypeVar("T")
# This seeds the generators for the row that it is given.
Reseed = Callable[[int], None]

_ROWS_TO_WATCH = 64
# Beside a sample that takes this long, seeding every generator costs next to nothing.
_SLOW_ROW_SECONDS = 0.003
# A stream is called about this often for its first batch, while the trainer waits.
_CALLS_FOR_FIRST_BATCH = 3


class NoSeeding:
    """For threads. They share the generators, so seeding those would be a race."""

    def run(self, make: Callable[[], T]) -> T:
        return make()

    def run_seeded(self, work: Callable[[], T], *purpose: int | str, owned: bool = False) -> T:
        return work()

    def find_owned(self, owners: dict[str, Any]) -> tuple[RandomGenerator, ...]:
        return ()

    def begin(self, stage: str, epoch: int, draws: Ids, rows_each: int = 1) -> Reseed | None:
        """Start a stage. Returns what to call before each `rows_each` rows, if anything."""
        return None

    def end(self, stage: str) -> None:
        pass


@dataclass
class _Stage:
    """What is known of one kind of the caller's code, such as reading or transforming."""

    drawn: set[str] = field(default_factory=set)
    rows_to_watch: int = _ROWS_TO_WATCH


class Seeding(NoSeeding):
    """Seeds, for each sample, the generators that a stage draws from.

    A stage's first rows are watched: all generators are seeded, and those that move are noted.
    After that, only those are seeded. If another one moves later, its batch is made again.
    `borrowed` generators are the caller's, and are left exactly as they were. Where the trainer
    may draw at the same time, in another thread, the global ones are not touched at all.
    """

    def __init__(self, seed: int, *, borrowed: bool) -> None:
        self._seed = seed
        self._borrowed = borrowed
        self._owned: tuple[RandomGenerator, ...] = ()
        self._twins: dict[str, str] = {}
        self._stages: defaultdict[str, _Stage] = defaultdict(_Stage)
        # These two are by generator: its fingerprint and state before, and its latest fingerprint.
        self._saved: dict[str, tuple[object, Any]] = {}
        self._latest: dict[str, object] = {}
        self._seeded: Iterable[str] = ()
        self._missed_a_draw = False
        self._is_second_try = False
        self._has_run = False
        self._leaves_globals = False
        # In a background thread, these two watch `run` and `run_seeded` while the trainer waits.
        self._first_batch_check = DrawCheck(IN_BACKGROUND, 1)
        self._first_calls_check = DrawCheck(IN_BACKGROUND, _CALLS_FOR_FIRST_BATCH)
        # In a thread that built its loader, this watches code that has not drawn so far.
        self._late_draw_check = DrawCheck(IN_BACKGROUND)

    def __reduce__(self) -> tuple[Any, ...]:
        # What has been found belongs to this process.
        return _new_seeding, (self._seed, self._borrowed)

    def find_owned(self, owners: dict[str, Any]) -> tuple[RandomGenerator, ...]:
        """From now on, also seed the generators that these objects hold. Returns those."""
        found = owned_generators(owners)
        # Generators that begin alike draw alike in PyTorch, as for an image and its mask.
        first_with: dict[object, str] = {}
        for generator in found:
            twin = first_with.setdefault(generator.fingerprint(), generator.name)
            self._twins.setdefault(generator.name, twin)
        self._owned = tuple(each._replace(twin=self._twins[each.name]) for each in found)
        self._saved.clear()
        self._latest.clear()
        return found

    def run(self, make: Callable[[], T]) -> T:
        """Call `make`, at most twice."""
        check = None if threads.is_main() else self._check_for_other_thread()
        self._has_run = True
        self._leaves_globals = check is not None
        if check is None:
            return self._run(make)
        with check.watching():
            return self._run(make)

    def _check_for_other_thread(self) -> DrawCheck | None:
        """None if this thread may seed the global generators."""
        if threads.is_background():
            return self._first_batch_check
        # A thread that builds a loader may yet be a prefetcher, so it seeds only what needs that.
        drawn = {name for stage in self._stages.values() for name in stage.drawn}
        draws = any(generator.name in drawn for generator in global_generators())
        return None if draws or not self._has_run else self._late_draw_check

    def _run(self, make: Callable[[], T]) -> T:
        self._save()
        self._missed_a_draw = self._is_second_try = False
        try:
            result = make()
            if self._missed_a_draw:
                self._is_second_try = True
                result = make()
        except BaseException as error:
            if self._is_second_try:
                error.add_note(
                    "This batch drew random numbers, so it was being made a second time, seeded. "
                    "If it worked the first time, some code edits the dataset's own samples."
                )
            self._find_moved()
            raise
        finally:
            self._restore()
        return result

    def run_seeded(self, work: Callable[[], T], *purpose: int | str, owned: bool = False) -> T:
        """Call `work` exactly once, with the global generators seeded, or with the `owned` too."""
        self._leaves_globals = threads.is_background()
        self._save()
        try:
            _seed(self._generators() if owned else self._globals(), *purpose)
            if not self._leaves_globals:
                return work()
            with self._first_calls_check.watching():
                return work()
        finally:
            self._find_moved()
            self._restore()

    def begin(self, stage: str, epoch: int, draws: Ids, rows_each: int = 1) -> Reseed | None:
        known = self._stages[stage]
        # With other numbers, a second try may take another branch and reach another generator.
        if known.rows_to_watch > 0 or self._is_second_try:
            generators = self._generators()
            self._seeded = [generator.name for generator in generators]
            reseed = _reseeder(generators, draws, self._seed, epoch, stage)
            return self._watching(known, reseed, rows_each)
        self._seeded = known.drawn
        if not known.drawn:
            return None
        drawn = [generator for generator in self._generators() if generator.name in known.drawn]
        return _reseeder(drawn, draws, self._seed, epoch, stage)

    def end(self, stage: str) -> None:
        if moved := self._find_moved():
            self._missed_a_draw |= not set(moved).issubset(self._seeded)
            self._stages[stage].drawn.update(moved)

    def _watching(self, known: _Stage, reseed: Reseed, rows_each: int) -> Reseed:
        last_row_began = None

        def watch(row: int) -> None:
            nonlocal last_row_began
            if last_row_began is None or perf_counter() - last_row_began < _SLOW_ROW_SECONDS:
                known.rows_to_watch -= rows_each
            else:
                known.rows_to_watch = _ROWS_TO_WATCH
            moved = self._find_moved()
            self._missed_a_draw |= not set(moved).issubset(self._seeded)
            known.drawn.update(moved)
            reseed(row)
            self._find_moved()
            last_row_began = perf_counter()

        return watch

    def _generators(self) -> tuple[RandomGenerator, ...]:
        return self._globals() + self._owned

    def _globals(self) -> tuple[RandomGenerator, ...]:
        return () if self._leaves_globals else global_generators()

    def _save(self) -> None:
        if self._latest and not self._borrowed:
            return
        for generator in self._generators():
            fingerprint = self._latest[generator.name] = generator.fingerprint()
            saved = self._saved.get(generator.name)
            if saved is None or saved[0] != fingerprint:
                self._saved[generator.name] = fingerprint, generator.get_state()

    def _find_moved(self) -> list[str]:
        """The generators that have moved since the last call."""
        moved = []
        for generator in self._generators():
            fingerprint = generator.fingerprint()
            if fingerprint != self._latest.get(generator.name):
                self._latest[generator.name] = fingerprint
                moved.append(generator.name)
        return moved

    def _restore(self) -> None:
        if not self._borrowed:
            return
        for generator in self._generators():
            saved = self._saved.get(generator.name)
            if saved is not None and saved[0] != self._latest[generator.name]:
                generator.set_state(saved[1])


def _new_seeding(seed: int, borrowed: bool) -> Seeding:
    return Seeding(seed, borrowed=borrowed)


class PrivateGenerators:
    """Gives an iterator global generators of its own, which go on from one call to the next.

    Its draws then do not depend on how many items are taken at a time, or on the trainer's draws.
    """

    def __init__(
        self,
        seeds: Mapping[str, int],
        *purpose: int | str,
        first_calls: int = _CALLS_FOR_FIRST_BATCH,
    ) -> None:
        """`seeds` has one for each global generator. The trainer waits for the `first_calls`."""
        self._seeds = seeds
        self._purpose = purpose
        self._states: dict[str, Any] = {}
        self.have_moved = False
        self._draw_check = DrawCheck(IN_BACKGROUND, first_calls)

    def run(self, work: Callable[[], T]) -> T:
        if threads.is_background():
            with self._draw_check.watching():
                return work()
        generators = global_generators()
        callers = [generator.get_state() for generator in generators]
        for generator in generators:
            if generator.name in self._states:
                generator.set_state(self._states[generator.name])
            else:
                _seed([generator], self._seeds[generator.name], *self._purpose)
        before = [generator.fingerprint() for generator in generators]
        try:
            return work()
        finally:
            for generator, fingerprint, state in zip(generators, before, callers, strict=True):
                has_moved = generator.fingerprint() != fingerprint
                self.have_moved |= has_moved
                if generator.name not in self._states or has_moved:
                    self._states[generator.name] = generator.get_state()
                generator.set_state(state)


class CallersSeeds:
    """What a `worker_init_fn` has done to the global generators, such as seeding them by rank.

    A stream may pick its samples with them, so their later seeds must follow from that.
    """

    def __init__(self, init_worker: Callable[[], object]) -> None:
        generators = global_generators()
        before = [generator.fingerprint() for generator in generators]
        init_worker()
        pairs = zip(generators, before, strict=True)
        self._moved = [generator for generator, old in pairs if generator.fingerprint() != old]
        self._states = {generator.name: generator.get_state() for generator in generators}
        with keeping_global_generators():
            self._draws = draw_from_each()

    def mixed_into(self, seed: int) -> int:
        draws = [self._draws[generator.name] for generator in self._moved]
        return derive_key(seed, *draws) if draws else seed

    def enter_epoch(self, epoch: int) -> None:
        for generator in self._moved:
            generator.set_state(self._states[generator.name])
            if epoch:
                _seed([generator], self._draws[generator.name], epoch)


def run_with_seeds(work: Callable[[], object], *purpose: int | str, is_first: bool) -> None:
    """The global generators are seeded for `work`, and are then put back."""
    if threads.is_background():
        # The trainer waits only for the first batch. After that, the draws may be its own.
        with DrawCheck(IN_BACKGROUND, most_checks=is_first).watching():
            work()
        return
    with keeping_global_generators():
        seed_all(*purpose)
        work()


def seed_all(*purpose: int | str) -> None:
    _seed(global_generators(), *purpose)


def _seed(generators: Sequence[RandomGenerator], *purpose: int | str) -> None:
    _reseeder(generators, np.zeros(1, np.int64), *purpose)(0)


def _reseeder(generators: Sequence[RandomGenerator], draws: Ids, *purpose: int | str) -> Reseed:
    # The global generators are all Mersenne Twisters, so equal seeds would give equal numbers.
    keys = [derive_key(*purpose, generator.twin or generator.name) for generator in generators]
    words = hash_counters(np.array(keys, np.uint64)[:, None], draws)
    seeds = list(zip(generators, (words >> np.uint64(32)).tolist(), strict=True))

    def reseed(row: int) -> None:
        for generator, values in seeds:
            generator.seed(values[row])

    return reseed
