"""What all file sources share: the list of files, their index, and the blocks that are open."""

import hashlib
import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from evenfeed.errors import ConfigError, UnreadableError
from evenfeed.plan.blocks import USUAL_LANES, Blocks
from evenfeed.plan.seeds import derive_key, digest
from evenfeed.sources.blocked import BlockDataset
from evenfeed.sources.files.background import in_background
from evenfeed.sources.files.cache import Maker, caches_in, name_of, read_table, write_table
from evenfeed.sources.files.choosing import Suffixes
from evenfeed.sources.files.columns import map_column, number_in
from evenfeed.sources.files.identity import entry_key, needs_fingerprint, take_fingerprints
from evenfeed.sources.files.listed import Listed
from evenfeed.sources.files.listing import list_files, relative_names
from evenfeed.sources.files.parallel import for_each_file
from evenfeed.sources.files.portions import OpenBlock as OpenBlock
from evenfeed.sources.files.portions import Portion, ScannedBlock
from evenfeed.sources.files.store import File
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, ceil_div, segment_of, starts_of
from evenfeed.util.recent import Recent

# These decide the blocks and so the order, which saved states rely on. Never change them.
_BLOCKS_WANTED = 512
_LEAST_BLOCK_BYTES = 64 << 10
_MOST_BLOCK_BYTES = 16 << 20
_LEAST_BLOCKS_PER_LANE = 8
_MOST_BYTES_IN_LANES = 4 << 30

_INDEXES_KEPT = 256
_ANNOUNCED_KEPT = 1000
# A block is closed once it has gone unused for this many reads, and this many rows for each lane.
_IDLE_READS = 4
_IDLE_ROWS = 8
# After opening this many blocks, a source looks whether it is being read at random.
_BLOCKS_TO_JUDGE = 1000

_log = logging.getLogger("evenfeed")

Lanes = int | Literal["auto"] | None


class FileIndex(NamedTuple):
    """What a format notes of one file: a few facts as JSON values, and a table of any length."""

    facts: dict[str, Any]
    table: Array


class Block(NamedTuple):
    """Consecutive rows of one file. `number` counts the blocks of that file."""

    file: File
    file_index: FileIndex
    number: int
    first_row: int
    rows: int


class _Index(NamedTuple):
    """The blocks of all files."""

    blocks: Blocks
    files: Ids
    starts: Ids
    uses_cache: bool


class _Outline(NamedTuple):
    """One file's index, with the rows and the uncompressed bytes of each of its blocks."""

    file: File
    file_index: FileIndex
    sizes: Ids
    starts: Ids
    nbytes: Ids

    def block(self, number: int) -> Block:
        first_row = int(self.starts[number])
        return Block(self.file, self.file_index, number, first_row, int(self.sizes[number]))


class _FailedBlock(OpenBlock):
    """Each sample fails by itself, so that it can be skipped, with no second try at the block."""

    def __init__(self, fault: Exception, rows: int) -> None:
        self._message = (
            f"{fault}\nA state that was saved before may not fit a repaired file. To go on from "
            f"one without this block's {rows:,} sample(s), leave the file as it is, and pass "
            'on_error="skip", with max_skipped=1.0 if they come in a row.'
        )

    def sample(self, row: int) -> Any:
        raise UnreadableError(self._message)


class FileDataset(BlockDataset):
    """Files whose samples are numbered in file order. A subclass reads one format.

    Building one only lists the files. They are indexed when something needs a length or an id.
    """

    suffixes: Suffixes
    # A file with the first of these endings may be described by one beside it with the second.
    sidecar: tuple[str, str] | None = None

    def __init__(
        self,
        paths: Any,
        options: tuple[object, ...],
        lanes: Lanes,
        cache_dir: str | os.PathLike[str] | None,
        cache_bytes: int | None,
        filesystem: Any,
    ) -> None:
        """`options` are those arguments of the format that decide its index or its blocks."""
        if os.name != "posix":
            raise ConfigError("Reading files in place needs Linux or macOS. Use a Stream instead.")
        self._has_auto_lanes = isinstance(lanes, str) and lanes == "auto"
        self._lanes: int | None = None
        if self._has_auto_lanes:
            self._lanes = USUAL_LANES
        elif lanes is not None:
            self._lanes = checks.integer('lanes, if not "auto" or None,', lanes, 1)
        limit = None if cache_bytes is None else checks.integer("cache_bytes", cache_bytes, 0)
        files = list_files(paths, filesystem, self.suffixes, sidecar=self.sidecar)
        for file, surroundings in self._look_around(files).items():
            file.surroundings = surroundings
        self.listed = Listed(files)
        self._options = (self.format, *options)
        self.index_cache, self.block_cache = caches_in(cache_dir, limit)
        total = int(self.listed.sizes.sum())
        self._block_bytes = min(max(total // _BLOCKS_WANTED, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        self._expected_lanes = 0
        self._blocks_per_lane = 1
        self._outlines: Recent[_Outline] = Recent(_INDEXES_KEPT)
        self._indexes: Recent[FileIndex] = Recent(_INDEXES_KEPT)
        # The open blocks are in two generations, of which the older is closed every now and then.
        self._recent: dict[int, OpenBlock] = {}
        self._older: dict[int, OpenBlock] = {}
        self._announced: Recent[None] = Recent(_ANNOUNCED_KEPT)
        self._reads = self._rows = self._rows_in_all = self._opened = 0
        self._latest_block_bytes = 0

    # What a format provides

    format: str
    # These are arguments that change the types of values, and not the index, a block or a state.
    _conversions: tuple[object, ...] = ()
    # A state must outlast the raising of a limit, which an error asks for.
    _options_are_limits = False

    def describe_format(self) -> str:
        """This is part of the name in a state."""
        return f"{self.format} file(s)"

    @abstractmethod
    def _scan(self, file: File, report: Callable[[int], None]) -> FileIndex:
        """Index a file. `report` may be told how many of its bytes have been read."""

    @abstractmethod
    def _block_sizes(self, file: File, index: FileIndex) -> list[int]:
        """The rows in each of the file's blocks."""

    @abstractmethod
    def _uses_cache(self, file: File, index: FileIndex) -> bool:
        """If not, samples are read straight from the file."""

    @abstractmethod
    def _write_block(self, block: Block, sink: Any, *, retries: bool) -> None:
        """Fetch and decode a block for the cache."""

    @abstractmethod
    def _open_block(self, block: Block, cached: memoryview | None) -> OpenBlock: ...

    def _look_around(self, files: list[File]) -> dict[File, Any]:
        """What decides a file's samples besides its bytes, for the files that have such a thing.

        It is found anew at each start, and its `repr` is part of the name of all that is cached.
        """
        return {}

    def _trusts_released(self, index: FileIndex) -> bool:
        """Whether an index that version 0.2.0 made is right. If not, the file is scanned again."""
        return True

    def _inspect(self, first: Block, rows_by_file: Ids) -> None:
        """Look at the data once all files are indexed, but before any id can be read."""

    def _uncompressed_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        """About what the samples take, for each of a file's blocks, which have `sizes` rows."""
        return (sizes * (file.size / max(sizes.sum(), 1))).astype(np.int64)

    def _read_column(self, file: File, index: FileIndex, name: str) -> Array:
        """A format that stores its columns apart need not read whole samples."""
        outline = self._outline_of(file, index)
        found = [np.zeros(0, np.int64)]
        for number in range(len(outline.sizes)):
            block = outline.block(number)
            opened = self._load_block(block, self._name_of_file(file))
            numbers = [
                number_in(opened.samples([row])[0], name, file, block.first_row + row)
                for row in range(block.rows)
            ]
            found.append(np.array(numbers))
        file.require_unchanged()
        return np.concatenate(found)

    def _equal_blocks(self, file: File, rows: int) -> list[int]:
        """For a file that can be cut anywhere. Little data gets small blocks, to have enough."""
        count = min(ceil_div(file.size, self._block_bytes), rows)
        return [(rows + number) // count for number in range(count)]

    # Public

    @property
    def files(self) -> list[str]:
        """Their paths or URLs, in the order of the ids."""
        return [str(file) for file in self.listed]

    def __repr__(self) -> str:
        samples = f"{len(self):,} samples in " if "_index" in vars(self) else ""
        return f"<{type(self).__name__} of {samples}{len(self.listed):,} file(s)>"

    def with_arrays(self) -> Self:
        """This source, with lists of numbers as NumPy arrays if its format stores them so."""
        return self

    def column(self, name: str) -> Array:
        """One number for each sample, as int64 or float64. It is mapped from the cache."""
        take_fingerprints(self._files, self.index_cache)
        names = [name_of(self._name_of_file(file), "column", name) for file in self._files]

        def read(file: File) -> Array:
            return self._read_column(file, self._load_index(file), name)

        return map_column(self.index_cache, self._files, names, read)

    def locate(self, id: int) -> tuple[str, int]:
        """The file that a sample is in, and its row there, counted from 0."""
        block, row = self._find(id)
        return str(block.file), block.first_row + row

    def describe_sample(self, id: int) -> str:
        block, row = self._find(id)
        return f"{block.file}, row {block.first_row + row}"

    def block_bytes(self) -> Array:
        """About how much of its file each block takes."""
        sizes = self.blocks.sizes
        rows = self._rows_by_file(self._block_files, sizes)[self._block_files]
        return np.asarray(self.listed.sizes[self._block_files] * sizes / rows)

    def samples_by_file(self) -> list[tuple[str, int]]:
        """For each file in order, a name that changes whenever its samples do, and their count."""
        rows = self._rows_by_file(self._block_files, self.blocks.sizes)
        names = [self._name_of_file(file) for file in self._files]
        if self._conversions:
            names = [name_of(name, self._conversions) for name in names]
        return list(zip(names, rows.tolist(), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": {}, "_older": {}}

    # Reading without the index

    @cached_property
    def listing_name(self) -> str:
        """This identifies the data in a state, and is the same wherever the files are copied."""
        return self._name_in_state("" if self._options_are_limits else ascii(self._options))

    @cached_property
    def listing_version(self) -> str | None:
        """This changes whenever any sample may. It is None if only reading could tell that."""
        hashed = hashlib.blake2b(ascii((self._options, self._conversions)).encode())
        for file in self.listed:
            if not file.has_version:
                return None
            hashed.update(ascii((file.key, file.surroundings)).encode())
        return hashed.hexdigest()

    def count_blocks(self, portion: Portion) -> int | None:
        """None if the portion's blocks can only be found in sequence."""
        return len(self._parts_of(portion)[1])

    def open_scanned(
        self, portion: Portion, number: int, *, retries: bool = True
    ) -> ScannedBlock | None:
        """None past the portion's end. An `UnreadableError` is the fault of the file's bytes."""
        outline, parts = self._parts_of(portion)
        if number >= len(parts):
            return None
        block = outline.block(parts[number])
        file, _, in_file, first_row, rows = block
        wanted = portion.share_of(int(outline.sizes.sum()), file.size)
        share = range(max(wanted.start - first_row, 0), min(wanted.stop - first_row, rows))
        name = self._name_by_version(file)
        return ScannedBlock(
            name=name_of(name, self._conversions, first_row + share.start, len(share)),
            nbytes=int(outline.nbytes[in_file]) * len(share) // rows,
            file=file,
            opened=self._load_block(block, name, retries=retries),
            share=share,
            row_in_file=lambda row: first_row + row,
            place_in_file=lambda row: f"row {first_row + row}",
        )

    def _parts_of(self, portion: Portion) -> tuple[_Outline, range]:
        """The outline of a portion's file, and the numbers of the blocks that it has rows of."""
        file = self._enter(portion)
        outline = self._outlines.recall(portion.file, partial(self._load_outline, file))
        rows = portion.share_of(int(outline.sizes.sum()), file.size)
        if not rows:
            return outline, range(0)
        first, last = segment_of(outline.starts, np.array([rows[0], rows[-1]])).tolist()
        return outline, range(first, last + 1)

    def _enter(self, portion: Portion) -> File:
        """A portion's file, made ready to be named and to be checked for changes."""
        file = self.listed[portion.file]
        if file.fingerprint is None and needs_fingerprint(file):
            file.fingerprint = file.read_fingerprint()
        elif file.store.is_local:
            file.require_unchanged()
        return file

    def _name_by_version(self, file: File) -> str:
        """Unlike `_name_of_file`, this costs no requests to a store that tells versions apart."""
        fingerprint = file.fingerprint if needs_fingerprint(file) else None
        return name_of("scanned", self._options, entry_key(file), fingerprint, file.surroundings)

    def _load_outline(self, file: File) -> _Outline:
        def make(sink: Any) -> None:
            write_table(sink, *self._scan(file, lambda _: None))

        # Entries of the index cache stay for good, and a scan may pass countless files.
        entry = self.block_cache.get(self._name_by_version(file), make)
        return self._outline_of(file, FileIndex(*read_table(entry)))

    def _outline_of(self, file: File, index: FileIndex) -> _Outline:
        sizes = np.array(self._block_sizes(file, index), np.int64)
        nbytes = self._uncompressed_bytes(file, index, sizes)
        return _Outline(file, index, sizes, starts_of(sizes), nbytes)

    # The index

    @cached_property
    def _files(self) -> list[File]:
        return self.listed.take_all()

    @cached_property
    def _index(self) -> _Index:
        take_fingerprints(self._files, self.index_cache)
        table_name = name_of(*map(self._name_of_file, self._files))
        entry = self.index_cache.find(table_name)
        if entry is None:
            # No lock is held meanwhile, so that ranks which start together share the files.
            found = self._list_blocks()
            entry = self.index_cache.get(table_name, lambda sink: write_table(sink, *found))
        facts, table = read_table(entry)
        block_files, sizes = np.array(table)
        if len(sizes):
            file = self._files[block_files[0]]
            first = Block(file, self._load_index(file), 0, 0, int(sizes[0]))
            self._inspect(first, self._rows_by_file(block_files, sizes))

        contents = f"{derive_key(*(str(file.fingerprint) for file in self._files)):016x}"
        blocks = Blocks(self._name_in_state(digest(sizes)), sizes, self._lanes, contents=contents)
        if self._has_auto_lanes:
            blocks = blocks._replace(most_lanes=self._most_lanes(len(sizes), table_name))
        return _Index(blocks, block_files, starts_of(sizes), facts["uses_cache"])

    # Unlike a plain property, these can be assigned as the base class allows, which mypy misses.

    @cached_property
    def blocks(self) -> Blocks:  # type: ignore[override]
        return self._index.blocks

    @cached_property
    def _length(self) -> int:  # type: ignore[override]
        return int(self._index.blocks.sizes.sum())

    @cached_property
    def reads_ahead(self) -> bool:  # type: ignore[override]
        return self._index.uses_cache

    @property
    def _block_files(self) -> Ids:
        return self._index.files

    @property
    def _starts(self) -> Ids:
        return self._index.starts

    def _most_lanes(self, blocks: int, table_name: str) -> int:
        """Each lane needs blocks to shuffle, and a block of every lane must fit a node's cache."""
        most = blocks // _LEAST_BLOCKS_PER_LANE
        if most <= USUAL_LANES:
            return USUAL_LANES

        def measure(number: int, report: Callable[[int], None]) -> Ids:
            file = self._files[number]
            return self._outline_of(file, self._load_index(file)).nbytes

        def count_fitting(sink: Any) -> None:
            nbytes = np.concatenate(for_each_file("Measuring", self._files, measure))
            totals = np.cumsum(np.sort(nbytes)[::-1])
            sink.write(b"%d" % np.searchsorted(totals, _MOST_BYTES_IN_LANES, side="right"))

        fitting = int(self.index_cache.get(name_of(table_name, "lanes"), count_fitting))
        return max(min(most, fitting), USUAL_LANES)

    def _name_in_state(self, details: str) -> str:
        sizes = self.listed.sizes.tolist()
        names = list(zip(relative_names(self.listed), sizes, strict=True))
        return f"{len(sizes)} {self.describe_format()} ({derive_key(ascii(names), details):016x})"

    def _rows_by_file(self, block_files: Ids, sizes: Ids) -> Ids:
        return np.bincount(block_files, sizes, len(self._files)).astype(np.int64)

    def _list_blocks(self) -> tuple[dict[str, Any], Ids]:
        """One table for all files, so that a later start need not open each one's index."""
        files = self._files

        def summarise(number: int, report: Callable[[int], None]) -> tuple[list[int], bool]:
            index = self._load_index(files[number], report)
            return self._block_sizes(files[number], index), self._uses_cache(files[number], index)

        found = for_each_file("Indexing", files, summarise)
        sizes = [size for sizes, _ in found for size in sizes]
        numbers = np.repeat(np.arange(len(files)), [len(sizes) for sizes, _ in found])
        facts = {"uses_cache": any(uses_cache for _, uses_cache in found)}
        return facts, np.array([numbers, sizes], np.int64)

    def _name_of_file(self, file: File) -> str:
        """All that is cached of a file is named after this."""
        return name_of(self._options, entry_key(file), file.fingerprint, file.surroundings)

    def _load_index(self, file: File, report: Callable[[int], None] = lambda _: None) -> FileIndex:
        def make(sink: Any) -> None:
            write_table(sink, *(self._released_index(file) or self._scan(file, report)))

        return FileIndex(*read_table(self.index_cache.get(self._name_of_file(file), make)))

    def _released_index(self, file: File) -> FileIndex | None:
        """Version 0.2.0 named an index without a fingerprint."""
        entry = self.index_cache.find(name_of(self._options, file.key))
        if entry is None:
            return None
        index = FileIndex(*read_table(entry))
        return index if self._trusts_released(index) else None

    def _block(self, number: int) -> Block:
        file_number = int(self._block_files[number])
        file = self._files[file_number]
        index = self._indexes.recall(file_number, partial(self._load_index, file))
        first = int(self._block_files.searchsorted(file_number))
        first_row = int(self._starts[number] - self._starts[first])
        rows = int(self.blocks.sizes[number])
        return Block(file, index, number - first, first_row, rows)

    def _find(self, id: int) -> tuple[Block, int]:
        if not 0 <= id < self._length:
            raise IndexError(f"Id {id} is outside the {self._length:,} samples.")
        number = int(segment_of(self._starts, np.array(id)))
        return self._block(number), int(id - self._starts[number])

    # Reading

    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        for block, row in zip(*self._open_blocks_of(ids), strict=True):
            yield block.sample(row)

    def read_ahead(self, ids: Ids) -> None:
        # In a cache that is too small, these blocks would only push out those that are in use.
        needed = 3 * self._lanes_in_use(otherwise=1) * self._latest_block_bytes
        if self.reads_ahead and needed <= (self.block_cache.limit or 0):
            self._fill(set(segment_of(self._starts, ids).tolist()))

    def expect_lanes(self, count: int) -> None:
        # Several loaders may read one source.
        self._expected_lanes = max(count, self._expected_lanes)

    def _lanes_in_use(self, otherwise: int = USUAL_LANES) -> int:
        return self._expected_lanes or self._lanes or otherwise

    def expect_blocks_per_lane(self, count: int) -> None:
        """For a reader whose lanes are each in several blocks at a time, as `Packed`'s are."""
        self._blocks_per_lane = max(count, self._blocks_per_lane)

    def _open_blocks_of(self, ids: Ids) -> tuple[list[Any], list[int]]:
        """Each id's open block, and its row there."""
        numbers = segment_of(self._starts, ids)
        rows = (ids - self._starts[numbers]).tolist()
        self._note_read(len(ids))
        # Threads share these dicts. They are replaced rather than emptied, which needs no lock.
        recent = self._recent
        older = self._older
        listed = numbers.tolist()
        needed = set(listed)
        missing = needed.difference(recent)
        closed = sorted(missing.difference(older))
        if self.reads_ahead:
            # This thread fetches the first, while others fetch the rest.
            self._fill(closed[1:])
        for number in sorted(missing):
            recent[number] = older.get(number) or self._open(number)
        # A changed file would give wrong samples, and a shorter one would crash its mapping.
        for file in {recent[number].file for number in needed}:
            if file is not None:
                file.require_unchanged_while_open()
        return [recent[number] for number in listed], rows

    def _open(self, number: int) -> OpenBlock:
        block = self._block(number)
        try:
            opened = self._load_block(block, self._name_of_file(block.file))
        except UnreadableError as error:
            return _FailedBlock(error, block.rows)
        if opened.file is None:
            self._note_opened(block)
        return opened

    def _load_block(self, block: Block, file_name: str, *, retries: bool = True) -> OpenBlock:
        if not self._uses_cache(block.file, block.file_index):
            block.file.require_unchanged()
            opened = self._open_block(block, None)
            opened.file = block.file
            return opened
        cached = self.block_cache.get(*self._entry_of(block, file_name, retries=retries))
        self._latest_block_bytes = len(cached)
        return self._open_block(block, cached)

    def _fill(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._recent and number not in self._older:
                fill = partial(self._fill_one, number)
                self._announced.recall(number, partial(in_background, fill))

    def _fill_one(self, number: int) -> None:
        block = self._block(number)
        if self._uses_cache(block.file, block.file_index):
            name = self._name_of_file(block.file)
            self.block_cache.fill(*self._entry_of(block, name, retries=False))

    def _entry_of(self, block: Block, file_name: str, *, retries: bool) -> tuple[str, Maker]:
        name = name_of(file_name, block.first_row, block.rows)
        return name, partial(self._write_block, block, retries=retries)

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
        is_at_random = self._rows_in_all < 2 * self._opened and block.rows > 100
        fits = len(self._starts) * self._latest_block_bytes < (self.block_cache.limit or 0)
        if self._opened == _BLOCKS_TO_JUDGE and is_at_random and not fits:
            _log.warning(
                "%r is being read at random and does not fit in its cache, so nearly every sample "
                "costs a whole block. Give the loader the source itself, with shuffle=True and "
                "transform=, or raise cache_bytes.",
                self,
            )
