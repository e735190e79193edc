"""The interface between data that is read by id and the rest of evenfeed."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.fetch.wrappers import Selection, selects
from evenfeed.plan.order import IndexOrder, Order, Settled, WeightedOrder
from evenfeed.plan.plan import Layout
from evenfeed.plan.sharding import Sharding, Split
from evenfeed.util.arrays import Array, Ids


class LayoutRequest(NamedTuple):
    """What a loader tells its source. `step_sizes` are the rows of a full step over all ranks."""

    seed: int
    shuffle: bool
    split: Split
    step_sizes: tuple[int, ...]
    drops_last: bool
    history: Any = None  # After a resume, this is what the order's `restore` gave.
    # Lanes are chosen for updates of this many rows, of which the source has this share.
    global_size: int = 1
    share: float = 1.0
    settled: Settled | None = None  # This is None unless a state has been loaded.
    is_keyed: bool = False  # The batching has a length or a key for each id.


class Source(ABC):
    """Data that is read by id. A subclass needs `__len__`, `layout` and `open`.

    `layout` must be a pure function that reads no samples, and its order must be the same on every
    rank and world size. A source has no `__getitem__`, so a wrapper that does not know about it
    fails rather than reading it wrongly.
    """

    # Each rank can read only some samples, so the source asks for the split by itself.
    splits_ranks = False
    # It has no length, and its order has one epoch, which never ends.
    is_endless = False
    # This ends the error for a wrapper that cannot hold this source.
    wrapping_advice = "Give it to the loader as it is."

    @abstractmethod
    def __len__(self) -> int:
        """The samples in an epoch."""

    @abstractmethod
    def layout(self, request: LayoutRequest) -> Layout:
        """Which id is at each position of an epoch, and which rank takes it."""

    @abstractmethod
    def open(self, order: Any, backend: Backend) -> Reader:
        """This rank's data, for the order that `layout` gave. It runs before workers start."""

    def data_length(self) -> int:
        """If this changes between epochs, the loader asks for a new layout."""
        return len(self)

    def count_ids(self) -> int:
        """Every id is below this."""
        return self.data_length()

    def announce(self, ranks: Ranks, *, are_given: bool) -> bool:
        """Runs when a loader is built. Returns False if `layout` must wait for its first use."""
        return True

    def select(self, starts: Ids, stops: Ids) -> "Source":
        """The source of `Ranges` over this one."""
        raise self.cannot_wrap("Ranges")

    def weighted_layout(self, draws: WeightedOrder, request: LayoutRequest) -> Layout:
        """The layout of `Weighted` over this source."""
        raise self.cannot_wrap("Weighted")

    def column(self, name: str) -> Array:
        """The number that each sample has in a column of its files."""
        raise has_no_columns(name)

    def cannot_wrap(self, wrapper: str) -> ConfigError:
        return ConfigError(f"{wrapper} cannot wrap a {type(self).__name__}. {self.wrapping_advice}")


class Indexed(Source):
    """A plain dataset, of which every rank can read every sample."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._reader = Reader(dataset, Backend())

    def __len__(self) -> int:
        return len(self._reader)

    def layout(self, request: LayoutRequest) -> Layout:
        length = len(self)
        return Layout(IndexOrder(length, request.seed, request.shuffle), Sharding(), length)

    def weighted_layout(self, draws: WeightedOrder, request: LayoutRequest) -> Layout:
        return Layout(draws, Sharding(), draws.count)

    def open(self, order: Order, backend: Backend) -> Reader:
        return Reader(self.dataset, backend)


class MayHaveSource:
    """A plain dataset that has a `source` to read it by instead, if it wraps one."""

    source: Source | None = None


class View(MayHaveSource, Selection):
    """One that selects from the dataset which it wraps."""


class HasSource(ABC):
    """An ordinary dataset for which there is a better order than a uniform shuffle."""

    @abstractmethod
    def source_for(self, views: list[Any]) -> Source:
        """`views` select from this dataset and then from each other, and may be empty."""


class Wrapper:
    """Says how its `dataset` is to be read, and leaves the samples as they are."""

    dataset: Any


def has_no_columns(name: str) -> ConfigError:
    return ConfigError(
        f"{name!r} is taken for the name of a column, which only a file source has, or a "
        "Ranges, Subset, Weighted or Mix of such. Pass the values themselves, one for each sample."
    )


def as_source(dataset: Any) -> Source:
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, MayHaveSource) and dataset.source is not None:
        return dataset.source
    if isinstance(dataset, Wrapper):
        raise ConfigError(
            "A Stream cannot be read by id, so it cannot be wrapped. Give it to the loader as it "
            "is, with presplit=True if it is this rank's share, and select samples in its dataset."
        )
    views: list[Any] = []
    inner = dataset
    while selects(inner):
        views.insert(0, inner)
        inner = inner.dataset
    return inner.source_for(views) if isinstance(inner, HasSource) else Indexed(dataset)


def has_own_order(dataset: Any) -> bool:
    """Whether this is a source or a stream of evenfeed's, for which no sampler is iterated."""
    has_source = isinstance(dataset, MayHaveSource) and dataset.source is not None
    return has_source or isinstance(dataset, Source | Wrapper)


def is_endless(dataset: Any) -> bool:
    """Whether this is a `Scan`, packed or not."""
    if isinstance(dataset, MayHaveSource):
        dataset = dataset.source
    return isinstance(dataset, Source) and dataset.is_endless


def unwrap(dataset: Any) -> Any:
    """The dataset inside any wrappers, for a framework that wants to preprocess it."""
    return unwrap(dataset.dataset) if isinstance(dataset, Wrapper) else dataset


def rewrap(wrapped: Any, dataset: Any) -> Any:
    """`dataset` inside copies of the wrappers that `wrapped` has."""
    if not isinstance(wrapped, Wrapper):
        return dataset
    wrapper = copy.copy(wrapped)
    wrapper.dataset = rewrap(wrapped.dataset, dataset)
    return wrapper
