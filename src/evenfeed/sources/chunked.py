"""Arrays and datasets that are stored in chunks, as by HDF5 and Zarr."""

import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader, count_rows, read_row
from evenfeed.fetch.wrappers import Combination
from evenfeed.plan.blocks import USUAL_LANES, BlockOrder, Blocks, power_of_two_below
from evenfeed.plan.order import BucketOrder, IndexOrder, Order
from evenfeed.sources.base import Indexed, Source, as_source
from evenfeed.sources.blocked import (
    MOST_BYTES_IN_LANES,
    BlockDataset,
    Blocked,
    BlockReader,
    most_lanes,
)
from evenfeed.sources.chunk_shelves import ArrayShelf, Room, SampleShelf, row_bytes
from evenfeed.util import checks
from evenfeed.util.arrays import Allocate, Ids, ceil_div

# A lane has the chunk that it is in, the next one, and the first, where the lane before it ends.
_SLOTS_PER_LANE = 3
# Small chunks pass so quickly that each worker may be in other ones.
_ROOM_FOR_LANES = (512, 64 << 20)
# Buckets and packing take a chunk's rows far apart in time, so many chunks are begun at once.
_ROOM_FOR_SCATTERED_ROWS = (4096, 1 << 30)


class Chunked(BlockDataset, Combination):
    """Data that is stored in chunks, shuffled as files are, so that each chunk is read once.

    A rank and its workers share the decoded chunks, in a temporary file. It holds at most three for
    each lane, or 64 MiB if that is more, or 1 GiB under buckets and `Packed`.

    Args:
        dataset: An array such as h5py's or Zarr's, a dict or tuple of arrays, or any dataset that
            is quick to read in order.
        chunk_size: The samples in a chunk: `array.chunks[0]`, or a multiple of that.
        lanes: How many chunks are read side by side, as for files.

    Examples:
        >>> import numpy as np
        >>> import evenfeed
        >>> data = evenfeed.Chunked(np.arange(1000), chunk_size=100, lanes=2)
        >>> batch = evenfeed.Loader(data, batch_size=10, shuffle=True).peek()
        >>> len(set(batch // 100))
        2
    """

    def __init__(
        self, dataset: Any, chunk_size: int, *, lanes: int | Literal["auto"] = "auto"
    ) -> None:
        if os.name != "posix":
            raise ConfigError("Chunked needs Linux or macOS. Give the loader the dataset itself.")
        self.dataset = dataset
        self.datasets = [dataset]
        self._has_columns = _has_columns(dataset)
        self._length = count_rows(dataset) if self._has_columns else _length_of(dataset)
        chunk_size = checks.integer("chunk_size", chunk_size, 1)
        self.chunk_size = min(chunk_size, max(self._length, 1))
        self._numbers = _columns_of_numbers(dataset) if self._has_columns else []
        # This is 0 where only reading could tell.
        self._chunk_bytes = self.chunk_size * sum(map(row_bytes, self._numbers))

        firsts = np.arange(ceil_div(self._length, self.chunk_size)) * self.chunk_size
        sizes = np.diff(firsts, append=self._length)
        blocks = Blocks(f"chunks of {chunk_size}", sizes, USUAL_LANES)
        if not (isinstance(lanes, str) and lanes == "auto"):
            blocks = blocks._replace(lanes=checks.integer('lanes, if not "auto",', lanes, 1))
        elif self._chunk_bytes:
            blocks = _with_lanes_that_fit(blocks, self._chunk_bytes)
        self.blocks = blocks

    def __repr__(self) -> str:
        return f"<Chunked: {self._length:,} samples in chunks of {self.chunk_size:,}>"

    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        return map(self._sample, ids.tolist())

    def _sample(self, index: int) -> Any:
        return read_row(self.dataset, index) if self._has_columns else self.dataset[index]

    def _in_order(self, rows: range) -> Iterator[Callable[[], Any]]:
        """For each row, a function that returns its sample."""
        if not self._has_columns:
            return (partial(self._sample, row) for row in rows)
        chunk = _like(self.dataset, lambda column: column[rows.start : rows.stop])
        return (partial(read_row, chunk, row) for row in range(len(rows)))

    def open_shelf(self, room: Room) -> ArrayShelf | SampleShelf:
        shelf: ArrayShelf | SampleShelf
        if self._chunk_bytes:
            slots = room.slots_for(self._chunk_bytes)
            shelf = ArrayShelf(self._numbers, self._length, self.chunk_size, slots)
        else:
            shelf = SampleShelf(self._in_order, self._length, self.chunk_size, room)
        shelf.open()
        return shelf

    def source_for(self, views: list[Any]) -> Source:
        source = super().source_for(views)
        return _ChunkedSource(self, views) if isinstance(source, Blocked) else source


class _ChunkedSource(Blocked):
    stored: Chunked

    def open(self, order: Order, backend: Backend) -> Reader:
        # Weighted draws take one row of a chunk at a time, so keeping the chunk would not pay.
        keeps_to_chunks = isinstance(order, BlockOrder | BucketOrder | IndexOrder)
        is_unchanged = self.is_as_stored and type(self.stored).read is Chunked.read
        if not (keeps_to_chunks and is_unchanged):
            return super().open(order, backend)
        lanes = order.count_lanes() or self.stored.blocks.lanes or USUAL_LANES
        is_by_lane = isinstance(order, BlockOrder) and not order.is_keyed
        most = _ROOM_FOR_LANES if is_by_lane else _ROOM_FOR_SCATTERED_ROWS
        shelf = self.stored.open_shelf(Room(_SLOTS_PER_LANE * lanes, *most))
        return _ChunkReader(self, backend, shelf)


class _ChunkReader(BlockReader):
    _stored: Chunked

    def __init__(
        self, source: _ChunkedSource, backend: Backend, shelf: ArrayShelf | SampleShelf
    ) -> None:
        super().__init__(source, backend, follows_epochs=False)
        self._shelf = shelf
        self.shelves = (shelf,)
        self.gathers = isinstance(shelf, ArrayShelf)

    def gather(self, ids: Ids, allocate: Allocate) -> Any:
        assert isinstance(self._shelf, ArrayShelf)
        indices = self._stored_ids(ids)
        batch = self._shelf.empty_batch(len(ids), allocate)
        for place in self._shelf.fill(batch, indices).tolist():
            [sample] = self._stored.read(indices[place : place + 1])
            for column, value in zip(batch, _columns_in(sample), strict=True):
                column[place] = value
        columns = map(self._backend.adopt, batch)
        if isinstance(self._stored.dataset, tuple):
            return list(columns)
        return _like(self._stored.dataset, lambda _: next(columns))

    def _samples(self, stored_ids: Ids) -> Iterator[Any]:
        shelved = self._from_shelf(stored_ids)
        is_missing = [row not in shelved for row in range(len(stored_ids))]
        others = self._stored.read(stored_ids[is_missing])
        return (next(others) if lacks else shelved[row] for row, lacks in enumerate(is_missing))

    def _from_shelf(self, indices: Ids) -> dict[int, Any]:
        """The samples that it can give, by their row in the batch."""
        shelf = self._shelf
        if isinstance(shelf, SampleShelf):
            pickles = [b""] * len(indices)
            shelf.fill(pickles, indices)
            return {row: pickle.loads(each) for row, each in enumerate(pickles) if each}
        batch = shelf.empty_batch(len(indices), np.empty)
        rows = set(range(len(indices))).difference(shelf.fill(batch, indices).tolist())
        columns = iter(batch)
        shaped = _like(self._stored.dataset, lambda _: next(columns))
        return {row: read_row(shaped, row) for row in rows}


def _has_columns(dataset: Any) -> bool:
    if isinstance(dataset, tuple):
        return bool(dataset) and all(getattr(column, "ndim", 0) for column in dataset)
    is_array = isinstance(getattr(dataset, "dtype", None), np.dtype) and hasattr(dataset, "ndim")
    return is_array or Backend().columns(dataset) is not None


def _length_of(dataset: Any) -> int:
    source = as_source(dataset)
    if type(source) is not Indexed:
        raise ConfigError(
            f"Chunked cannot wrap a {type(dataset).__name__}, which has an order of its own. Put "
            "Chunked directly around the arrays or the dataset, and any other source outside it."
        )
    return len(source)


def _columns_of_numbers(dataset: Any) -> list[Any]:
    """All of its columns, if they hold only numbers; else none."""
    columns = _columns_in(dataset)
    return columns if all(map(_gives_plain_numbers, columns)) else []


def _gives_plain_numbers(column: Any) -> bool:
    """NetCDF gives masks, and floats where its dtype is the integer that they were packed in."""
    dtype = getattr(column, "dtype", None)
    if not (isinstance(dtype, np.dtype) and dtype.kind in "biufc"):
        return False
    given = np.asanyarray(column[0:0])
    return np.can_cast(given.dtype, dtype, "equiv") and not np.ma.isMaskedArray(given)


def _with_lanes_that_fit(blocks: Blocks, chunk_bytes: int) -> Blocks:
    fitting = MOST_BYTES_IN_LANES // chunk_bytes
    if fitting < USUAL_LANES:
        return blocks._replace(lanes=power_of_two_below(fitting))
    return blocks._replace(most_lanes=most_lanes(len(blocks.sizes), lambda: fitting))


def _like(columns: Any, function: Callable[[Any], Any]) -> Any:
    """The same dicts and tuples, with what `function` makes of each column."""
    if isinstance(columns, dict):
        return {key: _like(column, function) for key, column in columns.items()}
    if isinstance(columns, tuple):
        return tuple(map(function, columns))
    return function(columns)


def _columns_in(columns: Any) -> list[Any]:
    found: list[Any] = []
    _like(columns, found.append)
    return found
