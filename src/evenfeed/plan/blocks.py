"""The order and sharding of data that is read a block at a time, such as files.

Each epoch lays the blocks end to end in a new order and shuffles each within itself. That **line**
is cut into equal **lanes**, and position p is place `p // lanes` of lane `p % lanes`. So each lane
is in one block at a time, and the lanes together are the window of the shuffle.

Unlike in `lanes.py`, every rank can read every block. The number of lanes is therefore free, and
the order depends on neither the ranks nor the batch size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.batching import Span
from evenfeed.plan.order import Order, Settled, draw_in_block
from evenfeed.plan.permutation import permute, permute_ragged
from evenfeed.plan.seeds import Label, derive_key, hash_counters
from evenfeed.plan.sharding import Sharding, Split
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of
from evenfeed.util.recent import Recent

# A state that names no count under lanes="auto" has this one.
USUAL_LANES = 32
_ROWS_OF_A_LANE = 4


def power_of_two_below(count: float) -> int:
    """Such a count of lanes divides the usual batch sizes, and is divided by the usual ranks."""
    return 1 << (max(int(count), 1).bit_length() - 1)


class Blocks(NamedTuple):
    """How a dataset's samples are stored."""

    name: str  # This identifies the data in a state.
    sizes: Ids
    lanes: int | None  # None asks for a uniform shuffle.
    # If the ids are not in the order of the blocks, this gives the id at each place of that order.
    to_ids: Callable[[Ids], Array] | None = None
    contents: str = ""  # This tells apart data of one name, where that can be known.
    # Under lanes="auto", a large batch raises `lanes` up to this.
    most_lanes: int = 0
    # A block is shuffled in runs of this many samples, if neighbours share costly work.
    run: int = 1

    def for_updates_of(self, rows: float, settled: Settled | None) -> "Blocks":
        """Return these blocks with their lanes chosen, unless the caller has given those."""
        if not self.most_lanes:
            return self
        if settled is not None:
            lanes = settled.get("lanes", USUAL_LANES)
            # A state from before there were runs goes on without, and other data has its own.
            return self._replace(lanes=lanes, run=self.run if "runs" in settled else 1)
        lanes = power_of_two_below(min(rows / _ROWS_OF_A_LANE, self.most_lanes))
        return self._replace(lanes=max(lanes, USUAL_LANES))


@dataclass(frozen=True, eq=False)
class BlockOrder(Order):
    """Every id once."""

    blocks: Blocks
    is_keyed: bool = False  # A batching knows something of each id, so no id may change its sample.
    _lines: Recent[tuple[Ids, Ids]] = field(default_factory=lambda: Recent(2), init=False)

    names_its_data = True
    has_each_id_once = True
    has_neighbours = True

    @property
    def lanes(self) -> int | None:
        return self.blocks.lanes if self.shuffle else None

    @property
    def name(self) -> str:
        if self.lanes is None:
            return self.blocks.name
        runs = f" in runs of {self.blocks.run}" if self.blocks.run > 1 else ""
        return f"{self.blocks.name}{runs} in {self.lanes} lanes"

    @property
    def is_sequential(self) -> bool:
        return self.lanes is not None

    @property
    def is_plain(self) -> bool:
        return self.lanes is None

    def ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.shuffle:
            return positions
        if self.lanes is None:
            return permute(positions, self.length, derive_key(self.seed, epoch, Label.ORDER))

        depths, lanes = np.divmod(positions, self.lanes)
        places = self._lane_starts(lanes) + depths
        line, starts = self._line(epoch)
        on_line = segment_of(starts, places)
        blocks = line[on_line]
        keys = hash_counters(derive_key(self.seed, epoch, Label.IN_BLOCK), blocks)
        rows = _permute_runs(
            places - starts[on_line], self.blocks.sizes[blocks], keys, self.blocks.run
        )
        stored: Ids = self._block_starts[blocks] + rows
        to_ids = self.blocks.to_ids
        return stored if to_ids is None else to_ids(stored).astype(np.int64)

    def neighbours(self, ids: Ids, words: Array) -> Ids:
        to_ids = self.blocks.to_ids
        if to_ids is None:
            return draw_in_block(self._block_starts, self.blocks.sizes, ids, words)
        stored = draw_in_block(self._block_starts, self.blocks.sizes, self._stored_at[ids], words)
        return to_ids(stored).astype(np.int64)

    @cached_property
    def _stored_at(self) -> Ids:
        """The inverse of the blocks' `to_ids`."""
        assert self.blocks.to_ids is not None
        return np.argsort(self.blocks.to_ids(np.arange(self.length)))

    def count_lanes(self) -> int | None:
        return self.lanes

    @property
    def settled(self) -> Settled:
        chosen: dict[str, Any] = {}
        if self.blocks.most_lanes and self.lanes not in (None, USUAL_LANES):
            chosen["lanes"] = self.lanes
        if self.lanes and self.blocks.run > 1:
            chosen["runs"] = True
        return chosen

    def blocks_in(self, epoch: int, lanes: list[int]) -> Ids:
        """The blocks that these lanes go through."""
        line, starts = self._line(epoch)
        firsts = segment_of(starts, self._lane_starts(np.array(lanes)))
        lasts = segment_of(starts, self._lane_starts(np.array(lanes) + 1) - 1)
        stretches = [line[first : last + 1] for first, last in zip(firsts, lasts, strict=True)]
        return np.unique(np.concatenate(stretches))

    def _lane_starts(self, lanes: Ids) -> Ids:
        """The first lanes are one longer than the rest."""
        size, longer = divmod(self.length, self.lanes or 1)
        return lanes * size + np.minimum(lanes, longer)

    @cached_property
    def _block_starts(self) -> Ids:
        return starts_of(self.blocks.sizes)

    def _line(self, epoch: int) -> tuple[Ids, Ids]:
        """Return the blocks in the order of the epoch's line, and where each begins on it."""

        def lay_out() -> tuple[Ids, Ids]:
            count = len(self.blocks.sizes)
            line = permute(np.arange(count), count, derive_key(self.seed, epoch, Label.BLOCK_LINE))
            return line, starts_of(self.blocks.sizes[line])

        return self._lines.recall(epoch, lay_out)


def _permute_runs(rows: Ids, sizes: Ids, keys: Array, run: int) -> Ids:
    """What is left of a block after its whole runs stays at its end."""
    if run == 1:
        return permute_ragged(rows, sizes, keys)
    numbers, within = np.divmod(rows, run)
    counts = sizes // run
    moves = numbers < counts
    numbers[moves] = permute_ragged(numbers[moves], counts[moves], keys[moves])
    return np.asarray(numbers * run + within)


class LaneSharding(Sharding):
    """Sorts a step's rows by lane before it cuts them among the ranks.

    A rank then keeps to a few lanes and their blocks, and a step is the same on any world size.
    """

    def __init__(self, order: Order) -> None:
        self._order = order

    def positions(self, span: Span, split: Split, per_batch: int, rows: Ids) -> Ids:
        rows = rows + split.rank * per_batch * split.micro_batches
        if rows[-1] >= span.size:
            # Filler is on the last ranks, so it repeats the end of the step, which is near them.
            rows = np.where(rows < span.size, rows, span.size - 1 - rows % span.size)
        return self.step_positions(span)[rows]

    def step_positions(self, span: Span) -> Ids:
        positions = self._unsorted_positions(span)
        places = self._order.places_across(span.epoch, positions)
        return positions if places is None else positions[places.argsort(kind="stable")]

    def _unsorted_positions(self, span: Span) -> Ids:
        return super().step_positions(span)


def sharding_for(order: Order) -> Sharding:
    return LaneSharding(order) if order.has_lanes else Sharding()
