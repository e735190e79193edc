"""The datasets that users write for PyTorch's loader, where no library has one."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from benchmarks.sweep import inputs


class Rows:
    def __init__(self, features: np.ndarray) -> None:
        self._features = features

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {"x": self._features[id], "label": id % 7}


class Generated(torch.utils.data.IterableDataset):
    """It splits itself among workers, as PyTorch asks."""

    def __init__(self, features: np.ndarray) -> None:
        self._rows = Rows(features)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._rows.__getitem__, range(len(self._rows))[_share_of_worker()])


class Windows:
    def __init__(self, paths: list[str]) -> None:
        self._files = [np.memmap(path, np.uint16, "r").reshape(-1, inputs.WINDOW) for path in paths]
        self._starts = np.cumsum([0, *map(len, self._files)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, id: int) -> dict[str, Any]:
        file = bisect.bisect(self._starts, id) - 1
        return {"input_ids": self._files[file][id - self._starts[file]].astype(np.int64)}


class MappedDocuments:
    """Megatron's files, of whose documents the lengths are known."""

    def __init__(self, paths: list[str], lengths: np.ndarray) -> None:
        self._files = [np.memmap(path, np.uint16, "r") for path in paths if path.endswith(".bin")]
        self._file_starts = np.cumsum([0, *map(len, self._files)]).tolist()
        self._starts = np.concatenate([[0], np.cumsum(lengths)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, id: int) -> dict[str, Any]:
        start, stop = self._starts[id : id + 2].tolist()
        file = bisect.bisect(self._file_starts, start) - 1
        first = self._file_starts[file]
        return {"input_ids": self._files[file][start - first : stop - first].astype(np.int64)}


class ShuffledChunks(torch.utils.data.IterableDataset):
    """It reads each chunk once, and shuffles the rows of several at a time."""

    _CHUNKS_AT_A_TIME = 8

    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[dict[str, Any]]:
        array = h5py.File(self._path)["x"]
        rng = np.random.default_rng(0)
        starts = rng.permutation(range(0, len(array), inputs.CHUNK_ROWS))[_share_of_worker()]
        for first in range(0, len(starts), self._CHUNKS_AT_A_TIME):
            some = starts[first : first + self._CHUNKS_AT_A_TIME]
            rows = np.concatenate([array[start : start + inputs.CHUNK_ROWS] for start in some])
            yield from ({"x": row} for row in rng.permutation(rows))


def _share_of_worker() -> slice:
    worker = torch.utils.data.get_worker_info()
    return slice(worker.id, None, worker.num_workers) if worker else slice(None)
