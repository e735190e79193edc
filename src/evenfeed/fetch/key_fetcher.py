"""Makes batches whose keys a sampler chose. The keys travel with the job."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenfeed.config import Config
from evenfeed.fetch.epochs import DatasetEpochs
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.reader import Reader
from evenfeed.plan.plan import BatchRecord
from evenfeed.plan.sharding import Split
from evenfeed.util.arrays import Array, Ids


@dataclass(frozen=True, eq=False)
class KeyBatch:
    """`keys` are the ids themselves if they are integers, and else objects, one for each id."""

    record: BatchRecord
    keys: Array


KeyJob = tuple[int, int, KeyBatch]


class KeyFetcher(Fetcher):
    """A job is a batch's epoch, index and keys. Only the trainer ever runs the sampler."""

    def __init__(self, config: Config, split: Split, reader: Reader, epochs: DatasetEpochs) -> None:
        super().__init__(config, split, reader, epochs)
        # The feed sets this to what gives the current epoch's job at an index.
        self.job_at: Callable[[int], KeyJob | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "job_at": None}

    def after(self, job: KeyJob) -> KeyJob | None:
        return None if self.job_at is None else self.job_at(job[1] + 1)

    def _record(self, job: KeyJob) -> BatchRecord:
        return job[2].record

    def _rows(self, job: KeyJob) -> tuple[Reader, Ids, Ids]:
        keys = job[2].keys
        ids, draws = job[2].record.ids_and_draws()
        reader = self._reader
        if not len(keys):
            return reader.sample_by_sample(), ids, draws
        if keys.dtype.hasobject:
            by_id = dict(zip(ids.tolist(), keys, strict=True))
            reader = reader.through(lambda some: _look_up(by_id, some))
            # A dict of arrays takes rows by any index, but a dict of samples takes its own keys.
            if isinstance(keys[0], str) or not isinstance(reader.dataset, dict):
                return reader.without_columns(), ids, draws
            return reader.sample_by_sample(), ids, draws
        # A gather neither checks an index nor counts one from the end.
        if reader.gathers and not 0 <= keys.min() <= keys.max() < len(reader):
            reader = reader.sample_by_sample()
        return reader, ids, draws

    def _substitutes(self, job: KeyJob) -> Iterator[tuple[int, int]]:
        """A worker knows no keys but its batch's, so it tries the dataset's first samples."""
        keys = job[2].keys
        length = 0 if keys.dtype.hasobject else self._reader.length() or 0
        return ((id, id) for id in range(length))


def _look_up(keys: dict[int, Any], ids: Ids) -> Array:
    return np.fromiter((keys[id] for id in ids.tolist()), object, len(ids))
