"""Samples a second from per-sample datasets, beside PyTorch's DataLoader at its best."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch.utils.data

import evenfeed.torch
from benchmarks.harness import isolated, print_header, print_row

BATCH_SIZE = 64
WORKERS = (0, 2)
ROUNDS = 5
WARM_UP_SECONDS, SECONDS = 1.0, 2.0


class Tokens:
    def __init__(self) -> None:
        self.tokens = np.random.default_rng(0).integers(50_000, size=(4096, 512), dtype=np.int32)

    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {"tokens": self.tokens[id % 4096], "label": id % 10}


class Images:
    """With `fresh`, each sample is a new array, as it is after decoding."""

    def __init__(self, fresh: bool) -> None:
        self.images = np.random.default_rng(0).random((64, 3, 224, 224), dtype=np.float32)
        self.fresh = fresh

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, id: int) -> tuple[np.ndarray, int]:
        image = self.images[id % 64]
        return image.copy() if self.fresh else image, id % 10


WORK: dict[str, Callable[[], Any]] = {
    "{512 int32, label}": Tokens,
    "3x224x224 float32, views": partial(Images, fresh=False),
    "3x224x224 float32, new arrays": partial(Images, fresh=True),
}


def samples_per_second(work: str, loader_type: Any, workers: int) -> float:
    loader = loader_type(
        WORK[work](), BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return rate_of(loader, "label" if isinstance(loader.dataset, Tokens) else 1)


def rate_of(loader: Any, key: Any) -> float:
    """Samples a second over as many epochs as it takes. `batch[key]` has one item for each."""

    def epochs() -> Iterator[Any]:
        while True:
            yield from loader

    def run(seconds: float) -> float:
        start, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            samples += len(next(batches)[key])
        return samples / elapsed

    batches = epochs()
    run(WARM_UP_SECONDS)
    return run(SECONDS)


def copies_per_second(work: str) -> float:
    """Only read each sample and copy its array into a reused batch: no loader can do less."""
    dataset = WORK[work]()
    key = "tokens" if isinstance(dataset, Tokens) else 0
    ring = np.stack([dataset[0][key]] * (2 * BATCH_SIZE))
    start, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        for row in range(len(ring)):
            ring[row] = dataset[(samples + row) * 7919 % len(dataset)][key]
        samples += len(ring)
    return samples / elapsed


def bare_loops(work: str) -> float:
    with ProcessPoolExecutor(max(WORKERS)) as pool:
        return sum(pool.map(copies_per_second, [work] * max(WORKERS)))


def main() -> None:
    loaders = {"PyTorch": torch.utils.data.DataLoader, "evenfeed": evenfeed.torch.DataLoader}
    settings = [(name, workers) for workers in WORKERS for name in loaders]
    columns = [f"{name}, {workers} workers" for name, workers in settings]
    print_header("Samples/s", *columns, f"{max(WORKERS)} bare loops", "Best over best (range)")
    for work in WORK:
        rounds = [
            {(n, w): isolated(samples_per_second, work, loaders[n], w) for n, w in settings}
            | {"bare": bare_loops(work)}
            for _ in range(ROUNDS)
        ]
        ratios = [
            max(r["evenfeed", w] for w in WORKERS) / max(r["PyTorch", w] for w in WORKERS)
            for r in rounds
        ]
        print_row(
            work,
            *(f"{median(r[key] for r in rounds) / 1000:,.1f}k" for key in [*settings, "bare"]),
            f"**{median(ratios):.1f}x** ({min(ratios):.1f} to {max(ratios):.1f})",
        )
