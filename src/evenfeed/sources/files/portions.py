"""The shares and blocks in which `Scan` reads files, with no index of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.sources.files.cache import name_of
from evenfeed.sources.files.decoder import Decoder, OpenBlock, Outline
from evenfeed.sources.files.identity import needs_fingerprint
from evenfeed.sources.files.listed import Listed
from evenfeed.sources.files.store import File
from evenfeed.util.arrays import segment_of
from evenfeed.util.recent import Recent

_OUTLINES_KEPT = 256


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
        return self.opened.try_each(map(self.share.__getitem__, rows))

    def describe(self, row: int) -> str:
        return f"{self.file}, {self.place_in_file(self.share[row])}"

    def locate(self, row: int) -> tuple[str, int]:
        """The file, and the row there as the indexed source counts it. This may be slow."""
        return str(self.file), self.row_in_file(self.share[row])


class PortionReader:
    """Finds a portion's blocks through the index of its own file."""

    def __init__(self, listed: Listed, decoder: Decoder) -> None:
        self._listed = listed
        self._decoder = decoder
        self._outlines: Recent[Outline] = Recent(_OUTLINES_KEPT)

    def enter(self, portion: Portion) -> File:
        """Return a portion's file, made ready to be named and to be checked for changes."""
        file = self._listed[portion.file]
        if file.fingerprint is None and needs_fingerprint(file):
            file.fingerprint = file.read_fingerprint()
        elif file.store.is_local:
            file.require_unchanged()
        return file

    def count_blocks(self, portion: Portion) -> int:
        return len(self._parts_of(portion)[1])

    def open(self, portion: Portion, number: int, *, retries: bool) -> ScannedBlock | None:
        outline, parts = self._parts_of(portion)
        if number >= len(parts):
            return None
        block = outline.block(parts[number])
        first_row = block.first_row
        wanted = portion.share_of(int(outline.sizes.sum()), block.file.size)
        share = range(max(wanted.start - first_row, 0), min(wanted.stop - first_row, block.rows))
        decoder = self._decoder
        name = decoder.name_by_version(block.file)
        return ScannedBlock(
            name=name_of(name, decoder.identity.conversions, first_row + share.start, len(share)),
            nbytes=int(outline.nbytes[block.number]) * len(share) // block.rows,
            file=block.file,
            opened=decoder.open(block, name, retries=retries),
            share=share,
            row_in_file=lambda row: first_row + row,
            place_in_file=lambda row: f"row {first_row + row}",
        )

    def _parts_of(self, portion: Portion) -> tuple[Outline, range]:
        """The outline of a portion's file, and the numbers of the blocks that it has rows of."""
        file = self.enter(portion)
        outline = self._outlines.recall(portion.file, partial(self._decoder.load_outline, file))
        rows = portion.share_of(int(outline.sizes.sum()), file.size)
        if not rows:
            return outline, range(0)
        first, last = segment_of(outline.starts, np.array([rows[0], rows[-1]])).tolist()
        return outline, range(first, last + 1)
