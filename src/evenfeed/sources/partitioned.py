"""A dataset too big to open on every rank."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.plan.lanes import LaneOrder, Lanes, WeightedLaneOrder
from evenfeed.plan.order import WeightedOrder
from evenfeed.plan.plan import Layout
from evenfeed.sources.base import LayoutRequest, Source
from evenfeed.util import checks
from evenfeed.util.arrays import Ids, SegmentMap, cut_ranges, starts_of

# This is some groups' dataset, and the maps that lead from an id to its index there.
_Loaded = tuple[Any, tuple[SegmentMap, ...]]


class Grouped(Source):
    """Data in groups, read by lanes. Ids number the groups end to end."""

    splits_ranks = True
    wrapping_advice = "It splits itself among the ranks, so give it to the loader as it is."

    group_sizes: Ids
    # If groups share files, this has a row of file numbers for each.
    group_files: Ids | None = None
    _opened: tuple[list[int], _Loaded] | None = None

    @abstractmethod
    def _load(self, groups: list[int]) -> _Loaded: ...

    def __len__(self) -> int:
        """The samples of all groups."""
        return int(self.group_sizes.sum())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def layout(self, request: LayoutRequest) -> Layout:
        length = len(self)
        lanes = Lanes(length, request.step_sizes, request.split)
        files = self._files_under(request) if request.shuffle else None
        order = LaneOrder(
            length, request.seed, request.shuffle, self.group_sizes, lanes, files=files
        )
        return Layout(order, lanes, length)

    def weighted_layout(self, draws: WeightedOrder, request: LayoutRequest) -> Layout:
        if not draws.replacement:
            raise ConfigError(
                "Draws without replacement compare all samples, so they cannot keep to each rank's "
                "groups of a Partitioned. Pass replacement=True, or open the whole dataset on "
                "every rank."
            )
        lanes = Lanes(draws.count, request.step_sizes, request.split)
        if request.drops_last:
            # The dropped draws would all come from the first lanes, and so bias the rest.
            lanes = Lanes(
                draws.count - draws.count % lanes.count, request.step_sizes, request.split
            )
        files = self._files_under(request)
        order = WeightedLaneOrder(
            len(self), request.seed, True, self.group_sizes, lanes, draws, files=files
        )
        return Layout(order, lanes, draws.count)

    def _files_under(self, request: LayoutRequest) -> Ids | None:
        """A state whose groups were not kept by file goes on in its own order."""
        is_by_file = request.settled is None or "by_file" in request.settled
        return self.group_files if is_by_file else None

    def select(self, starts: Ids, stops: Ids) -> Source:
        return _Selection(self, starts, stops)

    def open(self, order: LaneOrder, backend: Backend) -> Reader:
        dataset, maps = self.load(order.groups.tolist())
        reader = self.reader_of(dataset, backend)
        for renumber in reversed(maps):
            reader = reader.through(renumber)
        return reader

    def reader_of(self, dataset: Any, backend: Backend) -> Reader:
        """How to read what `_load` has given."""
        return Reader(dataset, backend)

    def load(self, groups: list[int]) -> _Loaded:
        if self._opened is None or self._opened[0] != groups:
            # The old groups go first, so that both are never in memory.
            self._opened = None
            self._opened = groups, self._load(groups)
        return self._opened[1]


class Partitioned(Grouped):
    """A dataset in groups, such as episodes or files, of which each rank opens about its share.

    Sample ids number the groups end to end. The steps are the same on any number of ranks.

    Args:
        open_groups: Given ascending group numbers, returns a dataset of those groups' samples,
            end to end. It is called once a rank, before any worker starts.
        group_sizes: How many samples each group has.

    Examples:
        >>> import evenfeed
        >>> def open_groups(groups):
        ...     return [f"{group}.{frame}" for group in groups for frame in range(2)]
        >>> list(evenfeed.Loader(evenfeed.Partitioned(open_groups, [2, 2]), batch_size=4))
        [['0.0', '0.1', '1.0', '1.1']]
    """

    def __init__(self, open_groups: Callable[[list[int]], Any], group_sizes: Sequence[int]) -> None:
        if not callable(open_groups):
            raise ConfigError(
                f"open_groups must be a function of group numbers, not {open_groups!r}."
            )
        self._open_groups = open_groups
        self.group_sizes = checks.counts("group_sizes", group_sizes)

    @property
    def groups(self) -> list[int]:
        """The groups that this process has open: none until its first batch."""
        return [] if self._opened is None else list(self._opened[0])

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self):,} samples in {len(self.group_sizes):,} groups>"
        )

    def _load(self, groups: list[int]) -> _Loaded:
        dataset = self._open_groups(list(groups))
        length = len(Reader(dataset, Backend()))
        sizes = self.group_sizes[groups]
        if length != sizes.sum():
            named = ", ".join(map(str, groups[:32])) + (", ..." if len(groups) > 32 else "")
            raise ConfigError(
                f"open_groups returned {length} samples for groups [{named}], but group_sizes "
                f"promises {sizes.sum()}. Open them one at a time to find the size that is wrong."
            )
        return dataset, (SegmentMap(starts_of(self.group_sizes)[groups], starts_of(sizes)),)


class _Selection(Grouped):
    """`Ranges` over grouped data. Each group here is a stretch of the view within one of there."""

    def __init__(self, whole: Grouped, starts: Ids, stops: Ids) -> None:
        self._whole = whole
        self._to_whole = SegmentMap(starts_of(stops - starts), starts)
        self._whole_groups, self.group_sizes = cut_ranges(starts, stops, whole.group_sizes)
        if whole.group_files is not None:
            self.group_files = whole.group_files[self._whole_groups]

    def _load(self, groups: list[int]) -> _Loaded:
        dataset, maps = self._whole.load(np.unique(self._whole_groups[groups]).tolist())
        return dataset, (self._to_whole, *maps)

    def reader_of(self, dataset: Any, backend: Backend) -> Reader:
        return self._whole.reader_of(dataset, backend)
