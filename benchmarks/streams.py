"""Iterable datasets that share their samples out among the workers."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch.utils.data

import evenfeed.torch
from benchmarks import peers
from benchmarks.race import OURS, Setting, Work, print_races
from benchmarks.samples import COUNTS, Images, Tokens, has_shape


class Iterated(torch.utils.data.IterableDataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.dataset.__getitem__, range(first, len(self.dataset), stride))


def ours(data: peers.Data, rows: int, workers: int) -> Iterable[Any]:
    stream = evenfeed.Stream(Iterated(data()), splits_workers=True)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return evenfeed.torch.DataLoader(stream, rows, drop_last=True, **options)


def pytorch(data: peers.Data, rows: int, workers: int) -> Iterable[Any]:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return torch.utils.data.DataLoader(Iterated(data()), rows, drop_last=True, **options)


def work(name: str, data: peers.Data, *shape: int) -> Work:
    rows = shape[0]
    stock = peers.by_workers(pytorch, data, rows, counts=COUNTS)
    loaders = {
        OURS: peers.by_workers(ours, data, rows, counts=COUNTS),
        "PyTorch": stock,
        "PyTorch, malloc tuned": {
            label: Setting(partial(peers.keeping_memory, setting.build))
            for label, setting in stock.items()
        },
    }
    return Work(f"Stream of {name}, batch {rows}", rows, partial(has_shape, shape), loaders)


def main() -> None:
    print_races(
        [work("{512 int32, label}", Tokens, 64, 512), work("602 kB", Images, 64, 3, 224, 224)]
    )
