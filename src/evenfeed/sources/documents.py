"""The documents that `Packed` packs: a dataset's samples, as tokens and labels."""

from typing import Any

import numpy as np

from evenfeed.engine.progress import Costs, Progress
from evenfeed.errors import ConfigError, SampleError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import is_sample_list
from evenfeed.plan.blocks import Blocks
from evenfeed.plan.order import IndexOrder
from evenfeed.sources.base import Indexed, as_source
from evenfeed.sources.blocked import Blocked
from evenfeed.sources.files.base import Files
from evenfeed.sources.files.cache import Cache, name_of
from evenfeed.sources.tokenizing import Document, Tokenizing, document_failure
from evenfeed.util.arrays import Array, Ids


class _NoCosts(Costs):
    """Keeps nothing, so threads can share it. The loader notes what a whole row costs."""

    def note_sample(self, id: int, seconds: float) -> None:
        pass


_NO_COSTS = _NoCosts()


class Documents:
    """A dataset's samples as tokens. A **place** numbers them in the order of their blocks."""

    def __init__(self, dataset: Any, tokenizing: Tokenizing) -> None:
        source = as_source(dataset)
        if not isinstance(source, Indexed):
            raise source.cannot_wrap("Packed")
        # This column has the documents' lengths, if their format knows those.
        self.lengths_column = None
        if isinstance(source, Blocked) and _has_stored_tokens(source, tokenizing):
            assert isinstance(source.stored, Files)
            if tokenizing.tokens == "input_ids":
                self.lengths_column = source.stored.lengths_column
            source = source.over(source.stored.with_arrays())
            dataset = source.dataset
        self.dataset = dataset
        self.tokenizing = tokenizing
        self.count = len(source)
        self._source = source
        self._reader = source.open(IndexOrder(self.count, 0, False), Backend())
        self.shelves = self._reader.shelves
        self.blocks = Blocks("a dataset", np.array([self.count]), None)
        self.files: Files | None = None
        self._selected_from = None
        if isinstance(source, Blocked):
            self.blocks = source.selection.blocks
            if isinstance(source.stored, Files):
                self.files = source.stored
                if dataset is not self.files and source.only_selects:
                    self._selected_from = Documents(self.files, tokenizing)

    def ids(self, places: Ids) -> Ids:
        to_ids = self.blocks.to_ids
        return places if to_ids is None else to_ids(places).astype(np.int64)

    # Files

    @property
    def cache(self) -> Cache:
        assert self.files is not None
        return self.files.index_cache

    def column(self, name: str) -> Array:
        """The values are by id."""
        return self._source.column(name)

    @property
    def cache_for_tokens(self) -> Cache | None:
        """It is None unless a function makes them, since stored tokens are quick to read again."""
        if self.files is None or not callable(self.tokenizing.tokens):
            return None
        if self.tokenizing.carry:
            return None  # An entry has no place for the types of tokens.
        return self.files.block_cache

    @property
    def whole(self) -> "Documents":
        """All of the files' documents, if these are a selection of them."""
        return self._selected_from or self

    def places_in_whole(self, some: slice) -> Ids:
        places = np.arange(some.start, some.stop)
        if self._selected_from is None:
            return places
        assert isinstance(self._source, Blocked)
        return self._source.selection.to_stored(self.ids(places))

    def stretches(self) -> list[tuple[str, int]]:
        """For each file, a name that changes whenever its samples do, and their count."""
        assert self.files is not None
        by_file = self.files.samples_by_file()
        if self.dataset is not self.files:
            # A subclass of a view may make a sample of anything in the files.
            return [(name_of(by_file, self.blocks.name), self.count)]
        if type(self.files).__getitem__ is Files.__getitem__:
            return by_file
        # A subclass's sample may depend on its id.
        stops = np.cumsum([count for _, count in by_file]).tolist()
        return [(name_of(*file, stop), file[1]) for file, stop in zip(by_file, stops, strict=True)]

    # Reading

    def read_ahead(self, places: Ids) -> None:
        self._reader.read_ahead(self.ids(places))

    def read(self, places: Ids) -> list[Document]:
        documents = []
        for result in self.try_each(places):
            if isinstance(result, ValueError):
                raise result
            documents.append(result)
        return documents

    def try_each(self, places: Ids) -> list[Document | ValueError]:
        """Each document, or else its own fault. One of the machine or the store is raised."""
        ids = self.ids(places)
        try:
            samples = self._reader.read(ids, Progress(_NO_COSTS))
        except SampleError as error:
            if len(ids) == 1:
                return [document_failure(int(ids[0]), error.__cause__ or error)]
            return [self.try_each(one)[0] for one in places.reshape(-1, 1)]
        if not is_sample_list(samples, len(ids)):
            raise ConfigError("The dataset's __getitems__ must return a list of samples.")
        return self.tokenizing.try_each(samples, ids.tolist())


def _has_stored_tokens(source: Blocked, tokenizing: Tokenizing) -> bool:
    """Whether they come from files past all code of the caller's, which may expect lists."""
    files = source.stored
    is_ours = type(files).__module__.startswith("evenfeed.") and source.is_as_stored
    return is_ours and isinstance(files, Files) and not callable(tokenizing.tokens)
