"""A shuffled dict of arrays, which every loader may read a batch at a time."""

import itertools
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch.utils.data

import evenfeed
from benchmarks import peers
from benchmarks.race import OURS, Setting, Work, print_races
from benchmarks.samples import CLOSE_ROUNDS, COUNTS, has_shape

SAMPLES, WIDTH = 2**18, 256


@cache
def data() -> dict[str, np.ndarray]:
    return {"x": np.ones((SAMPLES, WIDTH), np.float32), "label": np.arange(SAMPLES)}


class ByBatch:
    def __init__(self) -> None:
        self.columns = data()

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, ids: Any) -> dict[str, np.ndarray]:
        ids = np.asarray(ids)
        return {key: column[ids] for key, column in self.columns.items()}


def ours(rows: int, workers: int) -> Iterable[Any]:
    return evenfeed.Loader(data(), rows, shuffle=True, num_workers=workers)


def pytorch(rows: int, workers: int) -> Iterable[Any]:
    """A `BatchSampler` as the sampler hands the dataset a batch's ids at once."""
    dataset: Any = ByBatch()
    batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), rows, True)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return torch.utils.data.DataLoader(dataset, None, sampler=batches, **options)


def bare_gather(rows: int) -> Iterable[Any]:
    """Two buffers take turns, since a caller holds one batch while the next is made."""
    batches = [ByBatch()[np.arange(rows)] for _ in range(2)]
    for batch, ids in zip(itertools.cycle(batches), peers.shuffled_ids(SAMPLES, rows)):
        for key, column in data().items():
            column.take(ids, 0, batch[key], "clip")
        yield batch


def main() -> None:
    print_races(
        Work(
            f"Dict of arrays, 1 kB rows, batch {rows}",
            rows,
            partial(has_shape, (rows, WIDTH)),
            {
                OURS: peers.by_workers(ours, rows, counts=COUNTS),
                "PyTorch, by batch": peers.by_workers(pytorch, rows, counts=COUNTS),
                "Bare NumPy gather": {"1 process": Setting(partial(bare_gather, rows))},
            },
            rounds=CLOSE_ROUNDS,
        )
        for rows in (1024, 256, 64)
    )
