"""Reads samples from a dataset, and names the one that fails."""

from collections.abc import Mapping, Sequence
from typing import Any

from evenfeed.errors import ConfigError, SampleError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.columns import count_rows, map_columns, read_row
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.staging import Staging
from evenfeed.plan.hashing import Ids


class Reader:
    def __init__(self, dataset: Any, framework: Framework) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(
            dataset, str | bytes | type
        ):
            raise ConfigError(
                f"A {type(dataset).__name__} is not a dataset that can be read by id. Pass an "
                "object with __len__ and __getitem__, an array, or a dict of arrays."
            )
        self.dataset, self._framework = dataset, framework
        self.has_columns = framework.columns(dataset) is not None
        self._reads_many = framework.reads_many(dataset)

    def __len__(self) -> int:
        if self.has_columns:
            return count_rows(self._framework.columns(self.dataset))
        return len(self.dataset)

    def gather(self, ids: Ids, allocate: Allocate) -> Any:
        """A collated batch, straight from the dataset's columns."""
        framework = self._framework
        columns = framework.columns(self.dataset)
        return map_columns(lambda column: framework.gather(column, ids, allocate), columns)

    def read(self, ids: list[int], reseed: Reseed | None, staging: Staging | None) -> Any:
        """A list of samples, or the whole batch if the dataset's `__getitems__` builds its own."""
        if not self._reads_many:
            return self._read_each(ids, reseed, staging)
        if reseed is None:
            return self._read_many(ids)
        samples = []
        for row, id in enumerate(ids):
            reseed(row)
            one = self._read_many([id])
            if not is_sample_list(one, 1):
                reseed(0)
                return self._read_many(ids)
            samples.append(one[0])
        return samples

    def _read_each(
        self, ids: list[int], reseed: Reseed | None, staging: Staging | None
    ) -> list[Any]:
        dataset = self.dataset
        samples: list[Any] = []
        try:
            if self.has_columns:
                columns = self._framework.columns(dataset)
                for id in ids:
                    samples.append(read_row(columns, id))
            elif reseed is None and staging is None:
                for id in ids:
                    samples.append(dataset[id])
            else:
                for row, id in enumerate(ids):
                    if reseed is not None:
                        reseed(row)
                    samples.append(dataset[id] if staging is None else staging.take(dataset[id]))
        except WorkerError:  # staging found no memory, which is not the sample's fault
            raise
        except Exception as error:
            raise failure("Reading", [ids[len(samples)]], error) from error
        return samples

    def _read_many(self, ids: list[int]) -> Any:
        try:
            return self.dataset.__getitems__(list(ids))
        except Exception as error:
            if len(ids) > 1:
                for id in ids:  # raises for the sample at fault, if it is a single one
                    self._read_many([id])
            raise failure("Reading", ids, error) from error


def is_sample_list(samples: Any, rows: int) -> bool:
    """Whether `__getitems__` returned one sample per id rather than a finished batch."""
    if isinstance(samples, Mapping) or not isinstance(samples, Sequence):
        return False
    return len(samples) == rows


def failure(action: str, ids: list[int], error: Exception) -> SampleError:
    shown = ", ".join(map(str, ids[:16])) + (", ..." if len(ids) > 16 else "")
    subject = f"sample {shown}" if len(ids) == 1 else f"samples {shown}"
    return SampleError(
        f"{action} {subject} raised {type(error).__name__}: {error}\n"
        "The loader stays at this batch. Fix the cause and iterate again, or seek() past it.",
        tuple(ids),
    )
