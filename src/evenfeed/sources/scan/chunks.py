"""Makes a lane's chunks. One process of a node makes each, and the others find it in the cache."""

import traceback
import zlib
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.fetch.seeding import run_with_seeds
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.files.identity import fingerprint_of
from evenfeed.sources.scan.anchors import Place
from evenfeed.sources.scan.cutters import Pieces
from evenfeed.sources.scan.order import ScanOrder
from evenfeed.sources.scan.route import Origins, Stretch
from evenfeed.sources.tokenizing import document_failure
from evenfeed.util.arrays import narrowed
from evenfeed.util.recent import Recent

_KEPT_OPEN = 2
# No chunk comes twice, so one is removed from the cache once its lane is this many further on.
_KEPT_IN_CACHE = 128


class Chunk(NamedTuple):
    pieces: Pieces
    units: int
    check: int
    documents: int  # This counts those that did not fail, whether they were kept or not.
    faults: dict[str, str]
    first_traceback: str
    following: Place
    laps: float
    origins: Origins


class Chunks:
    """Those of one lane. Threads may share this."""

    def __init__(self, order: ScanOrder, lane: int) -> None:
        self.route = order.route_of(lane)
        self._order = order
        self._lane = lane
        self._cache = order.scanning.files.block_cache
        self._open: Recent[Chunk] = Recent(_KEPT_OPEN)
        self._passed: deque[str] = deque()

    def get(self, place: Place, *, waits: bool) -> Chunk:
        """Unless it `waits`, this raises `Busy` if another process is making the chunk."""
        return self._open.recall(place, partial(self._load, place, waits=waits))

    def make_one_after(self, place: Place, most: int) -> bool:
        """Make the first of the next chunks that nobody has begun. Return whether there was one."""
        stretch = self.route.stretch_at(place)
        for _ in range(most):
            place = stretch.following
            stretch = self.route.stretch_at(place)
            if self._cache.fill(self._name(place, stretch), partial(self._write, place, stretch)):
                return True
        return False

    def _name(self, place: Place, stretch: Stretch) -> str:
        blocks = [block.name for block, _ in stretch.slices]
        return name_of(self._order.cache_name, self._lane, place, blocks)

    def _load(self, place: Place, *, waits: bool) -> Chunk:
        stretch = self.route.stretch_at(place)
        name = self._name(place, stretch)
        write = partial(self._write, place, stretch)
        facts, table = read_table(self._cache.get(name, write, waits=waits))
        # The cause of another run's faults, such as a missing package, may have been fixed since.
        if facts["faults"] and facts["run"] != self._order.run:
            name = name_of(name, self._order.run)
            facts, table = read_table(self._cache.get(name, write, waits=waits))
        self._note_passed(name)
        del facts["run"]
        pieces = Pieces(*np.split(table, np.cumsum(facts.pop("sizes"))[:-1]))
        facts["faults"] |= stretch.faults
        origins = Origins([] if self._order.scanning.cutter.stores_rows else stretch.slices)
        return Chunk(
            pieces, following=stretch.following, laps=stretch.laps, origins=origins, **facts
        )

    def _note_passed(self, name: str) -> None:
        if name not in self._passed:
            self._passed.append(name)
        if len(self._passed) > _KEPT_IN_CACHE:
            self._cache.discard(self._passed.popleft())

    def _write(self, place: Place, stretch: Stretch, sink: Any) -> None:
        # The caller's functions may draw random numbers, and a chunk must be the same every time.
        key = derive_key(self._order.seed, Label.SCAN, self._lane, *place)
        run_with_seeds(partial(self._make, stretch, key, sink), key, is_first=False)

    def _make(self, stretch: Stretch, key: int, sink: Any) -> None:
        origins = Origins(stretch.slices)
        kept, errors = self._read(stretch, origins)
        cut = self._order.scanning.cutter.cut(kept, origins, key if self._order.shuffle else None)
        errors = dict(sorted((errors | cut.errors).items()))

        table = narrowed(np.concatenate(cut.pieces))
        causes = [error.__cause__ for error in errors.values()][:1]
        facts = {
            "sizes": [len(each) for each in cut.pieces],
            "run": self._order.run,
            "units": cut.units,
            "check": zlib.crc32(table.data, self._check_contents(stretch)),
            "documents": len(origins.rows) - len(errors),
            "faults": {str(origins[number]): str(error) for number, error in errors.items()},
            "first_traceback": "".join(
                line for e in causes for line in traceback.format_exception(e)
            ),
        }
        write_table(sink, facts, table)

    def _check_contents(self, stretch: Stretch) -> int:
        """A chunk that only numbers its samples would be the same for other data of that size."""
        if self._order.scanning.cutter.stores_rows:
            return 0
        fingerprints = [fingerprint_of(block.file, self._cache) for block, _ in stretch.slices]
        return zlib.crc32(" ".join(fingerprints).encode())

    def _read(
        self, stretch: Stretch, origins: Origins
    ) -> tuple[dict[int, Any], dict[int, ValueError]]:
        """Return the samples that are kept and the errors, each by its number in `origins`."""
        where = self._order.scanning.where
        samples = [sample for block, rows in stretch.slices for sample in block.samples(rows)]
        kept = {}
        errors = {}
        for number, sample in enumerate(samples):
            try:
                if isinstance(sample, Exception):
                    raise sample
                if where is None or where(sample):
                    kept[number] = sample
            except Exception as error:
                errors[number] = document_failure(origins[number], error)
        return kept, errors
