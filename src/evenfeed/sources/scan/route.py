"""The order in which a lane reads its files, and where its chunks end. No sample is read here."""

from functools import partial
from typing import NamedTuple

import numpy as np

from evenfeed.errors import UnreadableError
from evenfeed.plan.permutation import permute
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.sources.files.background import in_background
from evenfeed.sources.files.base import Files
from evenfeed.sources.files.portions import Portion, ScannedBlock
from evenfeed.sources.scan.anchors import Place
from evenfeed.util.arrays import Ids, ceil_div, starts_of
from evenfeed.util.recent import Recent


class Origin(NamedTuple):
    """A sample's place. Its text is made only if a message needs it."""

    block: ScannedBlock
    row: int

    def __str__(self) -> str:
        return f"({self.block.describe(self.row)})"


class Slice(NamedTuple):
    block: ScannedBlock
    rows: list[int]


class Stretch(NamedTuple):
    """The samples of one chunk, and the faults of the blocks that could not be opened for it."""

    slices: list[Slice]
    faults: dict[str, str]
    following: Place
    laps: float


class Origins:
    """Those of a chunk's samples, by number. Each is made only if it is needed."""

    def __init__(self, slices: list[Slice]) -> None:
        self.blocks: list[ScannedBlock] = []
        self.rows: list[int] = []
        for block, rows in slices:
            self.blocks += [block] * len(rows)
            self.rows += rows

    def __getitem__(self, number: int) -> Origin:
        return Origin(self.blocks[number], self.rows[number])


class Budget(NamedTuple):
    """A chunk has about `wanted` bytes. It goes on into another block only to reach `least`."""

    wanted: int
    least: int = 1

    def times(self, share: float) -> "Budget":
        return Budget(*(max(int(share * count), 1) for count in self))


class _Lap(NamedTuple):
    portions: Ids
    bytes_before: Ids


class Route:
    """Each lap shuffles the lane's portions, the blocks of each, and the rows of each block."""

    def __init__(
        self, files: Files, portions: Ids, key: int | None, budget: Budget, phase: float
    ) -> None:
        """Without a `key`, all is read as it is stored. The first chunk has `phase` of its size."""
        self._files = files
        self._portions = portions
        self._bytes = max(int((portions[:, 2] - portions[:, 1]).sum()), 1)
        self._key = key
        self._budget = budget
        self._phase = phase
        self._laps: Recent[_Lap] = Recent(1)
        self._blocks: Recent[ScannedBlock | None] = Recent(1)
        self._announced: Recent[None] = Recent(2)

    def stretch_at(self, place: Place) -> Stretch:
        """It ends with its lap, so that no sample comes again before the rest of the lane."""
        lap = place.lap
        budget = self._budget.times(self._phase) if place == Place() else self._budget
        slices: list[Slice] = []
        faults: dict[str, str] = {}
        laps = 0.0
        taken = 0
        while taken < budget.least and place.portion < len(self._portions):
            count = None
            try:
                count = self._files.count_blocks(self._portion(place))
                block = self._blocks.recall(place[:3], partial(self._open, place, count))
            except UnreadableError as error:
                faults[self._describe(place, count)] = str(error)
                # In a file that is read in sequence, nothing after the damage can be found.
                place = _next_portion(place) if count is None else _next_block(place)
                break
            if block is None:
                place = _next_portion(place)
                continue
            if not slices:
                laps = self._laps_before(place, block, count)

            stop = _end_of_slice(block, place.row, budget.wanted - taken)
            rows = self._shuffled(np.arange(place.row, stop), block.rows, *place[:3])
            slices.append(Slice(block, rows.tolist()))
            taken += block.nbytes * len(rows) // max(block.rows, 1)
            if 2 * stop >= block.rows:
                self.announce(_next_block(place))
            if stop < block.rows:
                place = place._replace(row=stop)
                break
            place = _next_block(place)
        if place.portion >= len(self._portions):
            place = Place(lap + 1)
        return Stretch(slices, faults, place, laps)

    def announce(self, place: Place) -> None:
        """Have the block at this place fetched meanwhile, if it would be kept in the cache."""
        if self._files.listed[0].store.is_local or not self._files.block_cache.limit:
            return
        self._announced.recall(place[:3], partial(in_background, partial(self._fetch, place)))

    def _fetch(self, place: Place) -> None:
        while place.portion < len(self._portions):
            count = self._files.count_blocks(self._portion(place))
            if self._open(place, count, retries=False) is not None:
                return
            place = _next_portion(place)

    def _open(self, place: Place, count: int | None, retries: bool = True) -> ScannedBlock | None:
        number = self._block_number(place, count)
        return self._files.open_scanned(self._portion(place), number, retries=retries)

    def _block_number(self, place: Place, count: int | None) -> int:
        if count is None or place.block >= count:
            return place.block
        return int(self._shuffled(np.array([place.block]), count, *place[:2])[0])

    def _portion(self, place: Place) -> Portion:
        return Portion(*self._lap(place.lap).portions[place.portion].tolist())

    def _lap(self, number: int) -> _Lap:
        def lay_out() -> _Lap:
            count = len(self._portions)
            portions = self._portions[self._shuffled(np.arange(count), count, number)]
            return _Lap(portions, starts_of(portions[:, 2] - portions[:, 1]))

        return self._laps.recall(number, lay_out)

    def _shuffled(self, turns: Ids, count: int, *within: int) -> Ids:
        if self._key is None or count < 2:
            return turns
        return permute(turns, count, derive_key(self._key, Label.SCAN, *within))

    def _laps_before(self, place: Place, block: ScannedBlock, count: int | None) -> float:
        portion = self._portion(place)
        within = place.row / max(block.rows, 1)
        if count is None:
            start, stop = block.stored
            share = (start + within * (stop - start)) / block.file.size
        else:
            share = (place.block + within) / count
        read = self._lap(place.lap).bytes_before[place.portion]
        read += share * (portion.stop - portion.start)
        return round(place.lap + float(read) / self._bytes, 4)

    def _describe(self, place: Place, count: int | None) -> str:
        portion = self._portion(place)
        file = self._files.listed[portion.file]
        return f"{file}, block {self._block_number(place, count)} from byte {portion.start}"


def _end_of_slice(block: ScannedBlock, start: int, wanted: int) -> int:
    """What is left of the block is cut into equal parts, so that the last is no sliver."""
    rows_left = block.rows - start
    bytes_left = block.nbytes * rows_left // max(block.rows, 1)
    parts = max((bytes_left + wanted // 2) // wanted, 1)
    return start + ceil_div(rows_left, parts)


def _next_block(place: Place) -> Place:
    return Place(place.lap, place.portion, place.block + 1)


def _next_portion(place: Place) -> Place:
    return Place(place.lap, place.portion + 1)
