"""A view of some stretches of a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.fetch.columns import read_row
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.reader import Reader
from evenfeed.plan.runs import run_of, starts_of


class Ranges:
    """The samples `dataset[start:stop]` for each pair, end to end, with no memory per sample."""

    def __init__(self, dataset: Any, starts: Sequence[int], stops: Sequence[int]) -> None:
        self.dataset, reader = dataset, Reader(dataset, Framework())
        self._has_columns = reader.has_columns
        self._starts, ends = options.counts("starts", starts), options.counts("stops", stops)
        if len(self._starts) != len(ends):
            raise ConfigError(
                f"There are {len(starts)} starts and {len(stops)} stops. Pair them up."
            )
        if (bad := np.flatnonzero((ends < self._starts) | (ends > len(reader)))).size:
            raise ConfigError(
                f"Range {bad[0]} is {self._starts[bad[0]]}:{ends[bad[0]]}, in a dataset of "
                f"{len(reader)} samples. Keep start <= stop <= that length."
            )
        self._firsts = starts_of(ends - self._starts)
        self._length = int((ends - self._starts).sum())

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

    def _locate(self, indices: list[int]) -> list[int]:
        places = np.array([range(self._length)[index] for index in indices], np.int64)
        at = run_of(self._firsts, places)
        located: list[int] = (self._starts[at] + places - self._firsts[at]).tolist()
        return located

    def _read(self, index: int) -> Any:
        return read_row(self.dataset, index) if self._has_columns else self.dataset[index]
