"""The two ways in which `Chunked` keeps a chunk: as arrays of numbers, or as pickled samples."""

import contextlib
import io
import logging
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.processes.serialize import reduce_tensor
from evenfeed.fetch import threads
from evenfeed.fetch.generators import global_generators, owned_generators
from evenfeed.fetch.shelf import Shelf
from evenfeed.util.arrays import Allocate, Array, Ids, ceil_div, starts_of

_ALIGNMENT = 64

_log = logging.getLogger("evenfeed")


class Room(NamedTuple):
    """A shelf has its least slots whatever they take, and more while the chunks are small."""

    least_slots: int
    most_slots: int
    most_bytes: int

    def slots_for(self, chunk_bytes: int) -> int:
        return max(self.least_slots, min(self.most_bytes // max(chunk_bytes, 1), self.most_slots))


class ArrayShelf(Shelf):
    """The slots of a column lie end to end, so one `take` gives a batch's rows of it."""

    def __init__(self, columns: list[Any], length: int, chunk_size: int, slots: int) -> None:
        super().__init__(length, chunk_size, slots)
        self._columns = columns
        self._shapes = [tuple(column.shape[1:]) for column in columns]
        # HDF5 may store big-endian numbers, which no framework takes.
        self._dtypes = [column.dtype.newbyteorder("=") for column in columns]
        self._slot_bytes = [chunk_size * row_bytes(column) for column in columns]
        sizes = [ceil_div(self.slots * size, _ALIGNMENT) * _ALIGNMENT for size in self._slot_bytes]
        self._starts = np.cumsum([0, *sizes]).tolist()

    def empty_batch(self, rows: int, allocate: Allocate) -> list[Array]:
        kinds = zip(self._shapes, self._dtypes, strict=True)
        return [allocate((rows, *shape), dtype) for shape, dtype in kinds]

    def _fixed_bytes(self) -> int:
        return int(self._starts[-1])

    def _decode(self, rows: range) -> list[Array] | None:
        # Reading the rows one by one meets the same fault, and can name its sample.
        with contextlib.suppress(Exception):
            return [
                np.asarray(column[rows.start : rows.stop], dtype).reshape(len(rows), *shape)
                for column, shape, dtype in zip(
                    self._columns, self._shapes, self._dtypes, strict=True
                )
            ]
        return None

    def _put(self, slot: int, chunk: list[Array]) -> None:
        for number, values in enumerate(chunk):
            self._write_fixed(self._starts[number] + slot * self._slot_bytes[number], values)

    def _take(self, slots: Ids, rows: Ids, batch: list[Array], places: Ids | None) -> None:
        indices = slots * self.chunk_size + rows
        for start, out in zip(self._starts, batch, strict=False):
            shape = (self.slots * self.chunk_size, *out.shape[1:])
            shelved = np.ndarray(shape, out.dtype, self._fixed.data, start)
            if places is None:
                shelved.take(indices, 0, out, "clip")
            else:
                out[places] = shelved[indices]


def row_bytes(column: Any) -> int:
    return math.prod(column.shape[1:]) * int(column.dtype.itemsize)


class SampleShelf(Shelf):
    """A batch is a list of pickles. An empty one stands for a sample that must be read alone."""

    def __init__(
        self, read: Callable[[range], Iterator[Any]], length: int, chunk_size: int, room: Room
    ) -> None:
        """`read` gives, for each row in turn, a function that returns its sample."""
        super().__init__(length, chunk_size, room.slots_for(0))
        self._room = room
        self._read = read
        self._has_warned = False

    def _fixed_bytes(self) -> int:
        """Each row has the start and the size of its pickle here."""
        return self.slots * self.chunk_size * 16

    def _usable_slots(self) -> int:
        """Only decoding tells how large a chunk is."""
        return self._room.slots_for(int(self._room_sizes.max()))

    def _decode(self, rows: range) -> list[bytes] | None:
        # In a background thread, the trainer's own draws would be taken for the dataset's.
        generators = () if threads.is_background() else global_generators()
        generators += owned_generators({"dataset": self._read})
        before = [generator.fingerprint() for generator in generators]
        pickles: list[bytes] = []
        with contextlib.suppress(Exception):
            for make in self._read(rows):
                pickles.append(self._pickle_of(make))
                # The first sample usually tells, and then the others need not be read.
                is_telling = len(pickles) in (1, len(rows))
                if is_telling and before != [generator.fingerprint() for generator in generators]:
                    self._warn("draws random numbers, which follow each sample's own seed")
                    return None
            return pickles
        return None

    def _pickle_of(self, make: Callable[[], Any]) -> bytes:
        try:
            sample = make()
        except Exception:
            return b""
        file = io.BytesIO()
        try:
            _SamplePickler(file, pickle.HIGHEST_PROTOCOL).dump(sample)
        except Exception as error:
            self._warn(f"has samples that cannot be pickled ({error})")
            return b""
        return file.getvalue()

    def _warn(self, fault: str) -> None:
        if not self._has_warned:
            _log.warning(
                "The dataset in a Chunked %s. So it is read sample by sample, and each may cost a "
                "whole chunk. Let it only read, and do the rest in the loader's transform=.",
                fault,
            )
        self._has_warned = True

    def _put(self, slot: int, chunk: list[bytes]) -> None:
        sizes = np.array([len(each) for each in chunk], np.int64)
        start = self._room_in(slot, int(sizes.sum()))
        self.file.write(start, b"".join(chunk))
        spans = np.stack([start + starts_of(sizes), sizes], axis=1)
        self._write_fixed(slot * self.chunk_size * 16, spans)

    def _take(self, slots: Ids, rows: Ids, batch: list[bytes], places: Ids | None) -> None:
        spans = self._fixed.view(np.int64).reshape(self.slots, self.chunk_size, 2)[slots, rows]
        targets = range(len(batch)) if places is None else places.tolist()
        for place, (start, size) in zip(targets, spans.tolist(), strict=True):
            batch[place] = self.file.read(start, size)


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            return reduce_tensor(value)
        return NotImplemented
