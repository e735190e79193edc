"""Datasets that are stored in blocks, such as files, and the source by which a loader reads one."""

import operator
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.progress import Progress
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.collate import Staging
from evenfeed.fetch.reader import Reader, failure, is_samples_fault
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.shelf import Shelf
from evenfeed.plan.blocks import USUAL_LANES, BlockOrder, Blocks, sharding_for
from evenfeed.plan.order import Order, WeightedOrder
from evenfeed.plan.plan import Layout
from evenfeed.plan.seeds import digest
from evenfeed.plan.sharding import Sharding
from evenfeed.sources.base import HasSource, Indexed, LayoutRequest, Source, has_no_columns
from evenfeed.sources.ranges import Ranges
from evenfeed.util.arrays import (
    Allocate,
    Array,
    Ids,
    SegmentMap,
    cut_ranges,
    index_type,
    pieces,
    segment_of,
    starts_of,
)

# These decide the lanes and so the order, which saved states rely on. Never change them.
_LEAST_BLOCKS_PER_LANE = 8
MOST_BYTES_IN_LANES = 4 << 30


def most_lanes(blocks: int, count_fitting: Callable[[], int]) -> int:
    """Each lane needs blocks to shuffle, and a block of every lane must fit a node's cache.

    `count_fitting` says how many blocks fit `MOST_BYTES_IN_LANES`, and may be slow.
    """
    most = blocks // _LEAST_BLOCKS_PER_LANE
    if most <= USUAL_LANES:
        return USUAL_LANES
    return max(min(most, count_fitting()), USUAL_LANES)


class BlockDataset(HasSource):
    """A dataset whose ids are in the order of its blocks. Reading within one block is cheap."""

    blocks: Blocks
    _length: int
    # With this, a block takes long enough to open that it should be begun ahead of need.
    reads_ahead = False
    # With this, `gather` reads a whole batch at once, and `tokens_of` counts each sample's tokens.
    gathers = False
    counts_tokens = False
    # With this, `labels_of` counts the labels of each sample that count in a loss.
    counts_labels = False
    # If a sample is only tokens, and the format knows how many, this column has their count.
    lengths_column: str | None = None
    # These hold what it has decoded, and a loader empties them for each pass.
    shelves: tuple[Shelf, ...] = ()

    def __len__(self) -> int:
        return self._length

    @abstractmethod
    def read(self, ids: Ids, epochs: Ids | int = 0) -> Iterator[Any]:
        """The samples, one by one. Epoch 0 gives those that indexing gives."""

    def read_ahead(self, ids: Ids) -> None:
        """These ids will be read soon."""

    def gather(self, ids: Ids, allocate: Allocate) -> dict[str, Array]:
        raise NotImplementedError

    def tokens_of(self, ids: Ids) -> Ids:
        raise NotImplementedError

    def labels_of(self, ids: Ids) -> Ids:
        raise NotImplementedError

    def column(self, name: str) -> Array:
        raise has_no_columns(name)

    def expect_lanes(self, count: int) -> None:
        """A loader will read this many blocks side by side, whatever `blocks.lanes` says."""

    def __getitem__(self, index: int) -> Any:
        length = self._length
        id = operator.index(index)
        if not -length <= id < length:
            raise IndexError(f"Index {id} is outside the {length:,} samples.")
        return next(self.read(np.array([id % length])))

    def source_for(self, views: list[Any]) -> Source:
        # A subclass may number its samples in another way than the blocks do.
        if len(self) != self._length:
            return Indexed(views[-1] if views else self)
        return Blocked(self, views)


class Blocked(Indexed):
    """A `BlockDataset`, or a selection from one by `Ranges` and PyTorch's `Subset`."""

    def __init__(self, stored: BlockDataset, views: list[Any]) -> None:
        super().__init__(views[-1] if views else stored)
        self.stored = stored
        self._views = views

    @cached_property
    def selection(self) -> "Selected":
        selected = Selected(self.stored.blocks, ())
        for view in self._views:
            if isinstance(view, Ranges):
                selected = selected.by_ranges(view.segments, len(view))
            else:
                selected = selected.by_indices(np.asarray(view.indices, np.int64))
        return selected

    @property
    def only_selects(self) -> bool:
        """Whether no view is of a subclass, which may change the samples."""
        subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
        return all(type(view) in (Ranges, subset) for view in self._views)

    @property
    def is_as_stored(self) -> bool:
        """Whether no subclass has a `__getitem__` of its own, which may change the samples."""
        return self.only_selects and type(self.stored).__getitem__ is BlockDataset.__getitem__

    def over(self, stored: BlockDataset) -> "Blocked":
        """The same selection from a copy of the dataset. It must be `is_as_stored`."""
        return Blocked(stored, self._views)

    def column(self, name: str) -> Array:
        values = self.stored.column(name)
        if not self._views:
            return values
        selected = np.empty(len(self), values.dtype)
        for piece in pieces(len(self)):
            selected[piece] = values[self.selection.to_stored(np.arange(piece.start, piece.stop))]
        return selected

    def layout(self, request: LayoutRequest) -> Layout:
        rows = request.global_size * request.share
        blocks = self.selection.blocks.for_updates_of(rows, request.settled)
        order = BlockOrder(len(self), request.seed, request.shuffle, blocks, request.is_keyed)
        # Each lane's next block is begun when the lane is about half way through its current one.
        lookahead = 1 + (order.lanes or 1) * len(self) // max(len(blocks.sizes), 1) // 2
        return self._layout(order, sharding_for(order), len(self), lookahead)

    def weighted_layout(self, draws: WeightedOrder, request: LayoutRequest) -> Layout:
        return self._layout(draws, Sharding(), draws.count, 1)

    def _layout(self, order: Order, sharding: Sharding, samples: int, lookahead: int) -> Layout:
        stored = self.stored
        layout = Layout(order, sharding, samples)
        if stored.counts_tokens and self.is_as_stored:
            layout = layout._replace(tokens_of=partial(self._count, stored.tokens_of))
        if stored.counts_labels and self.is_as_stored:
            layout = layout._replace(labels_of=partial(self._count, stored.labels_of))
        lookahead *= stored.reads_ahead
        return layout._replace(lookahead=lookahead, contents=stored.blocks.contents)

    def _count(self, count_each: Callable[[Ids], Ids], ids: Ids) -> Ids:
        return count_each(self.selection.to_stored(ids))

    def open(self, order: Order, backend: Backend) -> Reader:
        # Packed rows trade documents between epochs. Under a selection, that would bring in those
        # of the rows that are held out, and a weight or a key would no longer fit its row.
        reads_all = isinstance(order, BlockOrder) and not (self._views or order.is_keyed)
        if isinstance(order, BlockOrder) and order.lanes:
            self.stored.expect_lanes(order.lanes)
        return BlockReader(self, backend, follows_epochs=order.shuffle and reads_all)


class Selected(NamedTuple):
    """The blocks of a selection, and the maps that lead from its ids to those of the whole."""

    blocks: Blocks
    maps: tuple[Any, ...]

    def to_stored(self, ids: Ids) -> Ids:
        for renumber in self.maps:
            ids = renumber(ids)
        return ids

    def by_ranges(self, segments: SegmentMap, length: int) -> "Selected":
        """Each range is cut where a block ends, which takes no memory per sample."""
        blocks = self.blocks
        if blocks.to_ids is not None:
            return self.by_indices(segments(np.arange(length)))
        range_sizes = np.diff(segments.starts, append=length)
        _, sizes = cut_ranges(segments.targets, segments.targets + range_sizes, blocks.sizes)
        name = f"ranges ({digest(np.stack([segments.targets, range_sizes]))}) of {blocks.name}"
        return Selected(blocks._replace(name=name, sizes=sizes[sizes > 0]), (segments, *self.maps))

    def by_indices(self, indices: Ids) -> "Selected":
        """The indices may be in any order, as after `random_split`, so they are sorted by block."""
        blocks = self.blocks
        length = int(blocks.sizes.sum())
        if len(indices) and not -length <= indices.min() <= indices.max() < length:
            raise IndexError(f"The Subset has an index outside its dataset of {length:,} samples.")
        indices = indices % max(length, 1)
        places = indices
        if blocks.to_ids is not None:
            places = np.argsort(blocks.to_ids(np.arange(length)))[indices]
        sizes = np.bincount(segment_of(starts_of(blocks.sizes), places), minlength=1)
        by_place = np.argsort(places, kind="stable").astype(index_type(len(indices)))
        name = f"a subset ({digest(indices)}) of {blocks.name}"
        selected = blocks._replace(name=name, sizes=sizes[sizes > 0], to_ids=by_place.take)
        return Selected(selected, (indices.take, *self.maps))


class BlockReader(Reader):
    """Gives a `BlockDataset` all of a batch's ids at once, so that it can open their blocks."""

    def __init__(self, source: Blocked, backend: Backend, *, follows_epochs: bool) -> None:
        super().__init__(source.dataset, backend)
        self._stored = source.stored
        self._selection = source.selection
        self._is_as_stored = source.is_as_stored
        self._follows_epochs = follows_epochs
        self._epochs: Ids | int = 0
        self.shelves = source.stored.shelves
        self.gathers = source.stored.gathers and self._is_as_stored

    def for_rows(self, epochs: Ids | int, draws: Ids) -> Reader:
        is_unchanged = isinstance(epochs, int) and epochs == self._epochs
        return self._with(_epochs=epochs) if self._follows_epochs and not is_unchanged else self

    def read_ahead(self, ids: Ids) -> None:
        self._stored.read_ahead(self._stored_ids(ids))

    def gather(self, ids: Ids, allocate: Allocate) -> Any:
        columns = self._stored.gather(self._stored_ids(ids), allocate)
        return {key: self._backend.adopt(column) for key, column in columns.items()}

    def read(
        self,
        ids: Ids,
        progress: Progress,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        if not self._is_as_stored:
            return super().read(ids, progress, reseed, staging)
        coming = self._samples(self._stored_ids(ids))
        samples: list[Any] = []
        try:
            for row in progress.follow(ids):
                if reseed is not None:
                    reseed(row)
                samples.append(next(coming))
        except Exception as error:
            if not is_samples_fault(error):
                raise
            raise failure("Reading", [int(ids[len(samples)])], error, can_skip=True) from error
        return samples

    def _samples(self, stored_ids: Ids) -> Iterator[Any]:
        return self._stored.read(stored_ids, self._epochs)

    def _stored_ids(self, ids: Ids) -> Ids:
        return self._selection.to_stored(self._indices(ids))
