"""A view of some stretches of a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import read_row
from evenfeed.sources.base import Indexed, View, as_source
from evenfeed.util import checks
from evenfeed.util.arrays import SegmentMap, starts_of


class Ranges(View):
    """The samples `dataset[start:stop]` for each pair, end to end, with no memory per sample.

    Over a `Partitioned`, each rank still opens only the groups that it needs.

    Args:
        dataset: What to select from.
        starts: The first id of each range.
        stops: The id after the last of each range.

    Examples:
        >>> import evenfeed
        >>> chosen = evenfeed.Ranges(range(100), starts=[0, 50], stops=[2, 52])
        >>> list(evenfeed.Loader(chosen, batch_size=4))
        [array([ 0,  1, 50, 51])]
    """

    def __init__(self, dataset: Any, starts: Sequence[int], stops: Sequence[int]) -> None:
        whole = as_source(dataset)
        self.dataset = dataset
        self._has_columns = Backend().columns(dataset) is not None
        self._starts = checks.counts("starts", starts)
        ends = checks.counts("stops", stops)
        if len(self._starts) != len(ends):
            raise ConfigError(
                f"There are {len(self._starts)} starts and {len(ends)} stops. Pair them up."
            )
        bad = np.flatnonzero((ends < self._starts) | (ends > len(whole)))
        if bad.size:
            raise ConfigError(
                f"Range {bad[0]} is {self._starts[bad[0]]}:{ends[bad[0]]}, in a dataset of "
                f"{len(whole)} samples. Keep start <= stop <= that length."
            )
        self._firsts = starts_of(ends - self._starts)
        self._length = int((ends - self._starts).sum())
        if not isinstance(whole, Indexed):
            self.source = whole.select(self._starts, ends)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._read(self._locate([index])[0])

    def __getitems__(self, indices: list[int]) -> Any:
        located = self._locate(indices)
        if callable(getattr(self.dataset, "__getitems__", None)):
            return self.dataset.__getitems__(located)
        return [self._read(index) for index in located]

    @property
    def set_epoch(self) -> Any:
        """The dataset's, if it has one."""
        return self.dataset.set_epoch

    @property
    def segments(self) -> SegmentMap:
        """Maps an index here to one of the dataset."""
        return SegmentMap(self._firsts, self._starts)

    def _locate(self, indices: list[int]) -> list[int]:
        if self.source is not None:
            raise ConfigError(
                "No rank has all of a Partitioned open, so Ranges over one cannot be indexed. Give "
                "it to the loader, as it is or inside Ranges or Weighted."
            )
        places = np.array([range(self._length)[index] for index in indices], np.int64)
        return list(self.segments(places).tolist())

    def _read(self, index: int) -> Any:
        return read_row(self.dataset, index) if self._has_columns else self.dataset[index]
