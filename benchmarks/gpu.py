"""602 kB samples all the way to a CUDA device."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

import evenfeed.torch
from benchmarks import peers
from benchmarks.harness import isolated
from benchmarks.race import OURS, Setting, Work, print_races
from benchmarks.samples import Images, has_shape

SHAPE, COUNTS = (64, 3, 224, 224), (4, 8, 14)


def arrived(batches: Iterable[Any], device: str) -> Iterator[Any]:
    """A batch counts once it is on the device."""
    while True:
        for batch in batches:
            moved = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
            moved["x"][-1, -1, -1, -1].item()
            yield moved


def ours(device: str, workers: int) -> Iterator[Any]:
    kind = partial(evenfeed.torch.DataLoader, device=device)
    return arrived(peers.like_pytorch(kind, Images, SHAPE[0], workers), device)


def pytorch(device: str, workers: int) -> Iterator[Any]:
    kind = partial(torch.utils.data.DataLoader, pin_memory=True)
    return arrived(peers.like_pytorch(kind, Images, SHAPE[0], workers), device)


def bare_copy(device: str) -> Iterator[Any]:
    images = torch.ones(SHAPE, pin_memory=device != "cpu")
    return arrived([{"x": images, "label": torch.ones(SHAPE[0])}], device)


def work(device: str, workers: int) -> Work:
    loaders = {
        OURS: peers.by_workers(ours, device, counts=[workers]),
        "PyTorch, pin_memory": peers.by_workers(pytorch, device, counts=[workers]),
        "Bare pinned copy": {"1 process": Setting(partial(bare_copy, device))},
    }
    return Work(
        f"602 kB to the GPU, {workers} workers", SHAPE[0], partial(has_shape, SHAPE), loaders
    )


def main() -> None:
    if isolated(torch.cuda.is_available):  # asking here would spoil CUDA for the forks
        print_races(work("cuda", n) for n in COUNTS if n <= len(os.sched_getaffinity(0)))
