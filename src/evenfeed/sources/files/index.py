"""The index of all of a source's files, by which a sample is found from its id."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from evenfeed.sources.blocked import MOST_BYTES_IN_LANES
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.files.decoder import Decoder
from evenfeed.sources.files.format import Block, FileIndex
from evenfeed.sources.files.identity import take_fingerprints
from evenfeed.sources.files.parallel import for_each_file
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import Ids, segment_of, starts_of
from evenfeed.util.recent import Recent

_INDEXES_KEPT = 256


class Index:
    """The blocks of all files, in order. Building it indexes each file that the cache lacks."""

    def __init__(self, files: list[File], decoder: Decoder) -> None:
        self._files = files
        self._decoder = decoder
        self._recent: Recent[FileIndex] = Recent(_INDEXES_KEPT)
        cache = decoder.index_cache
        take_fingerprints(files, cache)
        self._name = name_of(*map(decoder.name_of_file, files))
        entry = cache.find(self._name)
        if entry is None:
            # No lock is held meanwhile, so that ranks which start together share the files.
            found = self._list_blocks()
            entry = cache.get(self._name, lambda sink: write_table(sink, *found))
        facts, table = read_table(entry)
        self.uses_cache: bool = facts["uses_cache"]
        # These have each block's file, its rows, and its first id.
        self.file_numbers, self.sizes = np.array(table)
        self.starts = starts_of(self.sizes)
        self.length = int(self.sizes.sum())

    def rows_by_file(self) -> Ids:
        return np.bincount(self.file_numbers, self.sizes, len(self._files)).astype(np.int64)

    def block(self, number: int) -> Block:
        file_number = int(self.file_numbers[number])
        file = self._files[file_number]
        index = self._recent.recall(file_number, partial(self._decoder.load_index, file))
        first = int(self.file_numbers.searchsorted(file_number))
        first_row = int(self.starts[number] - self.starts[first])
        return Block(file, index, number - first, first_row, int(self.sizes[number]))

    def find(self, id: int) -> tuple[Block, int]:
        """Return the sample's block, and its row there."""
        if not 0 <= id < self.length:
            raise IndexError(f"Id {id} is outside the {self.length:,} samples.")
        number = int(segment_of(self.starts, np.array(id)))
        return self.block(number), int(id - self.starts[number])

    def count_fitting(self) -> int:
        """How many of the largest blocks the lanes have room for."""
        decoder = self._decoder

        def measure(number: int, report: Callable[[int], None]) -> Ids:
            file = self._files[number]
            return decoder.outline_of(file, decoder.load_index(file)).nbytes

        def count(sink: Any) -> None:
            nbytes = np.concatenate(for_each_file("Measuring", self._files, measure))
            totals = np.cumsum(np.sort(nbytes)[::-1])
            sink.write(b"%d" % np.searchsorted(totals, MOST_BYTES_IN_LANES, side="right"))

        return int(decoder.index_cache.get(name_of(self._name, "lanes"), count))

    def _list_blocks(self) -> tuple[dict[str, Any], Ids]:
        """One table for all files, so that a later start need not open each one's index."""
        files = self._files
        decoder = self._decoder

        def summarise(number: int, report: Callable[[int], None]) -> tuple[list[int], bool]:
            file = files[number]
            index = decoder.load_index(file, report)
            return decoder.block_sizes(file, index), decoder.format.uses_cache(file, index)

        found = for_each_file("Indexing", files, summarise)
        sizes = [size for sizes, _ in found for size in sizes]
        numbers = np.repeat(np.arange(len(files)), [len(sizes) for sizes, _ in found])
        facts = {"uses_cache": any(uses_cache for _, uses_cache in found)}
        return facts, np.array([numbers, sizes], np.int64)
