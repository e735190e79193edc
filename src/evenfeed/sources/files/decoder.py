"""Runs a format on one file at a time, caches its work, and holds it to its contract."""

import copy
import functools
import itertools
import json
import logging
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evenfeed.errors import ConfigError, EvenfeedError, FileError, UnreadableError, printable
from evenfeed.fetch.reader import is_samples_fault
from evenfeed.sources.files.cache import Cache, Maker, name_of, read_table, write_table
from evenfeed.sources.files.columns import number_in
from evenfeed.sources.files.format import Block, Decoded, FileIndex, Format, Identity, Samples
from evenfeed.sources.files.identity import entry_key, needs_fingerprint
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.sources.recipes import Unknowable
from evenfeed.util.arrays import Array, Ids, starts_of
from evenfeed.util.recent import Recent

# These decide the blocks and so the order, which saved states rely on. Never change them.
_BLOCKS_WANTED = 512
_LEAST_BLOCK_BYTES = 64 << 10
_MOST_BLOCK_BYTES = 16 << 20

_FETCHES_KEPT = 4096

# A store's faults are `FileError`s already, so any other error of a format is of the file's bytes.
_NOT_OF_THE_BYTES = (EvenfeedError, MemoryError, ImportError)

_log = logging.getLogger("evenfeed")


class OpenBlock(NamedTuple):
    samples: Samples
    # This is the file that samples are read straight from, if the block is not in the cache.
    file: File | None = None

    def try_each(self, rows: Iterable[int]) -> list[Any]:
        """A sample that fails by its own fault has the exception in its place."""
        # A changed file would give wrong samples, and a shorter one would crash its mapping.
        if self.file is not None:
            self.file.require_unchanged_while_open()
        samples = self.samples
        found = []
        for row in rows:
            try:
                found.append(samples[row])
            except Exception as error:
                if isinstance(error, MemoryError) or not is_samples_fault(error):
                    raise
                found.append(error)
        return found


class Outline(NamedTuple):
    """One file's index, with the rows and the uncompressed bytes of each of its blocks."""

    file: File
    file_index: FileIndex
    sizes: Ids
    starts: Ids
    nbytes: Ids

    def block(self, number: int) -> Block:
        first_row = int(self.starts[number])
        return Block(self.file, self.file_index, number, first_row, int(self.sizes[number]))


class Decoder:
    """A source's format and its caches."""

    def __init__(self, format: Format, caches: tuple[Cache, Cache], total_bytes: int) -> None:
        self.format = format
        self._lasting_cache, self.block_cache = caches
        # Only this source and its workers have this name.
        self._passing_identity = format.identity_by(secrets.token_hex())
        # Little data gets small blocks, to have enough of them.
        wanted = total_bytes // _BLOCKS_WANTED
        self._usual_bytes = min(max(wanted, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        self.latest_block_bytes = 0
        self._fetched: Recent[Iterator[int]] = Recent(_FETCHES_KEPT)
        self.rows_fetched_again = 0

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker may see other globals, and must not cache its work under this name."""
        return {name: value for name, value in vars(self).items() if name != "identity"}

    @cached_property
    def identity(self) -> Identity:
        """This waits for the first use, by when a global that the format reads may have changed."""
        try:
            return self.format.identify()
        except Unknowable as reason:
            _say_that_nothing_is_kept(type(self.format).__name__, str(reason))
            return self._passing_identity

    @property
    def notices_edits(self) -> bool:
        return self.identity != self._passing_identity

    @property
    def index_cache(self) -> Cache:
        """What no later start can use goes where it is evicted in time."""
        return self._lasting_cache if self.notices_edits else self.block_cache

    def for_format(self, format: Format) -> "Decoder":
        """Return a copy for a format that differs only in its conversions."""
        other = copy.copy(self)
        other.format = format
        return other

    def name_of_file(self, file: File) -> str:
        """All that is cached of a file is named after this."""
        return name_of(self.identity.options, entry_key(file), file.fingerprint, file.surroundings)

    def name_by_version(self, file: File) -> str:
        """Unlike `name_of_file`, this costs no requests to a store that tells versions apart."""
        fingerprint = file.fingerprint if needs_fingerprint(file) else None
        options = self.identity.options
        return name_of("scanned", options, entry_key(file), fingerprint, file.surroundings)

    # A file's index

    def load_index(self, file: File, report: Callable[[int], None] = lambda _: None) -> FileIndex:
        def make(sink: Any) -> None:
            write_table(sink, *(self._released_index(file) or self._make_index(file, report)))

        return FileIndex(*read_table(self.index_cache.get(self.name_of_file(file), make)))

    def load_outline(self, file: File) -> Outline:
        """Entries of the index cache stay for good, so this is for a scan's countless files."""

        def make(sink: Any) -> None:
            write_table(sink, *self._make_index(file, lambda _: None))

        entry = self.block_cache.get(self.name_by_version(file), make)
        return self.outline_of(file, FileIndex(*read_table(entry)))

    def block_sizes(self, file: File, index: FileIndex) -> list[int]:
        return self.format.block_sizes(file, index, self._usual_bytes)

    def outline_of(self, file: File, index: FileIndex) -> Outline:
        sizes = np.array(self.block_sizes(file, index), np.int64)
        nbytes = self.format.decoded_bytes(file, index, sizes)
        return Outline(file, index, sizes, starts_of(sizes), nbytes)

    def _make_index(self, file: File, report: Callable[[int], None]) -> FileIndex:
        own = copy.copy(self.format)
        before = dict(vars(own))
        with file.open() as stream:
            stream.report = report
            try:
                index = self._as_index(own.index(stream), stream)
            except _NOT_OF_THE_BYTES:
                raise
            except Exception as error:
                raise _failure(self.format.index, format(file), error) from error
        _require_nothing_set(own, before)
        return index

    def _as_index(self, found: Iterable[Any], stream: OpenFile) -> FileIndex:
        match found:
            case FileIndex():
                return found
            case (dict(facts), blocks):
                _require_json(self.format, facts)
                return FileIndex(facts, self._table_of(blocks, stream))
        return FileIndex({}, self._table_of(found, stream))

    def _table_of(self, blocks: Iterable[Any], stream: OpenFile) -> Ids:
        table = []
        for block in _refusing_a_result(self.format, blocks):
            if not _is_block(block, stream.size):
                raise FileError(
                    f"{self.format.index.__qualname__} gave {block!r:.100} for {stream.listed}. "
                    "Give three integers for each block: its count of samples, its first byte, and "
                    f"the byte after its last, which is at most {stream.size:,}. If they are "
                    "what the file's header says, it has been cut short."
                )
            if block[0]:
                table.append(block)
            stream.report(block[2])
        return np.array(table, np.int64).reshape(-1, 3)

    def _released_index(self, file: File) -> FileIndex | None:
        """Version 0.2.0 named an index without a fingerprint."""
        entry = self.index_cache.find(name_of(self.identity.options, file.key))
        if entry is None:
            return None
        index = FileIndex(*read_table(entry))
        return index if self.format.trusts_released(index) else None

    # Its blocks

    def open(self, block: Block, file_name: str, *, retries: bool = True) -> OpenBlock:
        """`file_name` stands for the block's file in the cache."""
        block = self._with_span(block)
        if not self.format.uses_cache(block.file, block.file_index):
            block.file.require_unchanged_while_open()
            return OpenBlock(self._decode(block), block.file)
        cached = self.block_cache.get(*self._entry_of(block, file_name, retries=retries))
        self.latest_block_bytes = len(cached)
        return OpenBlock(self._decode(block._replace(cached=cached)))

    def fill(self, block: Block) -> None:
        """Fetch a block ahead of need, unless another process is doing that."""
        if self.format.uses_cache(block.file, block.file_index):
            name = self.name_of_file(block.file)
            self.block_cache.fill(*self._entry_of(self._with_span(block), name, retries=False))

    def read_column(self, file: File, name: str) -> Array:
        index = self.load_index(file)
        if (stored := self.format.read_column(file, index, name)) is not None:
            return stored
        outline = self.outline_of(file, index)
        found = [np.zeros(0, np.int64)]
        for block in map(outline.block, range(len(outline.sizes))):
            opened = self.open(block, self.name_of_file(file))
            numbers = [
                number_in(opened.try_each([row])[0], name, file, block.first_row + row)
                for row in range(block.rows)
            ]
            found.append(np.array(numbers))
        file.require_unchanged()
        return np.concatenate(found)

    def _with_span(self, block: Block) -> Block:
        start, stop = self.format.span_of(block)
        return block._replace(start=start, stop=stop)

    def _entry_of(self, block: Block, file_name: str, *, retries: bool) -> tuple[str, Maker]:
        name = name_of(file_name, block.first_row, block.rows)

        def fetch(sink: Any) -> None:
            self.format.fetch(block, sink, retries=retries)
            if next(self._fetched.recall(name, itertools.count)):
                self.rows_fetched_again += block.rows

        return name, fetch

    def _decode(self, block: Block) -> Samples:
        try:
            decoded = self.format.decode(block)
        except _NOT_OF_THE_BYTES:
            raise
        except Exception as error:
            raise _failure(self.format.decode, _place_of(block), error) from error
        if isinstance(decoded, Samples) and decoded.rows == block.rows:
            return decoded
        method = self.format.decode.__qualname__
        # A table of columns or a text has a length and indexes too, and they are not of samples.
        is_table = isinstance(decoded, Mapping) or hasattr(decoded, "__dataframe__")
        is_sequence = hasattr(decoded, "__len__") and hasattr(decoded, "__getitem__")
        if not is_sequence or is_table or isinstance(decoded, str | bytes):
            raise FileError(f"{method} gave a {type(decoded).__name__}. Return a list of samples.")
        if len(decoded) != block.rows:
            raise FileError(
                f"{method} gave {len(decoded):,} sample(s) for {_place_of(block)}, where its "
                f"index has {block.rows:,}. Make the two count alike."
            )
        return _Copies(decoded)


class _Copies(Samples):
    """A block stays open, so a transform that changed a sample would change it for later reads."""

    def __init__(self, decoded: Decoded) -> None:
        super().__init__(len(decoded))
        self._decoded = decoded

    def __getitem__(self, row: int) -> Any:
        # This is many times quicker than a deep copy. Protocol 5 would keep arrays read-only.
        return pickle.loads(pickle.dumps(self._decoded[row], 4))


def _require_nothing_set(format: Format, before: dict[str, Any]) -> None:
    """`decode` would find another file's value there, or none if the index was in the cache."""
    for name, value in vars(format).items():
        is_kept = name in before and before[name] is value
        if not is_kept and not isinstance(getattr(type(format), name, None), cached_property):
            raise ConfigError(
                f"{format.index.__qualname__} sets self.{name}, which decode would not see. Use a "
                "local variable, and return (facts, blocks) to pass a value on as block.facts."
            )


def _require_json(format: Format, facts: dict[str, Any]) -> None:
    try:
        json.dumps(facts)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{format.index.__qualname__} gave facts that cannot be kept: {error}. Give only "
            "texts, Python's numbers, and lists and dicts of those."
        ) from error


def _refusing_a_result(format: Format, blocks: Any) -> Iterator[Any]:
    """A loop would drop what a generator returns."""
    if (yield from blocks) is not None:
        raise ConfigError(
            f"{format.index.__qualname__} both yields and returns a value. To give facts, collect "
            "the blocks in a list, and return (facts, blocks)."
        )


def _is_block(block: Any, size: int) -> bool:
    match block:
        case (rows, start, stop) if all(isinstance(each, int | np.integer) for each in block):
            return bool(rows >= 0 and 0 <= start <= stop <= size)
    return False


def _place_of(block: Block) -> str:
    return f"{block.file}, rows {block.first_row}:{block.first_row + block.rows}"


def _failure(method: Callable[..., Any], place: str, error: Exception) -> UnreadableError:
    return UnreadableError(
        f"{method.__qualname__} failed on {place}: {type(error).__name__}: {error}"
    )


@functools.cache
def _say_that_nothing_is_kept(name: str, reason: str) -> None:
    message = (
        f"evenfeed cannot tell whether the format {name} has changed, because it {reason}. So its "
        'files are indexed at each start. To cache the index, give the class version = "1", change '
        "that whenever its code changes, and keep only plain values in its attributes."
    )
    _log.warning("%s", printable(message))
