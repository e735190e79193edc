"""602 kB samples all the way to a CUDA device.

`make test-gpu` installs nothing, so ImageNet's crops are measured only if their packages are there.
PyTorch's loader takes up to 2 GB of /dev/shm, which is more than Docker gives by default.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

import evenfeed.torch
from benchmarks import gpu_trainer
from benchmarks.harness import isolated, print_header, print_row, spread

ROWS = 64
SHAPE = (3, 224, 224)
MOST_WORKERS = 8
ROUNDS = 3
WARM_UP_SECONDS = 1
SECONDS = 2
_FOR_IMAGES = ("cv2", "numba", "psutil", "simplejpeg", "skimage", "sklearn", "torchvision")
OURS = "evenfeed, `device`"
BARE = "Bare pinned copy"


def shuffled(kind: Any, workers: int, **options: Any) -> Iterable[Any]:
    images = TensorDataset(torch.ones(ROWS, *SHAPE), torch.arange(ROWS))
    dataset = Subset(images, list(range(ROWS)) * 2000)
    return kind(dataset, ROWS, True, num_workers=workers, persistent_workers=True, **options)


def one_pinned_batch(device: str, _: int) -> Iterable[Any]:
    return [(torch.ones(ROWS, *SHAPE, pin_memory=device != "cpu"), torch.arange(ROWS))]


LOADERS: dict[str, Callable[[str, int], Iterable[Any]]] = {
    OURS: lambda device, workers: shuffled(evenfeed.torch.DataLoader, workers, device=device),
    "evenfeed, `pin_memory`": lambda _, workers: shuffled(
        evenfeed.torch.DataLoader, workers, pin_memory=True
    ),
    "PyTorch, `pin_memory`": lambda _, workers: shuffled(
        torch.utils.data.DataLoader, workers, pin_memory=True
    ),
    BARE: one_pinned_batch,
}


def arrivals(batches: Iterable[Any], device: str) -> Iterator[None]:
    """A batch counts once its last value can be read on the device."""
    while True:
        for batch in batches:
            images, _ = (tensor.to(device, non_blocking=True) for tensor in batch)
            assert images.shape == (ROWS, *SHAPE)
            assert images[-1, -1, -1, -1].item() == 1
            yield


def samples_a_second(batches: Iterator[None], seconds: float) -> float:
    start = time.perf_counter()
    samples = 0
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        samples += ROWS
    return samples / elapsed


def measure(name: str, device: str, workers: int) -> float:
    batches = arrivals(LOADERS[name](device, workers), device)
    next(batches)
    samples_a_second(batches, WARM_UP_SECONDS)
    return samples_a_second(batches, SECONDS)


def race(device: str, workers: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in LOADERS}
    for _ in range(ROUNDS):
        for name in LOADERS:
            rates[name].append(isolated(measure, name, device, workers))
    title = f"602 kB to the GPU, {workers} workers"
    print_header(title, "Samples/s", "Of a bare copy", "evenfeed over it")
    for name in LOADERS:
        ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[name], strict=True)]
        rate = median(rates[name])
        share = rate / median(rates[BARE])
        print_row(name, f"{rate:,.0f}", f"{share:.0%}", "" if name == OURS else spread(ratios))
    print()


def main() -> None:
    # Asking in this process would spoil CUDA for the forks.
    if not isolated(torch.cuda.is_available):
        return
    print(f"On one {isolated(torch.cuda.get_device_name)}, with PyTorch {torch.__version__}.\n")
    race("cuda", min(len(os.sched_getaffinity(0)), MOST_WORKERS))
    gpu_trainer.main("cuda")
    if all(map(find_spec, _FOR_IMAGES)):
        import_module("benchmarks.imagenet").to_the_gpu()


if __name__ == "__main__":
    main()
