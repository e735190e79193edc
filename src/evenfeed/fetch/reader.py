"""Reads samples from a dataset, and names the one that fails."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, SampleError, WorkerError
from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.columns import BatchDataset, count_rows, map_columns, read_row
from evenfeed.fetch.framework import Framework
from evenfeed.fetch.seeding import Reseed
from evenfeed.fetch.staging import Staging
from evenfeed.fetch.tracker import Stage, Tracker
from evenfeed.plan.hashing import Ids


class Reader:
    def __init__(self, dataset: Any, framework: Framework) -> None:
        if advice := getattr(type(dataset), "_if_wrapped", None):
            raise ConfigError(f"{dataset!r} must go to the loader as it is. {advice}")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(
            dataset, str | bytes | type
        ):
            raise ConfigError(
                f"A {type(dataset).__name__} is not a dataset that can be read by id. Pass an "
                "object with __len__ and __getitem__, an array, or a dict of arrays. For an "
                "iterable, give evenfeed.Stream(dataset) to evenfeed.torch.DataLoader."
            )
        self.dataset, self._framework = dataset, framework
        self.has_columns = framework.columns(dataset) is not None
        self.gathers = self.has_columns or isinstance(dataset, BatchDataset)
        self._reads_many = isinstance(dataset, BatchDataset) or framework.reads_many(dataset)

    def __len__(self) -> int:
        if self.has_columns:
            return count_rows(self._framework.columns(self.dataset))
        return len(self.dataset)

    def gather(self, indices: Ids, allocate: Allocate) -> Any:
        """A collated batch, straight from the dataset's columns."""
        framework = self._framework
        if not self.has_columns:
            return map_columns(framework.adopt, self.dataset.gather(indices, allocate))
        columns = framework.columns(self.dataset)
        return map_columns(lambda column: framework.gather(column, indices, allocate), columns)

    def read(
        self,
        indices: Ids,
        ids: Ids,
        tracker: Tracker,
        reseed: Reseed | None = None,
        staging: Staging | None = None,
    ) -> Any:
        """A list of samples, or the whole batch if the dataset's `__getitems__` builds its own.

        `indices` say where the samples are in this dataset, and `ids` name them in errors.
        """
        if not self._reads_many:
            return self._read_each(indices.tolist(), ids, tracker.follow(ids), reseed, staging)
        if reseed is None and len(ids) > 1:
            return self._read_many(indices, ids)
        samples = []
        for row in tracker.follow(ids):
            if reseed is not None:
                reseed(row)
            one = self._read_many(indices[row : row + 1], ids[row : row + 1])
            if len(ids) == 1:
                return one
            if reseed is not None and not is_sample_list(one, 1):
                reseed(0)
                tracker.enter(Stage.READING)  # of no single sample
                return self._read_many(indices, ids)
            samples.append(one[0])
        return samples

    def _read_each(
        self,
        indices: list[int],
        ids: Ids,
        rows: Iterator[int],
        reseed: Reseed | None,
        staging: Staging | None,
    ) -> list[Any]:
        dataset = self.dataset
        samples: list[Any] = []
        try:
            if self.has_columns:
                columns = self._framework.columns(dataset)
                for row in rows:
                    samples.append(read_row(columns, indices[row]))
            elif reseed is None and staging is None:
                for row in rows:
                    samples.append(dataset[indices[row]])
            else:
                take = staging.take if staging else lambda sample: sample
                for row in rows:
                    if reseed is not None:
                        reseed(row)
                    samples.append(take(dataset[indices[row]]))
        except WorkerError:  # staging found no memory, which is not the sample's fault
            raise
        except Exception as error:
            raise failure("Reading", [int(ids[len(samples)])], error) from error
        return samples

    def _read_many(self, indices: Ids, ids: Ids) -> Any:
        try:
            if isinstance(self.dataset, BatchDataset):
                batch = self.gather(indices, np.empty)
                return [{key: batch[key][row] for key in batch} for row in range(len(ids))]
            return self.dataset.__getitems__(indices.tolist())
        except Exception as error:
            for row in range(len(ids)) if len(ids) > 1 else ():
                # Raises for the sample at fault, if it is a single one.
                self._read_many(indices[row : row + 1], ids[row : row + 1])
            raise failure("Reading", ids.tolist(), error) from error


def is_sample_list(samples: Any, rows: int) -> bool:
    """Whether `__getitems__` returned one sample per id rather than a finished batch."""
    return isinstance(samples, list | tuple) and len(samples) == rows


def failure(action: str, ids: list[int], error: Exception) -> SampleError:
    shown = ", ".join(map(str, ids[:16])) + (", ..." if len(ids) > 16 else "")
    subject = f"sample {shown}" if len(ids) == 1 else f"samples {shown}"
    return SampleError(
        f"{action} {subject} raised {type(error).__name__}: {error}\n"
        "The loader stays at this batch. Fix the cause and iterate again, or seek() past it."
        + (' on_error="skip" would leave the sample out.' if len(ids) == 1 else ""),
        tuple(ids),
    )
