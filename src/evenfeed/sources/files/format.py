"""The contract of a file format: where a file's blocks are, and how one is decoded."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from evenfeed.sources.files.listing import list_files
from evenfeed.sources.files.store import File, OpenFile
from evenfeed.sources.recipes import Unknowable, fingerprint
from evenfeed.util.arrays import Array, Ids, ceil_div

_COPIED_AT_ONCE = 64 << 20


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
    # These are the bytes of the file that hold it.
    start: int = 0
    stop: int = 0
    # This is what `Format.fetch` wrote, unless the block is read straight from its file.
    cached: memoryview | None = None

    @property
    def facts(self) -> dict[str, Any]:
        return self.file_index.facts

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return the block's bytes, or a part of them, counted from its own start."""
        if self.cached is not None:
            return self.cached[start:stop].tobytes()
        start, stop, _ = slice(start, stop).indices(self.stop - self.start)
        return self.file.read(self.start + start, self.start + max(start, stop))

    def map(self) -> memoryview:
        """Return the block's bytes without a copy."""
        if self.cached is not None:
            return self.cached
        return self.file.map(self.start, self.stop)


class Decoded(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Any: ...


class Samples(ABC):
    """A decoded block that makes each sample anew, so that none has to be copied."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    @abstractmethod
    def __getitem__(self, row: int) -> Any:
        """`row` counts from the start of the block."""


class Identity(NamedTuple):
    """What tells a format and its settings from any other."""

    label: str  # A state and `evenfeed plan` call the files this.
    options: tuple[
        object, ...
    ]  # These decide the index and the blocks, and name them in the cache.
    conversions: tuple[object, ...] = ()  # These change only the values that a block gives.
    # A state must outlast a limit that is raised, or code that is mended.
    are_options_in_state: bool = True


class Format(ABC):
    """Tells `Files` where a file's blocks are, and how one is decoded.

    A block is the unit of fetching and shuffling: some whole samples that lie together. A subclass
    sets `suffixes`, and has `index` and `decode`. Both must give the same for the same bytes, in
    any process, and may run in several threads at once. An error in `decode` fails all of the
    block's samples, and `on_error="skip"` skips them. Another count of samples than `index` gave
    is an error that is never skipped.

    What is cached is named by the subclass's code and attributes, so an edit never meets stale
    blocks. Spawned workers get the format by pickle.

    Attributes:
        suffixes: The endings of the files that are taken from a folder, such as `(".txt",)`.
        version: Stands for the code, if that cannot be followed because it opens or loads things.
            Without one, such a format's files are indexed at each start. Change it with the code.

    Examples:
        >>> import evenfeed, pathlib
        >>> class Whole(evenfeed.Format):
        ...     suffixes = (".txt",)
        ...
        ...     def index(self, file):
        ...         yield 1, 0, file.size
        ...
        ...     def decode(self, block):
        ...         return [block.read().decode()]
        >>> _ = pathlib.Path("a.txt").write_text("Hello")
        >>> evenfeed.Files("a.txt", Whole())[0]
        'Hello'
    """

    suffixes: tuple[str, ...] = ()
    version: str | None = None

    @abstractmethod
    def index(self, file: OpenFile, /) -> Iterable[Any]:
        """Give `(rows, start, stop)` for each block in order: its count of samples, and its bytes.

        `file` is a binary file object that can seek, with a `name` and a `size`. To keep a header
        for `decode`, return `(facts, blocks)` instead, where `facts` is a dict of JSON values.
        """

    @abstractmethod
    def decode(self, block: Block) -> Decoded:
        """Return a block's samples, as a list or anything else with a length and indexes.

        `block.read()` gives its bytes, and `block.read(start, stop)` a part of them. It also has
        `rows`, `facts`, and `first_row`, which counts in its file. Each sample is copied by pickle
        as it is read, so a transform may change it.
        """

    # The rest is for evenfeed's own formats, most of which keep another table than one of blocks.

    def identify(self) -> Identity:
        """Raise `Unknowable` if an edit could go unnoticed."""
        try:
            return self.identity_by(fingerprint(self))
        except Unknowable:
            if self.version is None:
                raise
        return self.identity_by(self.version, fingerprint(vars(self)))

    def identity_by(self, *options: object) -> Identity:
        name = type(self).__name__
        return Identity(f"{name} file(s)", ("Format", name, *options), are_options_in_state=False)

    def list_files(self, paths: Any, filesystem: Any) -> list[File]:
        """A file's `surroundings` must hold whatever decides its samples besides its bytes."""
        endings = [self.suffixes] if isinstance(self.suffixes, str) else self.suffixes
        return list_files(paths, filesystem, (tuple(map(str.lower, endings)) or ("",),))

    def block_sizes(self, file: File, index: FileIndex, usual_bytes: int) -> list[int]:
        """The rows of each block. A file that can be cut anywhere is cut into `usual_bytes`."""
        return list(index.table[:, 0].tolist())

    def decoded_bytes(self, file: File, index: FileIndex, sizes: Ids) -> Ids:
        """About what the samples take, for each of a file's blocks, which have `sizes` rows."""
        return (sizes * (file.size / max(sizes.sum(), 1))).astype(np.int64)

    def span_of(self, block: Block) -> tuple[int, int]:
        """The block's `start` and `stop`."""
        _, start, stop = block.file_index.table[block.number].tolist()
        return start, stop

    def uses_cache(self, file: File, index: FileIndex) -> bool:
        """If not, samples are read straight from the file."""
        return not file.store.is_local

    def fetch(self, block: Block, sink: Any, *, retries: bool) -> None:
        """Write what `decode` needs to the cache. One process of a node does this."""
        copy_range(block.file, block.start, block.stop, sink, retries=retries)

    def read_column(self, file: File, index: FileIndex, name: str) -> Array | None:
        """None unless the column can be read without the samples."""
        return None

    def trusts_released(self, index: FileIndex) -> bool:
        """Whether an index that version 0.2.0 made is right. If not, it is made again."""
        return True


def equal_blocks(file: File, rows: int, usual_bytes: int) -> list[int]:
    """The sizes of the blocks of a file that can be cut anywhere."""
    count = min(ceil_div(file.size, usual_bytes), rows)
    return [(rows + number) // count for number in range(count)]


def copy_range(file: File, start: int, stop: int, sink: Any, *, retries: bool) -> None:
    with file.open(buffered=False, retries=retries) as stream:
        for first in range(stream.seek(start), stop, _COPIED_AT_ONCE):
            sink.write(stream.read(min(stop - first, _COPIED_AT_ONCE)))
