"""The shares and blocks in which `Scan` reads files, with no index of them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from evenfeed.fetch.reader import is_samples_fault
from evenfeed.sources.files.store import File


class Portion(NamedTuple):
    """A share of a file, in bytes of its size. Portions that tile it hold each sample once."""

    file: int
    start: int
    stop: int

    def share_of(self, rows: int, size: int) -> range:
        """Those of some rows that are this portion's, if its file has `size` bytes."""
        if not size:
            return range(0)
        return range(self.start * rows // size, self.stop * rows // size)


class OpenBlock(ABC):
    # This is the file that samples are read straight from, if the block is not in the cache.
    file: File | None = None

    @abstractmethod
    def sample(self, row: int) -> Any:
        """`row` counts from the start of the block."""

    def samples(self, rows: Iterable[int]) -> list[Any]:
        """A sample that fails by its own fault has the exception in its place."""
        samples = []
        for row in rows:
            try:
                samples.append(self.sample(row))
            except Exception as error:
                if isinstance(error, MemoryError) or not is_samples_fault(error):
                    raise
                samples.append(error)
        return samples


@dataclass(frozen=True)
class ScannedBlock:
    """The rows of an open block that are in a portion. Its methods count from the first of them."""

    name: str  # This changes whenever the samples may.
    nbytes: int  # This is about what the samples take uncompressed.
    file: File
    opened: OpenBlock
    share: range
    # These take a row of `opened`. The first gives its row in the file, and may be slow.
    row_in_file: Callable[[int], int]
    place_in_file: Callable[[int], str]
    # Where blocks cannot be counted ahead, these bytes of the file tell how far it has been read.
    stored: Sequence[int] = (0, 0)

    @property
    def rows(self) -> int:
        return len(self.share)

    def samples(self, rows: list[int]) -> list[Any]:
        """A sample that fails by its own fault has the exception in its place."""
        # A changed file would give wrong samples, and a shorter one would crash its mapping.
        if self.opened.file is not None:
            self.opened.file.require_unchanged_while_open()
        return self.opened.samples([self.share[row] for row in rows])

    def describe(self, row: int) -> str:
        return f"{self.file}, {self.place_in_file(self.share[row])}"

    def locate(self, row: int) -> tuple[str, int]:
        """The file, and the row there as the indexed source counts it. This may be slow."""
        return str(self.file), self.row_in_file(self.share[row])
