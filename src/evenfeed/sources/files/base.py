"""`Files`: a format's samples as a dataset, and the blocks of it that are open."""

import copy
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np

from evenfeed.errors import ConfigError, UnreadableError
from evenfeed.plan.blocks import USUAL_LANES, Blocks
from evenfeed.plan.seeds import derive_key, digest
from evenfeed.sources.blocked import BlockDataset, most_lanes
from evenfeed.sources.files.background import in_background
from evenfeed.sources.files.cache import Cache, caches_in, name_of
from evenfeed.sources.files.columns import map_column
from evenfeed.sources.files.decoder import Decoder, OpenBlock
from evenfeed.sources.files.format import Block, Format, Samples
from evenfeed.sources.files.identity import take_fingerprints
from evenfeed.sources.files.index import Index
from evenfeed.sources.files.listed import Listed
from evenfeed.sources.files.listing import relative_names
from evenfeed.sources.files.portions import Portion, PortionReader, ScannedBlock
from evenfeed.sources.files.store import File
from evenfeed.sources.recipes import Versioned
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, segment_of
from evenfeed.util.recent import Recent

_ANNOUNCED_KEPT = 1000
# A block is closed once it has gone unused for this many reads, and this many rows for each lane.
_IDLE_READS = 4
_IDLE_ROWS = 8
# After opening this many blocks, a source looks whether it is being read at random.
_BLOCKS_TO_JUDGE = 1000
# Each epoch may fetch a block again, and a resume needs only the rest of its first blocks.
_FETCHES_TOLERATED = 3

_log = logging.getLogger("evenfeed")

Lanes = int | Literal["auto"] | None


class Files(BlockDataset, Versioned):
    """The samples of files in a `Format`, numbered in file order. All file sources are such.

    Building one only lists the files. They are indexed when something needs a length or an id.

    Args:
        paths: A file, folder, pattern or URL, or a list of them.
        format: An instance of a subclass of `Format`.
        lanes: How many blocks a shuffle reads side by side. With "auto", a large batch
            gets more than 32. None shuffles uniformly.
        cache_dir: Where indexes and fetched blocks are kept.
        cache_bytes: The most that the blocks may take there.
        filesystem: One of pyarrow's or fsspec's, which `paths` are in.

    Examples:
        >>> import evenfeed, pathlib
        >>> class Octets(evenfeed.Format):
        ...     def index(self, file):
        ...         yield file.size, 0, file.size
        ...
        ...     def decode(self, block):
        ...         return list(block.read())
        >>> _ = pathlib.Path("a.u8").write_bytes(bytes([7, 8, 9]))
        >>> list(evenfeed.Files("*.u8", Octets()))
        [7, 8, 9]
    """

    _expected_lanes = 0

    def __init__(
        self,
        paths: Any,
        format: Format,
        *,
        lanes: Lanes = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        filesystem: Any = None,
    ) -> None:
        if os.name != "posix":
            raise ConfigError("Reading files in place needs Linux or macOS. Use a Stream instead.")
        if not isinstance(format, Format):
            raise ConfigError(
                "format must be an instance of a subclass of evenfeed.Format, as in "
                f"Files(paths, MyFormat()), not {format!r:.100}."
            )
        self._has_auto_lanes = isinstance(lanes, str) and lanes == "auto"
        self._lanes: int | None = None
        if self._has_auto_lanes:
            self._lanes = USUAL_LANES
        elif lanes is not None:
            self._lanes = checks.integer('lanes, if not "auto" or None,', lanes, 1)
        limit = None if cache_bytes is None else checks.integer("cache_bytes", cache_bytes, 0)
        self.listed = Listed(format.list_files(paths, filesystem))
        # The caller may go on to change its settings, which name what is cached.
        own_format = copy.copy(format)
        total_bytes = int(self.listed.sizes.sum())
        self._decoder = Decoder(own_format, caches_in(cache_dir, limit), total_bytes)
        self.block_cache = self._decoder.block_cache
        self._portions = PortionReader(self.listed, self._decoder)
        self._blocks_per_lane = 1
        # The open blocks are in two generations, of which the older is closed every now and then.
        self._recent: dict[int, OpenBlock] = {}
        self._older: dict[int, OpenBlock] = {}
        self._announced: Recent[None] = Recent(_ANNOUNCED_KEPT)
        self._reads = self._rows = self._rows_in_all = self._opened = 0
        self._has_warned = False

    @cached_property
    def _decoder(self) -> Decoder:
        """Only a source that was pickled by version 0.2.0 has none of its own."""
        raise ConfigError(
            f"This {type(self).__name__} was pickled by evenfeed 0.2.0, and cannot be read. Build "
            "it again with the same arguments. A loader's saved state then still loads."
        )

    @property
    def index_cache(self) -> Cache:
        return self._decoder.index_cache

    @property
    def files(self) -> list[str]:
        """Their paths or URLs, in the order of the ids."""
        return [str(file) for file in self.listed]

    def __repr__(self) -> str:
        samples = f"{len(self):,} samples in " if "_index" in vars(self) else ""
        return f"<{type(self).__name__} of {samples}{len(self.listed):,} file(s)>"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": {}, "_older": {}}

    def with_arrays(self) -> Self:
        """This source, with lists of numbers as NumPy arrays if its format stores them so."""
        return self

    def column(self, name: str) -> Array:
        """One number for each sample, as int64 or float64. It is mapped from the cache."""
        decoder = self._decoder
        take_fingerprints(self._files, self.index_cache)
        names = [name_of(decoder.name_of_file(file), "column", name) for file in self._files]
        read = partial(decoder.read_column, name=name)
        return map_column(self.index_cache, self._files, names, read)

    def locate(self, id: int) -> tuple[str, int]:
        """The file that a sample is in, and its row there, counted from 0."""
        block, row = self._index.find(id)
        return str(block.file), block.first_row + row

    def describe_sample(self, id: int) -> str:
        block, row = self._index.find(id)
        return f"{block.file}, row {block.first_row + row}"

    def describe_format(self) -> str:
        return self._decoder.identity.label

    def block_bytes(self) -> Array:
        """About how much of its file each block takes."""
        index = self._index
        rows = index.rows_by_file()[index.file_numbers]
        return np.asarray(self.listed.sizes[index.file_numbers] * index.sizes / rows)

    def samples_by_file(self) -> list[tuple[str, int]]:
        rows = self._index.rows_by_file()
        names = [self._decoder.name_of_file(file) for file in self._files]
        if conversions := self._decoder.identity.conversions:
            names = [name_of(name, conversions) for name in names]
        return list(zip(names, rows.tolist(), strict=True))

    def _name_in_state(self, details: str) -> str:
        sizes = self.listed.sizes.tolist()
        names = list(zip(relative_names(self.listed), sizes, strict=True))
        return f"{len(sizes)} {self.describe_format()} ({derive_key(ascii(names), details):016x})"

    # Reading without the index

    @cached_property
    def listing_name(self) -> str:
        """This identifies the data in a state, and is the same wherever the files are copied."""
        identity = self._decoder.identity
        return self._name_in_state(ascii(identity.options) if identity.are_options_in_state else "")

    @cached_property
    def listing_version(self) -> str | None:
        """This changes whenever any sample may. It is None if only reading could tell that."""
        if not self._decoder.notices_edits:
            return None
        identity = self._decoder.identity
        hashed = hashlib.blake2b(ascii((identity.options, identity.conversions)).encode())
        for file in self.listed:
            if not file.has_version:
                return None
            hashed.update(ascii((file.key, file.surroundings)).encode())
        return hashed.hexdigest()

    def count_blocks(self, portion: Portion) -> int | None:
        """None if the portion's blocks can only be found in sequence."""
        return self._portions.count_blocks(portion)

    def open_scanned(
        self, portion: Portion, number: int, *, retries: bool = True
    ) -> ScannedBlock | None:
        """None past the portion's end. An `UnreadableError` is the fault of the file's bytes."""
        return self._portions.open(portion, number, retries=retries)

    # The index

    @cached_property
    def _files(self) -> list[File]:
        return self.listed.take_all()

    @cached_property
    def _index(self) -> Index:
        index = Index(self._files, self._decoder)
        if index.length:
            self._inspect(index.block(0), index.rows_by_file())
        return index

    def _inspect(self, first: Block, rows_by_file: Ids) -> None:
        """Look at the data once all files are indexed, but before any id can be read."""

    # Unlike a plain property, these can be assigned as the base class allows, which mypy misses.

    @cached_property
    def blocks(self) -> Blocks:  # type: ignore[override]
        sizes = self._index.sizes
        contents = f"{derive_key(*(str(file.fingerprint) for file in self._files)):016x}"
        blocks = Blocks(self._name_in_state(digest(sizes)), sizes, self._lanes, contents=contents)
        if self._has_auto_lanes:
            return blocks._replace(most_lanes=most_lanes(len(sizes), self._index.count_fitting))
        return blocks

    @cached_property
    def _length(self) -> int:  # type: ignore[override]
        return self._index.length

    @cached_property
    def reads_ahead(self) -> bool:  # type: ignore[override]
        return self._index.uses_cache

    # Reading by id

    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        for samples, row in zip(*self._open_blocks_of(ids), strict=True):
            yield samples[row]

    def read_ahead(self, ids: Ids) -> None:
        # In a cache that is too small, these blocks would only push out those that are in use.
        needed = 3 * self._lanes_in_use(otherwise=1) * self._decoder.latest_block_bytes
        if self.reads_ahead and needed <= (self.block_cache.limit or 0):
            self._fill(set(segment_of(self._index.starts, ids).tolist()))

    def expect_lanes(self, count: int) -> None:
        # Several loaders may read one source.
        self._expected_lanes = max(count, self._expected_lanes)

    def _lanes_in_use(self, otherwise: int = USUAL_LANES) -> int:
        return self._expected_lanes or self._lanes or otherwise

    def expect_blocks_per_lane(self, count: int) -> None:
        """For a reader whose lanes are each in several blocks at a time, as `Packed`'s are."""
        self._blocks_per_lane = max(count, self._blocks_per_lane)

    def _open_blocks_of(self, ids: Ids) -> tuple[list[Any], list[int]]:
        """The samples of each id's block, and its row there."""
        numbers = segment_of(self._index.starts, ids)
        rows = (ids - self._index.starts[numbers]).tolist()
        self._note_read(len(ids))
        # Threads share these dicts. They are replaced rather than emptied, which needs no lock.
        recent = self._recent
        older = self._older
        listed = numbers.tolist()
        needed = set(listed)
        if missing := sorted(needed.difference(recent)):
            closed = [number for number in missing if number not in older]
            if self.reads_ahead:
                # This thread fetches the first, while others fetch the rest.
                self._fill(closed[1:])
            for number in missing:
                recent[number] = older.get(number) or self._open(number)
        # A changed file would give wrong samples, and a shorter one would crash its mapping.
        for file in {recent[number].file for number in needed}:
            if file is not None:
                file.require_unchanged_while_open()
        return [recent[number].samples for number in listed], rows

    def _open(self, number: int) -> OpenBlock:
        block = self._index.block(number)
        try:
            opened = self._decoder.open(block, self._decoder.name_of_file(block.file))
        except UnreadableError as error:
            return OpenBlock(_Failed(error, block.rows))
        if opened.file is None:
            self._note_opened(block)
        return opened

    def _fill(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._recent and number not in self._older:
                self._announced.recall(number, partial(self._begin_filling, number))

    def _begin_filling(self, number: int) -> None:
        index = self._index
        is_local = self._files[index.file_numbers[number]].store.is_local
        in_background(lambda: self._decoder.fill(index.block(number)), is_local=is_local)

    def _note_read(self, rows: int) -> None:
        """Close the blocks that have been idle, which keeps memory flat."""
        idle_rows = _IDLE_ROWS * self._lanes_in_use() * self._blocks_per_lane
        if self._reads >= _IDLE_READS and self._rows >= idle_rows:
            self._older = self._recent
            self._recent = {}
            self._reads = self._rows = 0
        self._reads += 1
        self._rows += rows
        self._rows_in_all += rows

    def _note_opened(self, block: Block) -> None:
        self._opened += 1
        again = self._decoder.rows_fetched_again
        is_wasteful = again > _FETCHES_TOLERATED * max(self._rows_in_all, block.rows)
        if is_wasteful and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%r fetches its blocks again and again, because its cache of %s bytes cannot hold "
                "those in use. Raise cache_bytes, with a cache_dir on a larger disk if need be. "
                "Fewer lanes need less, and so does a lower num_buckets under a TokenBudget.",
                self,
                f"{self.block_cache.limit or 0:,}",
            )
        is_at_random = self._rows_in_all < 2 * self._opened and block.rows > 100
        all_bytes = len(self._index.starts) * self._decoder.latest_block_bytes
        fits = all_bytes < (self.block_cache.limit or 0)
        if self._opened == _BLOCKS_TO_JUDGE and is_at_random and not fits:
            _log.warning(
                "%r is being read at random and does not fit in its cache, so nearly every sample "
                "costs a whole block. Give the loader the source itself, with shuffle=True and "
                "transform=, or raise cache_bytes.",
                self,
            )


class _Failed(Samples):
    """Each sample fails by itself, so that it can be skipped, with no second try at the block."""

    def __init__(self, fault: Exception, rows: int) -> None:
        super().__init__(rows)
        self._cause = fault.__cause__
        self._message = (
            f"{fault}\nA state that was saved before may not fit a repaired file. To go on from "
            f"one without this block's {rows:,} sample(s), leave the file as it is, and pass "
            'on_error="skip", with max_skipped=1.0 if they come in a row.'
        )

    def __getitem__(self, row: int) -> Any:
        raise UnreadableError(self._message) from self._cause
